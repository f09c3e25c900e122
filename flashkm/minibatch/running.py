"""Centroids as the running means of the batches that they have seen.

During a *round* of batches the sums stay on the device and only grow. Between rounds the state is
three plain arrays on the host, where old rows can be discounted and starved centroids moved.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flashkm import nearest
from flashkm.backends.contract import Backend, Summary, Sums, Table, Tally
from flashkm.backends.cpu import CpuBackend
from flashkm.backends.cpu.totals import exact_total, rounded
from flashkm.draws import Key, Top
from flashkm.geometry import as_centroids, lengths_of, values_of
from flashkm.scans import Slice
from flashkm.shard import Shape
from flashkm.sources import ArraySource
from flashkm.store import Budget, Demand, Rows, open_store
from flashkm.survey import Range, Survey, scales_of

_WORTH_KEEPING = 0.1  # of an average cluster's inertia: what a starved centroid saves, if it stays


class Means(NamedTuple):
    """All that is remembered of the rows seen so far."""

    centroids: np.ndarray  # (K, d) float64
    masses: np.ndarray  # (K,) the weight that stands behind each
    lengths: np.ndarray  # (K,) of each mean, before cosine put it on the sphere; else 1
    dtype: np.dtype  # whose values the centroids hold

    @classmethod
    def at(cls, centroids: np.ndarray, dtype: np.dtype) -> "Means":
        return cls(centroids, np.zeros(len(centroids)), np.ones(len(centroids)), dtype)


def demand_of(shape: Shape, dim: int) -> Demand:
    """Beside a batch: the centroids and sums of a round, and their copies between rounds."""
    held = 56 * shape.clusters * (dim + 8) + 2 * shape.sums_bytes(dim)
    return replace(nearest.single_pass(shape.clusters, dim), centroid_bytes=held)


class Round:
    """`survey` covers every batch to come, and together they hold no more rows than `rows`."""

    def __init__(
        self, backend: Backend, rows: Rows, pivot: np.ndarray, survey: Survey, means: Means
    ) -> None:
        self._backend, self._cosine = backend, rows.cosine
        self._dtype = means.dtype
        (clusters, dim), cpu = means.centroids.shape, CpuBackend(1)

        # Each mean enters its sum as one heavy row.
        vectors = means.centroids * means.lengths[:, None] if rows.cosine else means.centroids
        chunk, held = cpu.load(vectors, means.masses, False), np.flatnonzero(means.masses)
        if len(held):
            weights = Range(means.masses.max(), means.masses[held].min())
            survey |= Survey(Range(*cpu.magnitudes(chunk)), weights)
        scales = scales_of(survey, rows, pivot, means.centroids)
        digits = np.zeros((clusters, scales.values.limbs * dim + scales.mass.limbs), np.int64)
        sums = Sums(digits, scales.values, scales.mass)
        cpu.move_rows(chunk, np.stack([held, np.full_like(held, -1), held], 1, dtype="i4"), sums)

        self._sums, self._frame = sums._replace(digits=backend.upload(digits)), scales.frame
        self._demand = demand_of(Shape(clusters, limbs=scales.values.limbs), dim)
        self._centroids = backend.upload(means.centroids)
        self._spare = backend.zeros((clusters, dim), np.float64)
        self._tally = backend.zeros((len(Tally),), np.int64)
        self._table: Table | None = None
        self._stale = True  # whether the centroids have moved since the table was made

    def add(self, batch: Rows, budget: Budget) -> Iterator[Slice]:
        """Add each row to its nearest centroid's sum, and yield its distance."""
        backend, centroids = self._backend, self._centroids
        with closing(open_store(backend, batch, self._demand, budget.rest())) as store:
            if self._stale:
                self._table = backend.prepare(centroids, self._frame, self._table)
            table, self._stale = self._table, False
            for block in store.blocks(writes=True):
                labels = block.state["labels"]
                backend.assign(block.chunk, table, labels, self._tally, fresh=True, sums=self._sums)
                yield from nearest.slices_of(backend, batch, block, centroids)

    def move(self) -> float:
        """Move each centroid to its mean. Returns the summed squared movement."""
        summary = self._update(single=self._dtype == np.float32, cosine=self._cosine)
        self._centroids, self._spare = self._spare, self._centroids
        self._masses, self._stale = summary[:, Summary.MASS].copy(), True
        return rounded(exact_total(summary[:, Summary.SHIFT]))

    def means(self) -> Means:
        """The state as of the last `move`."""
        centroids = self._backend.download(self._centroids)
        lengths = np.ones(len(centroids))
        if self._cosine:
            self._update(single=False, cosine=False)
            lengths = lengths_of(self._backend.download(self._spare))
        return Means(centroids, self._masses, lengths, self._dtype)

    def _update(self, *, single: bool, cosine: bool) -> np.ndarray:
        arrays = self._sums, self._centroids, self._spare, self._frame
        return self._backend.update(*arrays, single=single, cosine=cosine)


def reassign(
    means: Means,
    batch: Rows,
    parts: list[Slice],
    ratio: float,
    key: Key,
    budget: Budget,
    *,
    seen_all: bool,
) -> None:
    """Move centroids that have under `ratio` of the greatest mass towards costly rows of a batch.

    One that serves few rows stays if they would be far from every other centroid. Until every row
    has been seen, one that has served none is taken to serve one.
    """
    centroids, masses = means.centroids, means.masses
    starved = masses < min(ratio, 1) * masses.max()
    if not starved.any():
        return
    cost, weight = totals(parts)
    if not cost:
        return
    typical, one_row = cost / weight, weight / batch.source.rows
    weak, fed = np.flatnonzero(starved), centroids[~starved]
    found = nearest.measure(CpuBackend(1), Rows(ArraySource(centroids[weak])), fed, budget)
    gaps = np.concatenate([part.distances for part in found])
    losses = gaps * np.maximum(masses[weak], 0 if seen_all else one_row)
    weak = weak[losses < _WORTH_KEEPING * typical * rounded(exact_total(masses)) / len(masses)]

    top = Top(min(len(weak), batch.source.rows // 2 + 1), key)
    for part in parts:
        top.offer(part.start, part.costs, part.labels)
    if not len(top.rows):
        return
    weak = weak[np.argsort(masses[weak], kind="stable")[: len(top.rows)]]
    # In many dimensions a raw row attracts no others, so stop short of it, unless it is far out.
    distances = np.concatenate([part.distances for part in parts])[top.rows, None]
    short = 0.5 * typical / np.maximum(distances, typical)
    targets = values_of(batch.source.take(top.rows), batch.cosine)
    centroids[weak] = as_centroids(targets + short * (centroids[top.labels] - targets), batch)
    masses[weak], means.lengths[weak] = one_row, 1


def totals(parts: list[Slice]) -> tuple[float, float]:
    """The cost and the weight of some rows."""
    cost = rounded(sum(exact_total(part.costs) for part in parts))
    weights = [part.weights for part in parts if part.weights is not None]
    count = sum(len(part.labels) for part in parts)
    return cost, rounded(sum(map(exact_total, weights))) if weights else count
