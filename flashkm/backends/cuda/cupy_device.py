"""The seam over CuPy. CuPy is imported when the first device is opened."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flashkm.backends.cuda import catalog, signature
from flashkm.backends.cuda.seam import Buffer, Event, Kernel, Properties, Stream
from flashkm.sources.base import engine_dtype

_PORTABLE_AND_MAPPED = 0x01 | 0x02  # cudaHostRegister's flags, which CuPy does not name


@dataclass(eq=False, slots=True)
class Memory:
    """A `seam.Buffer`: an address and a shape. CuPy's own arrays are not needed for that.

    An iteration makes dozens of views while the card waits, so they are built directly.
    """

    owner: Any  # frees the memory when its last view goes
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    device: int | None  # None for pinned memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> "Memory":
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            raise TypeError(f"a buffer takes only a contiguous slice of rows, got {rows!r}")
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        shape = (max(stop - start, 0), *self.shape[1:])
        return Memory(self.owner, self.address + offset, shape, self.dtype, self.device)

    def reshape(self, shape: tuple[int, ...]) -> "Memory":
        if -1 in shape:
            rest = math.prod(self.shape) // -math.prod(shape)
            shape = tuple(rest if size == -1 else size for size in shape)
        return self._as(shape, self.dtype)

    def view(self, dtype: DTypeLike) -> "Memory":
        last = self.shape[-1] * self.dtype.itemsize // np.dtype(dtype).itemsize
        return self._as((*self.shape[:-1], last), np.dtype(dtype))

    def _as(self, shape: tuple[int, ...], dtype: np.dtype) -> "Memory":
        other = Memory(self.owner, self.address, shape, dtype, self.device)
        if other.nbytes != self.nbytes:
            raise ValueError(f"cannot view {self.shape} {self.dtype} as {shape} {dtype}")
        return other


def pack_arguments(
    kernel: str,
    parameters: Sequence[tuple[str, type[np.generic] | None]],
    args: Sequence[Buffer | np.generic | None],
    device: int,
) -> tuple[np.generic, ...]:
    """The arguments as NumPy scalars of exactly the sizes that the kernel reads."""
    if len(args) != len(parameters):
        raise TypeError(f"{kernel} takes {len(parameters)} arguments, got {len(args)}")
    packed: list[np.generic] = []
    for (name, scalar), arg in zip(parameters, args, strict=True):
        if scalar is None and arg is None:
            packed.append(np.uint64(0))
        elif scalar is None and isinstance(arg, Memory) and arg.device in (device, None):
            packed.append(np.uint64(arg.address))
        elif scalar is not None and isinstance(arg, scalar):
            packed.append(arg)
        else:
            wanted = scalar.__name__ if scalar else f"a buffer on device {device}"
            raise TypeError(f"{kernel}: {name} must be {wanted}, got {arg!r}")
    return tuple(packed)


@dataclass(frozen=True, eq=False)
class _Registration:
    """Owns the pinning of an array that is not ours."""

    array: np.ndarray


class CupyDevice:
    def __init__(self, index: int) -> None:
        import cupy

        self.index = index
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        self._modules: dict[tuple[str, tuple[str, ...]], Any] = {}
        card = self._runtime.getDeviceProperties(index)
        self.properties = Properties(
            name=card["name"].decode(),
            capability=10 * card["major"] + card["minor"],
            multiprocessors=card["multiProcessorCount"],
            shared_bytes=card["sharedMemPerBlockOptin"],
        )

    def _current(self) -> Any:
        """A context in which this device is the thread's current one.

        Leaving it selects the device before, and since CUDA 12 that creates a context there. A
        thread that has used no GPU counts as being on GPU 0, so it is moved here for good.
        """
        if not self._cupy.cuda.driver.ctxGetCurrent():
            self._runtime.setDevice(self.index)
        return self._cupy.cuda.Device(self.index)

    def free_bytes(self) -> int:
        with self._current():
            cached = self._cupy.get_default_memory_pool().free_bytes()
            return int(self._runtime.memGetInfo()[0] + cached)

    def empty(self, stream: Stream, shape: tuple[int, ...], dtype: DTypeLike) -> Memory:
        # The pool hands freed memory only to the stream that was current when it was allocated.
        # Its OutOfMemoryError is a MemoryError.
        with self._current(), stream:
            pointer = self._cupy.cuda.alloc(math.prod(shape) * np.dtype(dtype).itemsize)
        return Memory(pointer, pointer.ptr, shape, np.dtype(dtype), self.index)

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> Memory:
        # Not from CuPy's pinned pool, which rounds sizes up to a power of two and keeps them.
        cuda, size = self._cupy.cuda, max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        try:
            with self._current():
                memory = cuda.PinnedMemory(size, self._runtime.hostAllocPortable)
        except self._runtime.CUDARuntimeError as error:
            raise MemoryError(f"cannot pin {size:,} bytes of host memory: {error}") from error
        pointer = cuda.PinnedMemoryPointer(memory, 0)
        return Memory(pointer, pointer.ptr, shape, np.dtype(dtype), None)

    def pin(self, array: np.ndarray) -> Memory:
        owner, start = _Registration(array), array.ctypes.data
        try:
            with self._current():
                self._runtime.hostRegister(start, array.nbytes, _PORTABLE_AND_MAPPED)
                weakref.finalize(owner, self._unpin, array).atexit = False
                # Unlike allocated memory, it may have another address on the device.
                address = self._runtime.pointerGetAttributes(start).devicePointer
        except self._runtime.CUDARuntimeError as error:
            raise MemoryError(f"cannot pin {array.nbytes:,} bytes in place: {error}") from error
        return Memory(owner, address, array.shape, array.dtype, None)

    def _unpin(self, array: np.ndarray) -> None:
        with self._current():
            self._runtime.hostUnregister(array.ctypes.data)

    def adopt(self, stream: Stream, array: Any, convert: bool) -> Memory:
        # `from_dlpack` has the producer make the current stream wait for its own.
        with self._current(), stream:
            view = self._cupy.from_dlpack(array)
            dtype = engine_dtype(view.dtype, "it") if convert else view.dtype
            if dtype != view.dtype:
                view = view.astype(dtype, order="C")
            elif not view.flags.c_contiguous:
                view = self._cupy.ascontiguousarray(view.view(f"u{dtype.itemsize}"))
        return Memory(view, view.data.ptr, view.shape, dtype, self.index)

    def host(self, pinned: Buffer) -> np.ndarray:
        if not isinstance(pinned, Memory) or pinned.device is not None:
            raise TypeError("the host can read only pinned memory")
        offset = pinned.address - pinned.owner.ptr
        return np.ndarray(pinned.shape, pinned.dtype, buffer=pinned.owner, offset=offset)

    def stream(self) -> Stream:
        with self._current():
            return self._cupy.cuda.Stream(non_blocking=True)

    def record(self, stream: Stream) -> Event:
        with self._current():
            return stream.record(self._cupy.cuda.Event(disable_timing=True))

    def wait(self, stream: Stream, event: Event) -> None:
        with self._current():
            stream.wait_event(event)

    def synchronize(self, event: Event) -> None:
        with self._current():
            event.synchronize()

    def copy(self, stream: Stream, target: Buffer, source: Buffer) -> None:
        assert isinstance(target, Memory) and isinstance(source, Memory)
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.nbytes} bytes to {target.nbytes}")
        with self._current():
            kind = self._runtime.memcpyDefault
            self._runtime.memcpyAsync(
                target.address, source.address, source.nbytes, kind, stream.ptr
            )

    def fill(self, stream: Stream, target: Buffer, byte: int) -> None:
        assert isinstance(target, Memory)
        with self._current():
            self._runtime.memsetAsync(target.address, byte, target.nbytes, stream.ptr)

    def compile(self, source: str, name: str) -> Kernel:
        parameters = signature.parameters(source, name)
        function = self._function(source, name)
        with self._current():  # CuPy shares a function among callers, so none may lower its limit
            room = self.properties.shared_bytes - function.shared_size_bytes
            function.max_dynamic_shared_size_bytes = room

        def launch(
            stream: Stream,
            grid: tuple[int, ...],
            block: tuple[int, ...],
            args: Sequence[Buffer | np.generic | None],
            shared_bytes: int = 0,
        ) -> None:
            if min(*grid, *block) < 1:  # CuPy would make it 1
                raise ValueError(f"{name}: the grid {grid} or the block {block} is empty")
            packed = pack_arguments(name, parameters, args, self.index)
            with self._current(), stream:
                function(grid, block, packed, shared_mem=shared_bytes)

        return launch

    def _function(self, source: str, name: str) -> Any:
        """A file's `extern "C"` kernels are compiled together; any other is compiled alone."""
        plain = "<" not in name and 'extern "C"' in source
        key = (source, () if plain else (name,))
        with self._current():
            if key not in self._modules:
                include = f'#include "{catalog.PTX_HEADER}"'
                header = catalog.read(catalog.PTX_HEADER).replace("#pragma once", "")
                code = source.replace(include, header, 1).replace(include, "")
                self._modules[key] = self._cupy.RawModule(
                    code=code, options=("--std=c++17",), name_expressions=key[1] or None
                )
            return self._modules[key].get_function(name)
