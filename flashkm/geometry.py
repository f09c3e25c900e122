"""A few rows on the host: their values as centroids, and the frame that they span."""

import numpy as np

from flashkm.backends.contract import Frame
from flashkm.backends.cpu import CpuBackend
from flashkm.sources import Source, SparseSource
from flashkm.store import Rows

_PIVOT_ROWS = 63


def distances_to(point: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    cpu = CpuBackend(1)
    return cpu.distances(cpu.load(vectors, None, False), point[None].copy(), None)


def lengths_of(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(distances_to(np.zeros(vectors.shape[1]), vectors))


def values_of(vectors: np.ndarray, cosine: bool) -> np.ndarray:
    """A float64 copy, normalised under cosine as the backends do it."""
    values = np.array(vectors, np.float64, order="C")
    if cosine and len(values):
        norms = lengths_of(values)[:, None]
        norms[norms == np.inf] = np.nan  # an overflow must not pass for a zero row
        with np.errstate(invalid="ignore"):  # callers name the rows that are not finite
            np.divide(values, norms, out=values, where=norms != 0)
    return values


def as_centroids(vectors: np.ndarray, rows: Rows) -> np.ndarray:
    """Vectors as starting centroids: float64, holding values of the data's centroid dtype."""
    values = values_of(vectors, rows.cosine)
    values[:] = values.astype(rows.source.centroid_dtype, copy=False)
    return values


def _spread(count: int) -> np.ndarray:
    picks = min(count, _PIVOT_ROWS)
    return np.array([count * i // picks for i in range(picks)])


def _median(values: np.ndarray) -> np.ndarray:
    return np.sort(values, axis=0)[len(values) // 2].copy()


def pivot_of(rows: Rows) -> np.ndarray:
    """A central point that outliers do not drag away: the median of some evenly spread rows."""
    if isinstance(rows.source, SparseSource):
        return np.zeros(rows.source.dim)  # from any other point, a distance costs every column
    pivot = _median(values_of(rows.source.take(_spread(rows.source.rows)), rows.cosine))
    return np.where(np.isfinite(pivot), pivot, 0.0).astype(rows.source.centroid_dtype).astype(float)


def pivot_bytes(source: Source) -> int:
    return 24 * (1 if isinstance(source, SparseSource) else _PIVOT_ROWS) * source.dim


def frame_at(pivot: np.ndarray, farthest: float) -> Frame:
    """The frame that reaches the given squared distance."""
    return Frame(pivot, farthest**0.5 or 1.0)


def frame_of(centroids: np.ndarray) -> Frame:
    pivot = _median(centroids[_spread(len(centroids))])
    return frame_at(pivot, float(distances_to(pivot, centroids).max()))
