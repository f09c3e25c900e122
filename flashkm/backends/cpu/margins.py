"""A tile's margins: how much farther than its own centroid each row is, at least, from another.

They are stored as the high halves of float32, rounded down. Zero claims nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from flashkm.backends.cpu.jit import inline, step
from flashkm.backends.cpu.machine import ROOT_ERROR, count_bits, inverse_root, lowest_bit, prefetch
from flashkm.backends.cpu.screen import PANEL
from flashkm.backends.cpu.settle import DOWN, Scratch
from flashkm.backends.cpu.simd import (
    bits,
    convert,
    fma,
    lane_numbers,
    load,
    maximum,
    minimum,
    store,
    transposed,
    view,
    where,
)

_TINY = 2.0**-120


def _decayer(lanes: int) -> Callable[..., Any]:
    @inline
    def decay(margins: Any, drift: Any, growth: Any, j: int, picks: Any, count: int) -> int:
        old = view(convert(load(margins, j, lanes), np.uint32) << 16, np.float32)
        new = old * DOWN - load(drift, j, lanes) - growth
        store(margins, j, convert(view(new, np.uint32) >> 16, np.uint16))
        gone = bits(minimum(old, new) <= 0.0)
        at, count = count, count + count_bits(gone)
        while True:  # four at a time, needed or not: a branch for each would be mispredicted
            for spare in range(4):
                picks[at + spare] = j + lowest_bit(gone | 1 << (lanes - 1))
                gone &= gone - 1
            at += 4
            if not gone:
                return count

    return decay


_decay_many, _decay_one = _decayer(32), _decayer(1)


@inline
def decay(margins: Any, drift: Any, growth: float, picks: np.ndarray, count: int) -> int:
    """Shrink a tile's margins, and append the centroids whose margin is gone to `picks[:count]`.
    Up to four places past the new count are written too, with valid indices."""
    whole = len(margins) & -32
    for j in range(0, whole, 32):
        prefetch(margins, len(margins) + j)  # the next tile's
        count = _decay_many(margins, drift, growth, j, picks, count)
    for j in range(whole, len(margins)):
        count = _decay_one(margins, drift, growth, j, picks, count)
    return count


@inline
def _beyond(scores: np.ndarray, at: int, offsets: np.ndarray, lane: int) -> Any:
    some = load(scores, at + lane, 8)
    return fma(some, inverse_root(maximum(some, _TINY)), load(offsets, lane, 8))


@inline
def _folded(scores: np.ndarray, q: int, offsets: np.ndarray) -> Any:
    """The least of a pick's roots plus `offsets`, over each of eight quartets of rows."""
    at = q * PANEL
    return minimum(
        minimum(_beyond(scores, at, offsets, 0), _beyond(scores, at, offsets, 8)),
        minimum(_beyond(scores, at, offsets, 16), _beyond(scores, at, offsets, 24)),
    )


@step
def _measure(mine: Scratch, start: int, stop: int, factor: float, sifts: bool) -> int:
    scores, offsets, picks, margins = mine.panels.scores, mine.lanes[2], mine.picks, mine.margins
    left = start
    for q in range(start, stop, 8):
        a, b, c, d, e, f, g, h = transposed(
            _folded(scores, q, offsets),
            _folded(scores, q + 1, offsets),
            _folded(scores, q + 2, offsets),
            _folded(scores, q + 3, offsets),
            _folded(scores, q + 4, offsets),
            _folded(scores, q + 5, offsets),
            _folded(scores, q + 6, offsets),
            _folded(scores, q + 7, offsets),
        )
        new = minimum(minimum(minimum(a, b), minimum(c, d)), minimum(minimum(e, f), minimum(g, h)))
        new = where(lane_numbers(8) < stop - q, new * factor, np.inf)
        doubtful = 0
        if sifts:
            doubtful, new = bits(new <= 0.0), where(new <= 0.0, np.inf, new)
        store(margins, q, minimum(new, load(margins, q, 8)))
        while doubtful:
            at = q + lowest_bit(doubtful)
            picks[left], picks[at] = picks[at], picks[left]
            margins[left], margins[at] = margins[at], margins[left]
            left, doubtful = left + 1, doubtful & (doubtful - 1)
    return left


@inline
def measure(mine: Scratch, start: int, stop: int, known: Any, reach: Any, sifts: bool) -> int:
    """Lower the margins of the scored `picks[start:stop]` to what a panel allows, whose rows are
    within `reach` of their own centroids.

    If it `sifts`, picks left with no margin are moved to the front instead, to be scored again.
    Returns where those end.
    """
    _, absolute, relative = known
    factor = np.float32(1 - ROOT_ERROR) - relative
    store(mine.lanes[2], 0, (absolute + reach) / -factor)
    return _measure(mine, start, stop, factor, np.bool_(sifts))
