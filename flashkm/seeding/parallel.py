"""k-means||: draw many candidates in a few rounds, then reduce them with greedy k-means++.

The rounds run on a sample. One pass over all rows then looks for what the sample missed. If it
finds nothing, as on most data, that pass was Lloyd's first iteration.
"""

import math
from contextlib import closing
from typing import Protocol

import numpy as np

from flashkm.backends.contract import Backend, Frame
from flashkm.backends.cpu import CpuBackend
from flashkm.draws import Key, Top
from flashkm.geometry import values_of
from flashkm.nearest import measure
from flashkm.store import Budget, Rows

ROWS_PER_SEED = 16
LEAST_ROWS = 8192


def sample_size(clusters: int) -> int:
    return max(ROWS_PER_SEED * clusters, LEAST_ROWS)


def round_size(clusters: int, oversampling: float) -> int:
    return math.ceil(oversampling * clusters)


class Rounds(Protocol):
    """Each row's nearest candidate so far."""

    def draw(self, size: int, key: Key, first: bool) -> bool:
        """Add up to `size` candidates, unless every row lies on one."""

    def owners(self) -> np.ndarray: ...

    def close(self) -> None: ...


class HostRounds:
    def __init__(self, backend: Backend, sample: Rows, budget: Budget) -> None:
        self._backend, self._budget, count = backend, budget, sample.source.rows
        self._rows, self._weights = Rows(sample.source, None, sample.cosine), sample.weights
        self._nearest, self._owners = np.full(count, np.inf), np.zeros(count, np.int64)

    def draw(self, size: int, key: Key, first: bool) -> bool:
        assert self._weights is not None
        top, rows = Top(size, key), self._rows
        top.offer(0, self._weights if first else self._weights * self._nearest)
        if not len(top.rows):
            return False
        drawn = values_of(rows.source.take(top.rows), rows.cosine)
        for part in measure(self._backend, rows, drawn, self._budget):
            closer = np.flatnonzero(
                part.distances < self._nearest[part.start :][: len(part.labels)]
            )
            self._nearest[part.start + closer] = part.distances[closer]
            self._owners[part.start + closer] = top.rows[part.labels[closer]]
        return True

    def owners(self) -> np.ndarray:
        return self._owners

    def close(self) -> None:
        pass


def candidates(
    backend: Backend,
    sample: Rows,
    clusters: int,
    rounds: int,
    size: int,
    key: Key,
    frame: Frame,
    budget: Budget,
) -> np.ndarray:
    """The weight that each row of a weighted sample gathers as a candidate; zero for the rest.

    There are more than `rounds` rounds if it takes more to find `clusters` distinct candidates.
    """
    opened: Rounds | None = None
    size = min(size, sample.source.rows)
    if not isinstance(backend, CpuBackend):
        from flashkm.seeding.device import open_rounds

        opened = open_rounds(backend, sample, frame, budget, size)
    with closing(opened or HostRounds(backend, sample, budget)) as state:
        done = 0
        while done <= rounds or len(np.unique(state.owners())) < clusters:
            if not state.draw(size if done else 1, key / done, first=not done):
                break
            done += 1
        return np.bincount(state.owners(), sample.weights, sample.source.rows)
