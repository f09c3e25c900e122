"""The root of every distance, four rows at a time: one alone would wait for each addition."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashkm.backends.cpu.exact import add_squares, distance, last_values
from flashkm.backends.cpu.jit import inline, kernel
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.simd import fma, full, lane_numbers, load, load_where, total
from flashkm.backends.cpu.spans import spans

ROWS = 4


def _for_four_rows(add: Callable[..., Any], lanes: int) -> Callable[..., Any]:
    @inline
    def add_four(sums: Any, rows: np.ndarray, f: int, other: Any) -> Any:
        return (
            add(sums[0], load(rows[0], f, lanes), other),
            add(sums[1], load(rows[1], f, lanes), other),
            add(sums[2], load(rows[2], f, lanes), other),
            add(sums[3], load(rows[3], f, lanes), other),
        )

    return add_four


@inline
def _add_fused(lanes: Any, a: Any, b: Any) -> Any:
    return fma(a - b, a - b, lanes)


_add_exactly, _add_quickly = _for_four_rows(add_squares, 8), _for_four_rows(_add_fused, 4)


@inline
def _keep(sums: Any, squares: np.ndarray, j: int) -> None:
    squares[0, j], squares[1, j] = total(sums[0]), total(sums[1])
    squares[2, j], squares[3, j] = total(sums[2]), total(sums[3])


@inline
def _measure(rows: np.ndarray, centroids: np.ndarray, squares: np.ndarray) -> None:
    """As `distance` does it."""
    dim, zero = centroids.shape[1], full(8, 0.0)
    for j in range(len(centroids)):
        sums = zero, zero, zero, zero
        for f in range(0, dim & -8, 8):
            sums = _add_exactly(sums, rows, f, load(centroids[j], f, 8))
        if dim & 7:
            sums = _add_exactly(sums, rows, dim & -8, last_values(centroids, j))
        _keep(sums, squares, j)


@inline
def _estimate(rows: np.ndarray, centroids: np.ndarray, squares: np.ndarray) -> None:
    """In another order and with fused multiply-adds, which is twice as fast."""
    dim, zero = centroids.shape[1], full(4, 0.0)
    whole, is_value = dim & -4, lane_numbers(4) < dim & 3
    for j in range(0, len(centroids), 2):
        k = min(j + 1, len(centroids) - 1)
        to_j = to_k = zero, zero, zero, zero
        for f in range(0, whole, 4):
            one, other = load(centroids[j], f, 4), load(centroids[k], f, 4)
            to_j, to_k = _add_quickly(to_j, rows, f, one), _add_quickly(to_k, rows, f, other)
        if whole < dim:
            to_j = _add_quickly(to_j, rows, whole, load_where(centroids[j], whole, is_value))
            to_k = _add_quickly(to_k, rows, whole, load_where(centroids[k], whole, is_value))
        _keep(to_j, squares, j)
        _keep(to_k, squares, k)


@inline
def _roundings(square: float, error: float) -> Any:
    root = np.sqrt(square)
    return np.float32(root * (1 - error)), np.float32(root * (1 + error))


@inline
def _round(row: np.ndarray, centroids: np.ndarray, squares: np.ndarray, out: np.ndarray) -> None:
    """Round a row's estimates to float32, and measure those that could round either way."""
    error, is_doubtful = (centroids.shape[1] + 32) * 2.0**-53, False
    for j in range(len(centroids)):
        low, high = _roundings(squares[j], error)
        out[j] = low
        is_doubtful |= low != high
    if not is_doubtful:
        return
    for j in range(len(centroids)):
        low, high = _roundings(squares[j], error)
        if low != high:
            out[j] = np.sqrt(distance(row, centroids, j))


@kernel
def all_distances(
    chunk: Chunk,
    centroids: np.ndarray,
    out: np.ndarray,
    rows: np.ndarray,
    squares: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """`rows` is (ROWS, d padded) float64 scratch, and `squares` is (ROWS, K)."""
    is_single = out.itemsize == 4
    chunk, centroids, out, rows, squares = spans(chunk, centroids, out, rows, squares)
    for first in range(start, stop, ROWS):
        for r in range(ROWS):
            read_row(chunk, min(first + r, stop - 1), rows[r])
        if is_single:
            _estimate(rows, centroids, squares)
        else:
            _measure(rows, centroids, squares)
        for r in range(min(ROWS, stop - first)):
            if is_single:
                _round(rows[r], centroids, squares[r], out[first + r])
            else:
                for j in range(len(centroids)):
                    out[first + r, j] = np.sqrt(squares[r, j])
