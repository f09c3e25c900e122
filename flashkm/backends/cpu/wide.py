"""The float64 screen, for rows that differ by little beside their distance from the pivot.

It takes differences of the rows as they are, so its error is relative to the distance alone.
"""

from typing import Any

import numpy as np

from flashkm.backends.cpu.jit import inline, step
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.screen import HALF, LONGEST, PANEL, SLACK, Panels, Table
from flashkm.backends.cpu.simd import convert, fma, full, load, store, where


@step
def score(
    chunk: Chunk,
    ids: np.ndarray,
    table: Table,
    panels: Panels,
    first: int,
    picks: np.ndarray,
    out: np.ndarray,
) -> None:
    """As `narrow.score`, for the rows `ids[first:]`."""
    for half in range(0, PANEL, HALF):
        for r in range(HALF):
            read_row(chunk, np.int64(ids[first + half + r]), panels.row)
            for f in range(chunk.dim):
                panels.wide[f, r] = panels.row[f]
        for q in range(0, len(picks), 2):
            c0, c1 = table.centroids[picks[q]], table.centroids[picks[q + 1]]
            s0 = s1 = full(HALF, 0.0)
            for f in range(chunk.dim):
                column = load(panels.wide, f * HALF, HALF)
                d0, d1 = column - c0[f], column - c1[f]
                s0, s1 = fma(d0, d0, s0), fma(d1, d1, s1)
            at, scale = q * PANEL + half, table.scale
            for sums in (s0, s1):
                scaled = sums * scale * scale
                capped = where(scaled < LONGEST**2, scaled, LONGEST**2)
                store(out, at, convert(capped, np.float32))
                at += PANEL


@inline
def errors(table: Table) -> Any:
    zero = full(PANEL, np.float32(0))
    return zero, zero + table.floor, np.float32(SLACK)
