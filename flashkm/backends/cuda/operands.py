"""Rows and centroids on the device, with the low-precision copies that the screens read."""

import math
from enum import Enum, auto

import numpy as np

from flashkm.backends.contract import Frame, PointBounds
from flashkm.backends.cuda import copies
from flashkm.backends.cuda.context import OCTET, Argument, Context, allocated
from flashkm.backends.cuda.seam import Buffer
from flashkm.sources.base import NATIVE_DTYPES

SLAB = 32  # halves are padded to a multiple of this many features
_RADIUS_BITS = 14  # the scaled radius is just below 2**14, so twice a centroid is still an fp16
_MAX_SCALE_BITS = 400  # keeps a screened distance clear of float64's overflow and underflow


def _padded(dim: int) -> int:
    return -(-dim // SLAB) * SLAB


class Space:
    """A frame on the device. The screens see `(point - origin) * scale`."""

    def __init__(self, context: Context, frame: Frame) -> None:
        self.frame = frame
        bits = _RADIUS_BITS - math.frexp(frame.radius)[1]
        self.scale = 2.0 ** max(-_MAX_SCALE_BITS, min(bits, _MAX_SCALE_BITS))
        with np.errstate(all="ignore"):
            shift = (frame.pivot * self.scale).astype(np.float32)
            rounded = shift.astype(np.float64) / self.scale
            moved = float(np.sqrt(np.sum(((rounded - frame.pivot) * self.scale) ** 2)))
            # An origin that float32 holds costs narrow rows no precision, if one is near enough.
            near = moved < 2 ** (_RADIUS_BITS - 1)
            self.shift_error = np.float32(0 if near else moved * 1.001)
        points = np.stack([frame.pivot, rounded if near else frame.pivot])
        both, self.shift = context.empty(points.shape, float), context.empty(shift.shape, "f4")
        context.upload(both, points, points.nbytes)
        context.upload(self.shift, shift, shift.nbytes)
        self.pivot, self.origin = both[:1], both[1:]

    @staticmethod
    def device_bytes(dim: int) -> int:
        return allocated(16 * dim, 4 * dim)

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.origin, self.shift, np.float64(self.scale)


class Chunk:
    """Stored rows. Their screen copy is made on first use, and again for another frame."""

    def __init__(self, context: Context, values: Buffer, weights: Buffer | None, cosine: bool):
        self._context = context
        self._values, self.weights = values, weights
        self.rows, self.dim = values.shape
        self._cosine, self._dtype = cosine, NATIVE_DTYPES.index(values.dtype.name)
        self._lengths: Buffer | None = None
        self.drop_screen()

    @property
    def values(self) -> Buffer:
        return self._values

    @staticmethod
    def screen_bytes(rows: int, dim: int, tensor: bool) -> int:
        return allocated(16 * rows, 2 * rows * _padded(dim) * tensor)

    def arguments(self, span: slice = slice(None)) -> tuple[Argument, ...]:
        """ROWS_PARAMETERS, for these rows."""
        context, dtype = self._context, self._dtype
        if self._cosine and self._lengths is None:
            self._lengths = context.empty((self.rows,), np.float64)
            whole = self.values, None, dtype, self.rows, self.dim
            context.launch("row_lengths", context.blocks(OCTET * self.rows), *whole, self._lengths)
        values, lengths = self.values[span], None if self._lengths is None else self._lengths[span]
        return values, lengths, dtype, values.shape[0], self.dim

    def drop_screen(self) -> None:
        self._frame: Frame | None = None
        self._facts: Buffer | None = None
        self._halves: Buffer | None = None

    def screen(self, space: Space, tensor: bool) -> tuple[Buffer | None, Buffer | None]:
        """Each row's facts, and with `tensor` its halves."""
        if self._frame is not space.frame or tensor != (self._halves is not None):
            context = self._context
            self.drop_screen()
            self._facts = context.empty((self.rows, 4), np.float32)
            if tensor:
                self._halves = context.empty((self.rows, _padded(self.dim)), np.float16)
            context.launch(
                "screen_rows",
                context.blocks(OCTET * self.rows),
                *(*self.arguments(), *space.arguments, space.shift_error),
                *(self._facts, self._halves),
            )
            self._frame = space.frame
        return self._facts, self._halves

    # An assignment says which stored rows it is about to read. Here they are all on the device.

    def begin_pass(
        self, table: "Table", tensor: bool, labels: Buffer | None, aging: PointBounds | None
    ) -> None:
        """`labels` is None in a fresh pass. Rows that `aging` clears will not be read."""

    def fetch(self, kernel: str, *choice: Argument) -> None:
        """The rows that this kernel of copies.cu chooses."""

    def end_pass(self) -> None:
        pass


class _Present(Enum):
    NONE = auto()
    FETCHED = auto()  # only in a pass, as is the next
    UNCLEARED = auto()
    ALL = auto()


class PinnedChunk(Chunk):
    """Rows that live in pinned host memory, and come to a slot on the device when they are needed.

    While their halves are on the device, an assignment needs only the undecided and moved ones.
    """

    def __init__(
        self, context: Context, home: Buffer, slot: Buffer, weights: Buffer | None, cosine: bool
    ) -> None:
        super().__init__(context, slot, weights, cosine)
        self._home = home
        self.vacate()

    def vacate(self) -> None:
        """The slot holds other rows now."""
        self._present = _Present.NONE

    @property
    def values(self) -> Buffer:
        """In a pass, only the rows that it has asked for. Otherwise all."""
        if self._present is _Present.NONE:
            self._context.device.copy(self._context.stream, self._values, self._home)
            self._present = _Present.ALL
        return self._values

    def begin_pass(
        self, table: "Table", tensor: bool, labels: Buffer | None, aging: PointBounds | None
    ) -> None:
        if labels is None or self._present is _Present.ALL:
            return
        if tensor and self._halves is not None and self._frame is table.space.frame:
            self._present = _Present.FETCHED
        elif aging:
            self._copy("fetch_uncleared", table.facts, table.drifts, labels, *aging)
            self._present = _Present.UNCLEARED

    def fetch(self, kernel: str, *choice: Argument) -> None:
        if self._present is _Present.FETCHED:
            self._copy(kernel, *choice)

    def end_pass(self) -> None:
        if self._present is _Present.UNCLEARED:  # what was made from the other rows is garbage
            self.drop_screen()
            self._lengths = None
        if self._present is not _Present.ALL:
            self.vacate()

    def _copy(self, kernel: str, *choice: Argument) -> None:
        copies.launch(self._context, kernel, self._home, self._values, *choice)


class Table:
    """The centroids in three precisions, and how far each moved when they were last set."""

    def __init__(self, context: Context, space: Space, clusters: int, dim: int, tensor: bool):
        self._context, self.space, self.clusters, self.dim = context, space, clusters, dim
        self.centroids = context.empty((clusters, dim), np.float64)
        self.singles = context.empty((clusters, dim), np.float32)
        self.halves = context.empty((clusters, _padded(dim)), np.float16) if tensor else None
        self.norms = context.empty((clusters,), np.float32)
        self.drifts = context.empty((clusters,), np.float32)
        self.facts = context.empty((5,), np.float32)

    @staticmethod
    def device_bytes(clusters: int, dim: int, tensor: bool) -> int:
        each = (8 * dim, 4 * dim, 2 * _padded(dim) * tensor, 4, 4)
        return allocated(*(clusters * size for size in each), 20)

    def set(self, centroids: Buffer, moved: bool) -> None:
        """There may be fewer centroids than it was made for."""
        self.clusters = centroids.shape[0]
        self._context.clear(self.facts)
        self._context.launch(
            "screen_centroids",
            self._context.blocks(OCTET * self.clusters),
            *(centroids, self.clusters, self.dim, *self.space.arguments, moved),
            *(self.centroids, self.drifts, self.facts, self.singles, self.halves, self.norms),
        )

    def operands(self, chunk: Chunk, tensor: bool) -> tuple[Argument, ...]:
        """OPERANDS_PARAMETERS."""
        rows = (*chunk.arguments(), *self.space.arguments, *chunk.screen(self.space, tensor))
        return (*rows, self.clusters, self.facts, self.singles, self.halves, self.norms)
