"""ProductQuantizer: a codebook for each slice of the columns, all trained as one batch."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from flashkm import nearest
from flashkm.backends.contract import Backend
from flashkm.batches import Solver
from flashkm.codebooks.batched import flattened, warn_of_empty_clusters
from flashkm.codebooks.quantizer import Quantizer
from flashkm.errors import InputError
from flashkm.estimators.base import all_or_nothing
from flashkm.settings import Settings, seed_from
from flashkm.sources import Source
from flashkm.sources.views import Subspaces
from flashkm.store import Budget, Rows
from flashkm.store.batch import Batch


@dataclass(eq=False, repr=False)
class ProductQuantizer(Quantizer):
    """Codes each of `n_subspaces` equal slices of a vector as its nearest centroid.

    Parameters
    ----------
    n_subspaces : int
        Must divide the vectors' length.
    n_centroids : int
        In each subspace.
    init : "k-means++", "random" or an array of the shape of `codebooks_`
    max_iter, tol, random_state, device, n_threads, memory_limit, device_memory_limit
        As for `KMeans`. Each subspace stops by its own `tol`, and trains on every row.

    Attributes
    ----------
    codebooks_ : (n_subspaces, n_centroids, d / n_subspaces), float64 for float64 data and
        otherwise float32
    inertia_ : float, the training rows' summed squared distance to their reconstructions
    n_iter_ : (n_subspaces,) int64

    Examples
    --------
    >>> x = [[0, 10], [0, 20], [4, 10], [4, 20]]
    >>> quantizer = ProductQuantizer(2, 2).fit(x)
    >>> quantizer.decode(quantizer.encode([[1, 18]])).tolist()
    [[0.0, 20.0]]
    """

    _COUNT = "n_subspaces"

    n_subspaces: int
    n_centroids: int = 256
    _: KW_ONLY
    init: Any = "k-means++"

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on an (n, d) array of any real dtype, or on the vectors at a path."""
        source, resources = self._training_source(X), self._resources()
        count, centroids = int(self.n_subspaces), int(self.n_centroids)
        if source.dim % count:
            raise InputError(
                f"n_subspaces={count} does not divide the {source.dim} columns of {source.name}"
            )
        shape, init = (count, centroids, source.dim // count), self.init
        settings = Settings(
            count * centroids,
            seed_from(self.random_state),
            init if isinstance(init, str) else flattened(init, "init", shape),
            n_init=1,
            max_iter=self.max_iter,
            tol=self.tol,
        )
        budget, batch = resources.budget(), Batch.uniform(count, source.rows, centroids)
        solver = Solver(Rows(source), resources, budget)
        fit = solver.fit(Rows(Subspaces(source, count)), batch, settings, budget)
        self._keep(fit.centroids.reshape(shape))
        self.inertia_, self.n_iter_ = float(fit.inertia.sum()), fit.iterations
        warn_of_empty_clusters(fit, batch, "subspaces")
        return self

    def _keep(self, codebooks: np.ndarray) -> None:
        self.codebooks_, self.n_features_in_ = codebooks, len(codebooks) * codebooks.shape[2]

    def _encode(self, backend: Backend, block: Source, budget: Budget, out: np.ndarray) -> None:
        count, centroids, width = self.codebooks_.shape
        batch = Batch.uniform(count, block.rows, centroids)
        budget.take(4 * out.size, "the labels")
        labels = np.empty((count, block.rows), np.int32)
        flat = self.codebooks_.reshape(-1, width).astype(np.float64)
        rows = Rows(Subspaces(block, count), batch=batch)
        nearest.label(backend, rows, flat, budget, labels.reshape(-1))
        labels -= batch.centroids[:-1, None].astype(np.int32)
        out[:] = labels.T

    def _join(self, centroids: np.ndarray) -> np.ndarray:
        return centroids.reshape(len(centroids), -1)
