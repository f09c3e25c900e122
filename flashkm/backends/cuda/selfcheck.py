"""Small problems with known answers, which a kernel must solve before it is trusted.

The numbers are small integers, so NumPy's float64 distances are exact, ties included. A check
returns what the backend got wrong, if anything.
"""

from typing import TYPE_CHECKING

import numpy as np

from flashkm.backends.contract import Backend, Frame, PointBounds, Sums, Tally, TileBounds
from flashkm.backends.cuda import passes
from flashkm.backends.fixed import FixedPoint

if TYPE_CHECKING:
    from flashkm.backends.cuda.backend import CudaBackend

DEVICE_BYTES = 110_000  # the most that a check holds
PIECE_BYTES = 4096  # and the most that it pins
_ROWS, _CLUSTERS, _DIM = 100, 70, 35  # every warp has work, and every edge is ragged
_IDLE = 50  # a centroid with no rows, and so with a margin, until it moves onto one
_TIED_ROWS = 8  # at most this many lie at the copied centroids


def assignment(backend: Backend, tiles: bool) -> str | None:
    random = np.random.default_rng(0)
    centroids = random.integers(-60, 60, (_CLUSTERS, _DIM)).astype(np.float64)
    centroids[[40, 69]] = centroids[1]  # a tie of three goes through every stage
    centroids[66] = centroids[2]
    noise = random.integers(-9, 9, (_ROWS, _DIM))
    owners = np.resize(np.delete(np.arange(_CLUSTERS), _IDLE), _ROWS)
    rows = (centroids[owners] + noise).astype(np.int8)
    frame = Frame(np.full(_DIM, 0.3), 61.0 * _DIM**0.5)

    chunk = backend.load(rows, None, cosine=False)
    labels, tally = backend.upload(owners.astype(np.int32)), backend.zeros((len(Tally),), np.int64)
    own, other = (backend.zeros((_ROWS,), np.float32) for _ in range(2))
    bounds: PointBounds | TileBounds = PointBounds(own, other)
    sums = None
    if tiles:
        order, margins = backend.zeros((_ROWS,), "i4"), backend.zeros((1, _CLUSTERS), "u2")
        bounds = TileBounds(backend.tile_rows, order, own, margins)
        backend.form_tiles(labels, bounds)
    else:
        whole = FixedPoint(limbs=1, bits=40, exponent=0)
        sums = Sums(backend.zeros((_CLUSTERS, _DIM + 1), np.int64), whole, whole)
    table = backend.prepare(backend.upload(centroids), frame)

    for step in range(2 if tiles else 1):
        if step:
            centroids[_IDLE] = rows[5]
            table = backend.prepare(backend.upload(centroids), frame, table)
        backend.clear(tally)
        backend.assign(chunk, table, labels, tally, fresh=not tiles, bounds=bounds, sums=sums)
        expected = _distances(rows, centroids).argmin(1)
        if wrong := np.count_nonzero(backend.download(labels) != expected):
            return f"{wrong} of {_ROWS} labels are wrong"
        if backend.download(tally)[Tally.RECHECKED] > _TIED_ROWS:
            return "it cannot decide clear cases"

    if sums and not np.array_equal(backend.download(sums.digits), _totals(rows, expected)):
        return "its sums are wrong"
    return None


def sorted_sums(backend: "CudaBackend") -> str | None:
    """Two runs of rows, each with several labels, and digits in three limbs."""
    random, clusters, dim = np.random.default_rng(0), 5, 3
    digits = random.integers(-100, 100, (_ROWS, 3, dim))
    rows, labels = 256.0 ** -np.arange(3) @ digits, random.integers(clusters, size=_ROWS)
    formats = FixedPoint(limbs=3, bits=8, exponent=0), FixedPoint(limbs=1, bits=8, exponent=0)
    sums = Sums(backend.zeros((clusters, 3 * dim + 1), np.int64), *formats)
    order, bins = backend.zeros((_ROWS,), np.int32), backend.zeros((clusters,), np.int32)
    labelled = backend.load(rows, None, cosine=False), backend.upload(labels.astype(np.int32))
    passes.add_sorted(backend.context, *labelled, sums, order, bins)
    right = np.array_equal(backend.download(sums.digits), _totals(digits, labels, clusters))
    return None if right else "its sums are wrong"


def neighbours(backend: Backend) -> str | None:
    """The coordinates are so few that many distances tie."""
    random, count, dim = np.random.default_rng(0), 3, 9
    rows = random.integers(-2, 3, (_ROWS, dim), np.int8)
    centroids = random.integers(-2, 3, (_CLUSTERS, dim)).astype(np.float64)
    table = backend.prepare(backend.upload(centroids), Frame(np.full(dim, 0.3), 3.0 * dim**0.5))
    labels, found = backend.neighbours(backend.load(rows, None, cosine=False), table, count)
    distances = _distances(rows, centroids)
    right = np.array_equal(labels, distances.argsort(1, kind="stable")[:, :count])
    right &= np.array_equal(found, np.sort(distances, 1)[:, :count])
    return None if right else "its neighbours are wrong"


def _distances(rows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return np.stack([((rows - centroid) ** 2).sum(1) for centroid in centroids], 1)


def _totals(digits: np.ndarray, labels: np.ndarray, clusters: int = _CLUSTERS) -> np.ndarray:
    lines = np.c_[digits.reshape(_ROWS, -1), np.ones(_ROWS, np.int64)]
    totals = np.zeros((clusters, lines.shape[1]), np.int64)
    np.add.at(totals, labels, lines)
    return totals
