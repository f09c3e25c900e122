"""The backend contract for sparse rows. Centroids and sums are dense, as on the CPU backend.

Labels are the contract's. Reported distances are right to about twelve digits, not to the byte.
There are no bounds and no groups: every pass scores every row against every centroid.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashkm.backends.contract import Array, Chunk, Frame, Sums, Table, Tally
from flashkm.backends.cpu import CpuBackend, means
from flashkm.backends.cpu.greedy import Pairs
from flashkm.backends.cpu.rows import frozen, padded
from flashkm.backends.cpu.threads import run_ranges, threads_for
from flashkm.backends.sparse import kernels

_NO_INTS, _NO_TABLE = np.empty(0, np.int32), np.empty((0, 0))
_NO_SINGLES, _NO_DOUBLES = frozen(np.empty(0, np.float32)), frozen(np.empty(0))
_LOOKUP_COST = 64  # of finding a non-zero's column, in the dense screen's multiply-adds
_PRODUCT_COST = 4
_THREAD_OBJECTS = 2**14  # bytes


class _Table:
    """Refers to the centroids, which must stay as they are until their last `assign`."""

    def __init__(self, centroids: kernels.Centroids, spare: np.ndarray) -> None:
        self.centroids, self.spare = centroids, spare


def _stored(chunk: kernels.Chunk) -> np.ndarray:
    values = chunk.singles if len(chunk.singles) else chunk.doubles
    return values[chunk.starts[0] : chunk.starts[-1]]


def _work(chunk: kernels.Chunk, clusters: int) -> int:
    return (len(_stored(chunk)) + chunk.rows) * (_LOOKUP_COST + _PRODUCT_COST * clusters)


class SparseBackend(CpuBackend):
    @staticmethod
    def table_bytes(clusters: int, dim: int) -> int:
        """The centroids by column, two lists of their octets, and the origin."""
        return 8 * padded(clusters) * dim + clusters * (padded(dim) + 32) + 9 * padded(dim)

    @staticmethod
    def thread_bytes(clusters: int, dim: int, tile: int) -> int:
        return 8 * padded(clusters) + _THREAD_OBJECTS

    def load(self, rows: Any, weights: np.ndarray | None, cosine: bool) -> Chunk:
        """`rows` is (values, int32 columns, int64 starts of the rows, d), in canonical form."""
        values, columns, starts = map(frozen, rows[:3])
        both = (values, _NO_DOUBLES) if values.itemsize == 4 else (_NO_SINGLES, values)
        weights = _NO_DOUBLES if weights is None else frozen(np.require(weights, requirements="A"))
        chunk = kernels.Chunk(
            *both, columns, starts, len(starts) - 1, rows[3], weights, _NO_DOUBLES
        )
        if not cosine:
            return chunk
        norms = np.sqrt(self.distances(chunk, np.zeros((1, chunk.dim)), None))
        norms[norms == 0] = 1
        norms[norms == np.inf] = np.nan  # an overflow must not pass for a zero row
        return chunk._replace(norms=frozen(norms))

    def magnitudes(self, chunk: Chunk) -> tuple[float, float]:
        if not len(values := _stored(chunk)):
            return 0.0, np.inf
        dense = CpuBackend(self.threads)
        return dense.magnitudes(dense.load(values[:, None], None, False))

    def prepare(self, centroids: Array, frame: Frame, previous: Table | None = None) -> Table:
        return _Table(self._describe(centroids), previous.spare if previous else _NO_TABLE)

    def assign(
        self,
        chunk: Chunk,
        table: Table,
        labels: np.ndarray,
        tally: np.ndarray,
        *,
        fresh: bool,
        bounds: Any = None,
        sums: Sums | None = None,
        groups: Any = None,
    ) -> None:
        assert bounds is None and groups is None
        new = np.empty(chunk.rows, np.int32)
        rechecked = self._search(kernels.neighbours, chunk, table, new.reshape(-1, 1), _NO_TABLE)
        tally[Tally.RECHECKED] += sum(rechecked)
        tally[Tally.COMPUTED] += chunk.rows * len(table.centroids.values)
        tally[Tally.INVALID] += np.count_nonzero(new < 0)
        np.maximum(new, 0, out=new)
        if fresh:
            labels.fill(-1)
        moved = np.flatnonzero(new != labels).astype(np.int32)
        tally[Tally.MOVED] += len(moved)
        if sums is not None:
            self.move_rows(chunk, np.stack([moved, labels[moved], new[moved]], axis=1), sums)
        labels[:] = new

    def neighbours(self, chunk: Chunk, table: Table, count: int) -> tuple[np.ndarray, np.ndarray]:
        labels, distances = np.empty((chunk.rows, count), np.int32), np.empty((chunk.rows, count))
        self._search(kernels.neighbours, chunk, table, labels, distances)
        return np.maximum(labels, 0, out=labels), distances

    def move_rows(self, chunk: Chunk, moves: np.ndarray, sums: Sums) -> None:
        forms, clusters = map(means.format_of, (sums.values, sums.mass)), len(sums.digits)
        arguments = chunk, moves, sums.digits, *forms
        threads = min(clusters, self._threads(chunk, 1, len(moves) / chunk.rows))
        run_ranges(lambda *span: kernels.move_rows(*arguments, *span), clusters, threads)

    def postings(self, rows: Any, cosine: bool) -> kernels.Postings:
        """Rows, as `load` takes them, made ready to be the `table` of `find_closer`."""
        chunk = self.load(rows, None, cosine)
        owners = np.repeat(np.arange(chunk.rows, dtype=np.int32), np.diff(chunk.starts))
        values = _stored(chunk) / (chunk.norms[owners] if cosine else np.float64(1))
        columns = chunk.columns[chunk.starts[0] : chunk.starts[-1]]
        starts = np.bincount(columns + 1, minlength=chunk.dim + 1).cumsum()
        squares = np.bincount(owners, values * values, chunk.rows).astype(np.float64)
        order = np.argsort(columns, kind="stable")
        return kernels.Postings(chunk, squares, starts, owners[order], values[order])

    def find_closer(
        self, chunk: Chunk, offset: int, table: Table, nearest: np.ndarray, pairs: Pairs
    ) -> None:
        def find(start: int, stop: int) -> None:
            dots = np.empty(table.chunk.rows)
            kernels.find_closer(chunk, offset, table, nearest, pairs, dots, start, stop)

        run_ranges(find, chunk.rows, self._threads(chunk, table.chunk.rows))

    def distances(self, chunk: Chunk, centroids: Array, labels: Array | None) -> np.ndarray:
        out, picks = np.empty(chunk.rows), _NO_INTS if labels is None else labels
        arguments = chunk, self._describe(centroids), picks, out
        threads = self._threads(chunk, 1)
        run_ranges(lambda *span: kernels.own_distances(*arguments, *span), chunk.rows, threads)
        return out

    def all_distances(self, chunk: Chunk, centroids: Array, out: np.ndarray) -> None:
        table = _Table(self._describe(centroids), _NO_TABLE)
        self._search(kernels.all_distances, chunk, table, out)

    def _threads(self, chunk: Chunk, clusters: int, share: float = 1.0) -> int:
        return threads_for(int(_work(chunk, clusters) * share), self.threads)

    def _describe(self, values: np.ndarray) -> kernels.Centroids:
        clusters, dim = values.shape
        octets = np.empty((clusters, padded(dim) // 8 + 1), np.int32)
        centroids = kernels.Centroids(frozen(values), np.empty(clusters), octets, _NO_TABLE)
        threads = min(clusters, self.exact_threads(clusters, dim))
        run_ranges(lambda *span: kernels.describe(centroids, *span), clusters, threads)
        return centroids

    def _search(
        self, kernel: Callable[..., Any], chunk: Chunk, table: _Table, *outputs: np.ndarray
    ) -> list[Any]:
        """Run a kernel that scores rows against every centroid. Returns each range's result."""
        clusters, dim = table.centroids.values.shape
        if not table.centroids.by_column.size and 2 * len(_stored(chunk)) > dim:
            if not table.spare.size:
                table.spare = np.zeros((dim, padded(clusters)))
            table.centroids = table.centroids._replace(by_column=table.spare)
            threads = self.exact_threads(clusters, dim)
            run_ranges(lambda *span: kernels.transpose(table.centroids, *span), dim, threads)
        results = []

        def search(start: int, stop: int) -> None:
            estimates = np.empty(padded(clusters))
            results.append(kernel(chunk, table.centroids, *outputs, estimates, start, stop))

        run_ranges(search, chunk.rows, self._threads(chunk, clusters), _work(chunk, clusters))
        return results
