"""The int8 screen. It runs at twice the rate of int16, and only rules centroids out.

It rounds the int16 codes again, and measures how far that moved each vector. If `x` moved by `e`
and `c` by `f`, their dot product changed by at most `e |c| + (|x| + e) f`. That is no more than the
product of their *slacks*, `sqrt(e**2 / t + t (|x| + e)**2)` for any `t`, and is taken off the
score. So a coarse score bounds a distance from below as any score does, but not from above.

AVX2 adds the products in int16: one sum for the low two bytes of the words, one for the high two.
So a vector is scaled until, in each block of 32 words, neither set of 64 bytes is longer than 181,
and 181**2 fits. A sum may wrap on the way, as the rows' offset is added and cancelled.
"""

from typing import Any

import numpy as np

from flashkm.backends.cpu.blocking import row_to_fetch, scorer
from flashkm.backends.cpu.jit import inline, step
from flashkm.backends.cpu.machine import (
    add_quad_products,
    add_quad_totals,
    add_quads,
    multiply_high,
    multiply_pairs,
    prefetch,
    repeated,
    spread_words,
)
from flashkm.backends.cpu.narrow import ARITHMETIC, ROUNDER
from flashkm.backends.cpu.rows import Chunk
from flashkm.backends.cpu.screen import BLOCK, HALF, PANEL, Panels, Table
from flashkm.backends.cpu.simd import convert, fma, full, load, maximum, sqrt, store, view

_SHORTS = 2 * HALF  # int16 lanes
_LENGTH = 177.0  # before rounding adds half a unit to each of 64 values
_TYPICAL = 0.018  # `t`: the slack is tightest for a vector that moves by this share of its length
_SAFETY = 1.002  # on each slack, for all the float32 rounding of terms of the size of |x| |c|
_UNSIGNED = np.int32(-0x7F7F7F80)  # 128 in each byte: the rows' bytes are unsigned


@inline
def _pairs(columns: np.ndarray, pair: int) -> Any:
    return view(load(columns, pair * HALF, HALF), np.int16)


@inline
def _larger_half(pairs: Any) -> Any:
    words = view(pairs, np.int32)
    return maximum(words & 0xFFFF, words >> 16)


@inline
def _multipliers(columns: np.ndarray, quads: int) -> Any:
    """For HALF vectors, what takes int16 codes to int8, in units of 2**-16."""
    zero = full(_SHORTS, np.int16(0))
    longest = largest = zero  # squares, each short by less than its unit of 2**16
    for first in range(0, quads, BLOCK):
        block = zero
        for quad in range(first, min(first + BLOCK, quads)):
            a, b = _pairs(columns, 2 * quad), _pairs(columns, 2 * quad + 1)
            both = multiply_high(a, a) + multiply_high(b, b)
            block += both
            largest = maximum(both, largest)
        longest = maximum(block, longest)
    # `add_quads` saturates unless two neighbours' magnitudes add up to 128 at most. They do, once
    # rounded, if together they are half of _LENGTH long.
    size = maximum(_larger_half(longest) + 2 * BLOCK, (_larger_half(largest) + 2) * 4)
    return view(256 * _LENGTH / sqrt(convert(size, np.float32)) - 0.5 + ROUNDER, np.int32) & 0xFFFF


@inline
def _round(pairs: Any, multipliers: Any) -> Any:
    """The nearest bytes, and the summed squares of what is left over, in units of 2**-8."""
    low = pairs * multipliers
    left = view(multiply_high(low, full(_SHORTS, np.int16(256))), np.int32)
    return multiply_high(pairs, multipliers) + (low >> 15), multiply_pairs(left, left)


