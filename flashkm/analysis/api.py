"""The public functions: they take what `KMeans.fit` takes, and check it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flashkm import nearest
from flashkm.analysis.choice import Sweep
from flashkm.analysis.profiles import EXAMPLES, Profiles, profile
from flashkm.analysis.silhouette import (
    Silhouette,
    centroid_silhouette,
    draw_sample,
    exact_silhouettes,
)
from flashkm.analysis.sweep import SAMPLE_SIZE, STARTS, sweep
from flashkm.errors import InputError
from flashkm.estimators.base import as_source
from flashkm.settings import METRICS, Resources, Settings, check_choice, check_integer, seed_from
from flashkm.store import Rows
from flashkm.tables import table_of

_EXACT_SAMPLE = 10_000


def _rows(X: Any, metric: str) -> Rows:
    check_choice("metric", metric, METRICS)
    source = as_source(X)
    if not source.rows:
        raise InputError(f"{source.name} has no rows")
    return Rows(source, None, metric == "cosine")


def _centroids(centroids: Any, rows: Rows) -> np.ndarray:
    if getattr(centroids, "ndim", None) == 1 or hasattr(centroids, "cluster_centers_"):
        raise InputError("centroids must be a 2D array, such as a model's cluster_centers_")
    source = as_source(centroids)
    values = source.read(0, source.rows).astype(np.float64)
    if source.dim != rows.source.dim or not np.isfinite(values).all():
        raise InputError(f"centroids must be rows of {rows.source.dim:,} finite numbers, as in X")
    return values


def select_k(
    X: Any,
    ks: Iterable[int] = range(2, 11),
    *,
    n_init: int = STARTS,
    sample_size: int = SAMPLE_SIZE,
    random_state: Any = 0,
    metric: str = "euclidean",
    init: Any = Settings.init,
    max_iter: int = Settings.max_iter,
    tol: float = Settings.tol,
    **resources: Any,
) -> Sweep:
    """Fit each K in `ks` from `n_init` starts, and recommend one.

    Every row trains every fit: `KMeans(k, n_init=n_init, random_state=random_state)` gives the
    same model again. Silhouette and stability are measured on `sample_size` rows. `resources` are
    `device`, `n_threads`, `memory_limit`, `device_memory_limit` and `algorithm`, as in `KMeans`.

    The result prints as a table. Its `k` is None if the data shows no clear structure.
    """
    if not isinstance(ks, Iterable):
        raise InputError(f"ks must list the numbers of clusters, as range(2, 11) does, not {ks!r}")
    settings = Settings(1, seed_from(random_state), init, n_init, max_iter, tol, metric)
    return sweep(_rows(X, metric), list(ks), settings, Resources(**resources), sample_size)


def silhouette_score(
    X: Any,
    labels: Any = None,
    *,
    centroids: Any = None,
    metric: str = "euclidean",
    sample_size: int | str | None = "auto",
    random_state: Any = 0,
    **resources: Any,
) -> Silhouette:
    """The mean silhouette: a float that also states its `kind` and its `sample`.

    With `labels` it is exact, as in scikit-learn, and costs the square of the rows scored. With
    `centroids` it compares each row's distances to its nearest two, in one pass. `sample_size`
    is a number of rows, None for all, or "auto": 10,000 with labels, and all with centroids.
    `resources` are `device`, `n_threads`, `memory_limit` and `device_memory_limit`.
    """
    if (labels is None) == (centroids is None):
        raise InputError("give either labels, for the exact silhouette, or centroids")
    size: Any = sample_size
    if size == "auto":
        size = _EXACT_SAMPLE if centroids is None else None
    elif size is not None:
        check_integer("sample_size", size, 1)
    rows, means = _rows(X, metric), Resources(**resources)
    backend, budget = means.backends(rows.source)[0], means.budget()
    sample = draw_sample(rows, size, seed_from(random_state), budget)
    if labels is None:
        return centroid_silhouette(backend, sample, _centroids(centroids, rows), budget)

    if (labels := np.asarray(labels)).shape != (sample.out_of,):
        raise InputError(f"labels has shape {labels.shape}; expected {sample.out_of:,}, one a row")
    labels = sample.pick(labels)
    if not 1 < (clusters := len(np.unique(labels))) < len(labels):
        raise InputError(
            f"the {len(labels):,} rows scored have {clusters:,} distinct labels; a silhouette "
            "needs at least 2, and fewer than the rows"
        )
    return exact_silhouettes(backend, sample, [labels], budget)[0]


def profile_clusters(
    X: Any, centroids: Any, *, metric: str = "euclidean", top: int = EXAMPLES, **resources: Any
) -> Profiles:
    """Each cluster's size and spread, with the `top` features that differ most from the overall
    mean, and the `top` rows nearest to and farthest from its centroid.

    A row belongs to its nearest centroid. Features are named after the columns of a data frame
    or a table. `resources` are as in `silhouette_score`.
    """
    check_integer("top", top, 1)
    rows, means = _rows(X, metric), Resources(**resources)
    centroids, budget = _centroids(centroids, rows), means.budget()
    labels = nearest.all_labels(means.backends(rows.source)[0], rows, centroids, budget)
    columns = getattr(table_of(rows.source) or X, "columns", None)
    names = None if columns is None else list(map(str, columns))
    return profile(rows, centroids, labels, budget, names, top)
