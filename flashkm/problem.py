"""Rows opened for clustering: checked, given their memory, loaded into a pool and surveyed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from flashkm.backends.contract import Array
from flashkm.draws import Key
from flashkm.errors import InputError
from flashkm.geometry import as_centroids, pivot_bytes, pivot_of
from flashkm.lloyd import Iteration, Run
from flashkm.pooling import plan_pool
from flashkm.pools import Pool
from flashkm.scans import Inertia
from flashkm.seeding import Seeding
from flashkm.settings import Resources, Settings
from flashkm.shard import Shape
from flashkm.sources import ArraySource, Source
from flashkm.store import Budget, Rows
from flashkm.survey import MAX_VALUE, Scales, refuse_values, scales_of
from flashkm.update import count_occupied

NO_LABELS = np.empty(0, np.int32)  # for a caller that wants none

_OBJECTS = 2**17  # bytes for Python's own objects and for small arrays


@dataclass(frozen=True, eq=False)
class Fit:
    centroids: np.ndarray  # float64 for float64 data, else float32
    labels: np.ndarray
    rows: int  # that trained it
    inertia: float
    occupied: int  # clusters that hold any weight
    history: list[Iteration]
    converged: bool
    device: str
    seeding_seconds: float  # of all starts

    @property
    def shortfall(self) -> str | None:
        return shortfall(self.occupied, len(self.centroids))


def shortfall(occupied: int, clusters: int) -> str | None:
    """The warning due if some clusters are empty, in scikit-learn's words."""
    if occupied == clusters:
        return None
    return (
        f"Number of distinct clusters ({occupied}) found smaller than n_clusters "
        f"({clusters}). Possibly due to duplicate points in X."
    )


def check_enough_rows(source: Source, clusters: int) -> None:
    if source.rows < clusters:
        raise InputError(
            f"{source.name} has n_samples={source.rows}, which should be >= n_clusters={clusters}"
        )


