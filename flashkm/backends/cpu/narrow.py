"""The int16 screen.

Each vector is scaled to about `_LENGTH` and rounded, so a dot product is exact in int32 and runs at
twice the rate of float32.
"""

from typing import Any

import numpy as np

from flashkm.backends.cpu.blocking import row_to_fetch, scorer
from flashkm.backends.cpu.centre import centre, totals
from flashkm.backends.cpu.jit import inline, step
from flashkm.backends.cpu.machine import (
    add_pair_products,
    inverse_root,
    multiply_pairs,
    prefetch,
    repeated,
)
from flashkm.backends.cpu.rows import Chunk
from flashkm.backends.cpu.screen import (
    HALF,
    LONGEST,
    PANEL,
    SHORTEST,
    SLACK,
    UNBOUNDED,
    Panels,
    Table,
)
from flashkm.backends.cpu.simd import (
    convert,
    fma,
    full,
    load,
    maximum,
    sqrt,
    store,
    transposed,
    view,
    where,
)

_LENGTH = 32_000.0
ARITHMETIC = 24 * 2.0**-24  # eight roundings of terms that add up to 3 |row|**2 + 2 D**2 at most
ROUNDER = 1.5 * 2.0**23  # adding it leaves a float32's nearest integer in the low bits


@inline
def _rho(table: Table) -> float:
    """Half a unit in each of d values. The rounded length is above 30,000 for any allowed d."""
    return 0.51 * np.sqrt(table.centroids.shape[1]) / 30_000 + 2.0**-22


@inline
def _round(row: np.ndarray, pair: int, pairs: int, inverse: float) -> Any:
    """Eight pairs of int16: one value from the first half of a centred row, one from the second."""
    low = view(fma(load(row, pair, 8), inverse, ROUNDER), np.int32)
    high = view(fma(load(row, pairs + pair, 8), inverse, ROUNDER), np.int32)
    return (low & 0xFFFF) | (high << 16)


@step
def pack(
    chunk: Chunk, ids: np.ndarray, count: int, table: Table, panels: Panels, upcoming: np.ndarray
) -> np.ndarray:
    """Round the rows `ids[:count]`, a multiple of HALF, into `panels`. Meanwhile, fetch some of the
    `upcoming` rows, and return the rest."""
    rows, inverse, pairs = panels.centred, panels.partial[0], table.codes.shape[1]
    for first in range(0, count, 8):
        floor = table.floor + centre(chunk, ids[first:], table, panels)
        squares = totals(panels.partial)
        usable = squares < LONGEST**2
        factor = inverse_root(maximum(squares, SHORTEST**2)) * _LENGTH
        unit = where(usable, 1.0 / factor, 0.0)
        store(inverse, 0, where(usable, factor, 0.0))

        columns, lane = panels.codes[first // HALF], first % HALF
        stride = 2 * chunk.itemsize if len(upcoming) else 0
        a, b = row_to_fetch(chunk, upcoming, 0), row_to_fetch(chunk, upcoming, 1)
        upcoming = upcoming[min(2, len(upcoming)) :]
        square = full(8, np.int32(0))
        for pair in range(0, pairs, 8):
            prefetch(a, pair * stride)
            prefetch(b, pair * stride)
            turned = transposed(
                _round(rows[0], pair, pairs, inverse[0]),
                _round(rows[1], pair, pairs, inverse[1]),
                _round(rows[2], pair, pairs, inverse[2]),
                _round(rows[3], pair, pairs, inverse[3]),
                _round(rows[4], pair, pairs, inverse[4]),
                _round(rows[5], pair, pairs, inverse[5]),
                _round(rows[6], pair, pairs, inverse[6]),
                _round(rows[7], pair, pairs, inverse[7]),
            )
            for i, column in enumerate(turned):
                store(columns[pair + i], lane, column)
                square += multiply_pairs(column, column)
        for pair in range(pairs, len(columns)):  # these came from values that other pairs hold
            extra = load(columns[pair], lane, 8)
            square -= multiply_pairs(extra, extra)
            store(columns[pair], lane, full(8, np.int32(0)))

        squares = where(usable, convert(square, np.float32) * unit * unit, 0.0)
        error = fma(sqrt(squares), 2 * _rho(table), floor)
        store(panels.steps, first, unit)
        store(panels.squares, first, squares)
        store(panels.error, first, where(usable, error, UNBOUNDED))
    return upcoming


@inline
def _score_some(
    table: Table,
    panels: Panels,
    first: int,
    picks: np.ndarray,
    codes: Any,
    out: np.ndarray,
    chunk: Chunk,
    fetch: np.ndarray,
) -> None:
    """Score the first few `picks`, whose rows of codes are the tuple `codes`.

    The loop also walks along up to four rows in `fetch`, at about the pace that memory delivers.
    """
    pairs, stride = table.codes.shape[1], 4 * chunk.itemsize if len(fetch) else 0
    for half in range(0, PANEL, HALF):
        one = row_to_fetch(chunk, fetch, 2 * half // HALF)
        other = row_to_fetch(chunk, fetch, 2 * half // HALF + 1)
        columns, at = panels.codes[(first + half) // HALF], 0
        sums = repeated(full(HALF, np.int32(0)), codes)
        for i in range(pairs >> 1):
            pair = 2 * i
            prefetch(one, at)
            prefetch(other, at)
            at += stride
            sums = add_pair_products(sums, load(columns, pair * HALF, HALF), codes, pair)
            sums = add_pair_products(sums, load(columns, (pair + 1) * HALF, HALF), codes, pair + 1)
        if pairs & 1:
            sums = add_pair_products(sums, load(columns[pairs - 1], 0, HALF), codes, pairs - 1)

        steps = load(panels.steps, first + half, HALF)
        squares = load(panels.squares, first + half, HALF) * (1 - ARITHMETIC)
        for w, products in enumerate(sums):
            j = picks[w]
            dots = convert(products, np.float32)
            scores = view(fma(dots, steps * table.steps[j], squares + table.squares[j]), np.int32)
            store(out[w], half, view(maximum(scores, 0), np.float32))


@inline
def _codes(table: Table) -> np.ndarray:
    return table.codes


score = scorer(_codes, _score_some, walked=4)


@inline
def errors(table: Table, panels: Panels, first: int) -> Any:
    """What is known of the scores of the panel at `first`."""
    arithmetic = load(panels.squares, first, PANEL) * (2 * ARITHMETIC)
    return arithmetic, load(panels.error, first, PANEL), np.float32(_rho(table) + SLACK)


@inline
def doubt(table: Table, panels: Panels, first: int) -> Any:
    """How far above a row's best score its nearest centroid's can be.

    The row's own length drops out of a comparison, which leaves `|c|**2 - 2 x.c`. Where centroids
    are short beside the rows, as on data with little structure, that errs far less than a distance.
    """
    rho, squares = np.float32(_rho(table) * (1 + SLACK)), load(panels.squares, first, PANEL)
    row, centroid = sqrt(squares), np.float32(np.sqrt(table.longest[0]))
    row_error = load(panels.error, first, PANEL) - row * _rho(table)
    centroid_error = rho * centroid + np.float32(table.floor)
    products = row_error * (centroid + centroid_error) + row * centroid_error
    rounding = products * 2.0 + (centroid + centroid + centroid_error) * centroid_error
    return (rounding + (squares + table.longest[0]) * ARITHMETIC) * 2.0
