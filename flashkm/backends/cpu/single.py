"""The float32 screen, for short rows or few centroids. It ranks the scores as it forms them.

A score is a chain of d + 2 roundings, as are the two squared lengths in it. Its terms add up to
`2 |row|**2 + 2 |centroid|**2` at most, so with `|centroid|**2 <= 2 |row|**2 + 2 D**2` its error is
below `(d + 2) u (9 |row|**2 + 6 D**2)`, where `u = 2**-24`.
"""

from typing import Any

import numpy as np

from flashkm.backends.cpu.centre import centre, totals
from flashkm.backends.cpu.jit import inline
from flashkm.backends.cpu.rows import Chunk, prefetch_row
from flashkm.backends.cpu.screen import HALF, LONGEST, PANEL, SLACK, UNBOUNDED, Panels, Table
from flashkm.backends.cpu.settle import Scratch, keep_ranked, rank, unranked
from flashkm.backends.cpu.simd import bits, fma, load, sqrt, store, transposed, where

_UNIT = 2.0**-24
_RHO = 2.0**-22


@inline
def _transpose(panels: Panels, dim: int, lane: int) -> None:
    """Turn `centred` into eight lanes of `singles`."""
    rows = panels.centred
    for f in range(0, dim, 8):
        columns = transposed(
            load(rows[0], f, 8),
            load(rows[1], f, 8),
            load(rows[2], f, 8),
            load(rows[3], f, 8),
            load(rows[4], f, 8),
            load(rows[5], f, 8),
            load(rows[6], f, 8),
            load(rows[7], f, 8),
        )
        for i, column in enumerate(columns):
            store(panels.singles[f + i], lane, column)


@inline
def _rank(ranked: Any, scores: Any, j: int, out: np.ndarray, at: int) -> Any:
    store(out, at, scores)
    return rank(ranked, scores, j)


@inline
def _score_half(table: Table, panels: Panels, half: int, start: Any, first: int, count: int) -> Any:
    columns, out, dim = panels.singles, panels.scores, table.centroids.shape[1]
    ranked, q = unranked(), 0
    while q + 3 <= count:
        j = first + q
        a, b, c = table.singles[j], table.singles[j + 1], table.singles[j + 2]
        to_a, to_b, to_c = start + a[dim], start + b[dim], start + c[dim]
        for f in range(dim):
            column = load(columns, f * HALF, HALF)
            to_a, to_b, to_c = (
                fma(column, a[f], to_a),
                fma(column, b[f], to_b),
                fma(column, c[f], to_c),
            )
        at = q * PANEL + half
        ranked = _rank(ranked, to_a, j, out, at)
        ranked = _rank(ranked, to_b, j + 1, out, at + PANEL)
        ranked = _rank(ranked, to_c, j + 2, out, at + 2 * PANEL)
        q += 3
    if q < count:  # the same centroid twice, if only one is left
        a, b = table.singles[first + q], table.singles[first + count - 1]
        to_a, to_b = start + a[dim], start + b[dim]
        for f in range(dim):
            column = load(columns, f * HALF, HALF)
            to_a, to_b = fma(column, a[f], to_a), fma(column, b[f], to_b)
        ranked = _rank(ranked, to_a, first + q, out, q * PANEL + half)
        if q + 1 < count:
            ranked = _rank(ranked, to_b, first + q + 1, out, (q + 1) * PANEL + half)
    return ranked


@inline
def score_and_rank(
    chunk: Chunk, ids: np.ndarray, table: Table, mine: Scratch, count: int, upcoming: np.ndarray
) -> Any:
    """Score a panel of rows against `count` consecutive centroids from `picks[0]`, and rank them.
    Returns what is known of the scores."""
    panels, dim = mine.panels, chunk.dim
    arithmetic = 10 * (dim + 2) * _UNIT
    for half in range(0, PANEL, HALF):
        for first in range(half, half + HALF, 8):
            floor = table.floor + centre(chunk, ids[first:], table, panels)
            for r in range(first, min(first + 4, len(upcoming))):
                prefetch_row(chunk, np.int64(upcoming[r]))
            _transpose(panels, dim, first - half)
            for r in range(first + 4, min(first + 8, len(upcoming))):
                prefetch_row(chunk, np.int64(upcoming[r]))
            store(panels.squares, first, totals(panels.partial))
        squares = load(panels.squares, half, HALF)
        usable = squares < LONGEST**2
        if bits(usable) != 2**HALF - 1:
            squares = where(usable, squares, 0.0)
            store(panels.squares, half, squares)
            for at in range(0, dim * HALF, HALF):
                store(panels.singles, at, where(usable, load(panels.singles, at, HALF), 0.0))
        store(panels.error, half, where(usable, fma(sqrt(squares), 2 * _RHO, floor), UNBOUNDED))
        start = squares * (1 - arithmetic)
        keep_ranked(
            mine, half, _score_half(table, panels, half, start, np.int64(mine.picks[0]), count)
        )
    relative = np.float32(_RHO + 4 * (dim + 2) * _UNIT + SLACK)
    return load(panels.squares, 0, PANEL) * (2 * arithmetic), load(panels.error, 0, PANEL), relative
