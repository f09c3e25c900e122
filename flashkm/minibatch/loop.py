"""Mini-batch k-means: label a batch, move each centroid to the mean of all that it has seen."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from flashkm import nearest
from flashkm.backends.contract import Backend
from flashkm.backends.cpu.totals import exact_total, rounded
from flashkm.draws import Key
from flashkm.geometry import pivot_bytes
from flashkm.lloyd import Callback, Iteration
from flashkm.minibatch.order import batches, batches_bytes
from flashkm.minibatch.running import Means, Round, demand_of, reassign, totals
from flashkm.minibatch.settings import MiniBatchSettings
from flashkm.minibatch.start import Draw, best_start
from flashkm.minibatch.whole import fit_whole
from flashkm.problem import Fit, check_enough_rows
from flashkm.scans import Slice
from flashkm.settings import Resources
from flashkm.shard import Shape
from flashkm.store import Budget, Rows
from flashkm.store.base import SLICE_ROWS
from flashkm.store.host import least_bytes
from flashkm.survey import Survey, scales_of
from flashkm.update import imbalance

_ROUND_ROWS, _ROUND_STEPS = 8, 4  # the least in a round: rows for each centroid, and steps
_ROUND_GROWTH = 0.25  # or else a round is this share of the steps before it
# Late in a fit one batch barely moves the centroids, so a few batches share one move.
_STRIDE_GROWTH, _MOST_STRIDE = 24, 4
_PROGRESS = 1e-3  # the least share by which a batch's cost is lower, to count as lower
_SETTLED = "small centers change"
_ROUNDING = 2.0**-40
_FORGETTING = 3  # a row's weight grows with this power of the step that saw it


@dataclass(frozen=True, eq=False)
class MiniBatchFit(Fit):
    means: Means  # from which `partial_fit` goes on
    steps: int
    reason: str | None = None  # why it converged


class _Stop:
    """scikit-learn's two rules for stopping, in its words."""

    def __init__(self, settings: MiniBatchSettings, total: float, variance: float) -> None:
        self._total = total  # the weight of all rows
        self._patience = settings.max_no_improvement
        self._enough = settings.tol * variance if settings.tol else -1.0
        self._least, self._waited, self._age = math.inf, 0, 0.0
        self.inertia = 0.0
        self.reason: str | None = None

    def note(self, cost: float, weight: float, shift: float) -> None:
        if not weight:
            return
        first, share = not self._age, weight / self._total
        rate = min(6 * share, max(2 * share, 1 / 12), 1)  # remembers 1/6 to 1/2 of an epoch
        self.inertia += (cost / share - self.inertia) * (1 if first else rate)
        perfect = cost / share <= _ROUNDING * self.inertia  # which would then fall for ever
        improved = not perfect and self.inertia < self._least * (1 - _PROGRESS * rate)
        self._waited = 0 if improved else self._waited + 1
        self._age += rate
        if self._age >= 1:  # until then, one lucky batch could set a mark that none would beat
            self._least = min(self._least, self.inertia)
        if shift <= self._enough and not first:
            self.reason = _SETTLED
        elif self._patience is not None and self._waited >= self._patience and not first:
            self.reason = "lack of improvement in inertia"


