"""Centre and scale eight rows into float32, the first step of both fast screens."""

from typing import Any, NamedTuple

import numpy as np

from flashkm.backends.cpu.jit import inline, step
from flashkm.backends.cpu.rows import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    UINT8,
    Chunk,
    decode,
    decode_few,
    decode_single,
    safely,
)
from flashkm.backends.cpu.screen import Panels, Table
from flashkm.backends.cpu.simd import (
    convert,
    fma,
    full,
    lane_numbers,
    load,
    store,
    transposed,
    where,
)


class _Frame(NamedTuple):
    """The few fields of the table and the panels that are needed: a call copies its arguments."""

    pivot: np.ndarray
    single_pivot: np.ndarray
    scale: float
    centred: np.ndarray
    partial: np.ndarray


@inline
def _factor(chunk: Chunk, row: int, frame: _Frame) -> Any:
    return frame.scale / chunk.norms[row] if len(chunk.norms) else frame.scale


@inline
def _centre_double(chunk: Chunk, ids: np.ndarray, frame: _Frame) -> None:
    """Centre and scale eight rows in float64, and round them to float32."""
    dim, size = chunk.dim, chunk.itemsize
    for r in range(8):
        factor = _factor(chunk, ids[r], frame)
        square = full(8, np.float32(0))
        for f in range(0, dim, 8):
            at = (ids[r] * dim + f) * size
            whole = f + 8 <= dim
            values = decode(chunk.data, at, chunk.kind) if whole else decode_few(chunk, at, dim - f)
            centred = convert(fma(values, factor, load(frame.pivot, f, 8) * -1.0), np.float32)
            store(frame.centred[r], f, centred)
            square = fma(centred, centred, square)
        store(frame.partial[r], 0, square)


@inline
def _put(values: Any, factor: Any, pivot: Any, out: np.ndarray, f: int, square: Any) -> Any:
    centred = fma(values, factor, pivot * -1.0)
    store(out, f, centred)
    return square + centred * centred


@inline
def _centre_single(chunk: Chunk, ids: np.ndarray, frame: _Frame, kind: int) -> None:
    """The same in float32, which rounds as often unless the metric is cosine. Two rows go
    together, so that neither waits for its sum."""
    dim, size, data = chunk.dim, chunk.itemsize, chunk.data
    whole = dim & -8
    is_value = lane_numbers(8) < dim - whole
    for r in range(0, 8, 2):
        a, b = ids[r] * dim * size, ids[r + 1] * dim * size
        by_a = np.float32(_factor(chunk, ids[r], frame))
        by_b = np.float32(_factor(chunk, ids[r + 1], frame))
        to_a, to_b = frame.centred[r], frame.centred[r + 1]
        of_a = of_b = full(8, np.float32(0))
        for f in range(0, whole, 8):
            pivot = load(frame.single_pivot, f, 8)
            of_a = _put(decode_single(data, a + f * size, kind), by_a, pivot, to_a, f, of_a)
            of_b = _put(decode_single(data, b + f * size, kind), by_b, pivot, to_b, f, of_b)
        if whole < dim:
            pivot = load(frame.single_pivot, whole, 8)
            values = where(is_value, decode_single(*safely(chunk, a + whole * size), kind), 0.0)
            of_a = _put(values, by_a, pivot, to_a, whole, of_a)
            values = where(is_value, decode_single(*safely(chunk, b + whole * size), kind), 0.0)
            of_b = _put(values, by_b, pivot, to_b, whole, of_b)
        store(frame.partial[r], 0, of_a)
        store(frame.partial[r + 1], 0, of_b)


@step
def _centre(chunk: Chunk, ids: np.ndarray, frame: _Frame) -> float:
    """Each dtype gets its own copy of the loop."""
    cosine = frame.scale if len(chunk.norms) else 0.0
    if chunk.kind == FLOAT64 or not len(frame.single_pivot):
        _centre_double(chunk, ids, frame)
        return cosine * 2.0**-50
    if chunk.kind == FLOAT32:
        _centre_single(chunk, ids, frame, FLOAT32)
    elif chunk.kind == UINT8:
        _centre_single(chunk, ids, frame, UINT8)
    elif chunk.kind == FLOAT16:
        _centre_single(chunk, ids, frame, FLOAT16)
    elif chunk.kind == BFLOAT16:
        _centre_single(chunk, ids, frame, BFLOAT16)
    else:
        _centre_single(chunk, ids, frame, INT8)
    return cosine * 2.0**-22


@inline
def centre(chunk: Chunk, ids: np.ndarray, table: Table, panels: Panels) -> float:
    """Fill `centred` and `partial`. Returns the error that cosine adds by multiplying each row
    by its norm's reciprocal."""
    frame = _Frame(table.pivot, table.single_pivot, table.scale, panels.centred, panels.partial)
    return _centre(chunk, ids, frame)


@inline
def totals(partial: np.ndarray) -> Any:
    """The sum of each of eight rows of eight."""
    a, b, c, d, e, f, g, h = transposed(
        load(partial, 0, 8),
        load(partial, 8, 8),
        load(partial, 16, 8),
        load(partial, 24, 8),
        load(partial, 32, 8),
        load(partial, 40, 8),
        load(partial, 48, 8),
        load(partial, 56, 8),
    )
    return ((a + b) + (c + d)) + ((e + f) + (g + h))
