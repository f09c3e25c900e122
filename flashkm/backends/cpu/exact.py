"""The float64 distance that decides, in the contract's order of summation."""

from typing import Any

import numpy as np

from flashkm.backends.cpu.jit import inline, kernel
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.simd import full, lane_numbers, load, load_where, total
from flashkm.backends.cpu.spans import spans


@inline
def add_squares(lanes: Any, a: Any, b: Any) -> Any:
    difference = a - b
    return lanes + difference * difference


@inline
def last_values(others: np.ndarray, index: int) -> Any:
    """Those past the last multiple of eight, then zeros."""
    dim = others.shape[1]
    return load_where(others[index], dim & -8, lane_numbers(8) < dim & 7)


@inline
def distance(row: np.ndarray, others: np.ndarray, index: int) -> float:
    """From a row as `read_row` leaves it to `others[index]`."""
    dim, lanes = others.shape[1], full(8, 0.0)
    for f in range(0, dim & -8, 8):
        lanes = add_squares(lanes, load(row, f, 8), load(others, index * dim + f, 8))
    if dim & 7:
        lanes = add_squares(lanes, load(row, dim & -8, 8), last_values(others, index))
    return total(lanes)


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
