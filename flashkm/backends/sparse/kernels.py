"""Distances from sparse rows to dense centroids, at a cost that follows the non-zeros.

An *estimate* is `|x|**2 + |c|**2 - 2 x.c` in float64. With u = 2**-53 and S = `|x|**2 + |c|**2`,
the squares err by (d/8 + 4) u S, the product by (d + 1) u S, the two additions by 3 u S, and the
contract's own distance, which is at most 2 S, by (d/4 + 12) u S. `_error` is over twice their sum.

`_exact` is the contract's distance. Columns where both vectors are zero add nothing to a lane, so
it visits only the *octets*, the runs of eight columns, in which one of them is not.

The kernels share a file because Numba recompiles a kernel only when its own file changes.
"""

from typing import NamedTuple

import numpy as np

from flashkm.backends.cpu.greedy import Pairs
from flashkm.backends.cpu.jit import inline, kernel, step
from flashkm.backends.cpu.machine import fetch_add
from flashkm.backends.cpu.means import Format, add_one
from flashkm.backends.cpu.simd import (
    bits,
    full,
    lane_numbers,
    load,
    load_where,
    store,
    total,
    where,
)
from flashkm.backends.cpu.spans import spans

_CANCELLED = 2.0**-8  # of S: an estimate below this has lost too many digits to be reported
_UNDERFLOW = 2.0**-1040
_STRIP = 64  # columns transposed at a time


class Chunk(NamedTuple):
    singles: np.ndarray  # the stored values, if they are float32
    doubles: np.ndarray  # or if they are float64
    columns: np.ndarray  # int32, ascending within a row
    starts: np.ndarray  # (rows + 1,) int64, positions in those three
    rows: int
    dim: int
    weights: np.ndarray  # empty if all are 1
    norms: np.ndarray  # what each row is divided by; empty unless the metric is cosine


class Centroids(NamedTuple):
    values: np.ndarray  # (K, d) float64
    squares: np.ndarray  # (K,) float64, the distance to the origin
    octets: np.ndarray  # (K, ceil(d / 8) + 1) int32: those that are not zero, then a larger number
    by_column: np.ndarray  # (d, K padded) float64; empty if the rows are too few to repay it


class Postings(NamedTuple):
    """A few sparse rows, also stored column by column."""

    chunk: Chunk
    squares: np.ndarray
    starts: np.ndarray  # (d + 1,) int64
    rows: np.ndarray  # int32
    values: np.ndarray  # float64


@inline
def _value(chunk: Chunk, row: int, at: int) -> float:
    value = np.float64(chunk.singles[at]) if len(chunk.singles) else chunk.doubles[at]
    return value / chunk.norms[row] if len(chunk.norms) else value


@inline
def _error(dim: int, squares: float) -> float:
    return (dim + 16) * 2.0**-51 * squares + _UNDERFLOW


@inline
def _octet(values: np.ndarray, j: int, octet: int) -> np.ndarray:
    dim, first = values.shape[1], 8 * octet
    if first + 8 <= dim:
        return load(values, j * dim + first, 8)
    return load_where(values, j * dim + first, lane_numbers(8) < dim - first)


@step
def _square(chunk: Chunk, row: int) -> float:
    square = 0.0
    for at in range(chunk.starts[row], chunk.starts[row + 1]):
        square += _value(chunk, row, at) ** 2
    return square


@step
def _exact(chunk: Chunk, row: int, centroids: Centroids, j: int) -> float:
    at, end = chunk.starts[row], chunk.starts[row + 1]
    if at == end:
        return centroids.squares[j]
    octets, last = centroids.octets[j], centroids.octets.shape[1] - 1
    lanes, visited = full(8, 0.0), 0
    while at < end or octets[visited] < last:
        octet = np.int64(octets[visited])
        if at < end:
            octet = min(octet, chunk.columns[at] >> 3)
        visited += octets[visited] == octet
        difference = _octet(centroids.values, j, octet)
        while at < end and chunk.columns[at] >> 3 == octet:
            lane = np.int64(chunk.columns[at] & 7)
            here = (lane_numbers(8) <= lane) & (lane_numbers(8) > lane - 1)
            difference = where(here, difference - _value(chunk, row, at), difference)
            at += 1
        lanes += difference * difference
    return total(lanes)


