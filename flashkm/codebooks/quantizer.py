"""What the quantizers share: a row is coded as one centroid from each of several codebooks."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from flashkm.backends.contract import Backend
from flashkm.batches import blocks_of
from flashkm.codebooks import archive
from flashkm.errors import InputError
from flashkm.estimators.base import as_source, check_columns
from flashkm.settings import MAX_CLUSTERS, Resources, check_integer
from flashkm.sources import Source
from flashkm.sources.views import dense
from flashkm.store import Budget

PIECE_VALUES = 2**14  # reconstructed at a time, which keeps the temporaries in the cache


@dataclass(eq=False, repr=False, kw_only=True)
class Options:
    """The keyword parameters of every quantizer. A subclass that is a dataclass adds its own."""

    max_iter: int = 25
    tol: float = 1e-4
    random_state: Any = None
    device: str | Sequence[str] = "auto"
    n_threads: int | None = None
    memory_limit: int | str | None = None
    device_memory_limit: int | str | None = None


class Quantizer(Options, BaseEstimator, ABC):
    n_centroids: int
    codebooks_: np.ndarray
    n_features_in_: int

    _COUNT: str  # the parameter that counts the codebooks

    @abstractmethod
    def _keep(self, codebooks: np.ndarray) -> None:
        """Set `codebooks_` and `n_features_in_`."""

    @abstractmethod
    def _encode(self, backend: Backend, block: Source, budget: Budget, out: np.ndarray) -> None: ...

    @abstractmethod
    def _join(self, centroids: np.ndarray) -> np.ndarray:
        """From the (n, codebooks, values) centroids that some codes name, the (n, d) vectors."""

    def encode(self, X: Any) -> np.ndarray:
        """The codes of an (n, d) array, or of the vectors at a path: (n, codebooks), in the
        narrowest unsigned dtype that holds them."""
        check_is_fitted(self)
        source, resources = dense(as_source(X)), self._resources()
        if source.dim != self.n_features_in_:
            raise InputError(
                f"{source.name} has {source.dim} values a row, "
                f"but this {type(self).__name__} was fitted to {self.n_features_in_}"
            )
        check_columns(self, X, source, reset=False)
        backend, budget = resources.backends()[0], resources.budget()
        count, centroids, _ = self.codebooks_.shape
        codes = budget.result((source.rows, count), np.min_scalar_type(centroids - 1))
        budget.take(8 * self.codebooks_.size, "the codebooks")
        for start, block in blocks_of(source, 8 * source.dim, backend, budget):
            self._encode(backend, block, budget.rest(), codes[start : start + block.rows])
        return codes

    def decode(self, codes: Any) -> np.ndarray:
        """The (n, d) vectors that (n, codebooks) codes stand for."""
        check_is_fitted(self)
        codes, (count, centroids, width) = np.asarray(codes), self.codebooks_.shape
        if codes.ndim != 2 or codes.shape[1] != count or codes.dtype.kind not in "iu":
            raise InputError(
                f"codes holds {codes.dtype} in shape {codes.shape}; "
                f"expected integers, {count} a row"
            )
        if codes.size and not 0 <= codes.min() <= codes.max() < centroids:
            raise InputError(
                f"codes run from {codes.min()} to {codes.max()}; expected 0 to {centroids - 1}"
            )
        shape = len(codes), self.n_features_in_
        vectors = self._resources().budget().result(shape, self.codebooks_.dtype)
        flat, firsts = self.codebooks_.reshape(-1, width), np.arange(count) * centroids
        step = max(1, PIECE_VALUES // self.n_features_in_)
        for start in range(0, len(codes), step):
            picks = codes[start : start + step].astype(np.int64) + firsts
            vectors[start : start + step] = self._join(flat.take(picks, axis=0))
        return vectors

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the codebooks to one .npz file, under exactly this name."""
        check_is_fitted(self)
        shape = dict(zip((self._COUNT, "n_centroids"), self.codebooks_.shape, strict=False))
        archive.save(path, type(self).__name__, shape, {"codebooks": self.codebooks_})

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """A saved quantizer. `options` are keyword parameters of the class, such as `device`."""
        with archive.opened(path, cls.__name__) as (saved, arrays):
            shape = {name: saved[name] for name in (cls._COUNT, "n_centroids")}
            codebooks = archive.checked_centroids(arrays["codebooks"], *shape.values())
        quantizer = cls(**shape, **options)
        quantizer._keep(codebooks)
        return quantizer

    def _resources(self) -> Resources:
        return Resources(
            "auto", self.device, self.n_threads, self.memory_limit, self.device_memory_limit
        )

    def _training_source(self, X: Any) -> Source:
        check_integer(self._COUNT, getattr(self, self._COUNT), 1)
        check_integer("n_centroids", self.n_centroids, 1, MAX_CLUSTERS)
        source = dense(as_source(X))
        check_columns(self, X, source, reset=True)
        if source.rows < self.n_centroids:
            raise InputError(
                f"{source.name} has {source.rows:,} rows, fewer than n_centroids={self.n_centroids}"
            )
        return source
