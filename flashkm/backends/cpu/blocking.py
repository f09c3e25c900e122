"""How both integer screens go through their centroids: as many at once as the registers hold,
while the rows that come next are fetched."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashkm.backends.cpu.jit import inline, step
from flashkm.backends.cpu.machine import own_frame, prefetch
from flashkm.backends.cpu.rows import Chunk, prefetch_row
from flashkm.backends.cpu.screen import WIDTH, Panels, Table


@inline
def row_to_fetch(chunk: Chunk, fetch: np.ndarray, r: int) -> np.ndarray:
    """The bytes of the row `fetch[r]`, or of the last, for a product loop to walk along."""
    if not len(fetch):
        return chunk.data
    size = chunk.dim * chunk.itemsize
    row = chunk.data[fetch[min(r, len(fetch) - 1)] * size :]
    prefetch(row, size - 1)
    return row


def scorer(codes_of: Callable[..., Any], score_some: Callable[..., Any], walked: int) -> Any:
    """`score_some` scores a tuple of rows of `codes_of(table)`, and fetches `walked` rows."""

    @step
    def score(
        table: Table,
        panels: Panels,
        first: int,
        picks: np.ndarray,
        out: np.ndarray,
        chunk: Chunk,
        upcoming: np.ndarray,
    ) -> None:
        """Fill `out` for the packed rows from `first` and the centroids in `picks`, and meanwhile
        fetch the `upcoming` rows. After an odd count, one more pick is read and scored."""
        own_frame()
        codes, q, stop = codes_of(table), 0, len(picks)
        groups = max(1, -(-stop // WIDTH))
        fetched, share = 0, -(-len(upcoming) // groups)
        while q < stop:
            while share > walked:
                prefetch_row(chunk, np.int64(upcoming[fetched]))
                fetched, share = fetched + 1, share - 1
            fetch = upcoming[fetched : min(fetched + share, len(upcoming))]
            fetched, groups = fetched + len(fetch), max(groups - 1, 1)
            share = -(-(len(upcoming) - fetched) // groups)
            some = picks[q:]
            two = codes[some[0]], codes[some[1]]
            if stop - q > 4:
                more = codes[some[2]], codes[some[3]], codes[some[4]], codes[some[5]]
                score_some(table, panels, first, some, two + more, out[q:], chunk, fetch)
                q += WIDTH
            else:
                score_some(table, panels, first, some, two, out[q:], chunk, fetch)
                q += 2

    return score
