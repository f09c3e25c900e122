"""Rows and state for the CPU. Rows are read where they lie; state that does not fit is on disk."""

import itertools
from collections.abc import Iterator

import numpy as np

from flashkm.backends.contract import Chunk
from flashkm.backends.cpu import CpuBackend
from flashkm.backends.cpu.threads import run_ranges
from flashkm.backends.sparse import SparseBackend
from flashkm.sources import SparseSource
from flashkm.sources.files import MAX_MAPS
from flashkm.store.base import SLICE_BYTES, SLICE_ROWS, Block, Demand, Rows, read_ahead
from flashkm.store.budget import Budget, free_bytes

_MAX_ROWS = 2**24  # in a block
_MIN_ROWS = 256
_MAX_BUFFER = 2**28  # bytes of rows that had to be converted or decoded
_LONG_BYTES = 2**23  # in a block, beyond which its overhead is less than a copy
_LONG_ROWS = 256  # a cluster in a block, beyond which tiles prune little better
_SCRATCH = 24  # bytes for each row of a block: its moves, its sort keys or its distances


def least_bytes(rows: Rows, demand: Demand, backend: CpuBackend | None = None) -> int:
    """The smallest budget for a HostStore: by default, with the backend that suits the rows."""
    costs = backend or (SparseBackend if isinstance(rows.source, SparseSource) else CpuBackend)
    shape = demand.clusters, rows.source.dim
    fixed = costs.table_bytes(*shape) + costs.thread_bytes(*shape, demand.tile)
    each = _row_bytes(rows, demand, rows.source.zero_copy)
    block = min(_MIN_ROWS, rows.source.rows) * (each + SLICE_BYTES)
    return demand.centroid_bytes + fixed + block + rows.source.working_bytes


def _row_bytes(rows: Rows, demand: Demand, in_place: bool) -> int:
    buffer = 0 if in_place else rows.source.row_bytes
    own = 8 * (rows.weights is not None) + 16 * rows.cosine + 4 * demand.once
    return _SCRATCH + buffer + own + demand.result_bytes


def _block_rows(rows: Rows, demand: Demand, spare: int, in_place: bool) -> int:
    source, cost = rows.source, _row_bytes(rows, demand, in_place)
    more = max(spare // (cost + SLICE_BYTES), (spare - SLICE_ROWS * SLICE_BYTES) // cost)
    most = _MAX_BUFFER
    if in_place and source.rows * source.row_bytes > most:
        # Tiles visit a block's rows in any order, so it and the next must fit the page cache.
        most = max(most, free_bytes() // 4)
    return min(_MIN_ROWS + more, _MAX_ROWS, max(_MIN_ROWS, most // source.row_bytes))


def _has_long_runs(rows: Rows, demand: Demand, spare: int) -> bool:
    """Whether to end a block at each of the source's cuts, which saves copying the rows."""
    source = rows.source
    enough = max(_LONG_BYTES // source.row_bytes, _LONG_ROWS * demand.clusters * bool(demand.tile))
    copied = _block_rows(rows, demand, spare, in_place=False)
    return bool(source.cuts) and source.rows // (len(source.cuts) + 1) >= min(enough, copied)


def _spans(edges: list[int], size: int) -> list[tuple[int, int]]:
    """Each range between two edges, in equal parts of at most `size` rows."""
    starts = []
    for first, last in itertools.pairwise(edges):
        count = -(-(last - first) // size)
        starts += [first + (last - first) * index // count for index in range(count)]
    return list(itertools.pairwise([*starts, edges[-1]]))


def _allocate(demand: Demand, sizes: list[int], budget: Budget) -> list[dict[str, np.ndarray]]:
    """Each block's state: its part of one array of each name, or in a single pass the first."""
    layouts = [demand.layout(size) for size in sizes]
    states: list[dict[str, np.ndarray]] = [{} for _ in sizes]
    for name, (shape, dtype) in demand.layout(max(sizes, default=0)).items():
        lengths = [layout[name][0][0] for layout in layouts]
        if demand.once:
            whole = np.empty(shape, dtype)
        else:
            whole = budget.array((sum(lengths), *shape[1:]), dtype)
        first = 0
        for state, length in zip(states, lengths, strict=True):
            state[name] = whole[first : first + length]
            first += 0 if demand.once else length
    return states


class HostStore:
    def __init__(self, backend: CpuBackend, rows: Rows, demand: Demand, budget: Budget) -> None:
        self._backend, self._rows = backend, rows
        source = rows.source
        budget.take(least_bytes(rows, demand, backend), demand.purpose(rows))

        each = backend.thread_bytes(demand.clusters, source.dim, demand.tile)
        self._threads = backend.threads  # given back on closing
        backend.threads = min(backend.threads, 1 + budget.left // 2 // each)
        budget.take((backend.threads - 1) * each, "the threads")

        # Blocks get half of what is left: tiles prune better in large ones.
        in_place = source.zero_copy or _has_long_runs(rows, demand, budget.left // 2)
        cost = _row_bytes(rows, demand, in_place)
        size = _block_rows(rows, demand, budget.left // 2, in_place)
        self._spans = _spans([0, *(source.cuts if in_place else ()), source.rows], size)
        count, size = (
            len(self._spans),
            max((stop - start for start, stop in self._spans), default=0),
        )
        more = max(0, size - _MIN_ROWS)
        budget.take(more * cost + min(more, SLICE_ROWS) * SLICE_BYTES, "a block of rows")
        self._buffer = None if in_place else np.empty((size, source.dim), source.dtype)

        # A chunk that owns only its weights and norms is worth keeping, and so is a lone one.
        owned = source.rows * 8 * ((rows.weights is not None) + rows.cosine)
        is_view = in_place and len(source.cuts) < MAX_MAPS
        self._keep = count == 1 or (is_view and not demand.once and owned <= budget.left)
        if self._keep and count > 1:
            budget.take(owned, "weights and norms")
        self._chunks: dict[int, Chunk] = {}
        self._states = _allocate(demand, [stop - start for start, stop in self._spans], budget)

    def _load(self, start: int, stop: int) -> Chunk:
        source = self._rows.source
        if self._buffer is None:
            values = source.read(start, stop)
        else:
            values = self._buffer[: stop - start]
            threads = self._backend.exact_threads(stop - start, source.dim)
            run_ranges(
                lambda a, b: source.read(start + a, start + b, values[a:b]), len(values), threads
            )
        return self._backend.load(values, self._rows.read_weights(start, stop), self._rows.cosine)

    def blocks(self, *, writes: bool) -> Iterator[Block]:
        for index, (start, stop) in enumerate(self._spans):
            read_ahead(self._rows.source, start, stop)
            chunk = self._chunks.get(index) or self._load(start, stop)
            if self._keep:
                self._chunks[index] = chunk
            yield Block(start, stop, chunk, self._states[index])

    def shrink(self) -> None:
        raise MemoryError("the host's store holds nothing on a device")

    def close(self) -> None:
        self._backend.threads = self._threads
        self._chunks.clear()
        self._states.clear()
        self._buffer = None
