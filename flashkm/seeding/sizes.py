"""How much one pass of greedy k-means++ takes on. The seeds depend on it, so all devices agree."""

import math
from typing import NamedTuple

MAX_PROPOSALS = 512  # as in pairs.cuh
_MIN_PAIRS = 2**13  # lets a tiny input take all its seeds from a pass or two


class Sizes(NamedTuple):
    clusters: int
    trials: int  # for each seed
    proposals: int  # in one pass, at most
    pairs: int  # of a row and a closer proposal, that there is room for

    @classmethod
    def of(cls, rows: int, clusters: int, trials: int | None = None) -> "Sizes":
        trials = trials or 2 + int(math.log(clusters))
        proposals = max(min(MAX_PROPOSALS, 2 * clusters * trials), trials)
        return cls(clusters, trials, proposals, max(rows * trials, _MIN_PAIRS))
