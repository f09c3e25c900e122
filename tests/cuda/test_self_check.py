"""The first-use self-check, against kernels with planted faults."""

from functools import partial

import numpy as np
import pytest

from flashkm.backends.cpu import CpuBackend
from flashkm.backends.cuda import selfcheck
from flashkm.backends.cuda.backend import CudaBackend
from flashkm.errors import DeviceError, DeviceWarning
from flashkm.geometry import frame_of
from flashkm.seeding import selfcheck as seeding_check
from flashkm.seeding.device import DeviceGreedy, DeviceRounds
from flashkm.seeding.greedy import HostGreedy
from flashkm.seeding.parallel import HostRounds
from tests import oracle
from tests.cuda.support import Run, blobs
from tests.cuda.test_seeding import candidates, seeds, sift


def plant(monkeypatch, device, kernel, right, wrong):
    compile_kernel = device.compile

    def faulty(source, name):
        if name == kernel:
            assert right in source
            source = source.replace(right, wrong)
        return compile_kernel(source, name)

    monkeypatch.setattr(device, "compile", faulty)


def test_a_sound_device_passes(device):
    assert CudaBackend(device, tensor_cores=False).self_check() == "passed (portable kernels)"
    if device.properties.capability >= 80:
        assert CudaBackend(device).self_check() == "passed (tensor-core and portable kernels)"


@pytest.mark.emulator_only
def test_it_runs_once_a_device_in_the_memory_set_aside(device):
    CudaBackend(device).self_check()
    assert 0.8 * selfcheck.DEVICE_BYTES < device.counts.peak_bytes <= selfcheck.DEVICE_BYTES
    device.reset_counts()
    CudaBackend(device).self_check()
    assert not device.counts.launches


@pytest.mark.emulator_only
@pytest.mark.parametrize("card", [{"capability": 75}, {"shared_bytes": 64 * 1024}])
def test_a_card_that_cannot_run_the_tensor_kernel_is_not_asked_to(make_device, card):
    device = make_device(**card)
    Run(CudaBackend(device), *blobs(50, 5, 32)).step()
    assert not any("Tensor" in name for name in device.counts.launches)


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "symptom"),
    [
        ("rectangle<Tensor, false>", "c % 4 + 1]", "c % 4]", "labels are wrong"),
        ("rectangle<Tensor, true>", "(48 * ULP)", "0.01f", "cannot decide"),
        ("rectangle<Tensor, false>", "struct Tensor {", "struct Tensor { ?", "Error"),
    ],
    ids=["fragment", "bound", "syntax"],
)
def test_a_faulty_tensor_kernel_gives_way(monkeypatch, device, kernel, right, wrong, symptom):
    plant(monkeypatch, device, kernel, right, wrong)
    x, centroids = blobs(200, 9, 32)
    with pytest.warns(DeviceWarning, match=f"tensor-core kernel failed.*{symptom}") as caught:
        run = Run(CudaBackend(device), x, centroids)
        run.step()
        run.form_tiles()
        run.step()
        run.step(np.roll(centroids, 1, axis=0))
    assert len(caught) == 1
    assert "tensor-core kernel failed" in run.backend.self_check()


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "symptom"),
    [
        ("nearest_exact", "at < index", "at > index", "labels are wrong"),
        ("commit", "weights[row] : 1", "weights[row] : 2", "sums are wrong"),
        ("rectangle<Portable, true>", "- drift - growth", "- growth", "labels are wrong"),
        ("add_sorted", "high = low = 0,", "high = 0,", "sums are wrong"),
        ("add_sorted", "limb > 1", "limb > 2", "sums are wrong"),
    ],
    ids=["ties", "sums", "margins", "sorted runs", "third limb"],
)
def test_any_other_fault_is_an_error(monkeypatch, device, kernel, right, wrong, symptom):
    plant(monkeypatch, device, kernel, right, wrong)
    with pytest.raises(DeviceError, match=f'{symptom}; use device="cpu"'):
        CudaBackend(device).self_check()


def two_nearest(backend, x, centroids):
    table = backend.prepare(backend.upload(centroids), frame_of(centroids))
    return backend.neighbours(backend.load(x, None, False), table, 2)[0]


def test_a_faulty_tensor_search_for_neighbours_gives_way(monkeypatch, device):
    plant(monkeypatch, device, "neighbours<Tensor>", "> 0 ? 0 : 1u << c", "> 0 ? 0 : 1u << c / 2")
    x, centroids = blobs(50, 40, 12)
    with pytest.warns(DeviceWarning, match="neighbours are wrong; using the slower"):
        found = two_nearest(CudaBackend(device), x, centroids)
    expected = oracle.distances(oracle.values(x, False), centroids).argsort(1)[:, :2]
    np.testing.assert_array_equal(found, expected)


def test_a_faulty_portable_search_for_neighbours_is_an_error(monkeypatch, device):
    plant(monkeypatch, device, "neighbours<Portable>", "< out[at - 1]", "<= out[at - 1]")
    with pytest.raises(DeviceError, match='neighbours are wrong; use device="cpu"'):
        two_nearest(CudaBackend(device), *blobs(50, 9, 3))


def test_the_recorded_seeding_is_the_cpus():
    cpu = CpuBackend()
    assert seeding_check.greedy(partial(HostGreedy, cpu)) is None
    assert seeding_check.rounds(lambda rows, _, budget, size: HostRounds(cpu, rows, budget)) is None


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("draw_top", "__ddiv_rn(cost", "__dmul_rn(cost"),
        ("rank_top", "other > mine", "other < mine"),
        ("take_closer", "distance < nearest[row]))", "distance > nearest[row]))"),
        ("gather_values", "value(row, f)", "value(row, f / 2)"),
        ("propose", "running[middle] > target", "running[middle] > target / 2"),
        ("find_closer<Tensor>", "1u << q % 32", "1u << q % 16"),
        ("find_closer<Tensor>", "word * 32 < count", "word * 64 < count"),
        ("group_pairs", "= int(i)", "= int(i / 2)"),
        ("choose", "gains[first] > gains[best]", "gains[first] < gains[best]"),
    ],
)
def test_a_faulty_seeding_kernel_leaves_the_work_to_the_host(
    monkeypatch, device, kernel, right, wrong
):
    monkeypatch.setattr("flashkm.seeding.device._LEAST_WORK", 0)
    plant(monkeypatch, device, kernel, right, wrong)

    def both(backend):
        return seeds(backend, sift(60), 9), candidates(backend, sift(60), 9, 5).tobytes()

    with pytest.warns(DeviceWarning, match="are wrong; seeding on the host"):
        assert both(CudaBackend(device)) == both(CpuBackend())


@pytest.mark.emulator_only
@pytest.mark.parametrize(
    "check",
    [
        selfcheck.neighbours,
        lambda trial: seeding_check.rounds(partial(DeviceRounds, trial)),
        lambda trial: seeding_check.greedy(partial(DeviceGreedy, trial)),
    ],
    ids=["neighbours", "rounds", "greedy"],
)
def test_the_later_checks_pass_in_the_same_memory(device, check):
    assert CudaBackend(device).failure("it", check, tensor=True) is None
    assert 0 < device.counts.peak_bytes <= selfcheck.DEVICE_BYTES
