"""From the sums to the next centroids, and what the sums say about the fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flashkm.backends.contract import Array, Summary, Sums
from flashkm.backends.cpu.totals import exact_total, rounded
from flashkm.draws import Top, TopOfEach
from flashkm.geometry import distances_to, values_of
from flashkm.pools import Pool
from flashkm.scans import Farthest
from flashkm.store import Rows
from flashkm.store.batch import ranks_in, runs_of
from flashkm.survey import Scales

_ROUNDING = 2.0**-100  # of its squared length: how far a mean of equal rows can be from them


@dataclass(frozen=True)
class Update:
    shifts: np.ndarray  # the squared movement of each centroid
    shift: float  # their sum
    inertia: float  # of the old centroids
    masses: np.ndarray  # of the old centroids' clusters


def _total(values: np.ndarray) -> float:
    """Correctly rounded either way. A GPU waits for this, and `fsum` is slow on long arrays."""
    return math.fsum(values.tolist()) if len(values) < 256 else rounded(exact_total(values))


def update(
    pool: Pool,
    rows: Rows,
    scales: Scales,
    sums: Sums,
    old: Array,
    new: Array,
    held: np.ndarray | None = None,
) -> Update:
    """Each cluster's mean, in `new`. An empty cluster moves to a far row.

    The centroids that are marked in `held` stay where they are.
    """

    def means() -> np.ndarray:
        options = {"single": rows.source.centroid_dtype == np.float32, "cosine": rows.cosine}
        return pool.backend.update(sums, old, new, scales.frame, held=held, **options)

    summary = means()
    masses = summary[:, Summary.MASS]
    # Scatter about the pivot, less what the means explain, plus the centroids' distance from them.
    inertia = scales.scatter - _total(masses * summary[:, Summary.TO_PIVOT])
    inertia = max(inertia, 0.0) + _total(masses * summary[:, Summary.TO_OLD])
    (empty,) = (masses == 0 if held is None else (masses == 0) & ~held).nonzero()
    if len(empty) and (refill := _refill(pool, rows, old, empty)):
        values, weights, moves = refill
        try:  # The sums are the pool's own. They are exact, so moving the rows back restores them.
            pool.backend.transfer(values, weights, moves, sums)
            summary = means()
            pool.backend.transfer(values, weights, moves[:, ::-1], sums)
        except BaseException:
            pool.forget()
            raise
    shifts = summary[:, Summary.SHIFT]
    return Update(shifts, _total(shifts), inertia, masses)


def _refill(
    pool: Pool, rows: Rows, centroids: Array, empty: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray] | None:
    """The farthest rows' values and weights, and their moves to the empty clusters."""
    top, batch = Top(len(empty)), rows.batch
    if batch:
        firsts = np.searchsorted(empty, batch.centroids)  # of each problem's empty clusters
        top = TopOfEach(batch.rows, np.diff(firsts))
    # Under cosine a zero row has no direction to give a cluster.
    norms = pool.backend.squared_lengths(centroids) if rows.cosine else None
    far = pool.scan(centroids, Farthest(top, norms)).top
    if not len(far.rows):
        return None
    values = values_of(rows.source.take(far.rows), rows.cosine)
    lengths = distances_to(np.zeros(rows.source.dim), values)
    apart = np.flatnonzero(far.masses > lengths * _ROUNDING)
    if not len(apart):
        return None
    if batch:
        problems = runs_of(batch.rows, far.rows[apart])
        empty = empty[firsts[problems] + ranks_in(problems)]
    moves = np.stack([far.labels[apart], empty[: len(apart)]], axis=1)
    return values[apart], rows.take_weights(far.rows[apart]), moves


def count_occupied(pool: Pool, scales: Scales, centroids: Array) -> int:
    """How many clusters hold any weight."""
    sums, unused = pool.step(centroids).sums, pool.backend.zeros(centroids.shape, np.float64)
    summary = pool.backend.update(sums, centroids, unused, scales.frame, single=False, cosine=False)
    return int(np.count_nonzero(summary[:, Summary.MASS]))


def imbalance(sizes: np.ndarray) -> float:
    """FAISS's imbalance factor: 1 for equal clusters, K when one holds everything."""
    return len(sizes) * _total(np.square(sizes / _total(sizes)))


def variance_later(pool: Pool, scales: Scales, sums: Sums) -> Callable[[], float]:
    """The rows' weighted variance, averaged over the columns. The result waits, if it has to."""
    pivot = scales.frame.pivot
    digits = pool.backend.download_later(pool.backend.column_totals(sums.digits))

    def variance() -> float:
        total, mass = np.split(digits(), [sums.values.limbs * len(pivot)])
        weight = float(sums.mass.decode(mass))
        mean = sums.values.decode(total.reshape(-1, len(pivot))) / weight
        explained = float(distances_to(pivot, mean[None])[0])
        return max(scales.scatter / weight - explained, 0) / len(pivot)

    return variance