class _Run:
    """A fit between its rounds."""

    def __init__(
        self, rows: Rows, settings: MiniBatchSettings, size: int, means: Means, variance: float
    ) -> None:
        self._rows, self._settings, self._size = rows, settings, size
        self._most = int(settings.max_iter) * rows.source.rows // size
        self._forgotten = 0.0  # steps' worth of mass
        self._last: tuple[Rows, list[Slice]] | None = None
        self.means, self.steps = means, 0
        self.stop = _Stop(settings, _total_weight(rows), variance)
        self.history: list[Iteration] = []

    @property
    def finished(self) -> bool:
        return self.stop.reason is not None or self.steps == self._most

    def round(
        self,
        backend: Backend,
        surveyed: tuple[np.ndarray, Survey],
        feed: Iterator[Rows],
        budget: Budget,
    ) -> Iteration:
        began, first, size = time.perf_counter(), self.steps, self._size
        least = max(_ROUND_ROWS * len(self.means.masses) // size, _ROUND_STEPS)
        length = min(max(least, int(_ROUND_GROWTH * first)), self._rows.source.rows // size)
        self._renew(length, budget)
        stride = 1 if self._settings.tol else min(1 + first // _STRIDE_GROWTH, _MOST_STRIDE)
        current, shift = Round(backend, self._rows, *surveyed, self.means), 0.0
        while self.steps < first + length and not self.finished:
            batch = next(feed)
            self._last = batch, list(current.add(batch, budget))
            self.steps += 1
            if (self.steps - first) % stride == 0:
                shift = current.move()
            # `tol` is for the plain running mean, whose steps are shorter.
            damping = 1 - self._forgotten / self.steps
            self.stop.note(*totals(self._last[1]), shift * damping * damping)
        if (self.steps - first) % stride:
            shift = current.move()
        self.means = current.means()

        masses = self.means.masses
        line = Iteration(
            number=len(self.history) + 1,
            inertia=self.stop.inertia,
            moved=(self.steps - first) * size,
            computed=1.0,
            shift=shift,
            seconds=time.perf_counter() - began,
            imbalance=imbalance(masses) if masses.any() else 1.0,
            empty=int((masses == 0).sum()),
        )
        self.history.append(line)
        return line

    def _renew(self, length: int, budget: Budget) -> None:
        """Move starved centroids, and discount the rows so far, which worse centroids labelled."""
        if self._last:
            steps, ratio = self.steps, self._settings.reassignment_ratio
            key = Key(self._settings.seed) / "reassign" / steps
            seen_all = steps * self._size >= self._rows.source.rows
            reassign(self.means, *self._last, ratio, key, budget, seen_all=seen_all)
            kept = math.prod([steps / (steps + length)] * _FORGETTING)  # `pow` varies by machine
            self.means.masses[:] *= kept
            self._forgotten = steps - kept * (steps - self._forgotten)


def fit(
    rows: Rows,
    settings: MiniBatchSettings,
    resources: Resources,
    callback: Callback | None = None,
    labels: np.ndarray | None = None,
    draw: Draw | None = None,
) -> MiniBatchFit:
    """Cluster `rows` from batches of them. The labels go to `labels` if that is given.

    With `NO_LABELS` there is no last pass, and the inertia is estimated from the batches.
    """
    source, clusters = rows.source, int(settings.n_clusters)
    check_enough_rows(source, clusters)
    size = min(int(settings.batch_size), source.rows)
    if size == source.rows and settings.reassignment_ratio:  # Lloyd's moves an empty centroid
        return _in_one_batch(rows, settings, resources, callback, labels, draw)
    backend, budget = resources.backends(source)[0], resources.budget()
    shape = Shape.expected(rows, clusters, "lloyd")
    reading = batches_bytes(rows, clusters, size)
    least = pivot_bytes(source) + reading + least_bytes(rows, demand_of(shape, source.dim))
    budget.require(least, f"a mini-batch fit of {clusters:,} clusters to {source.name}")
    spare = (budget.left - least) // 4

    surveyed = _checked_survey(backend, rows, budget)
    began, work = time.perf_counter(), budget.rest()
    key = Key(settings.seed) / "batches"
    with closing(batches(rows, clusters, size, key, work.part(reading + spare, "batches"))) as feed:
        run = _Run(rows, settings, size, *best_start(rows, settings, resources, draw, warm=True))
        seeding_seconds = time.perf_counter() - began
        while not run.finished:
            line = run.round(backend, surveyed, feed, work)
            if callback and callback(line, run.means.centroids.copy):
                break

    if labels is None:
        labels = budget.part(min(4 * source.rows, spare), "labels").array((source.rows,), np.int32)
    centroids, inertia, occupied = run.means.centroids, line.inertia, clusters
    if len(labels):
        inertia, occupied = nearest.label_and_total(backend, rows, centroids, budget, labels)
    return MiniBatchFit(
        centroids=centroids.astype(source.centroid_dtype),
        labels=labels,
        rows=min(run.steps * size, source.rows),
        inertia=inertia,
        occupied=occupied,
        history=run.history,
        converged=run.stop.reason is not None,
        device=backend.name,
        seeding_seconds=seeding_seconds,
        means=run.means,
        steps=run.steps,
        reason=run.stop.reason,
    )


def _in_one_batch(
    rows: Rows,
    settings: MiniBatchSettings,
    resources: Resources,
    callback: Callback | None,
    labels: np.ndarray | None,
    draw: Draw | None,
) -> MiniBatchFit:
    """With no noise to average out, a running mean would only slow the centroids down."""
    began = time.perf_counter()
    start = first_means(rows, settings, resources, draw).centroids
    seconds = time.perf_counter() - began
    done, means = fit_whole(rows, start, settings, resources, callback, labels)
    return MiniBatchFit(
        **vars(replace(done, seeding_seconds=seconds)),
        means=means,
        steps=len(done.history),
        reason=_SETTLED if done.converged else None,
    )


def first_means(
    rows: Rows, settings: MiniBatchSettings, resources: Resources, draw: Draw | None
) -> Means:
    """Seeds with no mass yet, as from the first batch of a stream."""
    check_enough_rows(rows.source, int(settings.n_clusters))
    _checked_survey(resources.backends(rows.source)[0], rows, resources.budget())
    return best_start(rows, settings, resources, draw, warm=False)[0]


def step(
    backend: Backend,
    rows: Rows,
    means: Means,
    settings: MiniBatchSettings,
    steps: int,
    budget: Budget,
) -> Means:
    """One step with all of `rows` as the batch, after `steps` others. No row is discounted."""
    pivot, survey = nearest.survey(backend, rows, budget)
    work = budget.rest()
    work.take(32 * rows.source.rows, "the batch's labels and distances")
    current = Round(backend, rows, pivot, survey, means)
    parts = list(current.add(rows, work))
    current.move()
    means = current.means()
    del current
    key = Key(settings.seed) / "reassign" / steps
    reassign(means, rows, parts, settings.reassignment_ratio, key, work, seen_all=False)
    return means


def _total_weight(rows: Rows) -> float:
    if rows.weights is None:
        return rows.source.rows
    pieces = (rows.weights[at : at + SLICE_ROWS] for at in range(0, rows.source.rows, SLICE_ROWS))
    return rounded(sum(map(exact_total, pieces)))


def _checked_survey(backend: Backend, rows: Rows, budget: Budget) -> tuple[np.ndarray, Survey]:
    """Also refuses rows from which no seeds could be drawn."""
    pivot, survey = nearest.survey(backend, rows, budget)
    scales_of(survey, rows, pivot, None)
    return pivot, survey
