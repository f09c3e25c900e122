"""Fit a batch of independent problems with the one Lloyd loop.

As many problems as suit the memory are loaded together, as a part, and are iterated to the end
before the next part is read. All parts share one format for their sums, and draws are keyed by
position in the whole batch, so the cut changes nothing.
"""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from flashkm.backends.contract import Array, Backend
from flashkm.backends.cpu.threads import default_threads, run_ranges
from flashkm.bounds import Bounds
from flashkm.draws import Key
from flashkm.geometry import pivot_bytes, pivot_of
from flashkm.lloyd import Problems, Run, lloyd
from flashkm.nearest import single_pass
from flashkm.pools import InlinePool
from flashkm.problem import given_start
from flashkm.scans import inertias
from flashkm.seeding.batch import BatchSeeding
from flashkm.settings import Resources, Settings
from flashkm.shard import Shape
from flashkm.sources import Source
from flashkm.sources.views import Copy
from flashkm.store import Budget, Rows, open_store
from flashkm.store.base import SLICE_ROWS
from flashkm.store.batch import Batch, parts_within
from flashkm.survey import MAX_VALUE, Range, Survey, refuse_values, scales_of, weight_range

_CPU_PART_BYTES = 2**25  # about what the cache holds from one iteration to the next
_GPU_PART_BYTES = 2**32
_LONE_WORK = 2**26  # multiply-adds in a full pass, from which a problem repays its own calls
_OBJECTS = 2**17  # bytes for Python's own objects and for small arrays


@dataclass(frozen=True, eq=False)
class BatchFit:
    centroids: np.ndarray  # of all problems, end to end
    masses: np.ndarray  # for each centroid, the weight of its rows
    inertia: np.ndarray  # for each problem, as is the next
    iterations: np.ndarray

    def part(self, problems: slice, centroids: slice) -> "BatchFit":
        each = self.inertia[problems], self.iterations[problems]
        return BatchFit(self.centroids[centroids], self.masses[centroids], *each)


