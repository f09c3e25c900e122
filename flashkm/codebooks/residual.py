"""ResidualQuantizer: each codebook is k-means on what the ones before it left over."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from flashkm import nearest
from flashkm.backends.contract import Backend
from flashkm.batches import held
from flashkm.codebooks.quantizer import Quantizer
from flashkm.draws import Key
from flashkm.estimators.base import all_or_nothing
from flashkm.fitting import fit
from flashkm.seeding import METHODS
from flashkm.settings import Settings, check_choice, seed_from
from flashkm.sources import Source
from flashkm.sources.views import Copy, View
from flashkm.store import Budget, Rows
from flashkm.store.batch import ranks_in


class Residuals(View):
    """Each row less the centroids that its codes name, subtracted and rounded one by one."""

    def __init__(self, base: Source, codebooks: Sequence[np.ndarray], codes: np.ndarray) -> None:
        super().__init__(base, base.rows)
        self.dtype = np.promote_types(base.centroid_dtype, codebooks[0].dtype)
        self._codebooks, self._codes = codebooks, codes

    def read(self, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((stop - start, self.dim), self.dtype) if out is None else out
        if self.base.zero_copy or self.base.dtype != self.dtype:
            for first, last in self._pieces(start, stop):
                out[first - start : last - start] = self.base.read(first, last)
        else:
            self.base.read(start, stop, out)
        return self._subtract(out, self._codes[start:stop])

    def take(self, ids: np.ndarray) -> np.ndarray:
        return self._subtract(self.base.take(ids).astype(self.dtype, copy=False), self._codes[ids])

    def _subtract(self, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        for first, last in self._pieces(0, len(values)):
            for level, codebook in enumerate(self._codebooks):
                values[first:last] -= codebook.take(codes[first:last, level], axis=0)
        return values

    def locate(self, row: int) -> str:
        return f"the residual of {self.base.locate(row)}"


@dataclass(eq=False, repr=False)
class ResidualQuantizer(Quantizer):
    """Codes a vector as a sum of `n_levels` centroids, each the nearest to what is left of it.

    Parameters
    ----------
    n_levels : int
    n_centroids : int
        At each level.
    init : "k-means||", "k-means++" or "random"
    max_iter, tol, random_state, device, n_threads, memory_limit, device_memory_limit
        As for `KMeans`, at each level.

    Attributes
    ----------
    codebooks_ : (n_levels, n_centroids, d), float64 for float64 data and otherwise float32
    inertia_ : float, the training rows' summed squared distance to their reconstructions
    level_inertia_ : (n_levels,), the same if only the levels up to each one are used
    n_iter_ : (n_levels,) int64

    Examples
    --------
    >>> quantizer = ResidualQuantizer(2, 2).fit([[0], [2], [100], [102]])
    >>> quantizer.decode(quantizer.encode([[99]])).tolist()
    [[100.0]]
    """

    _COUNT = "n_levels"

    n_levels: int
    n_centroids: int = 256
    _: KW_ONLY
    init: str = "k-means||"

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on an (n, d) array of any real dtype, or on the vectors at a path."""
        check_choice("init", self.init, METHODS)
        source, resources = self._training_source(X), self._resources()
        seed, budget = seed_from(self.random_state), resources.budget()
        shape = self.n_levels, self.n_centroids, source.dim
        budget.take(int(np.prod(shape)) * source.centroid_dtype.itemsize, "the codebooks")
        codebooks = np.empty(shape, source.centroid_dtype)
        codes = budget.result((self.n_levels, source.rows), np.int32)
        inertia, iterations = np.empty(self.n_levels), np.empty(self.n_levels, np.int64)
        for level in range(self.n_levels):
            key, rest = Key(seed) / level, budget.rest()
            settings = Settings(self.n_centroids, key.value, self.init, 1, self.max_iter, self.tol)
            left = Residuals(source, list(codebooks[:level]), codes.T) if level else source
            left = held(left, rest, self.n_threads)
            within = replace(resources, memory_limit=rest.left)
            result = fit(Rows(left), settings, within, labels=codes[level])
            codebooks[level], inertia[level] = result.centroids, result.inertia
            iterations[level] = len(result.history)
            if result.shortfall:
                warnings.warn(f"Level {level}: {result.shortfall}", ConvergenceWarning, 2)
        self._keep(codebooks)
        self.inertia_, self.level_inertia_, self.n_iter_ = float(inertia[-1]), inertia, iterations
        return self

    def semantic_ids(self, X: Any) -> np.ndarray:
        """(n, n_levels + 1) int64: each row's codes, then how many earlier rows have the same
        codes, so that no two rows of `X` get one ID. This works in memory, whatever the limit."""
        codes = self.encode(X)
        order = np.lexsort(codes.T)
        ordered = codes[order]
        is_new = np.r_[True, (ordered[1:] != ordered[:-1]).any(axis=1)]
        ids = np.empty((len(codes), codes.shape[1] + 1), np.int64)
        ids[:, :-1], ids[order, -1] = codes, ranks_in(np.cumsum(is_new)[: len(codes)])
        return ids

    def _keep(self, codebooks: np.ndarray) -> None:
        self.codebooks_, self.n_features_in_ = codebooks, codebooks.shape[2]

    def _encode(self, backend: Backend, block: Source, budget: Budget, out: np.ndarray) -> None:
        budget.take(block.rows * 8 * block.dim, "the residuals")
        left, values = block, None
        for level, codebook in enumerate(self.codebooks_):
            nearest.label(backend, Rows(left), codebook.astype(np.float64), budget, out[:, level])
            if level + 1 < len(self.codebooks_):
                values = Residuals(left, [codebook], out[:, level:]).read(0, block.rows, values)
                left = Copy(block, values)

    def _join(self, centroids: np.ndarray) -> np.ndarray:
        return centroids.sum(axis=1)
