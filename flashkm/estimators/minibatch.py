"""MiniBatchKMeans: centroids from small batches of rows."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from flashkm import minibatch, nearest
from flashkm.errors import InputError
from flashkm.estimators.base import CentroidModel, all_or_nothing
from flashkm.estimators.starts import draw_of, init_of, seed_of, warn_of_unused_starts
from flashkm.lloyd import Callback
from flashkm.minibatch import Means, MiniBatchSettings
from flashkm.problem import NO_LABELS
from flashkm.settings import check_flag


class MiniBatchKMeans(CentroidModel):
    """Approximate k-means from batches, on a GPU or a CPU. Its labels are exact for its centroids.

    Parameters
    ----------
    n_clusters : int
    init : "k-means++", "k-means||", "random", an array of shape (n_clusters, d), or a callable
        A method or a callable sees a sample of `init_size` rows.
    max_iter : int
        The most passes over the data.
    batch_size : int
    verbose : int
    compute_labels : bool
        Whether to end with a pass that labels every row. Without it `inertia_` is an estimate.
    random_state : int, NumPy generator or None
        One integer gives one result, to the byte, on any device and under any limit.
    tol : float
        Stop when one step's summed squared movement is at most `tol` times the mean variance of
        the columns. 0 turns this rule off.
    max_no_improvement : int or None
        Stop after this many steps that do not lower the smoothed inertia. None turns it off.
    init_size : int or None
        By default `3 * batch_size`, or `3 * n_clusters` if that would be too few.
    n_init : int or "auto"
        Starts to compare on the sample. "auto" is 3 for "random" or a callable, else 1.
    reassignment_ratio : float
        A centroid with less than this share of the heaviest one's weight is moved, unless its rows
        would then be far from every centroid.
    metric, device, n_threads, memory_limit, device_memory_limit
        As for `KMeans`.
    callback : callable or None
        As for `KMeans`, after each round of steps in `fit`.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, device_
        As for `KMeans`. After `partial_fit`, the labels and the inertia are the last batch's.
    n_steps_ : int, the batches so far
    n_iter_ : int, the passes over the data that `fit` began
    history_ : list of `flashkm.lloyd.Iteration`, one for each round of steps in `fit`
    n_samples_seen_ : int, how many rows trained it

    Examples
    --------
    >>> model = MiniBatchKMeans(2, init=[[0], [9]]).partial_fit([[0], [10]])
    >>> model.partial_fit([[1], [11]]).cluster_centers_.tolist()
    [[0.5], [10.5]]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = MiniBatchSettings.init,
        max_iter: int = MiniBatchSettings.max_iter,
        batch_size: int = MiniBatchSettings.batch_size,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = MiniBatchSettings.tol,
        max_no_improvement: int | None = MiniBatchSettings.max_no_improvement,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = MiniBatchSettings.reassignment_ratio,
        metric: str = "euclidean",
        device: str | Sequence[str] = "auto",
        n_threads: int | None = None,
        memory_limit: int | str | None = None,
        device_memory_limit: int | str | None = None,
        callback: Callback | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.metric = metric
        self.device = device
        self.n_threads = n_threads
        self.memory_limit = memory_limit
        self.device_memory_limit = device_memory_limit
        self.callback = callback

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster an (n, d) array or sparse matrix, or the vectors at a path."""
        settings = self._settings(seed_of(self.random_state))
        warn_of_unused_starts(settings, self)
        rows = self._rows(X, sample_weight, reset=True)
        self._note_start(settings, rows.source.rows)
        labels, draw = None if self.compute_labels else NO_LABELS, draw_of(self.init, settings)
        fit = minibatch.fit(rows, settings, self._resources(), self._report, labels, draw)
        if self.verbose and fit.reason:
            print(f"Converged ({fit.reason}) at step {fit.steps}")
        self._keep(fit)
        self._masses, self._lengths, self.n_steps_ = fit.means.masses, fit.means.lengths, fit.steps
        self.n_iter_ = min(-(-fit.steps * int(self.batch_size) // rows.source.rows), fit.steps)
        if not self.compute_labels:
            del self.labels_
        self._results_like(X)
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step with all of `X` as the batch. The first call seeds from it too."""
        first = not hasattr(self, "cluster_centers_")
        if not first:
            self._check_stream()
        settings = self._settings(seed_of(self.random_state) if first else self._seed)
        rows, resources = self._rows(X, sample_weight, reset=first), self._resources()
        if first:
            warn_of_unused_starts(settings, self)
            self._note_start(settings, rows.source.rows)
            self.n_steps_ = self.n_samples_seen_ = 0
            means = minibatch.first_means(rows, settings, resources, draw_of(self.init, settings))
        else:
            dtype = np.result_type(self._host_centers(), rows.source.centroid_dtype)
            means = Means(self._centroids(), self._masses, self._lengths, dtype)
        backend, budget = resources.backends(rows.source)[0], resources.budget()
        means = minibatch.step(backend, rows, means, settings, self.n_steps_, budget)
        self.cluster_centers_ = means.centroids.astype(means.dtype)
        self._masses, self._lengths, self.device_ = means.masses, means.lengths, backend.name
        self.n_steps_ += 1
        self.n_samples_seen_ += rows.source.rows
        if self.compute_labels:
            self.labels_ = budget.array((rows.source.rows,), np.int32)
            self.inertia_, _ = nearest.label_and_total(
                backend, rows, means.centroids, budget, self.labels_
            )
        self._results_like(X)
        return self

    def _settings(self, seed: int) -> MiniBatchSettings:
        check_flag("compute_labels", self.compute_labels)
        return MiniBatchSettings(
            self.n_clusters,
            seed,
            init_of(self.init),
            self.n_init,
            self.max_iter,
            self.tol,
            self.metric,
            batch_size=self.batch_size,
            max_no_improvement=self.max_no_improvement,
            init_size=self.init_size,
            reassignment_ratio=self.reassignment_ratio,
        )

    def _check_stream(self) -> None:
        counts = self.n_clusters, len(self.cluster_centers_), len(getattr(self, "_masses", ()))
        if counts[0] != counts[1] or counts[1] != counts[2]:
            raise InputError(
                f"partial_fit has trained {counts[2]} clusters, but n_clusters is {counts[0]} and "
                f"cluster_centers_ holds {counts[1]}; start a new model, with any centroids as init"
            )

    def _note_start(self, settings: MiniBatchSettings, rows: int) -> None:
        self._seed, self._n_init = settings.seed, settings.starts
        self._init_size = settings.sample_rows(rows)
        if self.init_size is not None and self.init_size < self.n_clusters:
            warnings.warn(
                f"init_size={self.init_size} should be larger than n_clusters={self.n_clusters}. "
                "Setting it to min(3*n_clusters, n_samples)",
                RuntimeWarning,
                stacklevel=4,
            )
