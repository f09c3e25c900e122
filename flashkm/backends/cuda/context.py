"""What lasts as long as a device does: its streams, compiled kernels and small pinned buffers."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flashkm.backends.cuda import catalog
from flashkm.backends.cuda.seam import Buffer, Device, Kernel
from flashkm.errors import DeviceFullError

THREADS = 256  # of a block, in every kernel but the rectangle
OCTET = 8  # threads that share a row
MAX_SPARE_BYTES = 2**24  # of pinned memory kept for the next call, since pinning is slow
_ALLOCATION = 512  # CuPy rounds sizes up to this

Argument = Buffer | np.generic | int | None


def allocated(*sizes: int) -> int:
    """The device memory that buffers of these sizes take."""
    return sum(-(-size // _ALLOCATION) * _ALLOCATION for size in sizes)


def flat(buffer: Buffer) -> Buffer:
    return buffer.reshape((math.prod(buffer.shape),)).view(np.uint8)


def carve(raw: Buffer, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
    """An array on the first of these bytes."""
    return raw[: math.prod(shape) * np.dtype(dtype).itemsize].view(dtype).reshape(shape)


class Context:
    """Every kernel runs on `stream`, so memory from `empty` may be dropped at any time."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream, self.copy_stream = device.stream(), device.stream()
        self.verdicts: dict[str, str | None] = {}  # by subject: why it failed its self-check
        self._kernels: dict[str, Kernel] = {}
        self._spare: list[Buffer] = []
        self._arrivals: list[Callable[[], None]] = []
        self._lock = threading.RLock()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        try:
            return self.device.empty(self.stream, shape, dtype)
        except MemoryError as error:
            raise DeviceFullError(f"GPU {self.device.index} is out of memory: {error}") from error

    def clear(self, buffer: Buffer) -> None:
        self.device.fill(self.stream, buffer, 0)

    def blocks(self, threads: int) -> int:
        """The grid of a grid-stride loop with this much work."""
        return min(-(-threads // THREADS), 8 * self.device.properties.multiprocessors)

    def launch(
        self, name: str, grid: int, *args: Argument, threads: int = THREADS, shared_bytes: int = 0
    ) -> None:
        """A Python int or bool is passed as an `int`."""
        if name not in self._kernels:
            self._kernels[name] = self.device.compile(catalog.source_of(name), name)
        packed = [np.int32(arg) if isinstance(arg, int) else arg for arg in args]
        self._kernels[name](self.stream, (grid,), (threads,), packed, shared_bytes)

    def borrow(self, size: int) -> Buffer:
        """At least `size` pinned bytes."""
        with self._lock:
            self._spare.sort(key=lambda buffer: buffer.nbytes)
            for index in range(len(self._spare)):
                if self._spare[index].nbytes >= size:
                    return self._spare.pop(index)
            del self._spare[-1:]  # the new one takes its place, so that spares do not pile up
        return self.device.pinned((allocated(size),), np.uint8)

    def give_back(self, pinned: Buffer) -> None:
        """Return a borrowed buffer, once no copy uses it."""
        with self._lock:
            if pinned.nbytes <= MAX_SPARE_BYTES:
                self._spare.append(pinned)
            while sum(buffer.nbytes for buffer in self._spare) > MAX_SPARE_BYTES:
                del self._spare[0]

    def wait(self) -> None:
        """Wait for `stream`, and complete the downloads that were on it."""
        with self._lock:
            self.device.synchronize(self.device.record(self.stream))
            while self._arrivals:
                self._arrivals.pop()()

    @contextmanager
    def lent(self, *arrays: np.ndarray | None) -> Iterator[list[Any]]:
        """Pinned copies of small arrays, for kernels to use in place. It waits as it ends.

        The arrays are packed end to end, so give those with the widest items first.
        """
        size = sum(array.nbytes for array in arrays if array is not None)
        pinned = rest = self.borrow(size) if size else None
        copies = list[Buffer | None]()
        for array in arrays:
            if array is None or rest is None:
                copies.append(None)
                continue
            copies.append(copy := carve(rest, array.shape, array.dtype))
            self.device.host(copy)[...] = array
            rest = rest[array.nbytes :]
        try:
            yield copies
        finally:
            self.wait()
            if pinned is not None:
                self.give_back(pinned)

    def upload(self, target: Buffer, array: np.ndarray, piece_bytes: int) -> None:
        """Copy a C-contiguous array to the device, a piece at a time, and wait."""
        source, raw = array.reshape(-1).view(np.uint8), flat(target)
        for start in range(0, len(source), piece_bytes):
            piece = source[start : start + piece_bytes]
            pinned = self.borrow(len(piece))
            self.device.host(pinned)[: len(piece)] = piece
            self.device.copy(self.stream, raw[start : start + len(piece)], pinned[: len(piece)])
            self.wait()
            self.give_back(pinned)

    def download_into(self, out: np.ndarray, source: Buffer) -> Callable[[], None]:
        """Start a copy to the host. The result waits for it, unless something else has."""
        pinned = self.borrow(source.nbytes)
        landing, arrived = carve(pinned, source.shape, source.dtype), False

        def arrive() -> None:
            nonlocal arrived
            out[...] = self.device.host(landing)
            arrived = True
            self.give_back(pinned)

        with self._lock:
            self.device.copy(self.stream, landing, source)
            self._arrivals.append(arrive)
        return lambda: None if arrived else self.wait()


_contexts: dict[Device, Context] = {}


def context_of(device: Device) -> Context:
    return _contexts.get(device) or _contexts.setdefault(device, Context(device))


class Scratch:
    """Named device buffers that only grow, so that a repeated call allocates nothing."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: dict[str, Buffer] = {}
        self._views: dict[str, Buffer] = {}  # the latest of each

    def get(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        view = self._views.get(name)
        if view is not None and view.shape == shape and view.dtype == dtype:
            return view
        del view  # a buffer that is outgrown goes before the next is made
        self._views.pop(name, None)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].nbytes < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self._context.empty((size,), np.uint8)
        self._views[name] = carve(self._buffers[name], shape, dtype)
        return self._views[name]

    def release(self) -> None:
        self._buffers.clear()
        self._views.clear()
