"""A small model's centroids after each iteration, kept for the report's slider."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from flashkm.errors import InputError
from flashkm.lloyd import Callback, Iteration
from flashkm.problem import Fit

FILE = "trajectory.npz"
FORMAT_VERSION = 1
MOST_CLUSTERS = 20
_MOST_VALUES = 2**13  # in one set of centroids
_MOST_ITERATIONS = 50  # after which only the last is kept


class Trajectory:
    """A fit's callback, which passes each iteration on to `then`."""

    def __init__(self, clusters: int, dim: int, then: Callback | None = None) -> None:
        self._is_small = clusters <= MOST_CLUSTERS and clusters * dim <= _MOST_VALUES
        self._then = then
        self._frames: dict[Iteration, np.ndarray] = {}  # of every start: any may turn out best

    def __call__(self, iteration: Iteration, centroids: Callable[[], np.ndarray]) -> bool | None:
        if self._is_small and iteration.number <= _MOST_ITERATIONS:
            self._frames[iteration] = centroids()
        return None if self._then is None else self._then(iteration, centroids)

    def save(self, folder: Path, fit: Fit) -> None:
        frames = {it.number: self._frames[it] for it in fit.history if it in self._frames}
        if frames:
            frames[fit.history[-1].number] = fit.centroids
            np.savez(
                folder / FILE,
                format_version=FORMAT_VERSION,
                iterations=list(frames),
                centroids=list(frames.values()),
            )


def load_trajectory(folder: Path, centroids: np.ndarray) -> dict[int, np.ndarray]:
    """By iteration. It is empty unless the folder has one that ends in these centroids."""
    path = folder / FILE
    if not path.exists():
        return {}
    try:
        with path.open("rb") as file, np.load(file) as stored:
            if stored["format_version"] != FORMAT_VERSION:
                raise ValueError(f"this flashkm reads format {FORMAT_VERSION}")
            if not np.array_equal(stored["centroids"][-1], centroids):
                return {}
            frames = stored["centroids"].astype(np.float64)  # a lone one has the model's dtype
            return dict(zip(stored["iterations"].tolist(), frames, strict=True))
    except (ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}, which may be deleted: {error}") from None
