"""A shard on each worker of a Dask cluster.

When a worker is lost, all the rows are shared out again among those that are there, and the
question is asked again. Shards hold nothing but caches, so the answer is the same.
"""

import asyncio
import dataclasses
import functools
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from operator import add as joined
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future, KilledWorker, LocalCluster
from distributed.actor import ProxyRPC
from distributed.comm import get_address_host
from distributed.protocol import to_serialize

import flashkm
from flashkm.backends.contract import Backend
from flashkm.errors import DeviceError
from flashkm.pools.base import Allowance, M, S
from flashkm.pools.split import SplitPool, T, merged, spans_of
from flashkm.pools.worker import Delivered, Order, Resident, answer, describe
from flashkm.shard import Shape
from flashkm.sources import ArraySource, Source
from flashkm.sources.dask import DaskSource, is_dask_array
from flashkm.store import Rows

WAIT_SECONDS = 120  # for a first worker
MAX_LOSSES = 5  # in the course of one pass
BULK_BYTES = 2**23  # of centroids for all workers; past it, they pass them on and add the sums
PIECE_BYTES = 2**24  # of rows, weights or labels in the driver's memory at a time
_POLL_SECONDS = 0.25


class _Seat(NamedTuple):
    worker: str
    start: int
    stop: int
    actor: Future


