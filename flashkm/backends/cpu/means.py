"""Move rows between the clusters' fixed-point sums, and turn the sums into centroids."""

import numpy as np

from flashkm.backends.contract import Summary
from flashkm.backends.cpu.exact import distance
from flashkm.backends.cpu.jit import inline, kernel, step
from flashkm.backends.cpu.rows import Chunk, prefetch_row, read_row
from flashkm.backends.cpu.simd import bits, load, store, view
from flashkm.backends.cpu.spans import spans
from flashkm.backends.fixed import FixedPoint

# Adding this rounds a float64 below 2**51 to an integer, which then stands in the low bits.
_ROUNDER = 1.5 * 2.0**52
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
_MASS, _SHIFT, _TO_OLD, _TO_PIVOT = map(int, Summary)

Format = tuple[int, float, float]  # limbs, 2**-exponent, 2**bits


def format_of(fixed: FixedPoint) -> Format:
    return fixed.limbs, 2.0**-fixed.exponent, 2.0**fixed.bits


@inline
def add_one(value: float, form: Format, digits: np.ndarray, at: int, stride: int) -> None:
    limbs, scale, base = form
    rest = value * scale
    for limb in range(limbs):
        rounded = rest + _ROUNDER
        digits[at + limb * stride] += view(rounded, np.int64) - _ROUNDER_BITS
        rest = (rest - (rounded - _ROUNDER)) * base


@inline
def _add_row(row: np.ndarray, dim: int, weight: float, form: Format, digits: np.ndarray) -> None:
    """Rounding to even is symmetric, so a negative weight takes out exactly what was put in."""
    limbs, scale, base = form
    whole = dim & -8
    for f in range(0, whole, 8):
        rest, at = load(row, f, 8) * weight * scale, f
        while True:
            rounded = rest + _ROUNDER
            store(digits, at, load(digits, at, 8) + (view(rounded, np.int64) - _ROUNDER_BITS))
            taken, at = rounded - _ROUNDER, at + dim
            # The first limb holds most float32 values whole.
            if at >= limbs * dim or not bits(rest != taken):
                break
            rest = (rest - taken) * base
    for f in range(whole, dim):
        add_one(row[f] * weight, form, digits, f, dim)


@kernel
def move_rows(
    chunk: Chunk,
    moves: np.ndarray,
    digits: np.ndarray,
    values: Format,
    mass: Format,
    row: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Apply each (row, old label or -1, new label) to the clusters from `first` to `last`.

    A thread owns those clusters, so it needs no atomics.
    """
    chunk, moves, digits, row = spans(chunk, moves, digits, row)
    for m in range(len(moves)):
        ahead = min(m + 4, len(moves) - 1)
        if (first <= moves[ahead, 1] < last) or (first <= moves[ahead, 2] < last):
            prefetch_row(chunk, np.int64(moves[ahead, 0]))
        i, is_read = np.int64(moves[m, 0]), False
        for side in range(1, 3):
            cluster = moves[m, side]
            if first <= cluster < last:
                if not is_read:
                    read_row(chunk, i, row)
                    is_read = True
                weight = (2 * side - 3) * (chunk.weights[i] if len(chunk.weights) else 1.0)
                _add_row(row, chunk.dim, weight, values, digits[cluster])
                add_one(weight, mass, digits[cluster], values[0] * chunk.dim, np.int64(1))


@inline
def _to_float(digit: int) -> float:
    """As a plain conversion rounds it, but in a form that AVX2 can do four at a time."""
    high, low = np.int32(digit >> 32), view((digit & 0xFFFFFFFF) + _ROUNDER_BITS, np.float64)
    return np.float64(high) * 2.0**32 + (low - _ROUNDER)


@step
def _decode(digits: np.ndarray, first: int, count: int, form: Format, out: np.ndarray) -> None:
    limbs, scale, base = form
    for f in range(count):
        out[f] = 0.0
    for limb in range(limbs - 1, -1, -1):
        line = digits[first + limb * count :]
        for f in range(count):
            out[f] = _to_float(line[f]) + out[f] * (1 / base)
    for f in range(count):
        out[f] *= 1 / scale


@kernel
def update(
    digits: np.ndarray,
    values: Format,
    mass: Format,
    old: np.ndarray,
    new: np.ndarray,
    pivot_and_origin: np.ndarray,
    single: bool,
    cosine: bool,
    summary: np.ndarray,
    mean: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """`Backend.update` for a range of clusters. `summary` and `mean` come zeroed."""
    digits, old, new, summary, mean = spans(digits, old, new, summary, mean)
    pivot, origin = spans(pivot_and_origin[:1], pivot_and_origin[1:])
    dim = old.shape[1]
    for j in range(start, stop):
        _decode(digits[j], values[0] * dim, np.int64(1), mass, mean)
        weight = norm = mean[0]
        if weight > 0:
            _decode(digits[j], np.int64(0), dim, values, mean)
            for f in range(dim):
                mean[f] /= weight
            summary[j, _MASS] = weight
            summary[j, _TO_OLD] = distance(mean, old, j)
            summary[j, _TO_PIVOT] = distance(mean, pivot, np.int64(0))
            norm = np.sqrt(distance(mean, origin, np.int64(0))) if cosine else 1.0
        if norm > 0:
            for f in range(dim):
                value = mean[f] / norm if cosine else mean[f]
                new[j, f] = mean[f] = np.float64(np.float32(value)) if single else value
            summary[j, _SHIFT] = distance(mean, old, j)
        else:
            for f in range(dim):
                new[j, f] = old[j, f]
