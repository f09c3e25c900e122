"""The backend contract on NumPy arrays: each method sizes the work and launches a kernel."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from flashkm.backends.contract import Frame, Groups, PointBounds, Summary, Sums, TileBounds
from flashkm.backends.cpu import exact, greedy, means, screen, settle, transform
from flashkm.backends.cpu.neighbours import neighbours
from flashkm.backends.cpu.points import assign_rows
from flashkm.backends.cpu.prepare import fill_table
from flashkm.backends.cpu.rows import Chunk, chunk_of, magnitudes, padded, with_norms
from flashkm.backends.cpu.screen import PANEL
from flashkm.backends.cpu.threads import (
    LONG_WORK,
    default_threads,
    run,
    run_parts,
    run_ranges,
    threads_for,
)
from flashkm.backends.cpu.tiles import assign_tiles

_NO_INTS, _NO_FLOATS = np.empty(0, np.int32), np.empty(0, np.float32)
_NO_MARGINS = np.empty((0, 0), np.uint16)
_EXACT_COST = 8  # of a float64 difference, in the screen's multiply-adds
_ROW_COST = 16  # values' worth of work that a row costs whatever its length
_PRIVATE_SUMS = 2**16  # bytes up to which each thread sums its own rows, not its own clusters

_Task = Callable[[settle.Scratch, int, int], object]


class Table:
    """The screen's centroids, and each thread's scratch, which lasts as long."""

    def __init__(self, clusters: int, dim: int, frame: Frame) -> None:
        self.screen = screen.new_table(clusters, dim, frame)
        self._tile = PANEL
        self._scratch: list[settle.Scratch] = []

    def scratch(self, threads: int, tile: int = PANEL) -> list[settle.Scratch]:
        if tile > self._tile:
            self._tile, self._scratch = tile, []
        clusters, dim = self.screen.centroids.shape
        while len(self._scratch) < threads:
            self._scratch.append(settle.new_scratch(self._tile, dim, clusters))
        return self._scratch

    def run_ranges(self, task: _Task, count: int, threads: int, work: int) -> None:
        """Call `task(scratch, start, stop)` on equal parts of `range(count)`."""
        scratch = self.scratch(threads)
        run_parts(lambda t, start, stop: task(scratch[t], start, stop), count, threads, work)


class CpuBackend:
    name = "cpu"
    tile_rows = PANEL

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or default_threads()

    @staticmethod
    def table_bytes(clusters: int, dim: int) -> int:
        each = 10 + 4 * screen.uses_singles(clusters, dim) + 2 * screen.uses_coarse(clusters, dim)
        return clusters * (each * dim + 64) + 12 * padded(dim) + 512

    @staticmethod
    def thread_bytes(clusters: int, dim: int, tile: int) -> int:
        buffers = max(8 * PANEL * padded(dim), _PRIVATE_SUMS)
        return settle.scratch_bytes(max(tile, PANEL), dim, clusters) + buffers

    def exact_threads(self, count: int, dim: int) -> int:
        """How many threads are worth waking for `count` float64 distances."""
        return threads_for(count * (dim + _ROW_COST) * _EXACT_COST, self.threads)

    def screen_threads(self, count: int, clusters: int, dim: int) -> int:
        """How many threads are worth waking to screen `count` rows."""
        return threads_for(count * (clusters + _ROW_COST) * (dim + _ROW_COST) // 4, self.threads)

    def _screen_rows(self, task: _Task, chunk: Chunk, table: Table) -> None:
        clusters = len(table.screen.centroids)
        threads = self.screen_threads(chunk.rows, clusters, chunk.dim)
        table.run_ranges(task, chunk.rows, threads, chunk.rows * clusters * chunk.dim)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.zeros(shape, dtype)

    def clear(self, array: np.ndarray) -> None:
        array.fill(0)

    def upload(self, array: np.ndarray) -> np.ndarray:
        return np.array(array, order="C")

    def download(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def download_later(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        return array.copy().copy

    def load(self, rows: np.ndarray, weights: np.ndarray | None, cosine: bool) -> Chunk:
        chunk = chunk_of(rows, weights)
        if not cosine:
            return chunk
        norms = self.distances(chunk, np.zeros((1, chunk.dim)), None)
        np.sqrt(norms, out=norms)
        norms[norms == 0] = 1
        norms[norms == np.inf] = np.nan  # an overflow must not pass for a zero row
        return with_norms(chunk, norms)

    def magnitudes(self, chunk: Chunk) -> tuple[float, float]:
        parts: list[tuple[float, float]] = []
        threads = self.exact_threads(chunk.rows, chunk.dim)
        run_ranges(lambda *span: parts.append(magnitudes(chunk, *span)), chunk.rows, threads)
        largest, smallest = np.transpose(parts)
        return float(largest.max()), float(smallest.min())

    def prepare(self, centroids: np.ndarray, frame: Frame, previous: Table | None = None) -> Table:
        clusters, dim = centroids.shape
        table = previous or Table(clusters, dim, frame)
        chunk = chunk_of(centroids)

        def fill(mine: settle.Scratch, start: int, stop: int) -> None:
            fill_table(chunk, table.screen, mine.panels, mine.ids, start, stop)

        table.run_ranges(fill, clusters, self.exact_threads(clusters, dim), 0)
        squares = table.screen.squares
        table.screen.longest[0] = squares[squares.argmax()]  # quicker than `max` on a few
        return table

    def assign(
        self,
        chunk: Chunk,
        table: Table,
        labels: np.ndarray,
        tally: np.ndarray,
        *,
        fresh: bool,
        bounds: PointBounds | TileBounds | None = None,
        sums: Sums | None = None,
        groups: Groups | None = None,
    ) -> None:
        clusters = len(table.screen.centroids)
        if groups is None:
            groups = Groups(np.array([0, chunk.rows]), np.array([0, clusters]), 0)
        clusters //= len(groups.rows) - 1
        threads = self.screen_threads(chunk.rows, clusters, chunk.dim)
        if isinstance(bounds, TileBounds):
            kernel, tile = assign_tiles, bounds.size
            upper, lower, order, margins = bounds.own, _NO_FLOATS, bounds.order, bounds.margins
        else:
            kernel, tile = assign_rows, PANEL
            upper, lower = bounds or (_NO_FLOATS, _NO_FLOATS)
            order, margins = _NO_INTS, _NO_MARGINS
        claim = max(1, min(settle.RUN, chunk.rows // (16 * threads)) // tile) * tile
        cursor = np.zeros(2, np.int64)
        moves = np.empty((0 if sums is None else chunk.rows, 3), np.int32)
        shared = settle.Pass(
            labels, upper, lower, order, margins, groups, tile, fresh, claim, cursor, moves, tally
        )
        scratch = table.scratch(threads, tile)
        is_long = chunk.rows * clusters * chunk.dim > LONG_WORK * threads
        run(
            lambda part: kernel(chunk, table.screen, shared, scratch[part]),
            threads,
            cursor if is_long else None,
        )
        if sums is not None:
            self.move_rows(chunk, moves[: cursor[1]], sums)

    def neighbours(self, chunk: Chunk, table: Table, count: int) -> tuple[np.ndarray, np.ndarray]:
        labels, distances = np.empty((chunk.rows, count), np.int32), np.empty((chunk.rows, count))

        def search(mine: settle.Scratch, start: int, stop: int) -> None:
            buffers = np.empty((count, PANEL), np.float32), np.empty((PANEL, padded(chunk.dim)))
            neighbours(chunk, table.screen, labels, distances, mine, *buffers, start, stop)

        self._screen_rows(search, chunk, table)
        return labels, distances

    def move_rows(self, chunk: Chunk, moves: np.ndarray, sums: Sums) -> None:
        """Apply int32 triples of (row, old label or -1, new label) to the sums."""
        forms = means.format_of(sums.values), means.format_of(sums.mass)

        def move(some: np.ndarray, digits: np.ndarray, first: int, last: int) -> None:
            row = np.empty(padded(chunk.dim))
            means.move_rows(chunk, some, digits, *forms, row, first, last)

        clusters, threads = len(sums.digits), self.exact_threads(2 * len(moves), chunk.dim)
        if threads == 1 or sums.digits.nbytes > _PRIVATE_SUMS:
            run_ranges(
                functools.partial(move, moves, sums.digits), clusters, min(clusters, threads)
            )
        else:
            copies = [np.zeros_like(sums.digits) for _ in range(threads)]
            parts = np.array_split(moves, threads)
            run(lambda t: move(parts[t], copies[t], 0, clusters), threads)
            for copy in copies:
                sums.digits[...] += copy

    def find_closer(
        self, chunk: Chunk, offset: int, table: Table, nearest: np.ndarray, pairs: greedy.Pairs
    ) -> None:
        """List the centroids closer to row `i` than `nearest[offset + i]`, for k-means++."""
        find = functools.partial(greedy.find_closer, chunk, offset, table.screen, nearest, pairs)
        self._screen_rows(find, chunk, table)

    def form_tiles(self, labels: np.ndarray, bounds: TileBounds) -> None:
        # One sort of 64-bit keys: the label, as many bits of `own` as there is room for, the row.
        row_bits = len(labels).bit_length()
        own_bits = min(31, 63 - row_bits - bounds.margins.shape[1].bit_length())
        keys = labels.astype(np.int64)
        keys <<= own_bits
        keys |= bounds.own.view(np.int32) >> (31 - own_bits)
        keys <<= row_bits
        keys |= np.arange(len(labels), dtype=np.int32)
        keys.sort()
        np.bitwise_and(keys, (1 << row_bits) - 1, out=bounds.order, casting="unsafe")
        bounds.margins.fill(0)

    def distances(
        self, chunk: Chunk, centroids: np.ndarray, labels: np.ndarray | None
    ) -> np.ndarray:
        out, picks = np.empty(chunk.rows), _NO_INTS if labels is None else labels

        def measure(start: int, stop: int) -> None:
            row = np.empty(padded(chunk.dim))
            exact.own_distances(chunk, centroids, picks, out, row, start, stop)

        run_ranges(measure, chunk.rows, self.exact_threads(chunk.rows, chunk.dim))
        return out

    def all_distances(self, chunk: Chunk, centroids: np.ndarray, out: np.ndarray) -> None:
        def measure(start: int, stop: int) -> None:
            rows = screen.aligned((transform.ROWS, padded(chunk.dim)), np.float64)
            squares = np.empty((transform.ROWS, len(centroids)))
            transform.all_distances(chunk, centroids, out, rows, squares, start, stop)

        threads = self.exact_threads(out.size, chunk.dim)
        run_ranges(measure, chunk.rows, threads, out.size * chunk.dim * _EXACT_COST)

    def squared_lengths(self, centroids: np.ndarray) -> np.ndarray:
        origin = np.zeros((1, centroids.shape[1]))
        return CpuBackend.distances(self, chunk_of(centroids), origin, None)

    def column_totals(self, digits: np.ndarray) -> np.ndarray:
        return digits.sum(axis=0)

    def transfer(
        self, values: np.ndarray, weights: np.ndarray | None, moves: np.ndarray, sums: Sums
    ) -> None:
        triples = np.stack([np.arange(len(moves)), *moves.T], axis=1, dtype=np.int32)
        CpuBackend.move_rows(self, chunk_of(values, weights), triples, sums)

    def update(
        self,
        sums: Sums,
        old: np.ndarray,
        new: np.ndarray,
        frame: Frame,
        *,
        single: bool,
        cosine: bool,
        held: np.ndarray | None = None,
    ) -> np.ndarray:
        clusters, dim = old.shape
        forms = means.format_of(sums.values), means.format_of(sums.mass)
        points, summary = np.zeros((2, dim)), np.zeros((clusters, len(Summary)))
        points[0] = frame.pivot

        def update(start: int, stop: int) -> None:
            mean = np.zeros(padded(dim))
            means.update(
                sums.digits, *forms, old, new, points, single, cosine, summary, mean, start, stop
            )

        run_ranges(update, clusters, self.exact_threads(4 * clusters, dim))
        if held is not None and held.any():
            np.copyto(new, old, where=held[:, None])
            summary[held, Summary.SHIFT] = 0
        return summary