@inline
def _dot(chunk: Chunk, row: int, centroid: np.ndarray) -> float:
    dot = 0.0
    for at in range(chunk.starts[row], chunk.starts[row + 1]):
        dot += _value(chunk, row, at) * centroid[chunk.columns[at]]
    return dot


@step
def _estimate_all(chunk: Chunk, row: int, centroids: Centroids, out: np.ndarray) -> float:
    """Write the row's estimates to `out`, and return its square. Both ways give the same bytes."""
    clusters, width = len(centroids.values), centroids.by_column.shape[1]
    if width:
        for j in range(0, width, 8):
            store(out, j, full(8, 0.0))
        for at in range(chunk.starts[row], chunk.starts[row + 1]):
            value, first = _value(chunk, row, at), chunk.columns[at] * width
            for j in range(0, width, 8):
                store(out, j, load(out, j, 8) + load(centroids.by_column, first + j, 8) * value)
    else:
        for j in range(clusters):
            out[j] = _dot(chunk, row, centroids.values[j])
    square = _square(chunk, row)
    for j in range(clusters):
        out[j] = square + centroids.squares[j] - 2 * out[j]
    return square


@inline
def _reported(
    chunk: Chunk, row: int, centroids: Centroids, j: int, square: float, estimate: float
) -> float:
    """A distance that is right to about twelve digits, and is zero only if the contract's is."""
    if estimate > _CANCELLED * (square + centroids.squares[j]) + _UNDERFLOW * 2.0**60:
        return estimate
    return _exact(chunk, row, centroids, j)


@step
def _nearest(
    chunk: Chunk, row: int, centroids: Centroids, square: float, estimates: np.ndarray
) -> tuple[int, bool]:
    """The nearest centroid, or -1 if no distance is finite; and whether it took a recheck."""
    error, best, second = _error(chunk.dim, square), np.inf, np.inf
    reach, label = np.inf, -1
    for j in range(len(centroids.values)):
        own = _error(chunk.dim, centroids.squares[j])
        reach, least = min(reach, estimates[j] + own + 2 * error), estimates[j] - own
        if least < second:
            best, second, label = (least, best, j) if least < best else (best, least, label)
    if label < 0 or second > reach:
        return label, False
    best = np.inf
    for j in range(len(centroids.values)):
        if estimates[j] - _error(chunk.dim, centroids.squares[j]) <= reach:
            found = _exact(chunk, row, centroids, j)
            if found < best:
                best, label = found, j
    return label, True


@kernel
def describe(centroids: Centroids, start: int, stop: int) -> None:
    """Fill in the squares and octets of a range of centroids."""
    (centroids,) = spans(centroids)
    last = centroids.octets.shape[1] - 1
    for j in range(start, stop):
        lanes, octets, count = full(8, 0.0), centroids.octets[j], 0
        for octet in range(last):
            values = _octet(centroids.values, j, octet)
            lanes += values * values
            octets[count] = octet
            count += bits((values < 0.0) | (values > 0.0)) != 0
        centroids.squares[j], octets[count] = total(lanes), last


@kernel
def transpose(centroids: Centroids, start: int, stop: int) -> None:
    """Fill in a range of `by_column`."""
    (centroids,) = spans(centroids)
    for first in range(start, stop, _STRIP):
        for j in range(len(centroids.values)):
            for f in range(first, min(first + _STRIP, stop)):
                centroids.by_column[f, j] = centroids.values[j, f]


@kernel
def neighbours(
    chunk: Chunk,
    centroids: Centroids,
    labels: np.ndarray,
    distances: np.ndarray,
    estimates: np.ndarray,
    start: int,
    stop: int,
) -> int:
    """Fill each row of `labels` with its nearest centroids, and `distances` unless it is empty.

    Where no distance is finite the label is -1. Returns how many labels took a recheck.
    """
    chunk, centroids, estimates = spans(chunk, centroids, estimates)
    rechecked = 0
    for row in range(start, stop):
        square = _estimate_all(chunk, row, centroids, estimates)
        for rank in range(labels.shape[1]):
            j, undecided = _nearest(chunk, row, centroids, square, estimates)
            labels[row, rank] = j
            rechecked += undecided
            if len(distances):
                distances[row, rank] = (
                    np.inf if j < 0 else _reported(chunk, row, centroids, j, square, estimates[j])
                )
            estimates[max(j, 0)] = np.inf
    return rechecked


