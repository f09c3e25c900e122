"""A range of rows with their labels, bounds and running sums.

All of that state is a cache: a reply depends only on the rows and on the centroids asked about.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from flashkm.backends.contract import Array, Backend, Sums, Table, Tally
from flashkm.backends.fixed import FixedPoint
from flashkm.bounds import Bounds
from flashkm.errors import DeviceFullError
from flashkm.nearest import slices_of
from flashkm.scans import Slice
from flashkm.store import Budget, Demand, Rows, least_host_bytes, open_store
from flashkm.survey import Scales, Survey, survey_block


class Reply(NamedTuple):
    sums: Sums  # the shard's own, valid until it is asked about other centroids
    tally: Callable[[], np.ndarray]  # the pass's counters; may wait for the device


class _Kept:
    """A download that waits only once. `functools.cache` is slow to set up for every pass."""

    def __init__(self, fetch: Callable[[], np.ndarray]) -> None:
        self._fetch = fetch
        self._value: np.ndarray | None = None

    def __call__(self) -> np.ndarray:
        if self._value is None:
            self._value = self._fetch()
        return self._value


class Shape(NamedTuple):
    """What a shard makes room for."""

    clusters: int  # at most
    algorithm: str = "auto"
    limbs: int = 2  # of a sum, at most

    @classmethod
    def expected(cls, rows: Rows, clusters: int, algorithm: str) -> "Shape":
        """Before the survey. Of n real values, the least is seldom far below 1/n of the largest."""
        source = rows.source
        smallest = 2.0**-8 / (1 if source.dtype.kind in "iu" else source.rows * source.dim)
        precision = np.finfo(source.centroid_dtype).nmant + 1
        likely = FixedPoint.covering(1.0, smallest, precision, source.rows)
        return cls(clusters, algorithm, max(2, likely.limbs))

    def sums_bytes(self, dim: int) -> int:
        return 8 * self.clusters * self.limbs * (dim + 1)

    def exchange_bytes(self, dim: int) -> int:
        """One set of sums and one of centroids, on their way between a shard and the driver."""
        return self.sums_bytes(dim) + 8 * self.clusters * dim


Method = TypeVar("Method", bound=Callable[..., Any])


def _retried(method: Method) -> Method:
    """If the device runs out of memory, take less of it and call the method again."""

    @functools.wraps(method)
    def call(self: "Shard", *arguments: Any, **keywords: Any) -> Any:
        while True:
            with suppress(DeviceFullError):  # shrink outside it: a traceback holds buffers
                return method(self, *arguments, **keywords)
            self._shrink()

    return cast(Method, call)


class Shard:
    """`offset` is the id of the shard's first row among all rows."""

    def __init__(
        self, backend: Backend, rows: Rows, shape: Shape, budget: Budget, offset: int = 0
    ) -> None:
        self.backend, self.rows, self.offset = backend, rows, offset
        self._groups = rows.batch.groups(backend) if rows.batch else None
        self._widest = _bounds(backend, rows, shape)
        self._store = open_store(backend, rows, _demand(self._widest, rows, shape), budget)
        self._tally = backend.zeros((len(Tally),), np.int64)
        self._table: Table | None = None
        self._last: tuple[Array, Reply] | None = None

    @_retried
    def survey(self, pivot: np.ndarray, fingerprint: bool = False) -> Survey:
        survey, offset = Survey(), self.offset if fingerprint else None
        for block in self._store.blocks(writes=False):
            survey |= survey_block(self.backend, self.rows, block, pivot, offset)
        return survey

    @_retried
    def begin(self, scales: Scales, clusters: int) -> None:
        """Take the scales that all shards agree on, and the number of centroids to expect."""
        self.clusters, self.bounds = clusters, self._widest.narrowed(clusters)
        width = scales.values.limbs * self.rows.source.dim + scales.mass.limbs
        digits = self.backend.zeros((self.clusters, width), np.int64)
        self._sums, self._frame = Sums(digits, scales.values, scales.mass), scales.frame
        self._table = self._last = None

    def forget(self) -> None:
        """Drop the cache, as before centroids that have nothing to do with the last."""
        self._last = None

    @_retried
    def step(self, centroids: Array) -> Reply:
        """Label every row, and return each cluster's sums.

        The array of the previous call is taken to hold the same centroids still.
        """
        if self._last and self._last[0] is centroids:
            return self._last[1]
        backend, count = self.backend, max(self.rows.source.rows, 1)
        last, self._last = self._last, None  # an exception from here on leaves no cache
        table, self._table = self._table, None
        if last:
            tally = last[1].tally() / count
            self.bounds.advance(tally[Tally.MOVED], tally[Tally.COMPUTED] / self.clusters)
        else:
            self.bounds.restart()
            backend.clear(self._sums.digits)
        backend.clear(self._tally)
        table = backend.prepare(centroids, self._frame, table)
        for block in self._store.blocks(writes=True):
            backend.assign(
                block.chunk,
                table,
                block.state["labels"],
                self._tally,
                fresh=not last,
                bounds=self.bounds.of(block.state),
                sums=self._sums,
                groups=self._groups and self._groups._replace(offset=block.start),
            )
        reply = Reply(self._sums, _Kept(backend.download_later(self._tally)))
        self._table, self._last = table, (centroids, reply)
        return reply

    def slices(self, centroids: Array, targets: Array | None = None) -> Iterator[Slice]:
        """Every row's label and true distance, in order: to `targets[label]`, if given."""
        done = self.offset
        while True:
            with suppress(DeviceFullError):
                for part in self._slices(centroids, centroids if targets is None else targets):
                    if part.start + len(part.labels) > done:
                        yield part.starting_at(done)
                        done = part.start + len(part.labels)
                return
            self._shrink()

    def _slices(self, centroids: Array, targets: Array) -> Iterator[Slice]:
        self.step(centroids)
        last, self._last = self._last, None  # an abandoned pass leaves the state arbitrary
        for block in self._store.blocks(writes=False):
            yield from slices_of(self.backend, self.rows, block, targets, self.offset)
        self._last = last

    def _shrink(self) -> None:
        self._table = self._last = None
        self._store.shrink()

    def close(self) -> None:
        self._table = self._last = None
        self._store.close()


def least_shard_bytes(backend: Backend, rows: Rows, shape: Shape) -> int:
    """The smallest budget for a shard."""
    return least_host_bytes(backend, rows, _demand(_bounds(backend, rows, shape), rows, shape))


def _bounds(backend: Backend, rows: Rows, shape: Shape) -> Bounds:
    no_tiles = rows.batch and shape.algorithm != "lloyd"
    return Bounds("hamerly" if no_tiles else shape.algorithm, backend, rows.source, shape.clusters)


def _demand(bounds: Bounds, rows: Rows, shape: Shape) -> Demand:
    clusters, dim = shape.clusters, rows.source.dim
    # Two sets of centroids and the sums, and the same again for seeding and the best start.
    held = 2 * (16 * clusters * dim + shape.sums_bytes(dim))
    points = bounds.algorithm == "hamerly"
    return Demand(bounds.layout, clusters, held, tile=bounds.tile, point_bounds=points)
