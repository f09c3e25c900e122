"""What a fitted set of centroids can do, however it was fitted."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from scipy.sparse import issparse
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from flashkm import nearest
from flashkm.arrays import imported, like, new_result, on_host
from flashkm.backends.cuda.source import DeviceSource
from flashkm.estimators.cluster import lazy_labels
from flashkm.fitting import weighted_rows
from flashkm.lloyd import Callback, Iteration
from flashkm.problem import Fit
from flashkm.scans import Inertia
from flashkm.settings import Resources
from flashkm.sources import ArraySource, Source, SparseSource, is_paths, open_vectors
from flashkm.sources.array import check_shape
from flashkm.sources.dask import DaskSource, is_dask_array
from flashkm.sources.sparse import canonical_csr
from flashkm.store import Rows

Method = TypeVar("Method", bound=Callable[..., Any])


def as_source(data: Any) -> Source:
    data = imported(data, "X")
    if isinstance(data, DeviceSource):
        check_shape(data.shape, data.name)
    if isinstance(data, Source):
        return data
    if is_paths(data):
        return open_vectors(data)
    if is_dask_array(data):
        return DaskSource(data)
    if issparse(data):
        return SparseSource(canonical_csr(data))
    if np.ma.is_masked(data):
        data = np.ma.filled(data.astype(np.float64), np.nan)  # to be refused, with its row
    if not (
        isinstance(data, np.ndarray) and data.ndim == 2 and data.size and data.dtype.kind in "biufV"
    ):
        data = check_array(data, ensure_all_finite=False)
    return ArraySource(data)


def check_columns(estimator: BaseEstimator, data: Any, source: Source, *, reset: bool) -> None:
    """Note the number of columns and a data frame's names, or else compare them with the fit's."""
    shaped = data if hasattr(data, "columns") else np.empty((0, source.dim))
    validate_data(estimator, shaped, reset=reset, skip_check_array=True)


def all_or_nothing(method: Method) -> Method:
    """If the method fails, the estimator is as it was. It must replace arrays, not change them."""

    @functools.wraps(method)
    def guarded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        before = vars(self).copy()
        try:
            return method(self, *arguments, **keywords)
        except BaseException:
            self.__dict__ = before
            raise

    return cast(Method, guarded)


class CentroidModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    n_clusters: int
    metric: str
    backend: str = "native"
    device: str | Sequence[str]
    n_threads: int | None
    memory_limit: int | str | None
    device_memory_limit: int | str | None
    callback: Callback | None
    verbose: int

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and return each row's label."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and return each row's distance to every centroid."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> np.ndarray:
        """The index of each row's nearest centroid: (n,) int32, and lazy for a Dask array."""
        rows, resources = self._new_rows(X), self._resources()
        if is_dask_array(X):
            return lazy_labels(rows, self._centroids(), resources)
        backend, budget = resources.backends(rows.source)[0], resources.budget()
        if there := new_result(X, backend.name, (rows.source.rows,), np.int32):
            nearest.label(backend, rows, self._centroids(), budget, there.memory)
            return there.array
        return like(X, nearest.all_labels(backend, rows, self._centroids(), budget))

    def transform(self, X: Any) -> np.ndarray:
        """The distance, not squared, from each row to every centroid: (n, n_clusters)."""
        rows, resources, centers = self._new_rows(X), self._resources(), self._host_centers()
        backend, shape = resources.backends(rows.source)[0], (rows.source.rows, len(centers))
        dtype = np.result_type(centers.dtype, rows.source.centroid_dtype)
        there = new_result(X, backend.name, shape, dtype)
        out: Any = there.memory if there else np.empty(shape, dtype)
        centroids = np.ascontiguousarray(centers, np.float64)
        nearest.all_distances(backend, rows, centroids, resources.budget(), out)
        return there.array if there else like(X, out)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The rows' inertia, negated so that higher is better."""
        rows, resources, inertia = self._new_rows(X, sample_weight), self._resources(), Inertia()
        backend = resources.backends(rows.source)[0]
        for part in nearest.measure(backend, rows, self._centroids(), resources.budget()):
            inertia.add(part)
        return -inertia.value

    def _resources(self, algorithm: str = "auto") -> Resources:
        limits = self.memory_limit, self.device_memory_limit
        return Resources(algorithm, self.device, self.n_threads, *limits, self.backend)

    def _centroids(self) -> np.ndarray:
        return np.ascontiguousarray(self._host_centers(), np.float64)

    def _host_centers(self) -> np.ndarray:
        return np.asarray(on_host(self.cluster_centers_, "cluster_centers_"))

    def _results_like(self, X: Any) -> None:
        """Make the fitted arrays the same kind as `X`."""
        for name in vars(self).keys() & {"cluster_centers_", "labels_"}:
            if isinstance(result := getattr(self, name), np.ndarray):
                setattr(self, name, like(X, result))

    def _rows(self, X: Any, sample_weight: Any, *, reset: bool, lazy: bool = False) -> Rows:
        source = as_source(X)
        check_columns(self, X, source, reset=reset)
        return weighted_rows(source, sample_weight, self.metric, lazy)

    def _new_rows(self, X: Any, sample_weight: Any = None) -> Rows:
        check_is_fitted(self, "cluster_centers_")
        return self._rows(X, sample_weight, reset=False)

    def _report(self, iteration: Iteration, centroids: Any) -> bool | None:
        if self.verbose:
            if iteration.number == 1:
                print("Initialization complete")
            print(
                f"Iteration {iteration.number}, inertia {iteration.inertia:.7g}, "
                f"moved {iteration.moved:,}, computed {iteration.computed:.0%}"
            )
        return self.callback(iteration, centroids) if self.callback else None

    def _keep(self, fit: Fit) -> None:
        self.cluster_centers_, self.labels_, self.inertia_ = fit.centroids, fit.labels, fit.inertia
        self.history_, self.n_iter_ = fit.history, len(fit.history)
        self.device_, self.n_samples_seen_ = fit.device, fit.rows
        if self.verbose:
            print(f"Clustered {fit.rows:,} rows on {fit.device}, inertia {fit.inertia:.7g}")
        if fit.shortfall:
            warnings.warn(fit.shortfall, ConvergenceWarning, stacklevel=4)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
