"""A fit whose one batch holds every row: its steps are Lloyd's iterations."""

from dataclasses import replace

import numpy as np

from flashkm.backends.contract import Summary
from flashkm.fitting import solve
from flashkm.geometry import lengths_of
from flashkm.lloyd import Callback
from flashkm.minibatch.running import Means
from flashkm.minibatch.settings import MiniBatchSettings
from flashkm.problem import Fit, Problem
from flashkm.settings import Resources
from flashkm.store import Rows


def fit_whole(
    rows: Rows,
    start: np.ndarray,
    settings: MiniBatchSettings,
    resources: Resources,
    callback: Callback | None,
    labels: np.ndarray | None,
) -> tuple[Fit, Means]:
    """The fit, and its centroids as the means of their rows."""
    settings = replace(settings, init=start)
    with Problem(rows, [settings], resources, labels) as problem:
        fit, pool = solve(problem, settings, callback), problem.pool
        backend, means = pool.backend, Means.at(fit.centroids.astype(float), fit.centroids.dtype)
        held, plain = backend.upload(means.centroids), backend.zeros(start.shape, np.float64)
        arrays = pool.step(held).sums, held, plain, problem.scales.frame
        means.masses[:] = backend.update(*arrays, single=False, cosine=False)[:, Summary.MASS]
        if rows.cosine:
            means.lengths[:] = lengths_of(backend.download(plain))
    return fit, means
