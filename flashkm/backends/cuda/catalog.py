"""Which kernels there are, and their source."""

import functools
import re
from importlib import resources

PTX_HEADER = "ptx.cuh"  # the device supplies it
_INCLUDE = re.compile(r'#include "(.+)"')


def rectangle(tensor: bool, tiles: bool) -> str:
    return f"rectangle<{'Tensor' if tensor else 'Portable'}, {str(tiles).lower()}>"


def search(name: str, tensor: bool) -> str:
    """A kernel of closer.cu."""
    return f"{name}<{'Tensor' if tensor else 'Portable'}>"


KERNELS = {
    "rows.cu": ("magnitudes", "row_lengths", "distances"),
    "copies.cu": ("gather_rows", "fetch_uncleared", "fetch_listed", "fetch_changed"),
    "screen.cu": ("screen_rows", "screen_centroids"),
    "bounds.cu": ("age_points", "weigh_tiles"),
    "rectangle.cu": tuple(rectangle(a, b) for a in (False, True) for b in (False, True)),
    "exact.cu": ("nearest_exact", "all_distances"),
    "sums.cu": ("commit", "add_sorted", "add_columns", "update"),
    "tiles.cu": ("find_ranges", "fill_bins", "scan_bins"),
    "closer.cu": tuple(search(a, b) for a in ("find_closer", "neighbours") for b in (False, True)),
    "seeds.cu": (
        *("gather_values", "take_closer", "draw_top", "rank_top"),
        *("propose", "group_pairs", "choose"),
    ),
}


def read(file: str) -> str:
    return (resources.files("flashkm") / "kernels" / file).read_text(encoding="utf-8")


def source_of(kernel: str) -> str:
    """The kernel's file with its headers inlined, since CuPy's cache does not see theirs change."""
    return _source(next(file for file, names in KERNELS.items() if kernel in names))


@functools.cache
def _source(file: str) -> str:
    return "\n".join(_inline(file, set())) + "\n"


def _inline(file: str, seen: set[str]) -> list[str]:
    if file in seen:
        return []
    seen.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate(read(file).splitlines(), 1):
        if include := _INCLUDE.fullmatch(line):
            lines += [line] if include[1] == PTX_HEADER else _inline(include[1], seen)
            lines.append(f'#line {number + 1} "{file}"')
        else:
            lines.append("" if line == "#pragma once" else line)
    return lines
