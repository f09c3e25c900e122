"""Another source's rows, rearranged as they are read. Messages still name the user's row."""

from collections.abc import Iterator

import numpy as np

from flashkm.sources.array import ArraySource
from flashkm.sources.base import Source
from flashkm.sources.sparse import SparseSource

_PIECE_BYTES = 2**16, 2**18


class Copy(ArraySource):
    """Values that stand for the rows of `base`."""

    def __init__(self, base: Source, values: np.ndarray) -> None:
        super().__init__(values, base.name)
        self._base = base

    def locate(self, row: int) -> str:
        return self._base.locate(row)

    def slice(self, start: int, stop: int) -> Source:
        return Copy(self._base.slice(start, stop), self.read(start, stop))


class View(Source):
    """A source that makes its rows from those of `base`."""

    zero_copy = False

    def __init__(self, base: Source, rows: int) -> None:
        self.base, self.rows = base, rows
        self.name, self.dim, self.dtype = base.name, base.dim, base.dtype
        self.working_bytes = base.working_bytes

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((stop - start, self.dim), self.dtype) if out is None else out
        for first, last in self._pieces(start, stop):
            out[first - start : last - start] = self.take(np.arange(first, last))
        return out

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Ranges of rows that take little memory beside all of them, when read from `base`."""
        least, most = _PIECE_BYTES
        size = min(max(least, (stop - start) * self.row_bytes // 32), most)
        step = max(1, size // max(self.base.row_bytes, 64))
        return ((first, min(first + step, stop)) for first in range(start, stop, step))


class _Dense(View):
    def take(self, ids: np.ndarray) -> np.ndarray:
        return self.base.take(ids)

    def locate(self, row: int) -> str:
        return self.base.locate(row)


def dense(source: Source) -> Source:
    """The same rows, for work that the sparse backend does not do."""
    return _Dense(source, source.rows) if isinstance(source, SparseSource) else source


class Reordered(View):
    """The rows with the given ids, in their order."""

    def __init__(self, base: Source, ids: np.ndarray) -> None:
        super().__init__(base, len(ids))
        self._ids = ids

    def take(self, ids: np.ndarray) -> np.ndarray:
        return self.base.take(self._ids[ids])

    def locate(self, row: int) -> str:
        return self.base.locate(int(self._ids[row]))


class Subspaces(View):
    """Every row's first `dim / count` values, then every row's next ones, and so on."""

    def __init__(self, base: Source, count: int) -> None:
        super().__init__(base, base.rows * count)
        self.dim = base.dim // count

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((stop - start, self.dim), self.dtype) if out is None else out
        base, whole = self.base, np.dtype((np.void, self.row_bytes))  # copies a row in one go
        for space in range(start // base.rows, -(-stop // base.rows)):
            offset = space * base.rows
            span = max(start, offset), min(stop, offset + base.rows)
            for first, last in [span] if base.zero_copy else self._pieces(*span):
                values = base.read(first - offset, last - offset).view(whole)
                out[first - start : last - start].view(whole)[:, 0] = values[:, space]
        return out

    def take(self, ids: np.ndarray) -> np.ndarray:
        out = np.empty((len(ids), self.dim), self.dtype)
        for first, last in self._pieces(0, len(ids)):
            spaces, rows = np.divmod(ids[first:last], self.base.rows)
            values = self.base.take(rows).reshape(len(rows), -1, self.dim)
            out[first:last] = values[np.arange(len(rows)), spaces]
        return out

    def locate(self, row: int) -> str:
        return f"subspace {row // self.base.rows} of {self.base.locate(row % self.base.rows)}"


class Stack(View):
    """The rows of a (problems, rows, d) array of any strides, problem by problem."""

    def __init__(self, array: np.ndarray, name: str) -> None:
        self._array, self._each = array, array.shape[1]
        flat = array.reshape(-1, array.shape[2]) if array.flags.c_contiguous else array[0]
        super().__init__(ArraySource(flat, name), len(array) * self._each)
        self._is_flat = self.base.rows == self.rows
        self.zero_copy = self._is_flat and self.base.zero_copy

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        return self.base.read(start, stop, out) if self._is_flat else super().read(start, stop, out)

    def take(self, ids: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._array[np.divmod(ids, self._each)], self.dtype)

    def locate(self, row: int) -> str:
        return f"row {row % self._each} of {self.name}[{row // self._each}]"