class Solver:
    """Fits batches whose rows hold the numbers and weights of `checked`, in any arrangement."""

    def __init__(self, checked: Rows, resources: Resources, budget: Budget) -> None:
        self.backend, self._resources = resources.backends(checked.source)[0], resources
        self.ranges = _ranges_of(self.backend, checked, budget)

    def fit(
        self,
        rows: Rows,
        batch: Batch,
        settings: Settings,
        budget: Budget,
        labels: np.ndarray | None = None,
    ) -> BatchFit:
        """`settings.n_clusters` counts the centroids of all problems, and labels index them all."""
        source, budget, count = rows.source, budget.rest(), int(settings.n_clusters)
        each = source.centroid_dtype.itemsize + (0 if isinstance(settings.init, str) else 24)
        budget.take(_OBJECTS + pivot_bytes(source), "a batch")
        budget.take(count * (each * source.dim + 8) + 96 * len(batch), f"{count:,} centroids")
        given = given_start(settings, rows)
        fit = BatchFit(
            np.empty((count, source.dim), source.centroid_dtype),
            np.empty(count),
            np.full(len(batch), np.inf),
            np.zeros(len(batch), np.int64),
        )
        for first, last in self._parts(rows, batch, settings, budget):
            span, own = batch.spans(first, last)
            part, rest, threads = batch.part(first, last), budget.rest(), self._resources.n_threads
            loaded = Rows(
                held(source.slice(span.start, span.stop), rest, threads),
                None if rows.weights is None else rows.weights[span],
                rows.cosine,
            )
            if given is None:
                seeding = BatchSeeding(loaded, part, str(settings.init), span.start, own.start)
                rest.take(8 * settings.starts * fit.centroids[own].size, "the seeds")
                keys = (Key(settings.seed) / start for start in range(settings.starts))
                starts = [seeding.start(key, rest, threads) for key in keys]
            else:
                starts = [given[own]]
            results = fit.part(slice(first, last), own)
            for low, high in self._sets(loaded.source, part):
                some, (inner, mine) = part.part(low, high), part.spans(low, high)
                taken = replace(
                    loaded.slice(inner.start, inner.stop), batch=some if len(some) > 1 else None
                )
                out = None if labels is None else labels[span][inner]
                best = results.part(slice(low, high), mine)
                seeds = [start[mine] for start in starts]
                self._solve(rows, taken, some, settings, seeds, best, out, rest.rest())
                if out is not None:
                    out += own.start + mine.start
                del taken, seeds
            del loaded, starts  # before the next part takes their memory
        return fit

    def _limbs(self, rows: Rows) -> int:
        scales = scales_of(self.ranges, rows, np.zeros(rows.source.dim), None)
        return max(scales.values.limbs, scales.mass.limbs)

    def _parts(
        self, rows: Rows, batch: Batch, settings: Settings, budget: Budget
    ) -> Iterator[tuple[int, int]]:
        source = rows.source
        hot = batch.sizes * (source.row_bytes + 12) + batch.clusters * 40 * source.dim
        needed = batch.sizes * (source.row_bytes + 128)
        per_value = 96 + 8 * settings.starts + 16 * self._limbs(rows)
        needed += batch.clusters * (per_value * source.dim + 1024)
        if isinstance(settings.init, str):
            needed += BatchSeeding(rows, batch, settings.init).sample_bytes()
        return parts_within((hot, part_bytes(self.backend, budget)), (needed, budget.left // 2))

    def _sets(self, source: Source, batch: Batch) -> Iterator[tuple[int, int]]:
        """The problems that iterate together. Only a lone one can use tiles."""
        least = _LONE_WORK if self.backend.name == "cpu" else np.inf
        alone = batch.sizes * batch.clusters * source.dim >= least
        for p in np.flatnonzero(alone):
            own = source.slice(*batch.rows[p : p + 2].tolist())
            plan = Bounds(self._resources.algorithm, self.backend, own, int(batch.clusters[p]))
            alone[p] = plan.tile > 0
        cuts = np.flatnonzero(alone[:-1] | alone[1:]) + 1
        return itertools.pairwise([0, *cuts.tolist(), len(batch)])

    def _solve(
        self,
        whole: Rows,
        rows: Rows,
        batch: Batch,
        settings: Settings,
        starts: list[np.ndarray],
        best: BatchFit,
        labels: np.ndarray | None,
        budget: Budget,
    ) -> None:
        """Fill `best` and `labels` for one part of `whole`, with each problem's best start."""
        backend, count = self.backend, len(best.centroids)
        budget.take(count * (32 * rows.source.dim + 256), "the centroids")
        shape = Shape(count, self._resources.algorithm, self._limbs(whole))
        with closing(InlinePool(backend, rows, shape, budget)) as pool:
            pivot = pivot_of(rows)
            scales = scales_of(pool.survey(pivot) | self.ranges, whole, pivot, starts[0])
            pool.begin(scales, count)
            enough = None if settings.tol else np.zeros(len(batch))
            for start in starts:
                pool.forget()
                run = Run(backend.upload(start))
                if enough is None:
                    enough = settings.tol * _variances(pool, batch, run.centroids)
                run.problems = problems = Problems(batch, enough)
                lloyd(pool, rows, scales, run, settings.max_iter, 0.0)
                inertia = inertias(pool.slices(run.centroids), batch, labels)
                better = inertia < best.inertia
                best.inertia[better] = inertia[better]
                best.iterations[better] = problems.iterations[better]
                centroids = backend.download(run.centroids)
                np.copyto(best.centroids, centroids, where=batch.spread(better)[:, None])
            if not better.all():
                run.centroids = backend.upload(best.centroids.astype(np.float64))
                inertias(pool.slices(run.centroids), batch, labels)
            digits = backend.download(pool.step(run.centroids).sums.digits)
            best.masses[:] = scales.mass.decode(digits[:, -scales.mass.limbs :].T)


def part_bytes(backend: Backend, budget: Budget) -> int:
    """How many bytes of rows and centroids a backend best works on at a time."""
    if backend.name == "cpu":
        return _CPU_PART_BYTES
    return min(_GPU_PART_BYTES, (budget.device_limit or 2**62) // 8)


def held(source: Source, budget: Budget, threads: int | None) -> Source:
    """The same rows. If reading them is work, it is done once, given room in half the budget."""
    size = source.rows * source.row_bytes
    in_place = source.zero_copy or source.gpu is not None
    if in_place or size + source.working_bytes > budget.left // 2:
        return source
    budget.take(size, "the rows")
    values = np.empty((source.rows, source.dim), source.dtype)
    threads = min(threads or default_threads(), 1 + size // 2**20)
    run_ranges(
        lambda start, stop: source.read(start, stop, values[start:stop]), len(values), threads
    )
    return Copy(source, values)


def blocks_of(
    source: Source, work_bytes: int, backend: Backend, budget: Budget
) -> Iterator[tuple[int, Source]]:
    """One pass, in blocks whose `work_bytes` a row take at most a quarter of the budget."""
    most = part_bytes(backend, budget) // source.row_bytes
    step = max(1, min(budget.left // 4 // work_bytes, most))
    for first, stretch in source.stretches():
        for start in range(0, stretch.rows, step):
            yield first + start, stretch.slice(start, min(start + step, stretch.rows))


def _ranges_of(backend: Backend, rows: Rows, budget: Budget) -> Survey:
    """Refuse bad values and weights, and note the range of each."""
    survey = Survey(weights=Range(1.0, 1.0) if rows.weights is None else Range())
    plain, demand = Rows(rows.source), single_pass(1, rows.source.dim)
    with closing(open_store(backend, plain, demand, budget.rest())) as store:
        for block in store.blocks(writes=False):
            values = Range(*backend.magnitudes(block.chunk))
            if not values.largest <= MAX_VALUE:
                refuse_values(rows, block.start, block.stop)
            survey |= Survey(values)
            for first in range(block.start, block.stop, SLICE_ROWS):
                weights = rows.read_weights(first, min(first + SLICE_ROWS, block.stop))
                if weights is not None:
                    survey |= Survey(weights=weight_range(rows, first, weights))
    return survey


def _variances(pool: InlinePool, batch: Batch, centroids: Array) -> np.ndarray:
    """Each problem's weighted variance, averaged over the columns, measured about its own mean."""
    sums, dim = pool.step(centroids).sums, centroids.shape[1]
    totals, masses = np.split(
        batch.totals(pool.backend.download(sums.digits)).T, [sums.values.limbs * dim]
    )
    weights = sums.mass.decode(masses)
    weights[weights == 0] = 1
    means = sums.values.decode(totals.reshape(-1, dim, len(batch))) / weights
    targets = pool.backend.upload(batch.spread(means.T))
    return inertias(pool.slices(centroids, targets), batch) / weights / dim
