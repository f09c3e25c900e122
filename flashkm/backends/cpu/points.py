"""A pass in which some rows meet all centroids: those whose point bounds fail, or every row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashkm.backends.cpu import coarse, narrow, single, wide
from flashkm.backends.cpu.exact import distance
from flashkm.backends.cpu.jit import inline, kernel, step
from flashkm.backends.cpu.machine import count_bits, fetch_add
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.screen import PANEL, SLACK, WIDTH, Table, limit, reach_of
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
from flashkm.backends.cpu.simd import bits, convert, full, gather, load, minimum, store, where
from flashkm.backends.cpu.spans import spans

_SHORT_ROW = 32  # bytes up to which the hardware fetches ascending rows in time by itself
_SIFT_FROM = 192  # centroids
_TAKEN = np.float32(2.0**127)  # a score above any real one
_TIGHTEN_FROM, _TIGHTEN_DIM = 96, 32  # the K and d at which one distance often saves all K


@step
def _pick_range(table: Table, picks: np.ndarray, first: int, count: int) -> Any:
    """Pick a range of centroids. Returns the one that drifted most, and the two largest drifts."""
    fastest, most, next_most = first, np.float32(0), np.float32(0)
    for j in range(first, first + count):
        picks[j - first] = j
        next_most = max(next_most, min(most, table.drift[j]))
        if table.drift[j] > most:
            fastest, most = j, table.drift[j]
    return fastest, most, next_most


def _loosener(lanes: int) -> Callable[..., Any]:
    @inline
    def loosen(table: Table, shared: Pass, row: int, farthest: Any) -> int:
        """Loosen some rows' bounds by the drift. Returns a bit for each row where they fail."""
        fastest, most, next_most = farthest
        labels = load(shared.labels, row, lanes)
        high = (load(shared.upper, row, lanes) + gather(table.drift, labels)) * UP
        others = where(labels != fastest, full(lanes, most), next_most)
        low = load(shared.lower, row, lanes) * DOWN - others
        store(shared.upper, row, high)
        store(shared.lower, row, low)
        return bits(high < low) ^ ((1 << lanes) - 1)

    return loosen


_loosen_many, _loosen_one = _loosener(8), _loosener(1)
# For each byte, the positions of its set bits, and then of the others.
_SET_BITS = np.array([sorted(range(8), key=lambda i: ~byte >> i & 1) for byte in range(256)], "u1")


@step
def _select_rows(
    table: Table, shared: Pass, ids: np.ndarray, count: int, start: int, stop: int, farthest: Any
) -> int:
    """Append to `ids` the rows of a run whose point bounds fail."""
    if shared.fresh or not len(shared.lower):
        for row in range(start, stop):
            ids[count + row - start] = row
        return count + stop - start
    whole = stop - (stop - start) % 8
    for row in range(start, whole, 8):
        failed = _loosen_many(table, shared, row, farthest)
        store(ids, count, convert(load(_SET_BITS, 8 * failed, 8), np.int32) + row)
        count += count_bits(failed)
    for row in range(whole, stop):
        ids[count] = row
        count += _loosen_one(table, shared, row, farthest)
    return count


@step
def _tighten(chunk: Chunk, table: Table, shared: Pass, mine: Scratch, start: int, stop: int) -> int:
    """Measure the upper bounds of `ids[start:stop]`, and keep the rows whose bounds still fail."""
    for r in range(start, stop):
        row = np.int64(mine.ids[r])
        read_row(chunk, row, mine.panels.row)
        own = distance(mine.panels.row, table.centroids, np.int64(shared.labels[row]))
        shared.upper[row] = np.sqrt(own) * table.scale * (1 + SLACK) + table.floor
    count = start  # in the loop above, each row would wait for the last one's root
    for r in range(start, stop):
        row = np.int64(mine.ids[r])
        mine.ids[count] = row
        count += not shared.upper[row] < shared.lower[row]
    return count


