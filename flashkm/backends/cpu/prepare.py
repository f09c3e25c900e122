"""Fill the table of centroids, by rounding them as rows are rounded."""

import numpy as np

from flashkm.backends.cpu.coarse import keep_centroids
from flashkm.backends.cpu.exact import distance
from flashkm.backends.cpu.jit import kernel
from flashkm.backends.cpu.narrow import pack
from flashkm.backends.cpu.rows import Chunk, read_row
from flashkm.backends.cpu.screen import HALF, SLACK, Panels, Table
from flashkm.backends.cpu.spans import spans


@kernel
def fill_table(
    chunk: Chunk, table: Table, panels: Panels, ids: np.ndarray, start: int, stop: int
) -> None:
    """Replace a range of the table's centroids by the rows of `chunk`, and note the drift."""
    chunk, table, panels, ids = spans(chunk, table, panels, ids)
    for first in range(start, stop, HALF):
        for r in range(HALF):
            ids[r] = min(first + r, stop - 1)
        pack(chunk, ids, np.int64(HALF), table, panels, ids[:0])
        count = min(HALF, stop - first)
        if len(table.coarse.codes):
            keep_centroids(table, panels, first, count)
        for r in range(count):
            j = first + r
            for pair in range(table.codes.shape[1]):
                table.codes[j, pair] = panels.codes[0, pair, r]
            table.steps[j], table.squares[j] = -2 * panels.steps[r], panels.squares[r]
            read_row(chunk, j, panels.row)
            if len(table.singles):
                square = 0.0
                for f in range(chunk.dim):
                    centred = np.float32(panels.row[f] * table.scale - table.pivot[f])
                    table.singles[j, f] = -2 * centred
                    square += np.float64(centred) ** 2
                table.singles[j, chunk.dim] = square
            moved = np.sqrt(distance(panels.row, table.centroids, j)) * table.scale
            table.drift[j] = moved * (1 + SLACK) + table.floor
            for f in range(chunk.dim):
                table.centroids[j, f] = panels.row[f]
