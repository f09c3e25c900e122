"""Draw distinct rows in proportion to their weights."""

import functools
from collections.abc import Iterator

import numpy as np

from flashkm.draws import Key, Top, distinct_rows
from flashkm.pools import Pool
from flashkm.sources import Source
from flashkm.store import Rows

_STEP = 2**12  # rows at a time


def _weights(rows: Rows, start: int, stop: int) -> np.ndarray:
    weights = rows.read_weights(start, stop)
    return np.ones(stop - start) if weights is None else weights


def masses_of(rows: Rows) -> Iterator[tuple[int, np.ndarray]]:
    """Each row's claim to be a seed: its weight, unless it is zero and the metric is cosine."""
    source = rows.source
    step = max(1, min(_STEP, 64 * _STEP // source.row_bytes)) if rows.cosine else _STEP
    for start in range(0, source.rows, step):
        stop = min(start + step, source.rows)
        masses = _weights(rows, start, stop)
        yield start, masses * source.nonzero(start, stop) if rows.cosine else masses


def fill_masses(rows: Rows, out: np.ndarray) -> None:
    for start, masses in masses_of(rows):
        out[start : start + len(masses)] = masses


def _draw(count: int, key: Key, rows: Rows, offset: int) -> Top:
    top = Top(count, key)
    for start, masses in masses_of(rows):
        top.offer(offset + start, masses)
    return top


def sample(
    rows: Rows, count: int, key: Key, pool: Pool | None = None
) -> tuple[np.ndarray, Source, np.ndarray]:
    """The ids, vectors and weights of up to `count` rows that stand for all of them.

    A `pool` of the same rows does the pass over them, if one is needed.
    """
    source = rows.source
    if rows.weights is None:
        ids = distinct_rows(source.rows, min(count, source.rows), key)
        vectors = source.subset(ids)
        if not rows.cosine or vectors.nonzero(0, len(ids)).all():
            return ids, vectors, np.full(len(ids), source.rows / len(ids))
        del vectors
    draw = functools.partial(_draw, count, key)
    top = pool.fold(draw) if pool else draw(rows, 0)
    order = np.argsort(top.rows)
    return top.rows[order], source.subset(top.rows[order]), (top.masses * top.shares)[order]


def sample_bytes(rows: Rows, count: int) -> int:
    scanning = 0 if rows.weights is None and not rows.cosine else 256 * _STEP
    return min(count, rows.source.rows) * (2 * rows.source.row_bytes + 160) + scanning