@inline
def _sift(
    chunk: Chunk, table: Table, mine: Scratch, clusters: int, known: Any, upcoming: np.ndarray
) -> int:
    """Narrow a range of picks to those that may be a packed row's nearest, score and rank those,
    and return their number.

    Each row's best in int8 is scored first, which limits how far its nearest can be. The least
    coarse score of those ruled out may stand in for the second best, as a lower bound.
    """
    panels, picks, zero = mine.panels, mine.picks, np.int64(0)
    lowest, rough = np.int64(picks[0]), panels.scores[PANEL + WIDTH :]
    coarse.pack(panels, zero, np.int64(PANEL))
    coarse.score(table, panels, zero, picks[:clusters], rough, chunk, upcoming)

    best, likely = load(rough, 0, PANEL), full(PANEL, np.int32(0))
    for q in range(1, clusters):
        scores = load(rough, q * PANEL, PANEL)
        best, likely = minimum(scores, best), where(scores < best, q, likely)
    store(mine.labels, 0, likely)
    first: Any = zero
    for r in range(PANEL):
        winner = np.int64(mine.labels[0, r])
        picks[first] = lowest + winner
        first += rough[winner, 0] < _TAKEN
        store(rough[winner], 0, full(PANEL, _TAKEN))
    narrow.score(table, panels, zero, picks[:first], panels.scores, chunk, upcoming[:0])

    highest = minimum(limit(reach_of(panels, first, known), known), _TAKEN / 2)
    count, rest = first, full(PANEL, np.float32(np.inf))
    for q in range(clusters):
        scores = load(rough, q * PANEL, PANEL)
        if bits(scores <= highest):
            picks[count] = lowest + q
            count += 1
        else:
            rest = minimum(scores, rest)
    more = picks[first:count]
    narrow.score(table, panels, zero, more, panels.scores[first:], chunk, upcoming[:0])
    rank_scores(mine, count)
    store(mine.lanes[1], 0, minimum(load(mine.lanes[1], 0, PANEL), rest))
    return count


@step
def _label_rows(
    chunk: Chunk, table: Table, shared: Pass, mine: Scratch, count: int, clusters: int
) -> None:
    """Evaluate `ids[:count]` against `picks[:clusters]`."""
    panels, picks, zero = mine.panels, mine.picks, np.int64(0)
    lowest = picks[0]
    for first in range(0, count, PANEL):
        stop = min(first + PANEL, count)
        ids = mine.ids[first:]
        for r in range(stop - first, PANEL):
            ids[r] = ids[0]
        is_short = chunk.dim * chunk.itemsize <= _SHORT_ROW
        upcoming = mine.ids[stop : stop if is_short else min(stop + PANEL, count)]
        doubt, left, is_sifted = full(PANEL, np.float32(np.inf)), clusters, False
        if is_wide(mine):
            wide.score(chunk, ids, table, panels, zero, picks[:clusters], panels.scores)
            rank_scores(mine, clusters)
            known = wide.errors(table)
        elif len(table.singles):
            known = single.score_and_rank(chunk, ids, table, mine, clusters, upcoming)
        else:
            upcoming = narrow.pack(chunk, ids, np.int64(PANEL), table, panels, upcoming)
            known, doubt = narrow.errors(table, panels, zero), narrow.doubt(table, panels, zero)
            if clusters >= _SIFT_FROM and may_sift(table, mine):
                left, is_sifted = _sift(chunk, table, mine, clusters, known, upcoming), True
                note_sifted(mine, clusters, left)
            else:
                narrow.score(table, panels, zero, picks[:clusters], panels.scores, chunk, upcoming)
                rank_scores(mine, clusters)
        settle(chunk, table, shared, mine, ids[: stop - first], left, clusters, known, doubt)
        if is_sifted:
            for q in range(min(left + 1, clusters)):  # `_sift` can write one past its count
                picks[q] = lowest + q
        if len(shared.lower):
            for r in range(stop - first):
                shared.upper[ids[r]], shared.lower[ids[r]] = mine.lanes[0, r], mine.lanes[1, r]


@kernel
def assign_rows(chunk: Chunk, table: Table, shared: Pass, mine: Scratch) -> None:
    """One thread's part of a pass with point bounds, or with none."""
    chunk, table, shared, mine = spans(chunk, table, shared, mine)
    has_bounds = len(shared.lower) > 0 and not shared.fresh
    edges, offset = shared.groups.rows, shared.groups.offset
    group, end, count, clusters = -1, 0, np.int64(0), np.int64(0)
    farthest = (np.int64(0), np.float32(0), np.float32(0))
    while True:
        start = fetch_add(shared.cursor, 0, shared.run)
        if start >= chunk.rows:
            break
        claimed = min(start + shared.run, chunk.rows)
        while start < claimed:
            if start >= end:
                _label_rows(chunk, table, shared, mine, count, clusters)
                while start >= end:
                    group += 1
                    end = edges[group + 1] - offset
                first = shared.groups.centroids[group]
                count, clusters = np.int64(0), shared.groups.centroids[group + 1] - first
                farthest = _pick_range(table, mine.picks, first, clusters)
            stop = min(claimed, end)
            waiting, count = (
                count,
                _select_rows(table, shared, mine.ids, count, start, stop, farthest),
            )
            if has_bounds and clusters >= _TIGHTEN_FROM and chunk.dim <= _TIGHTEN_DIM:
                count = _tighten(chunk, table, shared, mine, waiting, count)
            whole = count & -PANEL  # the rest waits for the next run to fill its panel
            _label_rows(chunk, table, shared, mine, whole, clusters)
            count, start = count - whole, stop
            for r in range(count):
                mine.ids[r] = mine.ids[whole + r]
        list_moves(shared, mine)
    _label_rows(chunk, table, shared, mine, count, clusters)
    finish(shared, mine)