@step
def pack(panels: Panels, first: int, count: int) -> None:
    """Round `count` rows that `narrow.pack` left at `first`: HALF of them, or a panel."""
    coarse = panels.coarse
    quads = coarse.codes.shape[1]
    for half in range(0, count, HALF):
        columns = panels.codes[(first + half) // HALF]
        multiplier = _multipliers(columns, quads)
        twice, square = view(multiplier * 0x10001, np.int16), full(HALF, np.int32(0))
        for quad in range(quads):
            a, a_left = _round(_pairs(columns, 2 * quad), twice)
            b, b_left = _round(_pairs(columns, 2 * quad + 1), twice)
            square += a_left + b_left
            words = view((a & 0xFF) | (b << 8), np.int32)
            store(coarse.codes[half // HALF], quad * HALF, words ^ _UNSIGNED)

        unit = load(panels.steps, first + half, HALF) * 2.0**16 / convert(multiplier, np.float32)
        # A quad's four leftovers were each cut by less than their unit.
        moved = (sqrt(convert(square, np.float32)) + 2 * np.sqrt(quads)) * 2.0**-8 * unit
        length = sqrt(load(panels.squares, first + half, HALF)) + moved
        slack = sqrt(moved * moved / _TYPICAL + length * length * _TYPICAL)
        store(coarse.steps, half, unit)
        store(coarse.slack, half, slack * _SAFETY)


@step
def keep_centroids(table: Table, panels: Panels, first: int, count: int) -> None:
    """Make the first `count` of HALF packed vectors the table's centroids from `first`.

    A centroid's bytes are signed. A word for each block follows, which cancels the rows' offset.
    """
    pack(panels, np.int64(0), np.int64(HALF))
    columns, out = panels.coarse.codes[0], table.coarse
    quads = len(columns)
    for r in range(count):
        codes = out.codes[first + r]
        for quad in range(quads):
            codes[quad] = columns[quad, r] ^ _UNSIGNED
        out.steps[first + r] = -2 * panels.coarse.steps[r]
        out.slack[first + r] = -2 * panels.coarse.slack[r]
    for block in range(0, quads, BLOCK):
        offsets = full(HALF, np.int32(0))
        for quad in range(block, min(block + BLOCK, quads)):
            negated = 0 - view(load(columns, quad * HALF, HALF) ^ _UNSIGNED, np.int8)
            offsets = add_quads(offsets, full(HALF, _UNSIGNED), view(negated, np.int32))
        store(columns, block * HALF, offsets)
        for r in range(count):
            out.codes[first + r, quads + block // BLOCK] = columns[block, r]


@inline
def _scores(table: Table, j: int, terms: Any, products: Any) -> Any:
    squares, steps, slack = terms
    rest = fma(slack, table.coarse.slack[j], squares + table.squares[j])
    return fma(convert(products, np.float32), steps * table.coarse.steps[j], rest)


@inline
def _finish_two(
    table: Table, picks: np.ndarray, terms: Any, totals: Any, w: int, out: np.ndarray, half: int
) -> None:
    one = _scores(table, picks[w], terms, totals[w % len(totals)])
    other = _scores(table, picks[w + 1], terms, totals[(w + 1) % len(totals)])
    store(out[w], half, one)
    store(out[w + 1], half, other)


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
    """As `narrow._score_some`, but up to two rows are fetched, and a score can be negative."""
    rows, zero = panels.coarse, full(HALF, np.int32(0))
    quads, stride = rows.codes.shape[1], 8 * chunk.itemsize if len(fetch) else 0
    for half in range(0, PANEL, HALF):
        upcoming, at = row_to_fetch(chunk, fetch, half // HALF), 0
        columns, quad, block = rows.codes[half // HALF], 0, quads
        totals = repeated(zero, codes)
        while True:
            sums, stop = spread_words(totals, zero, codes, block), min(quad + BLOCK, quads)
            while True:
                prefetch(upcoming, at)
                at += stride
                sums = add_quad_products(sums, load(columns, quad * HALF, HALF), codes, quad)
                quad += 1
                sums = add_quad_products(sums, load(columns, quad * HALF, HALF), codes, quad)
                quad += 1
                if quad >= stop:
                    break
            totals = add_quad_totals(totals, sums)
            block += 1
            if quad == quads:
                break

        squares = load(panels.squares, first + half, HALF) * (1 - 2 * ARITHMETIC)
        terms = squares, load(rows.steps, half, HALF), load(rows.slack, half, HALF)
        _finish_two(table, picks, terms, totals, np.int64(0), out, half)
        if len(totals) > 2:  # as a loop, this would be left rolled, with the totals in memory
            _finish_two(table, picks, terms, totals, np.int64(2), out, half)
            _finish_two(table, picks, terms, totals, np.int64(4), out, half)


@inline
def _codes(table: Table) -> np.ndarray:
    return table.coarse.codes


score = scorer(_codes, _score_some, walked=2)
