"""The two halves of greedy k-means++: a parallel search for the rows that each proposed seed
would take over, and a serial choice among the proposals that reads only those pairs."""

from typing import NamedTuple

import numpy as np

from flashkm.backends.cpu.exact import distance
from flashkm.backends.cpu.jit import kernel
from flashkm.backends.cpu.machine import fetch_add, lowest_bit
from flashkm.backends.cpu.narrow import errors, pack, score
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.screen import PANEL, Table, limit
from flashkm.backends.cpu.settle import Scratch
from flashkm.backends.cpu.simd import bits, load
from flashkm.backends.cpu.spans import spans


class Pairs(NamedTuple):
    """(row, proposal) pairs in no particular order, and their distances."""

    listed: np.ndarray  # (1,) int64; past the arrays' length if some did not fit
    rows: np.ndarray
    proposals: np.ndarray
    distances: np.ndarray
    by_proposal: np.ndarray  # scratch


@kernel
def find_closer(
    chunk: Chunk,
    offset: int,
    table: Table,
    nearest: np.ndarray,
    pairs: Pairs,
    mine: Scratch,
    start: int,
    stop: int,
) -> None:
    """List each of the chunk's rows with the centroids that are closer than its `nearest`."""
    chunk, table, nearest, pairs, mine = spans(chunk, table, nearest, pairs, mine)
    panels, proposals, zero = mine.panels, len(table.centroids), np.int64(0)
    for q in range(proposals):
        mine.picks[q] = q
    for first in range(start, stop, PANEL):
        for r in range(PANEL):
            mine.ids[r] = min(first + r, stop - 1)
            mine.lanes[0, r] = np.sqrt(nearest[offset + mine.ids[r]]) * table.scale
        pack(chunk, mine.ids, np.int64(PANEL), table, panels, mine.ids[:0])
        score(table, panels, zero, mine.picks[:proposals], panels.scores, chunk, mine.ids[:0])
        highest = limit(load(mine.lanes, 0, PANEL), errors(table, panels, zero))
        rows_here = (1 << min(PANEL, stop - first)) - 1
        for q in range(proposals):
            lanes = bits(load(panels.scores, q * PANEL, PANEL) <= highest) & rows_here
            while lanes:
                row = first + lowest_bit(lanes)
                lanes &= lanes - 1
                read_row(chunk, row, panels.row)
                found = distance(panels.row, table.centroids, q)
                if found < nearest[offset + row]:
                    at = fetch_add(pairs.listed, 0, 1)
                    if at < len(pairs.rows):
                        pairs.rows[at], pairs.proposals[at] = offset + row, q
                        pairs.distances[at] = found


@kernel
def choose(
    pairs: Pairs,
    proposed: np.ndarray,
    cutoffs: np.ndarray,
    trials: int,
    weights: np.ndarray,
    mass: float,
    nearest: np.ndarray,
    starts: np.ndarray,
    seeds: np.ndarray,
) -> int:
    """Pick seeds from the proposed rows, in turn, and return how many.

    A proposal counts as a trial while its `nearest` is above its cutoff. Of each `trials` of
    those, the one that removes the most mass is a seed. `starts` is zeroed scratch.
    """
    for e in range(pairs.listed[0]):
        starts[pairs.proposals[e] + 2] += 1
    for q in range(len(proposed)):
        starts[q + 2] += starts[q + 1]
    for e in range(pairs.listed[0]):
        pairs.by_proposal[starts[pairs.proposals[e] + 1]] = e
        starts[pairs.proposals[e] + 1] += 1

    chosen, tried, best, most = 0, 0, 0, np.int64(-1)
    for q in range(len(proposed)):
        if nearest[proposed[q]] > cutoffs[q]:
            gain = np.int64(0)  # an integer, so that the pairs' order does not matter
            for e in pairs.by_proposal[starts[q] : starts[q + 1]]:
                row = pairs.rows[e]
                saved = max(nearest[row] - pairs.distances[e], 0.0) * weights[row]
                gain += np.int64(saved / mass * 2.0**60)
            if gain > most:
                best, most = q, gain
            tried += 1
        if tried == trials or (q == len(proposed) - 1 and tried and not chosen):
            for e in pairs.by_proposal[starts[best] : starts[best + 1]]:
                nearest[pairs.rows[e]] = min(nearest[pairs.rows[e]], pairs.distances[e])
            seeds[chosen] = proposed[best]
            chosen, tried, most = chosen + 1, 0, np.int64(-1)
            if chosen == len(seeds):
                break
    return chosen
