"""batched_kmeans: B problems of one shape in one call."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from flashkm.arrays import imported, like, on_host
from flashkm.backends.cuda.source import DeviceSource
from flashkm.batches import BatchFit, Solver
from flashkm.errors import InputError
from flashkm.fitting import weighted_rows
from flashkm.settings import Resources, Settings, check_integer, seed_from
from flashkm.sources import Source
from flashkm.sources.views import Stack
from flashkm.store.batch import Batch
from flashkm.survey import MAX_VALUE, Range

_MAX_RATIO = 1e70


class BatchedResult(NamedTuple):
    centroids: np.ndarray  # (B, n_clusters, d), float64 for float64 data and otherwise float32
    labels: np.ndarray  # (B, N) int32, each row's nearest centroid in its own problem
    inertia: np.ndarray  # (B,) float64
    n_iter: np.ndarray  # (B,) int64


def batched_kmeans(
    x: Any,
    n_clusters: int,
    *,
    init: Any = "k-means++",
    n_init: int | str = "auto",
    max_iter: int = 300,
    tol: float = 1e-4,
    sample_weight: Any = None,
    random_state: Any = None,
    algorithm: str = "auto",
    metric: str = "euclidean",
    device: str | Sequence[str] = "auto",
    n_threads: int | None = None,
    memory_limit: int | str | None = None,
    device_memory_limit: int | str | None = None,
) -> BatchedResult:
    """Cluster each `x[b]` of a (B, N, d) array on its own.

    The parameters mean what they do for `KMeans`, problem by problem: each stops by its own `tol`,
    refills its empty clusters from its own rows, and keeps its own best start.

    Parameters
    ----------
    init : "k-means++", "random" or an array of shape (B, n_clusters, d)
        k-means++ draws from a sample of max(8192, 16 * n_clusters) rows of each problem.
    sample_weight : (B, N) array or None
        Pad problems of different sizes with rows of weight zero.

    Examples
    --------
    >>> x = np.array([[0, 1, 10, 11], [5, 6, 7, 40]])[..., None]
    >>> np.sort(batched_kmeans(x, 2).centroids[..., 0]).tolist()
    [[0.5, 10.5], [6.0, 40.0]]
    """
    if isinstance(x, list | tuple) and len(shapes := set(map(np.shape, x))) > 1:
        raise InputError(
            f"the problems in x differ in shape, from {min(shapes)} to {max(shapes)}; pad the "
            "smaller ones with rows whose sample_weight is zero"
        )
    given, x = x, imported(x, "x")
    if not isinstance(x, DeviceSource):
        x = np.asarray(np.ma.filled(x.astype(np.float64), np.nan) if np.ma.is_masked(x) else x)
    if len(x.shape) != 3 or 0 in x.shape:
        raise InputError(f"x has shape {x.shape}; expected (problems, rows, values), none zero")
    problems, each, dim = x.shape
    check_integer(f"n_clusters, for problems of {each:,} rows,", n_clusters, 1, each)
    shape = problems, int(n_clusters), dim
    if not isinstance(init, str):
        init = flattened(init, "init", shape)
    if sample_weight is not None:
        sample_weight = flattened(sample_weight, "sample_weight", x.shape[:2])
        if not (weighs := sample_weight.reshape(problems, each).any(axis=1)).all():
            raise InputError(f"sample_weight is zero for every row of x[{weighs.argmin()}]")
    batch = Batch.uniform(problems, each, shape[1])
    seed = seed_from(random_state)
    settings = Settings(problems * shape[1], seed, init, n_init, max_iter, tol, metric)
    resources = Resources(algorithm, device, n_threads, memory_limit, device_memory_limit)

    source = x if isinstance(x, DeviceSource) else Stack(x, "x")
    rows, budget = weighted_rows(source, sample_weight, metric), resources.budget()
    labels = budget.result((problems, each), np.int32)
    solver = Solver(rows, resources, budget)
    if not rows.cosine:
        _check_sizes(source, each, solver.ranges.values)
    fit = solver.fit(rows, batch, settings, budget, labels.reshape(-1))
    labels -= batch.centroids[:-1, None].astype(np.int32)
    warn_of_empty_clusters(fit, batch, "problems")
    results = fit.centroids.reshape(shape), labels, fit.inertia, fit.iterations
    return BatchedResult(*(like(given, result) for result in results))


def _check_sizes(source: Source, each: int, values: Range) -> None:
    """The problems share one format for their sums, whose digits reach only so far."""
    least = max(values.largest / _MAX_RATIO, 1 / MAX_VALUE)
    if source.dtype.itemsize > 4 and values.smallest < least:
        problems = (source.read(start, start + each) for start in range(0, source.rows, each))
        sizes = np.array([max(x.max(), -x.min()) for x in problems])
        for problem in np.flatnonzero((sizes > 0) & (sizes < least))[:1]:
            raise InputError(
                f"every value of x[{problem}] is below {least:g}, too small for a batch whose "
                f"largest is {values.largest:g}; rescale it"
            )


def flattened(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(on_host(value, name))
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}; expected {shape}")
    return array.reshape(shape[0] * shape[1], *shape[2:])


def warn_of_empty_clusters(fit: BatchFit, batch: Batch, what: str) -> None:
    short = np.flatnonzero(batch.totals(fit.masses == 0))
    if len(short):
        warnings.warn(
            f"Fewer distinct clusters than asked for were found in {len(short):,} of the "
            f"{len(batch):,} {what}, first in number {short[0]}. Possibly due to duplicate points.",
            ConvergenceWarning,
            stacklevel=3,
        )