@kernel
def own_distances(
    chunk: Chunk, centroids: Centroids, labels: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """Each row's distance to its centroid, or to centroid 0 if `labels` is empty.

    The distance to the origin is the contract's, since cosine divides the row by its root.
    """
    chunk, centroids = spans(chunk, centroids)
    for row in range(start, stop):
        j = np.int64(labels[row] if len(labels) else 0)
        if centroids.squares[j]:
            square = _square(chunk, row)
            estimate = square + centroids.squares[j] - 2 * _dot(chunk, row, centroids.values[j])
            out[row] = _reported(chunk, row, centroids, j, square, estimate)
        else:
            out[row] = _exact(chunk, row, centroids, j)


@kernel
def all_distances(
    chunk: Chunk,
    centroids: Centroids,
    out: np.ndarray,
    estimates: np.ndarray,
    start: int,
    stop: int,
) -> None:
    chunk, centroids, estimates = spans(chunk, centroids, estimates)
    for row in range(start, stop):
        square = _estimate_all(chunk, row, centroids, estimates)
        for j in range(len(centroids.values)):
            out[row, j] = np.sqrt(_reported(chunk, row, centroids, j, square, estimates[j]))


@kernel
def move_rows(
    chunk: Chunk,
    moves: np.ndarray,
    digits: np.ndarray,
    values: Format,
    mass: Format,
    first: int,
    last: int,
) -> None:
    """Apply each (row, old label or -1, new label) to the clusters from `first` to `last`."""
    chunk, moves, digits = spans(chunk, moves, digits)
    for m in range(len(moves)):
        row = np.int64(moves[m, 0])
        for side in range(1, 3):
            if first <= moves[m, side] < last:
                sums = digits[moves[m, side]]
                weight = (2 * side - 3) * (chunk.weights[row] if len(chunk.weights) else 1.0)
                for at in range(chunk.starts[row], chunk.starts[row + 1]):
                    product = _value(chunk, row, at) * weight
                    add_one(product, values, sums, np.int64(chunk.columns[at]), chunk.dim)
                add_one(weight, mass, sums, values[0] * chunk.dim, 1)


@step
def _between(a: Chunk, i: int, b: Chunk, j: int) -> float:
    """The distance between two sparse rows, from their differences."""
    at, other, found = a.starts[i], b.starts[j], 0.0
    while at < a.starts[i + 1] or other < b.starts[j + 1]:
        f = a.columns[at] if at < a.starts[i + 1] else a.dim
        g = b.columns[other] if other < b.starts[j + 1] else a.dim
        difference = _value(a, i, at) if f <= g else 0.0
        difference -= _value(b, j, other) if g <= f else 0.0
        found += difference * difference
        at, other = at + (f <= g), other + (g <= f)
    return found


@kernel
def find_closer(
    chunk: Chunk,
    offset: int,
    proposals: Postings,
    nearest: np.ndarray,
    pairs: Pairs,
    dots: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """List each row with the proposals that are closer than its `nearest`, beyond rounding."""
    chunk, proposals, dots = spans(chunk, proposals, dots)
    for row in range(start, stop):
        for q in range(len(dots)):
            dots[q] = 0
        for at in range(chunk.starts[row], chunk.starts[row + 1]):
            value, f = _value(chunk, row, at), chunk.columns[at]
            for entry in range(proposals.starts[f], proposals.starts[f + 1]):
                dots[proposals.rows[entry]] += value * proposals.values[entry]
        square, held = _square(chunk, row), nearest[offset + row]
        for q in range(len(dots)):
            squares = square + proposals.squares[q]
            found, error = squares - 2 * dots[q], _error(chunk.dim, squares)
            if found < _CANCELLED * squares + _UNDERFLOW and found - error < held:
                found, error = _between(chunk, row, proposals.chunk, q), 0.0
            if found + error < held:
                at = fetch_add(pairs.listed, 0, 1)
                if at < len(pairs.rows):
                    pairs.rows[at], pairs.proposals[at] = offset + row, q
                    pairs.distances[at] = found
