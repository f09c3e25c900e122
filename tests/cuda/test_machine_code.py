"""Every kernel through NVRTC, and the instructions that the hot loops become."""

import re
from collections import Counter

import pytest

from flashkm.backends.cuda import catalog, passes
from tests.nvrtc import ARCHITECTURES, compile_kernels

TENSOR_ARCHITECTURES = [arch for arch in ARCHITECTURES if arch >= 80]


def compiled(file, arch):
    names = [name for name in catalog.KERNELS[file] if arch >= 80 or "Tensor" not in name]
    return compile_kernels(catalog.source_of(names[0]), names, arch)


def loops(sass):
    """Each backward branch's instructions, without their operands, shortest loop first."""
    labels, program, found = {}, [], []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(program)
        elif instruction := re.search(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)(.*);", line):
            program.append(instruction[1])
            target = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                found.append(program[labels[target[0]] :])
    return sorted(found, key=len)


def kinds(instructions):
    return Counter(name.partition(".")[0] for name in instructions)


def product_loops(arch, tiles):
    """The tensor kernel's loop over slabs, and the loop over panels around it."""
    sass = compiled("rectangle.cu", arch)[catalog.rectangle(True, tiles)].sass
    panel = next(loop for loop in loops(sass) if kinds(loop)["HMMA"] and kinds(loop)["FADD"] >= 128)
    # The compiler gives the inner loop several entries, so it is found by its contents.
    ends = [i for i, name in enumerate(panel) if name.startswith(("HMMA", "LDGSTS"))]
    return panel[ends[0] : ends[-1] + 1], panel


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("file", catalog.KERNELS)
def test_no_kernel_uses_local_memory(file, arch):
    for name, kernel in compiled(file, arch).items():
        assert (name, kernel.spill_bytes, kernel.stack_bytes) == (name, 0, 0)


def test_the_catalog_lists_every_kernel():
    for file, names in catalog.KERNELS.items():
        count = len({name.partition("<")[0] for name in names})
        assert catalog.read(file).count("__global__") == count


@pytest.mark.parametrize("tiles", [False, True])
@pytest.mark.parametrize("arch", TENSOR_ARCHITECTURES)
def test_the_inner_loop_is_tensor_instructions_fed_by_wide_asynchronous_loads(arch, tiles):
    inner = product_loops(arch, tiles)[0]
    counts = kinds(inner)
    assert {name for name in inner if name.startswith("HMMA")} == {"HMMA.16816.F32"}
    assert (counts["HMMA"], counts["LDSM"]) == (64, 16) and counts["BAR"] == 1
    assert counts["LDGSTS"] >= 8 and all(".128" in name for name in inner if "LDGSTS" in name)
    assert not any(counts[name] for name in ("LDG", "STS", "STG", "LDL", "STL"))
    assert len(inner) < 280  # with both of the loader's paths, of which a slab takes one


@pytest.mark.parametrize("arch", TENSOR_ARCHITECTURES)
def test_a_dense_distance_costs_few_other_instructions(arch):
    inner, panel = product_loops(arch, tiles=False)
    assert (len(panel) - len(inner)) / 128 < {90: 5.3, 120: 6.5}.get(arch, 5.9)


@pytest.mark.parametrize("arch", TENSOR_ARCHITECTURES)
def test_a_tile_ranks_columns_behind_branches_and_takes_two_roots_a_panel(arch):
    inner, panel = product_loops(arch, tiles=True)
    counts = kinds(panel) - kinds(inner)
    assert counts["BRA"] >= 16 and counts["MUFU"] == 4 and counts["SHFL"] == 14


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_portable_loop_is_float32_arithmetic(arch):
    sass = compiled("rectangle.cu", arch)[catalog.rectangle(False, False)].sass
    counts = kinds(next(loop for loop in loops(sass) if kinds(loop)["FFMA"] >= 64))
    assert counts["FFMA"] + counts["FADD"] > 0.9 * counts.total()


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("file", ["rectangle.cu", "closer.cu"])
def test_two_tensor_blocks_fit_on_a_multiprocessor(file, arch):
    static = max(kernel.shared_bytes for kernel in compiled(file, arch).values())
    assert static <= passes.STATIC_SHARED_BYTES
    assert 2 * (passes.STATIC_SHARED_BYTES + passes.TENSOR_STAGE_BYTES + 1024) <= 164 * 1024


@pytest.mark.parametrize("arch", [80, 90])
def test_margins_are_loaded_in_batches_before_any_is_stored(arch):
    sass = compiled("rectangle.cu", arch)[catalog.rectangle(True, True)].sass
    loop = next(loop for loop in loops(sass) if {"LDG.E", "STG.E.U16"} <= set(loop))
    assert kinds(loop[: loop.index("STG.E.U16")])["LDG"] >= 16
