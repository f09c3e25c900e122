"""Independent problems laid end to end, and arithmetic on runs of an array."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flashkm.backends.contract import Backend, Groups


def edges_of(counts: np.ndarray) -> np.ndarray:
    """Where runs of these lengths start, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def runs_of(edges: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The run that each position lies in."""
    return np.searchsorted(edges, positions, side="right") - 1


def ranks_in(runs: np.ndarray) -> np.ndarray:
    """For sorted numbers, how many equal ones come before each."""
    return np.arange(len(runs)) - np.searchsorted(runs, runs)


def parts_within(*limits: tuple[np.ndarray, int]) -> Iterator[tuple[int, int]]:
    """Cut items into ranges, given (each one's cost, the most for a range) in several currencies.

    An item that is past a limit by itself has a range to itself.
    """
    totals = [(edges_of(costs), most) for costs, most in limits]
    first = 0
    while first < len(limits[0][0]):
        last = max(first + 1, min(int(runs_of(e, e[first] + most)) for e, most in totals))
        yield first, last
        first = last


@dataclass(frozen=True, eq=False)
class Batch:
    """Problem `p` has the rows from `rows[p]` to `rows[p + 1]`, and likewise its centroids."""

    rows: np.ndarray  # (problems + 1,) int64, from 0
    centroids: np.ndarray  # the same, and increasing

    @classmethod
    def uniform(cls, problems: int, rows: int, clusters: int) -> "Batch":
        steps = np.arange(problems + 1, dtype=np.int64)
        return cls(steps * rows, steps * clusters)

    def __len__(self) -> int:
        return len(self.rows) - 1

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.rows)

    @property
    def clusters(self) -> np.ndarray:
        return np.diff(self.centroids)

    def part(self, first: int, last: int) -> "Batch":
        """The problems from `first` to `last`, as a batch of their own."""
        rows, centroids = self.rows[first : last + 1], self.centroids[first : last + 1]
        return Batch(rows - rows[0], centroids - centroids[0])

    def spans(self, first: int, last: int) -> tuple[slice, slice]:
        """The rows and the centroids of the problems from `first` to `last`."""
        rows, centroids = self.rows[[first, last]], self.centroids[[first, last]]
        return slice(*rows.tolist()), slice(*centroids.tolist())

    def totals(self, values: np.ndarray) -> np.ndarray:
        """From a value for each centroid, the sum for each problem."""
        return np.add.reduceat(values, self.centroids[:-1])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each problem, a copy for each centroid."""
        return np.repeat(values, self.clusters, axis=0)

    def cycle(self, firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For each centroid, an id: each problem's count up from its `firsts`, and start over
        after its `lengths`."""
        ranks = np.arange(self.centroids[-1]) - self.spread(self.centroids[:-1])
        return self.spread(firsts) + ranks % self.spread(lengths)

    def groups(self, backend: Backend) -> Groups:
        """The edges in a backend's memory, for a chunk that starts at row 0."""
        return Groups(backend.upload(self.rows), backend.upload(self.centroids), 0)
