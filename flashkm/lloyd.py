"""Lloyd's algorithm: label every row, move every centroid to its rows' mean, repeat."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from flashkm.backends.contract import Array, Tally
from flashkm.pools import Pool
from flashkm.store import Rows
from flashkm.store.batch import Batch
from flashkm.survey import Scales
from flashkm.update import imbalance, update, variance_later


@dataclass(frozen=True)
class Iteration:
    """One line of a fit's history."""

    number: int  # from 1
    inertia: float  # of the centroids that the iteration started from
    moved: int  # rows that changed cluster; all of them at first
    computed: float  # the share of the N x K distances that was computed
    shift: float  # the summed squared movement of the centroids
    seconds: float
    imbalance: float = 1.0  # of the clusters' weights; see `update.imbalance`
    empty: int = 0  # clusters that held no weight


class Problems:
    """Where each problem of a batch stands. Each stops when its own shift is small `enough`."""

    def __init__(self, batch: Batch, enough: np.ndarray) -> None:
        self.batch, self.enough = batch, enough
        self.converged = np.zeros(len(batch), bool)
        self.iterations = np.zeros(len(batch), np.int64)

    @property
    def held(self) -> np.ndarray:
        """The centroids that move no more."""
        return self.batch.spread(self.converged)

    def advance(self, shifts: np.ndarray) -> bool:
        """Count an iteration, and say whether all have now converged."""
        self.iterations += ~self.converged
        self.converged = self.batch.totals(shifts) <= self.enough
        return bool(self.converged.all())


@dataclass
class Run:
    """All that the driver knows of a fit from one start."""

    centroids: Array  # in the pool's backend
    history: list[Iteration] = field(default_factory=list)
    converged: bool = False
    problems: Problems | None = None  # in a batch, these decide when to stop, and `tol` is zero


# Gets each iteration, and a function that fetches its new centroids. True stops the run.
Callback = Callable[[Iteration, Callable[[], np.ndarray]], bool | None]


def lloyd(
    pool: Pool,
    rows: Rows,
    scales: Scales,
    run: Run,
    max_iter: int,
    tol: float,
    callback: Callback | None = None,
) -> None:
    """Advance `run` until the centroids move by at most `tol` times the data's variance."""
    spare = pool.backend.zeros(run.centroids.shape, np.float64)
    enough, measured = 0.0, not tol
    while not run.converged and len(run.history) < max_iter:
        started = time.perf_counter()
        reply = pool.step(run.centroids)
        variance = None if measured else variance_later(pool, scales, reply.sums)
        held = run.problems.held if run.problems else None
        moved = update(pool, rows, scales, reply.sums, run.centroids, spare, held)
        if moved.shift:  # else the shards' labels are final already
            run.centroids, spare = spare, run.centroids
        if variance:
            enough, measured = tol * variance(), True
        run.converged = (
            run.problems.advance(moved.shifts) if run.problems else moved.shift <= enough
        )

        tally = reply.tally()
        iteration = Iteration(
            number=len(run.history) + 1,
            inertia=moved.inertia,
            moved=int(tally[Tally.MOVED]),
            computed=int(tally[Tally.COMPUTED]) / (rows.source.rows * len(moved.masses)),
            shift=moved.shift,
            seconds=time.perf_counter() - started,
            imbalance=imbalance(moved.masses),
            empty=len(moved.masses) - int(np.count_nonzero(moved.masses)),
        )
        run.history.append(iteration)
        if callback and callback(
            iteration, functools.partial(pool.backend.download, run.centroids)
        ):
            break