class ClusterPool(SplitPool):
    """`backend` is the driver's, for seeding and for the update."""

    def __init__(
        self, client: Client, backend: Backend, rows: Rows, shape: Shape, allowance: Allowance
    ) -> None:
        super().__init__(backend, rows)
        if not isinstance(rows.source, ArraySource):
            self.rows = dataclasses.replace(rows, source=_HeldByWorkers(rows.source, self))
        self._client, self._given, self._shape, self._allowance = client, rows, shape, allowance
        self._seats: list[_Seat] = []
        self._workers: list[str] = []  # on whom the work in hand depends
        self._is_whole, self._lock = False, threading.Lock()
        self._waiter = ThreadPoolExecutor(thread_name_prefix="flashkm-gather")
        self.name = "Dask"

    def fold(self, task: Callable[[Rows, int], M]) -> M:
        return self._ask(methodcaller("fold", task), merged)

    def take(self, ids: np.ndarray) -> np.ndarray:
        order = np.argsort(ids)
        parts = self._ask(methodcaller("take", ids[order]), joined)
        out, done = np.empty((len(ids), parts[0].shape[1]), parts[0].dtype), 0
        for part in parts:
            out[order[done : done + len(part)]] = part
            done += len(part)
        return out

    def close(self) -> None:
        """Dask frees an actor when its future goes."""
        self._seats, self._last = [], None
        self._waiter.shutdown(wait=False)

    def _ask(self, question: Callable[[Any], T], add: Callable[[T, T], T], size: int = 0) -> T:
        def attempt() -> T:
            if 0 < size * len(self._seats) <= BULK_BYTES:
                return self._broadcast(question, add)
            return self._total(question, add, bulky=size > 0)

        return self._despite_losses(attempt)

    def _scan_and_label(self, centroids: np.ndarray, scan: S, labels: np.ndarray) -> S:
        def attempt() -> S:
            total: S = self._total(methodcaller("label", self._setup, centroids, scan), merged)
            for seat in self._seats:
                for start, stop in _pieces(seat.stop - seat.start, labels.itemsize):
                    piece = self._submit(seat, methodcaller("labels", start, stop))
                    labels[seat.start + start : seat.start + stop] = self._result(piece)
            return total

        return self._despite_losses(attempt)

    # One question

    def _submit(self, seat: _Seat, question: Any, *arguments: Any) -> Future:
        where = {"workers": [seat.worker], "pure": False, "priority": 1}
        return self._client.submit(answer, seat.actor, question, *arguments, **where)

    def _total(self, question: Any, add: Callable[[T, T], T], bulky: bool = False) -> T:
        centroid_bytes = 8 * self._shape.clusters * self._given.source.dim
        if centroid_bytes * len(self._seats) > BULK_BYTES:
            (question,) = self._client.scatter([question], hash=False)
        answers = [self._submit(seat, question) for seat in self._seats]
        while bulky and len(answers) > 1:
            pairs = zip(answers[::2], answers[1::2], strict=False)
            odd = answers[len(answers) // 2 * 2 :]
            answers = [self._client.submit(add, *pair, pure=False) for pair in pairs] + odd
        return functools.reduce(add, map(self._result, answers))

    def _broadcast(self, question: Any, add: Callable[[T, T], T]) -> T:
        """Quicker than tasks, but every answer comes to the driver at once."""

        async def ask_all() -> list[Any]:
            calls = (self._call(seat, question) for seat in self._seats)
            return await asyncio.gather(*calls, return_exceptions=True)

        replies = self._unless_lost(lambda: self._client.sync(ask_all))
        for reply in replies:
            if isinstance(reply, BaseException):  # a restarted worker does not know the actor's key
                raise CancelledError if isinstance(reply, OSError | KeyError) else reply
            if reply["status"] != "OK":
                raise reply["exception"]
        return functools.reduce(add, (reply["result"] for reply in replies))

    async def _call(self, seat: _Seat, question: Any) -> Any:
        """As Dask's `Actor` calls a method, but through this client and not the default one.

        The scheduler would copy the arrays, and connect anew for every call.
        """
        client, direct = self._client, self._client.direct_to_workers
        if direct is None:
            direct = isinstance(client.cluster, LocalCluster)
        worker = client.rpc(seat.worker) if direct else ProxyRPC(client.scheduler, seat.worker)
        return await worker.actor_execute(
            actor=seat.actor.key, function="answer", args=[to_serialize(question)]
        )

    def _result(self, future: Future) -> Any:
        try:
            return self._unless_lost(future.result)
        except BaseException:
            future.cancel()
            raise

    def _unless_lost(self, call: Callable[[], Any]) -> Any:
        """Dask would wait for ever for work that only a lost worker may do."""
        result = self._waiter.submit(call)
        while not wait([result], _POLL_SECONDS).done:
            if self._missing():
                raise CancelledError
        return result.result()

    def _missing(self) -> set[str]:
        return set(self._workers) - set(self._client.nthreads())

    def _despite_losses(self, attempt: Callable[[], T]) -> T:
        with self._lock:
            for _ in range(MAX_LOSSES):
                try:
                    if not self._is_whole:
                        self._share_out()
                    return attempt()
                except (CancelledError, KilledWorker):
                    pass
                except Exception:
                    time.sleep(_POLL_SECONDS)  # the scheduler may hear of a loss after we do
                    if not self._missing():
                        raise
                self._is_whole = False
        raise DeviceError(
            f"Dask workers or their data were lost {MAX_LOSSES} times in one pass; "
            "see their logs, and whether they ran out of memory"
        )

    # Sharing out the rows

    def _share_out(self) -> None:
        """In proportion to the workers' threads. The old shards give up their memory first."""
        old, self._seats, self._workers = self._seats, [], []
        threads, cards = self._roll_call()
        self._workers = sorted(cards)
        for seat in old:
            if seat.worker in cards and seat.actor.status == "finished":
                self._result(self._submit(seat, methodcaller("close")))
        old.clear()

        rows, hosts = self._given, Counter(map(get_address_host, self._workers))
        spans = spans_of(rows.source.rows, [threads[worker] for worker in self._workers])
        seen: Counter[tuple[str, str | None]] = Counter()
        for worker, (start, stop) in zip(self._workers, spans, strict=True):
            if start == stop:
                continue
            host = get_address_host(worker)
            order = Order(
                *(self._source_for(start, stop), start, rows.weights is not None, rows.cosine),
                *(self._shape, self._allowance, hosts[host], seen[host, cards[worker]]),
            )
            seen[host, cards[worker]] += 1
            (sent,) = self._client.scatter([order], workers=[worker], hash=False)
            actor = self._client.submit(Resident, sent, actor=True, workers=[worker], pure=False)
            self._seats.append(_Seat(worker, start, stop, actor))
        devices = self._total(methodcaller("device"), joined)
        for receipt in [receipt for seat in self._seats for receipt in self._deliver(seat)]:
            self._result(receipt)
        count = f"{len(devices)} Dask worker{'s' * (len(devices) > 1)}"
        self.name, self._is_whole = f"{count} ({', '.join(sorted(set(devices)))})", True

    def _roll_call(self) -> tuple[dict[str, int], dict[str, str | None]]:
        """Each worker's threads, and the GPUs that it may see."""
        try:
            self._client.wait_for_workers(1, WAIT_SECONDS)
        except TimeoutError:
            raise DeviceError(f"the Dask cluster had no worker for {WAIT_SECONDS} s") from None
        threads, cards = self._client.nthreads(), {}
        replies = self._client.run(describe, workers=list(threads), on_error="return")
        for worker, reply in replies.items():
            if isinstance(reply, OSError):  # it has just gone
                continue
            found = reply if isinstance(reply, Exception) else f"it has {reply[0]}"
            if found != f"it has {flashkm.__version__}":
                raise DeviceError(
                    f"the Dask worker {worker} needs flashkm {flashkm.__version__}: {found}"
                )
            cards[worker] = reply[1]
        if not cards:
            raise CancelledError
        return threads, cards

    @functools.cached_property
    def _reads_files(self) -> bool:
        return "files" in self._given.source.describe()

    def _source_for(self, start: int, stop: int) -> Source:
        source = self._given.source
        if self._reads_files:
            return source.slice(start, stop)
        return Delivered(source.name, start, stop - start, source.dim, source.dtype)

    def _deliver(self, seat: _Seat) -> Iterator[Future]:
        """Send what the worker cannot read for itself."""
        source, weights = self._given.source, self._given.weights
        if isinstance(source, DaskSource):
            yield from self._compute_on(seat, False, source.array)
        elif not self._reads_files:
            self._send_to(seat, False, source.read, source.row_bytes)
        if is_dask_array(weights):
            yield from self._compute_on(seat, True, weights)
        elif weights is not None:
            self._send_to(seat, True, self._given.read_weights, 8)

    def _compute_on(self, seat: _Seat, weights: bool, array: Any) -> Iterator[Future]:
        part = array[seat.start : seat.stop]
        chunks = part.to_delayed().ravel().tolist()
        futures = self._client.compute(chunks, workers=[seat.worker], allow_other_workers=True)
        starts = itertools.accumulate(part.chunks[0], initial=0)
        for start, future in zip(starts, futures, strict=False):
            yield self._submit(seat, Resident.receive, weights, start, future)

    def _send_to(
        self, seat: _Seat, weights: bool, read: Callable[[int, int], Any], row_bytes: int
    ) -> None:
        for start, stop in _pieces(seat.stop - seat.start, row_bytes):
            values = read(seat.start + start, seat.start + stop)
            (sent,) = self._client.scatter([values], workers=[seat.worker], hash=False)
            self._result(self._submit(seat, Resident.receive, weights, start, sent))


def _pieces(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([*range(0, rows, max(1, PIECE_BYTES // row_bytes)), rows])


class _HeldByWorkers(Source):
    """The few rows that the driver needs come from the workers, which have decoded them."""

    zero_copy = False

    def __init__(self, source: Source, pool: ClusterPool) -> None:
        self._source, self._pool = source, weakref.proxy(pool)
        self.name, self.rows = source.name, source.rows
        self.dim, self.dtype = source.dim, source.dtype

    def take(self, ids: np.ndarray) -> np.ndarray:
        return self._pool.take(ids)

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        rows = self.take(np.arange(start, min(stop, self.rows)))
        if out is None:
            return rows
        out[:] = rows
        return out

    def locate(self, row: int) -> str:
        return self._source.locate(row)
