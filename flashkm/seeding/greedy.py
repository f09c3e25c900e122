"""Greedy k-means++: each seed is the best of a few rows drawn in proportion to their cost.

The textbook form is K dependent passes over the rows. Here one pass serves many seeds. Proposals
are drawn from the costs as they stand, and when its turn comes each is accepted with the
probability that its cost has kept. That rejection step leaves the textbook's distribution.
"""

from contextlib import closing
from typing import Protocol

import numpy as np

from flashkm.backends.contract import Backend, Frame, Table
from flashkm.backends.cpu import CpuBackend
from flashkm.backends.cpu.greedy import Pairs, choose
from flashkm.backends.sparse import SparseBackend
from flashkm.draws import Key, in_proportion
from flashkm.errors import InputError
from flashkm.geometry import values_of
from flashkm.seeding.sample import fill_masses
from flashkm.seeding.sizes import Sizes
from flashkm.sources import Source, SparseSource
from flashkm.store import Budget, Demand, Rows, open_store
from flashkm.store.host import least_bytes

_PAIR_DTYPES = (np.int32, np.int32, np.float64, np.int64)


def _demand(source: Source, proposals: int) -> Demand:
    if isinstance(source, SparseSource):
        return Demand(lambda _: {}, 1, 32 * source.dim + 16 * proposals * source.row_bytes)
    return Demand(lambda _: {}, proposals, 16 * proposals * (source.dim + 8))


def _table(cpu: CpuBackend, rows: Rows, ids: np.ndarray, frame: Frame) -> Table:
    if isinstance(cpu, SparseBackend) and isinstance(rows.source, SparseSource):
        return cpu.postings(rows.source.subset(ids).stored(0, len(ids)), rows.cosine)
    return cpu.prepare(values_of(rows.source.take(ids), rows.cosine), frame)


def greedy_bytes(rows: Rows, clusters: int) -> tuple[int, int]:
    """The least budget, and what more would keep everything off the disk."""
    sizes = Sizes.of(rows.source.rows, clusters)
    arrays = 24 * rows.source.rows + 24 * sizes.pairs
    demand = _demand(rows.source, sizes.proposals)
    return least_bytes(rows, demand) + 8 * clusters, arrays


class Greedy(Protocol):
    """The seeds so far, and each row's distance to the nearest."""

    def begin(self, key: Key) -> bool:
        """Draw the first seed, unless no row has any weight."""

    def advance(self, found: int, count: int, key: Key, accept: Key) -> int:
        """Add to the `found` seeds from `count` proposals, and say how many.

        That is none only if every row with any weight lies on a seed.
        """

    def seeds(self, found: int) -> np.ndarray: ...

    def close(self) -> None: ...


class HostGreedy:
    def __init__(
        self, cpu: CpuBackend, rows: Rows, frame: Frame, budget: Budget, sizes: Sizes
    ) -> None:
        self._cpu, self._rows, self._frame, self._trials = cpu, rows, frame, sizes.trials
        self._store = open_store(cpu, rows, _demand(rows.source, sizes.proposals), budget)
        self._weights, self._nearest, self._running = budget.array((3, rows.source.rows), "f8")
        columns = (budget.array((sizes.pairs,), dtype) for dtype in _PAIR_DTYPES)
        self._pairs = Pairs(np.zeros(1, np.int64), *columns)
        self._seeds = np.empty(sizes.clusters, np.int64)

    def begin(self, key: Key) -> bool:
        fill_masses(self._rows, self._weights)
        if not np.cumsum(self._weights, out=self._running)[-1]:
            return False
        self._seeds[:1] = in_proportion(self._running, key.uniform(np.arange(1)))
        first = values_of(self._rows.source.take(self._seeds[:1]), self._rows.cosine)
        for block in self._store.blocks(writes=False):
            self._nearest[block.start : block.stop] = self._cpu.distances(block.chunk, first, None)
        return True

    def advance(self, found: int, count: int, key: Key, accept: Key) -> int:
        weights, nearest, running, pairs = self._weights, self._nearest, self._running, self._pairs
        mass = np.cumsum(np.multiply(weights, nearest, out=running), out=running)[-1]
        if not mass:
            return 0
        proposed = in_proportion(running, key.uniform(np.arange(count)))
        cutoffs = nearest[proposed] * accept.uniform(np.arange(count))
        while True:
            table, pairs.listed[0] = _table(self._cpu, self._rows, proposed, self._frame), 0
            for block in self._store.blocks(writes=False):
                self._cpu.find_closer(block.chunk, block.start, table, nearest, pairs)
            del table  # the budget holds one
            if pairs.listed[0] <= len(pairs.rows):
                break
            proposed = proposed[: max(self._trials, len(proposed) // 2)]
        starts, seeds = np.zeros(len(proposed) + 2, np.int64), self._seeds[found:]
        cutoffs[0] = 0  # the first is always accepted, even if its cost is subnormal
        arguments = pairs, proposed, cutoffs, self._trials, weights, mass, nearest, starts, seeds
        return int(choose(*arguments))

    def seeds(self, found: int) -> np.ndarray:
        return self._seeds[:found]

    def close(self) -> None:
        self._store.close()


def greedy_seeds(
    rows: Rows,
    clusters: int,
    key: Key,
    frame: Frame,
    budget: Budget,
    threads: int | None,
    trials: int | None = None,
    backend: Backend | None = None,
) -> np.ndarray:
    """The ids of `clusters` distinct rows, or of all the distinct rows if they are fewer.

    A GPU `backend` does the work if it has room. The seeds are the same.
    """
    source, sizes = rows.source, Sizes.of(rows.source.rows, clusters, trials)
    cpu = (SparseBackend if isinstance(source, SparseSource) else CpuBackend)(threads)
    if source.rows >= 2**31:
        raise InputError(
            f'k-means++ takes fewer than 2**31 rows; use "k-means||" for {source.name}'
        )
    arguments = rows, frame, budget.rest(), sizes
    greedy: Greedy | None = None
    if backend and not isinstance(backend, CpuBackend):
        from flashkm.seeding.device import open_greedy

        greedy = open_greedy(backend, *arguments)
    with closing(greedy or HostGreedy(cpu, *arguments)) as state:
        found = more = int(state.begin(key / "first"))
        sure_to_fit = sizes.pairs // (sizes.trials * source.rows)
        while more and found < clusters:
            steps = max(min(found // 4, clusters - found + 1), sure_to_fit)
            count = min(steps * sizes.trials, sizes.proposals)
            found += (more := state.advance(found, count, key / found, key / found / "accept"))
        return state.seeds(found)
