"""Each row's m nearest centroids: the screen bounds the m-th distance, and float64 ranks the
centroids within that bound."""

import numpy as np

from flashkm.backends.cpu.exact import distance
from flashkm.backends.cpu.jit import kernel
from flashkm.backends.cpu.machine import lowest_bit
from flashkm.backends.cpu.narrow import errors, pack, score
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.screen import PANEL, Table, limit, upper
from flashkm.backends.cpu.settle import Scratch
from flashkm.backends.cpu.simd import bits, full, load, maximum, minimum, store
from flashkm.backends.cpu.spans import spans


@kernel
def neighbours(
    chunk: Chunk,
    table: Table,
    labels: np.ndarray,
    distances: np.ndarray,
    mine: Scratch,
    ranked: np.ndarray,
    values: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """`ranked` is (m, PANEL) float32 scratch, and `values` is (PANEL, d padded) float64."""
    chunk, table, labels, distances = spans(chunk, table, labels, distances)
    mine, ranked, values = spans(mine, ranked, values)
    panels, clusters, zero, last = mine.panels, len(table.centroids), np.int64(0), len(ranked) - 1
    for j in range(clusters):
        mine.picks[j] = j
    for first in range(start, stop, PANEL):
        count = min(PANEL, stop - first)
        for r in range(PANEL):
            mine.ids[r] = first + min(r, count - 1)
        pack(chunk, mine.ids, np.int64(PANEL), table, panels, mine.ids[:0])
        score(table, panels, zero, mine.picks[:clusters], panels.scores, chunk, mine.ids[:0])

        for rank in range(last + 1):
            store(ranked, rank * PANEL, full(PANEL, np.float32(np.inf)))
        for j in range(clusters):
            scores = load(panels.scores, j * PANEL, PANEL)
            if bits(scores < load(ranked, last * PANEL, PANEL)):
                for rank in range(last + 1):
                    held = load(ranked, rank * PANEL, PANEL)
                    store(ranked, rank * PANEL, minimum(held, scores))
                    scores = maximum(held, scores)
        known = errors(table, panels, zero)
        highest = limit(upper(load(ranked, last * PANEL, PANEL), known), known)

        for r in range(count):
            read_row(chunk, first + r, values[r])
            for rank in range(last + 1):
                labels[first + r, rank], distances[first + r, rank] = 0, np.inf
        for j in range(clusters):
            lanes = bits(load(panels.scores, j * PANEL, PANEL) <= highest) & ((1 << count) - 1)
            while lanes:
                r = lowest_bit(lanes)
                lanes &= lanes - 1
                found, row, rank = distance(values[r], table.centroids, j), first + r, last
                if found < distances[row, last]:
                    while rank and found < distances[row, rank - 1]:
                        labels[row, rank] = labels[row, rank - 1]
                        distances[row, rank] = distances[row, rank - 1]
                        rank -= 1
                    labels[row, rank], distances[row, rank] = j, found
