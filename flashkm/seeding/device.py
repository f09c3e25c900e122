"""The rounds of k-means|| and greedy k-means++ with their state on a GPU.

They take the CPU's draws and give its seeds. The host sends a key for each round or pass, and reads
back a count.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

import numpy as np

from flashkm.backends.contract import Backend, Frame, Tally
from flashkm.backends.cuda import passes
from flashkm.backends.cuda.backend import CudaBackend
from flashkm.backends.cuda.context import OCTET, allocated
from flashkm.backends.cuda.seam import Buffer
from flashkm.backends.cuda.selfcheck import DEVICE_BYTES
from flashkm.draws import Key
from flashkm.errors import BudgetError, DeviceFullError, DeviceWarning
from flashkm.geometry import values_of
from flashkm.nearest import single_pass
from flashkm.seeding import selfcheck
from flashkm.seeding.sample import fill_masses
from flashkm.seeding.sizes import MAX_PROPOSALS, Sizes
from flashkm.store import Block, Budget, Rows
from flashkm.store.device import DeviceStore

_LEAST_WORK = 2**26  # multiply-adds in a pass, below which its launches cost more
_THREADS = MAX_PROPOSALS  # of a kernel that is one block

_Shapes = dict[str, tuple[tuple[int, ...], str]]


def _room(backend: CudaBackend, budget: Budget) -> int | None:
    return budget.device_limit and max(budget.device_limit - backend.claimed_bytes, 0)


class _OnDevice:
    """Rows, their weights and distances to the nearest seed, and a table of some of them."""

    def __init__(
        self,
        backend: CudaBackend,
        rows: Rows,
        frame: Frame,
        budget: Budget,
        most: int,
        shapes: _Shapes,
    ) -> None:
        self._backend, self._context, self._rows = backend, backend.context, rows
        self._n, dim = rows.source.rows, rows.source.dim
        shapes = shapes | {"nearest": ((self._n,), "f8"), "drawn": ((most,), "i4")}
        sizes = [np.dtype(dtype).itemsize * int(np.prod(shape)) for shape, dtype in shapes.values()]
        held = allocated(*sizes, 8 * self._n, 8 * most * dim)
        demand = dataclasses.replace(single_pass(most, dim), centroid_bytes=held, once=False)
        budget = budget.rest()
        budget.take(16 * most * dim, "the rows drawn")
        weights = budget.array((self._n,), np.float64)
        fill_masses(rows, weights)
        self._has_weight = bool(weights.any())
        with ExitStack() as stack:
            plain = Rows(rows.source, None, rows.cosine)
            self._store = DeviceStore(backend, plain, demand, budget, _room(backend, budget))
            stack.enter_context(closing(self._store))
            self._arrays = {name: backend.zeros(*shape) for name, shape in shapes.items()}
            self._weights, self._values = backend.upload(weights), backend.zeros((most, dim), "f8")
            self._table = backend.prepare(self._values, frame)
            stack.pop_all()

    def close(self) -> None:
        self._store.close()

    def _blocks(self) -> Iterator[Block]:
        return self._store.blocks(writes=False)  # no state outlasts its pass

    def _gather(self, ids: Buffer) -> None:
        """Make these rows the table."""
        context, count, placement = self._context, ids.shape[0], self._store.placement
        values = self._values[:count]
        if placement.stored_blocks * placement.block_rows >= self._n:
            for block in self._blocks():
                where = *block.chunk.arguments(), block.start
                context.launch(
                    "gather_values", context.blocks(32 * count), *where, ids, count, values
                )
        else:  # a pass would send every row
            taken = self._rows.source.take(self._backend.download(ids).astype(np.int64))
            context.upload(values, values_of(taken, self._rows.cosine), self._backend.piece_bytes)
        self._table.set(values, moved=False)

    def _take_closer(
        self, block: Block, labels: Buffer | None, ids: Buffer, first: bool, owners: Buffer | None
    ) -> None:
        span = slice(block.start, block.stop)
        self._context.launch(
            "take_closer",
            self._context.blocks(OCTET * block.chunk.rows),
            *(*block.chunk.arguments(), self._values, labels, ids, first),
            *(self._arrays["nearest"][span], None if owners is None else owners[span]),
        )


class DeviceRounds(_OnDevice):
    """As `parallel.HostRounds`."""

    def __init__(
        self, backend: CudaBackend, rows: Rows, frame: Frame, budget: Budget, most: int
    ) -> None:
        each = (rows.source.rows,)
        shapes: _Shapes = {"owners": (each, "i4"), "priorities": (each, "u8"), "list": (each, "i4")}
        shapes |= {"listed": ((1,), "i4"), "tally": ((len(Tally),), "i8")}
        super().__init__(backend, rows, frame, budget, most, shapes)

    def draw(self, size: int, key: Key, first: bool) -> bool:
        context, a = self._context, self._arrays
        costs = self._n, self._weights, None if first else a["nearest"]
        found = a["priorities"], a["list"], a["listed"]
        arguments = *costs, np.uint64(key.value), size, *found
        context.launch("draw_top", 1, *arguments, threads=_THREADS)
        context.launch("rank_top", context.blocks(32 * size), *found, size, a["drawn"])
        count = min(size, int(self._backend.download(a["listed"])[0]))
        if not count:
            return False
        self._gather(a["drawn"][:count])
        for block in self._blocks():
            labels = block.state["labels"]
            self._backend.assign(block.chunk, self._table, labels, a["tally"], fresh=True)
            self._take_closer(block, labels, a["drawn"], first, a["owners"])
        return True

    def owners(self) -> np.ndarray:
        return self._backend.download(self._arrays["owners"])


class DeviceGreedy(_OnDevice):
    """As `greedy.HostGreedy`."""

    def __init__(
        self, backend: CudaBackend, rows: Rows, frame: Frame, budget: Budget, sizes: Sizes
    ) -> None:
        clusters, self._trials, most, capacity = sizes
        self._clusters, self._capacity = clusters, capacity
        shapes: _Shapes = {"running": ((rows.source.rows,), "f8"), "seeds": ((clusters,), "i4")}
        shapes |= {"pairs": ((capacity, 16), "u1"), "order": ((capacity,), "i4")}
        shapes |= {"counts": ((most,), "i4"), "outcome": ((2,), "u8")}
        super().__init__(backend, rows, frame, budget, most, shapes)

    def begin(self, key: Key) -> bool:
        if not self._has_weight:
            return False
        seed = self._arrays["seeds"][:1]
        self._propose(None, key, seed)
        self._gather(seed)
        for block in self._blocks():
            self._take_closer(block, None, seed, True, None)
        return True

    def advance(self, found: int, count: int, key: Key, accept: Key) -> int:
        context, a, tensor = self._context, self._arrays, self._table.halves is not None
        pairs = a["pairs"], self._capacity, a["outcome"][:1]
        self._propose(a["nearest"], key, a["drawn"][:count])
        while True:
            context.clear(a["outcome"])
            context.clear(a["counts"])
            self._gather(a["drawn"][:count])
            for block in self._blocks():
                chunk, listing = block.chunk, (block.start, a["nearest"], *pairs, a["counts"])
                operands = chunk, self._table, chunk.rows
                passes.search(context, "find_closer", *operands, *listing, tensor=tensor)
            context.launch("scan_bins", 1, count, a["counts"])
            grouped = *pairs, a["counts"], a["order"]
            context.launch("group_pairs", context.blocks(self._capacity), *grouped)
            context.launch(
                "choose",
                1,
                *(*grouped, a["drawn"], count, np.uint64(accept.value), self._trials),
                *(self._weights, a["running"][self._n - 1 :], a["nearest"]),
                *(a["seeds"][found:], self._clusters - found, a["outcome"][1:]),
                threads=_THREADS,
            )
            listed, chosen = map(int, self._backend.download(a["outcome"]))
            if listed <= self._capacity:
                return chosen
            count = max(self._trials, count // 2)

    def seeds(self, found: int) -> np.ndarray:
        return self._backend.download(self._arrays["seeds"][:found]).astype(np.int64)

    def _propose(self, nearest: Buffer | None, key: Key, out: Buffer) -> None:
        costs, running = (self._n, self._weights, nearest), self._arrays["running"]
        arguments = *costs, np.uint64(key.value), out.shape[0], running, out
        self._context.launch("propose", 1, *arguments, threads=_THREADS)


def _is_worthwhile(backend: CudaBackend, rows: Rows, budget: Budget, most: int) -> bool:
    """Whether there is enough work for the device, and room at least for its self-check."""
    work, room = rows.source.rows * rows.source.dim * most, _room(backend, budget)
    return work >= _LEAST_WORK and (room is None or room >= DEVICE_BYTES)


def _is_sound(
    backend: CudaBackend, rows: Rows, name: str, check: Callable[..., str | None], kind: type
) -> bool:
    tensor = backend.require(rows.source.dim, tiles=False)
    subject = f"{'tensor-core' if tensor else 'portable'} {name}"
    failure = backend.failure(subject, lambda trial: check(partial(kind, trial)), tensor)
    if failure:
        warnings.warn(f"{failure}; seeding on the host instead", DeviceWarning, stacklevel=2)
    return not failure


def open_rounds(
    backend: Backend, sample: Rows, frame: Frame, budget: Budget, size: int
) -> DeviceRounds | None:
    """None leaves the work to the host, as for the next."""
    assert isinstance(backend, CudaBackend)
    if _is_worthwhile(backend, sample, budget, size):
        with suppress(BudgetError, DeviceFullError):
            if _is_sound(backend, sample, "k-means||", selfcheck.rounds, DeviceRounds):
                return DeviceRounds(backend, sample, frame, budget, size)
    return None


def open_greedy(
    backend: Backend, rows: Rows, frame: Frame, budget: Budget, sizes: Sizes
) -> DeviceGreedy | None:
    assert isinstance(backend, CudaBackend)
    fits = sizes.proposals <= MAX_PROPOSALS and sizes.pairs < 2**31
    if fits and _is_worthwhile(backend, rows, budget, sizes.proposals):
        with suppress(BudgetError, DeviceFullError):
            if _is_sound(backend, rows, "k-means++", selfcheck.greedy, DeviceGreedy):
                return DeviceGreedy(backend, rows, frame, budget, sizes)
    return None
