"""Rows as FAISS wants them: a sample, float32 pieces, or a transformed copy."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flashkm.backends.faiss import as_float32, pieces, too_long
from flashkm.errors import InputError
from flashkm.sampling import sampled
from flashkm.settings import Resources
from flashkm.sources import ArraySource, Source, SparseSource, is_paths, open_vectors
from flashkm.sources.sparse import canonical_csr
from flashkm.sources.views import dense
from flashkm.store import Rows
from flashkm.survey import refuse_values


def vectors_of(data: Any, dim: int) -> Source:
    """An array, a path or a source, which must have `dim` columns."""
    if is_paths(data):
        data = open_vectors(data)
    elif hasattr(data, "tocsr"):
        data = dense(SparseSource(canonical_csr(data, "x"), "x"))
    source = data if isinstance(data, Source) else ArraySource(np.asarray(data), "x")
    if source.dim != dim:
        raise InputError(f"{source.name} has {source.dim:,} values a row; expected d={dim:,}")
    return source


def at_most(
    count: int | None, rows: Rows, seed: int, resources: Resources
) -> tuple[Rows, Resources]:
    """All the rows, or a uniform sample of `count` if there are more, and the resources left."""
    if count is None or rows.source.rows <= count:
        return rows, resources
    budget = resources.budget()
    sample = sampled(rows, count, seed, budget)
    return sample, dataclasses.replace(resources, memory_limit=budget.left)


def float32_pieces(
    source: Source, start: int = 0, stop: int | None = None
) -> Iterator[tuple[slice, np.ndarray]]:
    """Some rows, all by default, checked: FAISS would drop a row with a NaN without a word."""
    for piece in pieces(start, source.rows if stop is None else stop, source.dim):
        values = source.read(piece.start, piece.stop)
        single, usable = as_float32(values)
        if not usable.all():
            bad = int(usable.argmin())
            if np.isfinite(values[bad]).all():
                raise too_long(source.locate(piece.start + bad))
            refuse_values(Rows(source), piece.start + bad, piece.stop)
        yield piece, single


def set_aside(
    shape: tuple[int, ...], dtype: DTypeLike, resources: Resources
) -> tuple[np.ndarray, Resources]:
    """An array, on disk if it would take over half of the memory, and the resources left."""
    budget, size = resources.budget(), math.prod(shape) * np.dtype(dtype).itemsize
    array = budget.part(size if size <= budget.left // 2 else 0, "a copy").array(shape, dtype)
    return array, dataclasses.replace(resources, memory_limit=budget.left)


def float32_rows(
    source: Source,
    resources: Resources,
    change: Callable[[np.ndarray], np.ndarray] | None = None,
    dim: int | None = None,
) -> tuple[np.ndarray, Resources]:
    """All rows as one checked array, after a `change` to `dim` columns, and the resources left."""
    if source.zero_copy and source.dtype == np.float32 and change is None:
        for _ in float32_pieces(source):
            pass
        return source.read(0, source.rows), resources
    array, left = set_aside((source.rows, dim or source.dim), np.float32, resources)
    for at, rows in float32_pieces(source):
        array[at] = change(rows) if change else rows
    return array, left


def on_the_sphere(centroids: np.ndarray) -> bool:
    """If so, the greatest inner product is the least cosine distance."""
    return bool(np.allclose(np.linalg.norm(centroids, axis=1), 1, rtol=0, atol=1e-5))
