"""A small seeding, in which a GPU must make the CPU's choices before it is trusted with more.

Checksums of the CPU's choices are recorded here, so that the check compiles none of its kernels.
"""

import zlib
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from flashkm.backends.contract import Frame
from flashkm.draws import Key
from flashkm.seeding.sizes import Sizes
from flashkm.sources import ArraySource
from flashkm.store import Budget, Rows

if TYPE_CHECKING:
    from flashkm.seeding.greedy import Greedy
    from flashkm.seeding.parallel import Rounds

_ROWS, _DIM, _ROUND = 150, 9, 40  # two tiles, the second ragged
_DISTINCT = 100  # The rest are repeats, which go to whichever of the two was drawn first.
_SIZES = Sizes(clusters=50, trials=3, proposals=120, pairs=1900)  # every warp has proposals
_OWNERS_CRC, _SEEDS_CRC = 0x7A7BDCDE, 0xD2C3B34B


def rounds(make: Callable[[Rows, Frame, Budget, int], "Rounds"]) -> str | None:
    """What these rounds of k-means|| got wrong, if anything."""
    with closing(make(*_problem(), _ROUND)) as state:
        state.draw(1, Key(1), first=True)
        state.draw(_ROUND, Key(2), first=False)
        return None if _crc(state.owners()) == _OWNERS_CRC else "its candidates are wrong"


def greedy(make: Callable[[Rows, Frame, Budget, Sizes], "Greedy"]) -> str | None:
    """What this greedy k-means++ got wrong, if anything."""
    with closing(make(*_problem(), _SIZES)) as state:
        found = int(state.begin(Key(1)))
        found += state.advance(found, 4 * _SIZES.trials, Key(2), Key(3))
        found += state.advance(found, _SIZES.proposals, Key(4), Key(5))
        return None if _crc(state.seeds(found)) == _SEEDS_CRC else "its seeds are wrong"


def _crc(ids: np.ndarray) -> int:
    return zlib.crc32(ids.astype("<i8").tobytes())


def _problem() -> tuple[Rows, Frame, Budget]:
    values = np.resize(Key(0).words(np.arange(_DISTINCT * _DIM)).astype(np.uint8), (_ROWS, _DIM))
    rows = Rows(ArraySource(values), 1 + np.arange(_ROWS) % 4 / 3)
    return rows, Frame(np.full(_DIM, 127.3), 128 * _DIM**0.5), Budget(2**26)
