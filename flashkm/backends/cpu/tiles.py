"""A pass in which each tile of rows meets the centroids that its margins let through."""

from typing import Any

import numpy as np

from flashkm.backends.cpu import coarse, narrow, wide
from flashkm.backends.cpu.jit import inline, kernel, step
from flashkm.backends.cpu.machine import fetch_add, prefetch
from flashkm.backends.cpu.margins import decay, measure
from flashkm.backends.cpu.rows import Chunk
from flashkm.backends.cpu.screen import PANEL, Table, reach_of
from flashkm.backends.cpu.settle import (
    DOWN,
    UP,
    Pass,
    Scratch,
    finish,
    is_wide,
    list_moves,
    may_sift,
    note_sifted,
    rank_scores,
    settle,
)
from flashkm.backends.cpu.simd import full, greatest, load, minimum, store, view
from flashkm.backends.cpu.spans import spans

_CURRENT = 0x7F00  # a margin above any real one: marks the centroids that a tile's rows are in
_SIFT_FROM = 32  # centroids


@inline
def _score(
    chunk: Chunk,
    table: Table,
    mine: Scratch,
    first: int,
    start: int,
    stop: int,
    in_float64: bool,
    upcoming: np.ndarray,
) -> None:
    """Score the panel at `first` against `picks[start:stop]`."""
    picks, out = mine.picks[start:stop], mine.panels.scores[start:]
    if in_float64:
        wide.score(chunk, mine.ids, table, mine.panels, first, picks, out)
    else:
        narrow.score(table, mine.panels, first, picks, out, chunk, upcoming)


@inline
def _known(table: Table, mine: Scratch, first: int, in_float64: bool) -> Any:
    return wide.errors(table) if in_float64 else narrow.errors(table, mine.panels, first)


@inline
def _prefetch_each(array: np.ndarray, rows: np.ndarray, stride: int) -> None:
    """Such bursts are kept apart, since the machine drops what it cannot queue."""
    for r in range(len(rows)):
        prefetch(array, rows[r] * stride)


@step
def _label_tile(chunk: Chunk, table: Table, shared: Pass, mine: Scratch, start: int) -> None:
    """Evaluate the tile at `order[start:]` against the centroids that its margins let through."""
    panels, ids, picks, own = mine.panels, mine.ids, mine.picks, shared.upper
    rows = min(shared.tile, chunk.rows - start)
    padded, zero = -(-rows // PANEL) * PANEL, np.int64(0)
    margins, in_float64 = shared.margins[start // shared.tile], is_wide(mine)
    following = shared.order[start + rows : min(start + rows + PANEL, chunk.rows)]
    upcoming = following  # those whose values are still to be fetched
    _prefetch_each(chunk.data, following, chunk.dim * chunk.itemsize)  # starts the page walks

    current = zero
    for r in range(padded):
        ids[r] = shared.order[start + min(r, rows - 1)]
        label = shared.labels[ids[r]]
        if margins[label] != _CURRENT:
            margins[label], picks[current] = _CURRENT, label
            current += 1
    if not in_float64:
        upcoming = narrow.pack(chunk, ids, padded, table, panels, upcoming)

    growth = np.float32(-np.inf)
    for first in range(0, rows, PANEL):
        walked = min(current // 2, len(upcoming) // 3)
        _score(chunk, table, mine, first, zero, current, in_float64, upcoming[:walked])
        upcoming = upcoming[walked:]
        reach = reach_of(panels, current, _known(table, mine, first, in_float64))
        store(mine.reach, first, reach)
        for r in range(PANEL):
            mine.lanes[0, r] = own[ids[first + r]]
        growth = max(growth, greatest(reach * UP - load(mine.lanes, 0, PANEL) * DOWN))

    _prefetch_each(shared.labels, following, 1)
    count = decay(margins, table.drift, growth, picks, current)

    kept = current if padded == PANEL else zero  # a lone panel's scores are still there
    for q in range(count):
        mine.margins[q] = np.inf
    for first in range(0, rows, PANEL):
        stop, left = min(first + PANEL, rows), count
        known, reach = _known(table, mine, first, in_float64), load(mine.reach, first, PANEL)
        fetch = upcoming
        if count - current >= _SIFT_FROM and not in_float64 and may_sift(table, mine):
            coarse.pack(panels, first, np.int64(PANEL))
            others, out = picks[current:count], panels.scores[current:]
            coarse.score(table, panels, first, others, out, chunk, upcoming)
            left, fetch = measure(mine, current, count, known, reach, True), upcoming[:0]
            note_sifted(mine, count - current, left - current)
        _score(chunk, table, mine, first, kept, left, in_float64, fetch)
        rank_scores(mine, left)
        doubt = (
            full(PANEL, np.float32(np.inf)) if in_float64 else narrow.doubt(table, panels, first)
        )
        settle(chunk, table, shared, mine, ids[first:stop], left, count, known, doubt)
        reach = minimum(load(mine.lanes, 0, PANEL), reach)
        store(mine.lanes, 0, reach)
        for r in range(stop - first):
            own[ids[first + r]] = mine.lanes[0, r]
        measure(mine, zero, left, known, reach, False)
    _prefetch_each(own, following, 1)
    for q in range(count):
        margins[picks[q]] = max(view(mine.margins[q], np.int32) >> 16, 0)


@kernel
def assign_tiles(chunk: Chunk, table: Table, shared: Pass, mine: Scratch) -> None:
    """One thread's part of a pass with tile bounds."""
    chunk, table, shared, mine = spans(chunk, table, shared, mine)
    while True:
        start = fetch_add(shared.cursor, 0, shared.run)
        if start >= chunk.rows:
            break
        for first in range(start, min(start + shared.run, chunk.rows), shared.tile):
            _label_tile(chunk, table, shared, mine, first)
        list_moves(shared, mine)
    finish(shared, mine)