class Problem:
    """Data that is loaded and surveyed once, for any number of fits. A context manager.

    `plans` are the settings that will be run, their seeds aside: the memory is shared out to suit
    them all. Every result writes its labels to the same array, which is `labels` if that is
    given. `work_bytes` is the least that the caller needs of `budget`; it has `taken` already.
    The survey takes a `fingerprint` only if asked.

        with Problem(rows, [settings], resources) as problem:
            problem.begin(settings)
            run = Run(problem.seed(settings))
            lloyd(problem.pool, rows, problem.scales, run, settings.max_iter, settings.tol)
            return problem.result(run)
    """

    pool: Pool
    scales: Scales  # of the last `begin`; at first, of the first plan
    labels: np.ndarray
    budget: Budget  # for seeding; `budget.rest()` is free to use between seedings

    def __init__(
        self,
        rows: Rows,
        plans: Sequence[Settings],
        resources: Resources,
        labels: np.ndarray | None = None,
        work_bytes: int = 0,
        taken: int = 0,
        fingerprint: bool = False,
    ) -> None:
        self._taken = taken
        self._checked: tuple[object, np.ndarray | None] | None = None
        self.rows = self._given = rows
        self._resources = resources
        source, clusters = rows.source, max(int(plan.n_clusters) for plan in plans)
        check_enough_rows(source, clusters)
        needs = [(work_bytes, 0), *map(self._starting_bytes, plans)]
        least, more = map(max, zip(*needs, strict=True))
        shape = Shape.expected(rows, clusters, resources.algorithm)
        self._open(shape, least, more, labels)
        try:
            self._pivot = pivot_of(self.rows)
            self.survey = self.pool.survey(self._pivot, fingerprint)
            scales = scales_of(self.survey, rows, self._pivot, None)
            if (limbs := max(scales.values.limbs, scales.mass.limbs)) > shape.limbs:
                self.close()  # the values span so wide a range that the sums need more room
                self._open(shape._replace(limbs=limbs), least, more, labels)
            self.begin(plans[0])
        except BaseException:
            self.close()
            raise

    def _open(self, shape: Shape, least: int, more: int, labels: np.ndarray | None) -> None:
        """Seeding and the labels get up to a quarter each of what is spare; the pool, the rest."""
        rows, source = self._given, self._given.source
        budget = self._resources.budget()
        for_pool, open_pool = plan_pool(rows, shape, self._resources)
        own = _OBJECTS + pivot_bytes(source) + shape.clusters * (24 * source.dim + 256)
        own += self._taken
        purpose = f"a fit of {shape.clusters:,} clusters to {source.name}"
        budget.require(own + least + for_pool, purpose)
        budget.take(own, "the centroids")
        spare = budget.left - least - for_pool
        self.budget = budget.part(least + min(max(4 * more, spare // 16), spare // 4), "seeding")
        if labels is None:
            share = budget.part(min(4 * source.rows, spare // 4), "labels")
            labels = share.array((source.rows,), np.int32)
        self.labels = labels
        self.pool = open_pool(budget)
        self.rows = self.pool.rows

    def _seeding(self, settings: Settings) -> Seeding:
        assert isinstance(settings.init, str)
        options = settings.init_rounds, settings.oversampling, self._resources.n_threads
        return Seeding(self.rows, int(settings.n_clusters), settings.init, *options)

    def _given_start(self, settings: Settings) -> np.ndarray | None:
        """Checked once and kept until it is used: a check can outlast many iterations on a GPU."""
        if self._checked is None or self._checked[0] is not settings:
            self._checked = None
            self._checked = settings, given_start(settings, self.rows)
        return self._checked[1]

    def _starting_bytes(self, settings: Settings) -> tuple[int, int]:
        """The least budget for a start, and what more would let it run at full speed."""
        if self._given_start(settings) is None:
            return self._seeding(settings).memory()
        return 0, 0

    def begin(self, settings: Settings) -> None:
        """Make the pool and the scales ready for these settings' clusters."""
        given = self._given_start(settings)
        self.scales = scales_of(self.survey, self.rows, self._pivot, given)
        self.pool.begin(self.scales, int(settings.n_clusters))

    def seed(self, settings: Settings, start: int = 0) -> Array:
        """The starting centroids of one of `settings.starts`, in the pool's backend."""
        self.pool.forget()
        given, self._checked = self._given_start(settings), None
        if given is not None:
            return self.pool.backend.upload(given)
        key = Key(settings.seed) / start
        return self._seeding(settings).start(self.pool, self.scales.frame, key, self.budget)

    def inertia(self, centroids: Array) -> float:
        return self.pool.scan(centroids, Inertia()).value

    def result(self, run: Run, seeding_seconds: float = 0.0) -> Fit:
        """Label every row. From here on, the array `run.centroids` must not be written to."""
        pool, source = self.pool, self.rows.source
        inertia = pool.scan(run.centroids, Inertia(), self.labels if len(self.labels) else None)
        return Fit(
            centroids=pool.backend.download(run.centroids).astype(source.centroid_dtype),
            labels=self.labels,
            rows=source.rows,
            inertia=inertia.value,
            occupied=count_occupied(pool, self.scales, run.centroids),
            history=run.history,
            converged=run.converged,
            device=pool.name,
            seeding_seconds=seeding_seconds,
        )

    def close(self) -> None:
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def given_start(settings: Settings, rows: Rows) -> np.ndarray | None:
    """The centroids in `settings.init`, checked; None if it names a method."""
    init, shape = settings.init, (int(settings.n_clusters), rows.source.dim)
    if isinstance(init, str):
        return None
    given = ArraySource(init, "init")
    if init.shape != shape:
        what = "features of the data" if len(init) == shape[0] else "clusters"
        raise InputError(  # in scikit-learn's words
            f"The shape of the initial centers {init.shape} does not match the number of {what}: "
            f"init must be {shape}, n_clusters by the columns of {rows.source.name}"
        )
    values = given.read(0, given.rows).astype(np.float64)
    if not np.abs(values).max() <= MAX_VALUE:
        refuse_values(Rows(given), 0, given.rows)
    if rows.cosine and not values.any(axis=1).all():
        raise InputError(
            f"{given.locate(int(values.any(axis=1).argmin()))} is zero: it has no direction"
        )
    with np.errstate(over="ignore"):
        start = as_centroids(values, rows)
    if not np.isfinite(start).all():
        raise InputError("init has values too large for float32, the dtype of the centroids")
    return start
