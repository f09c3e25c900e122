"""HierarchicalKMeans: approximate k-means for very many clusters."""

import dataclasses
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from flashkm.arrays import like
from flashkm.codebooks import archive
from flashkm.codebooks.growth import Growth
from flashkm.codebooks.tree import Descent, Level, totals_by
from flashkm.estimators.base import CentroidModel, all_or_nothing
from flashkm.fitting import fit
from flashkm.problem import check_enough_rows, shortfall
from flashkm.settings import METRICS, Settings, check_choice, check_integer, seed_from
from flashkm.sources.views import dense
from flashkm.store import Rows
from flashkm.update import imbalance


class HierarchicalKMeans(CentroidModel):
    """Approximate k-means for K up to millions: cluster coarsely, then cluster each cluster.

    A coarse cluster gets leaves in proportion to its size. A row is compared only with the
    children of its node, so an iteration costs about `branching` distances a row, not K. The
    inertia is a few percent above that of `KMeans`, and unless `exact_iter` is set, a row's label
    is the leaf that the tree leads it to, which is not always the nearest.

    Parameters
    ----------
    n_clusters : int
        The number of leaves.
    branching : int
        The tree has the fewest levels at which an average node has at most this many children.
    max_iter : int
        Iterations at each level.
    exact_iter : int
        Exact iterations to finish with, over all rows and all leaves.
    balanced : bool
        Even out the clusters' sizes, for inverted lists: give up small leaves to halve large ones.
    rows_per_node : int or None
        Without weights, levels above the leaves train on this many rows a child, for at least ten
        iterations. None trains them on all rows. The leaves always train on all rows.
    init : "random" or "k-means++"
    tol, random_state, metric, device, n_threads, memory_limit, device_memory_limit
        As for `KMeans`.

    Attributes
    ----------
    cluster_centers_ : (n_clusters, d), the leaves
    labels_ : (n,) int32, what `predict` gives for the training rows
    inertia_ : float, of those labels. `score` is always of the nearest centroids.
    imbalance_ : float, of the labels' counts: 1 if all are equal, K if one cluster has every row
    tree_ : list of `Level(centroids, edges)`, from the root's children down to the leaves
    n_iter_ : int, the most iterations in the last fit of any node's leaves, or the exact ones
    device_ : str

    Examples
    --------
    >>> x = [[0], [2], [10], [12], [100], [102], [110], [112]]
    >>> model = HierarchicalKMeans(4, branching=2, init="k-means++", random_state=0).fit(x)
    >>> sorted(model.cluster_centers_[:, 0].tolist())
    [1.0, 11.0, 101.0, 111.0]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        branching: int = 256,
        max_iter: int = 6,
        exact_iter: int = 0,
        balanced: bool = False,
        rows_per_node: int | None = 128,
        init: str = "random",
        tol: float = 0.0,
        random_state: Any = None,
        metric: str = "euclidean",
        device: str | Sequence[str] = "auto",
        n_threads: int | None = None,
        memory_limit: int | str | None = None,
        device_memory_limit: int | str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.branching = branching
        self.max_iter = max_iter
        self.exact_iter = exact_iter
        self.balanced = balanced
        self.rows_per_node = rows_per_node
        self.init = init
        self.tol = tol
        self.random_state = random_state
        self.metric = metric
        self.device = device
        self.n_threads = n_threads
        self.memory_limit = memory_limit
        self.device_memory_limit = device_memory_limit

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster an (n, d) array of any real dtype, or the vectors at a path."""
        check_choice("init", self.init, ("random", "k-means++"))
        check_integer("exact_iter", self.exact_iter, 0)
        clusters, seed = self.n_clusters, seed_from(self.random_state)
        settings = Settings(clusters, seed, self.init, 1, self.max_iter, self.tol, self.metric)
        growth = Growth(settings, self.branching, self.rows_per_node, bool(self.balanced))
        rows, resources = self._rows(X, sample_weight, reset=True), self._resources()
        check_enough_rows(rows.source, clusters)
        budget = resources.budget()
        labels = budget.result((rows.source.rows,), np.int32)
        tree, leaves = growth.grow(rows, resources, budget.rest(), labels)
        inertia, iterations = math.fsum(leaves.inertia), int(leaves.iterations.max())
        occupied = int(np.count_nonzero(leaves.masses))
        if self.exact_iter:
            budget.take(sum(level.centroids.nbytes for level in tree), "the tree")
            finish = dataclasses.replace(settings, init=leaves.centroids, max_iter=self.exact_iter)
            within = dataclasses.replace(resources, memory_limit=budget.left)
            exact = fit(rows, finish, within, labels=labels)
            tree[-1] = tree[-1]._replace(centroids=exact.centroids)
            inertia, iterations, occupied = exact.inertia, len(exact.history), exact.occupied
        self._keep_tree(tree)
        self.labels_, self.inertia_, self.n_iter_ = labels, inertia, iterations
        self.imbalance_ = imbalance(totals_by(labels, clusters))
        self.device_, self.n_samples_seen_ = resources.backends(rows.source)[0].name, len(labels)
        if message := shortfall(occupied, clusters):
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self._results_like(X)
        return self

    def predict(self, X: Any, *, exact: bool | None = None) -> np.ndarray:
        """(n,) int32: each row's nearest leaf if `exact`, or else the one that the tree leads to.

        By default it is exact if the fit finished with exact iterations.
        """
        if self.exact_iter > 0 if exact is None else exact:
            return super().predict(X)
        rows, resources = self._new_rows(X), self._resources()
        backend, budget = resources.backends(rows.source)[0], resources.budget()
        labels = budget.result((rows.source.rows,), np.int32)
        for start, block in rows.source.stretches():
            nodes = labels[start : start + block.rows]
            descent = Descent(Rows(block, None, rows.cosine), nodes, backend, budget.rest())
            for level in self.tree_:
                descent.descend(level)
        return like(X, labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tree to one .npz file, under exactly this name. The labels are not saved."""
        check_is_fitted(self, "tree_")
        parameters = {
            "depth": len(self.tree_),
            "metric": self.metric,
            "exact_iter": self.exact_iter,
        }
        arrays = {
            f"{name}_{depth}": array
            for depth, level in enumerate(self.tree_)
            for name, array in level._asdict().items()
        }
        archive.save(path, type(self).__name__, parameters, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """A saved tree. `options` are keyword parameters of the class, such as `device`."""
        tree: list[Level] = []
        with archive.opened(path, cls.__name__) as (saved, arrays):
            metric, exact_iter = saved["metric"], saved["exact_iter"]
            check_choice("metric", metric, METRICS)
            check_integer("exact_iter", exact_iter, 0)
            check_integer("depth", saved["depth"], 1)
            for depth in range(saved["depth"]):
                edges = arrays[f"edges_{depth}"]
                parents = len(tree[-1].centroids) if tree else 1
                is_shaped = edges.shape == (parents + 1,) and edges.dtype == np.int64
                if not is_shaped or edges[0] or (edges[1:] <= edges[:-1]).any():
                    raise ValueError(f"level {depth} does not hang from the one above")
                centroids = archive.checked_centroids(arrays[f"centroids_{depth}"], edges[-1])
                if tree and centroids.shape[1] != tree[0].centroids.shape[1]:
                    raise ValueError("its levels differ in their number of columns")
                tree.append(Level(centroids, edges))
        model = cls(len(tree[-1].centroids), metric=metric, exact_iter=exact_iter, **options)
        model._keep_tree(tree)
        return model

    def _rows(self, X: Any, sample_weight: Any, *, reset: bool, lazy: bool = False) -> Rows:
        rows = super()._rows(X, sample_weight, reset=reset, lazy=lazy)
        return dataclasses.replace(rows, source=dense(rows.source))

    def _keep_tree(self, tree: list[Level]) -> None:
        self.tree_, self.cluster_centers_ = tree, tree[-1].centroids
        self.n_features_in_ = self.cluster_centers_.shape[1]
