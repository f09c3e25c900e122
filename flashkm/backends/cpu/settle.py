"""From a panel's scores to its labels. Float64 decides the rows that the screen leaves open."""

from typing import Any, NamedTuple

import numpy as np

from flashkm.backends.contract import Groups, Tally
from flashkm.backends.cpu.exact import distance
from flashkm.backends.cpu.jit import inline, step
from flashkm.backends.cpu.machine import fetch_add, lowest_bit, multiplies_bytes
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.screen import (
    HALF,
    PANEL,
    WIDTH,
    Panels,
    Table,
    limit,
    lower,
    new_panels,
    panel_bytes,
    upper,
)
from flashkm.backends.cpu.simd import bits, full, load, maximum, minimum, store, where

RUN = 2048  # the most rows that a thread claims at once, unless one tile is longer
UP, DOWN = np.float32(1 + 2.0**-20), np.float32(1 - 2.0**-20)  # round a bound outward
_MOVED, _COMPUTED, _RECHECKED, _INVALID = map(int, Tally)
_PENDING, _WIDE, _UNSIFTED = range(len(Tally), len(Tally) + 3)  # a thread's further counters
_WIDE_PANELS = 64  # scored in float64 after one that defeats the screen, before it is tried again
_UNSIFTED_PANELS = 32  # the same for the coarse screen


class Pass(NamedTuple):
    """What the threads of one pass share. Arrays that a pass does not use are empty."""

    labels: np.ndarray
    upper: np.ndarray  # with tiles, their `own`
    lower: np.ndarray
    order: np.ndarray
    margins: np.ndarray
    groups: Groups
    tile: int
    fresh: bool
    run: int
    cursor: np.ndarray  # the rows claimed, and the moves listed
    moves: np.ndarray  # (rows, 3) int32: row, old label, new label
    tally: np.ndarray


class Scratch(NamedTuple):
    """What one thread owns."""

    panels: Panels
    ids: np.ndarray  # the rows at hand
    picks: np.ndarray  # the centroids at hand
    margins: np.ndarray  # the new margin of each pick
    reach: np.ndarray  # of each row at hand: at least its distance to the nearest centroid
    lanes: np.ndarray  # (3, PANEL) float32: a panel's upper bounds, lower bounds and scratch
    labels: np.ndarray  # (2, PANEL) int32: a panel's new labels, and its old
    moves: np.ndarray  # not yet listed in the pass's
    counts: np.ndarray


def new_scratch(tile: int, dim: int, clusters: int) -> Scratch:
    rows = max(RUN, tile) + PANEL
    return Scratch(
        new_panels(tile, dim, clusters),
        np.zeros(rows, np.int32),
        np.zeros(clusters + WIDTH, np.int32),
        np.zeros(clusters + 8, np.float32),
        np.zeros(tile, np.float32),
        np.zeros((3, PANEL), np.float32),
        np.zeros((2, PANEL), np.int32),
        np.zeros((rows, 3), np.int32),
        np.zeros(16, np.int64),
    )


def scratch_bytes(tile: int, dim: int, clusters: int) -> int:
    return panel_bytes(tile, dim, clusters) + 20 * max(RUN, tile) + 8 * clusters + 4096


@inline
def is_wide(mine: Scratch) -> bool:
    """Whether the next panel goes to the float64 screen."""
    return mine.counts[_WIDE] > 0


@inline
def may_sift(table: Table, mine: Scratch) -> bool:
    """Whether the next panel goes through the coarse screen first."""
    mine.counts[_UNSIFTED] -= 1
    return multiplies_bytes() and len(table.coarse.codes) > 0 and mine.counts[_UNSIFTED] < 0


@inline
def note_sifted(mine: Scratch, sifted: int, left: int) -> None:
    """Rest the coarse screen if it ruled out too few centroids."""
    if 5 * left > 2 * sifted:
        mine.counts[_UNSIFTED] = _UNSIFTED_PANELS


@inline
def unranked() -> Any:
    """The best score, the second best and the best's centroid for HALF rows, before any."""
    return full(HALF, np.float32(np.inf)), full(HALF, np.float32(np.inf)), full(HALF, np.int32(0))


@inline
def rank(ranked: Any, scores: Any, j: int) -> Any:
    best, second, label = ranked
    return (
        minimum(scores, best),
        minimum(maximum(scores, best), second),
        where(scores < best, j, label),
    )


