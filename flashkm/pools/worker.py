"""A shard on a Dask worker. This module runs there, and `cluster` on the driver."""

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
from distributed import get_worker

import flashkm
from flashkm.backends.devices import open_backends
from flashkm.errors import BudgetError
from flashkm.pools.base import Allowance, M, S
from flashkm.pools.inline import InlinePool
from flashkm.pools.member import Member, Setup
from flashkm.pools.pages import Pages, Trimmed
from flashkm.shard import Shape
from flashkm.sources import Source
from flashkm.sources.cached import CachedSource
from flashkm.store import Budget, Rows
from flashkm.store.budget import free_bytes

# Shares of a worker's own limit. By default Dask pauses it at 0.8, and kills it at 0.95.
_WORKING_SHARE, _RESIDENT_SHARE = 0.5, 0.6


def describe() -> tuple[str, str | None]:
    return flashkm.__version__, os.environ.get("CUDA_VISIBLE_DEVICES")


class Delivered(CachedSource):
    """Rows that are sent to the worker, a piece at a time, before any is read."""

    def __init__(self, name: str, first: int, rows: int, dim: int, dtype: np.dtype) -> None:
        self.name, self._first, self.rows, self.dim, self.dtype = name, first, rows, dim, dtype
        self._plan([0], 0)
        self._done[:] = True

    def put(self, start: int, values: np.ndarray) -> None:
        self._mapped()
        self._write(start, np.ascontiguousarray(values, self.dtype))

    def locate(self, row: int) -> str:
        return super().locate(self._first + row)

    def _decode(self, start: int, stop: int) -> Iterator[np.ndarray]:
        raise AssertionError("every row was delivered")

    def __reduce__(self) -> tuple[Any, ...]:
        return Delivered, (self.name, self._first, self.rows, self.dim, self.dtype)


@dataclass(frozen=True)
class Order:
    """What one worker is to hold."""

    source: Source
    offset: int
    weighted: bool
    cosine: bool
    shape: Shape
    allowance: Allowance
    neighbours: int  # workers on its machine, itself included
    card: int  # its number among those that see the same GPUs


class Resident(Member):
    """A Dask actor, which is never spilled or moved, and goes when the driver does."""

    def __init__(self, order: Order) -> None:
        worker, source, allowance = get_worker(), order.source, order.allowance
        self._lock, self._limit = threading.Lock(), worker.memory_manager.memory_limit or 0
        named = allowance.device
        device = named if isinstance(named, str) else named[order.card % len(named)]
        threads = allowance.threads or worker.state.nthreads
        backend = open_backends(device, threads, allowance.kind, 1, order.card)[0]

        self._weights = Delivered("weights", order.offset, source.rows, 1, np.dtype(np.float64))
        weights = self._weights.read(0, source.rows)[:, 0] if order.weighted else None
        self._source, self._labels = source, np.empty(0, np.int32)
        self._budget = Budget(allowance.host or self._free(order), allowance.device_limit)
        self._pages = Pages(int(_RESIDENT_SHARE * self._limit))
        if self._limit and source.rows * source.row_bytes > self._limit // 10:
            source = Trimmed(source, self._pages)
        rows = Rows(source, weights, order.cosine)
        try:
            self._budget.take(order.shape.exchange_bytes(source.dim) * 3, "the sums")
            super().__init__(InlinePool(backend, rows, order.shape, self._budget, order.offset))
        except BudgetError as error:
            raise BudgetError(f"on the worker {worker.address}, {error}") from None

    def _free(self, order: Order) -> int:
        free = free_bytes() * 4 // 5 // order.neighbours
        if not self._limit:
            return free
        used = psutil.Process().memory_info()
        own = used.rss - getattr(used, "shared", 0)
        return min(free, max(int(_WORKING_SHARE * self._limit) - own, self._limit // 16))

    def answer(self, question: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock, self._pages.watched():
            return question(self, *arguments)

    def device(self) -> list[str]:
        return [self.shard.backend.name]

    def receive(self, weights: bool, start: int, values: np.ndarray) -> None:
        target = self._weights if weights else self._source
        assert isinstance(target, Delivered)
        target.put(start, values)

    def take(self, ids: np.ndarray) -> list[np.ndarray]:
        """Its own among some rows, whose ids ascend."""
        first, last = np.searchsorted(ids, (self.span.start, self.span.stop))
        return [self.shard.rows.source.take(ids[first:last] - self.span.start)]

    def fold(self, task: Callable[[Rows, int], M]) -> M:
        return self.shard.fold(task)

    def label(self, setup: Setup, centroids: np.ndarray, scan: S) -> S:
        if not len(self._labels):
            self._labels = self._budget.array((self.shard.rows.source.rows,), np.int32)
        return self.scan(setup, centroids, scan, self._labels)

    def labels(self, start: int, stop: int) -> np.ndarray:
        return self._labels[start:stop].copy()

    def close(self) -> None:
        self.shard.close()


def answer(actor: Any, question: Callable[..., Any], *arguments: Any) -> Any:
    """A task. It runs on the worker's own threads, so that Dask sees the work."""
    resident: Any = get_worker().state.actors[actor.key]
    return resident.answer(question, *arguments)
