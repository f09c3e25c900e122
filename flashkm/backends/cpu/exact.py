"""The float64 distance that decides, in the contract's order of summation."""

from typing import Any

import numpy as np

from flashkm.backends.cpu.jit import inline, kernel
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.simd import full, lane_numbers, load, load_where, total
from flashkm.backends.cpu.spans import spans


@inline
def _add_squares(lanes: Any, a: Any, b: Any) -> Any:
    difference = a - b
    return lanes + difference * difference


@inline
def _last_values(others: np.ndarray, index: int) -> Any:
    """Those past the last multiple of eight, then zeros."""
    dim = others.shape[1]
    return load_where(others[index], dim & -8, lane_numbers(8) < dim & 7)


@inline
def distance(row: np.ndarray, others: np.ndarray, index: int) -> float:
    """From a row as `read_row` leaves it to `others[index]`."""
    dim, lanes = others.shape[1], full(8, 0.0)
    for f in range(0, dim & -8, 8):
        lanes = _add_squares(lanes, load(row, f, 8), load(others, index * dim + f, 8))
    if dim & 7:
        lanes = _add_squares(lanes, load(row, dim & -8, 8), _last_values(others, index))
    return total(lanes)


@inline
def _add_to_four(sums: Any, rows: np.ndarray, f: int, other: Any) -> Any:
    return (
        _add_squares(sums[0], load(rows[0], f, 8), other),
        _add_squares(sums[1], load(rows[1], f, 8), other),
        _add_squares(sums[2], load(rows[2], f, 8), other),
        _add_squares(sums[3], load(rows[3], f, 8), other),
    )


@inline
def _four_distances(rows: np.ndarray, others: np.ndarray, index: int) -> Any:
    """As `distance` for four rows. One alone waits for each of its additions."""
    dim, zero = others.shape[1], full(8, 0.0)
    sums = zero, zero, zero, zero
    for f in range(0, dim & -8, 8):
        sums = _add_to_four(sums, rows, f, load(others[index], f, 8))
    if dim & 7:
        sums = _add_to_four(sums, rows, dim & -8, _last_values(others, index))
    return total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])


@kernel
def own_distances(
    chunk: Chunk,
    centroids: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
    row: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Each row's distance to its centroid, or to centroid 0 if `labels` is empty."""
    chunk, centroids, labels, out, row = spans(chunk, centroids, labels, out, row)
    for i in range(start, stop):
        read_row(chunk, i, row)
        out[i] = distance(row, centroids, labels[i] if len(labels) else 0)


@kernel
def all_distances(
    chunk: Chunk, centroids: np.ndarray, out: np.ndarray, rows: np.ndarray, start: int, stop: int
) -> None:
    """The root of every distance. The four `rows` share each centroid's trip to the cache."""
    chunk, centroids, out, rows = spans(chunk, centroids, out, rows)
    for first in range(start, stop, 4):
        for r in range(4):
            read_row(chunk, min(first + r, stop - 1), rows[r])
        a, b, c, d = (
            first,
            min(first + 1, stop - 1),
            min(first + 2, stop - 1),
            min(first + 3, stop - 1),
        )
        for j in range(len(centroids)):
            squares = _four_distances(rows, centroids, j)
            out[a, j], out[b, j] = np.sqrt(squares[0]), np.sqrt(squares[1])
            out[c, j], out[d, j] = np.sqrt(squares[2]), np.sqrt(squares[3])