@inline
def keep_ranked(mine: Scratch, half: int, ranked: Any) -> None:
    store(mine.lanes[0], half, ranked[0])
    store(mine.lanes[1], half, ranked[1])
    store(mine.labels, half, ranked[2])


@inline
def rank_scores(mine: Scratch, count: int) -> None:
    for half in range(0, PANEL, HALF):
        ranked = unranked()
        for q in range(count):
            scores = load(mine.panels.scores, q * PANEL + half, HALF)
            ranked = rank(ranked, scores, np.int64(mine.picks[q]))
        keep_ranked(mine, half, ranked)


@inline
def _recheck(chunk: Chunk, row: int, table: Table, mine: Scratch, lane: int, count: int) -> Any:
    """The nearest of the picks whose score is within the row's limit, and how many those are."""
    scores, highest = mine.panels.scores, mine.lanes[2, lane]
    read_row(chunk, row, mine.panels.row)
    nearest, label, tried = np.inf, np.int64(-1), 0
    for q in range(count):
        if scores[q, lane] <= highest:
            j = np.int64(mine.picks[q])
            found = distance(mine.panels.row, table.centroids, j)
            if found < nearest or (found == nearest and j < label):
                nearest, label = found, j
            tried += 1
    mine.counts[_RECHECKED] += 1
    mine.counts[_INVALID] += label < 0
    return max(label, 0), tried


@inline
def settle(
    chunk: Chunk,
    table: Table,
    shared: Pass,
    mine: Scratch,
    ids: np.ndarray,
    count: int,
    met: int,
    known: Any,
    doubt: Any,
) -> None:
    """Label the rows `ids` from their `count` ranked scores, and leave their bounds in `lanes`.

    The rows `met` that many centroids before any sifting, and the float64 screen would score them
    all. `doubt` is as `narrow.doubt` gives it, or infinite.
    """
    best, second = (
        maximum(load(mine.lanes[0], 0, PANEL), 0.0),
        maximum(load(mine.lanes[1], 0, PANEL), 0.0),
    )
    reach = upper(best, known)
    highest = minimum(best + doubt, limit(reach, known))
    undecided = second <= highest
    store(mine.lanes, 0, reach)
    store(mine.lanes, PANEL, lower(where(undecided, best, second), known))
    store(mine.lanes, 2 * PANEL, highest)

    new, old, in_use = mine.labels[0], mine.labels[1], (1 << len(ids)) - 1
    lanes, tried = bits(undecided) & in_use, 0
    while lanes:
        lane = lowest_bit(lanes)
        lanes &= lanes - 1
        new[lane], candidates = _recheck(chunk, np.int64(ids[lane]), table, mine, lane, count)
        tried += candidates
    for lane in range(len(ids)):
        old[lane] = shared.labels[ids[lane]]
    if shared.fresh:
        store(old, 0, full(PANEL, np.int32(-1)))
    before, after = load(old, 0, PANEL), load(new, 0, PANEL)
    lanes, pending = bits(before != after) & in_use, mine.counts[_PENDING]
    while lanes:
        lane = lowest_bit(lanes)
        lanes &= lanes - 1
        shared.labels[ids[lane]], move = new[lane], mine.moves[pending]
        move[0], move[1], move[2] = ids[lane], old[lane], new[lane]
        pending += 1
    mine.counts[_PENDING] = pending
    mine.counts[_COMPUTED] += len(ids) * met
    was_wide = is_wide(mine)
    mine.counts[_WIDE] -= 1
    if not was_wide and tried > PANEL * (2 + met // 8):
        mine.counts[_WIDE] = _WIDE_PANELS


@step
def list_moves(shared: Pass, mine: Scratch) -> None:
    pending = mine.counts[_PENDING]
    if len(shared.moves) and pending:
        at = fetch_add(shared.cursor, 1, pending)
        for m in range(pending):
            for column in range(3):
                shared.moves[at + m, column] = mine.moves[m, column]
    mine.counts[_MOVED] += pending
    mine.counts[_PENDING] = 0


@step
def finish(shared: Pass, mine: Scratch) -> None:
    list_moves(shared, mine)
    for counter in range(len(shared.tally)):
        fetch_add(shared.tally, counter, mine.counts[counter])
    for counter in range(len(mine.counts)):
        mine.counts[counter] = 0
