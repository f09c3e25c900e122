"""The seeding methods by name, and the memory that each needs."""

from dataclasses import dataclass

import numpy as np

from flashkm.backends.contract import Array, Frame
from flashkm.draws import Key, Top
from flashkm.errors import InputError
from flashkm.geometry import as_centroids
from flashkm.nearest import single_pass
from flashkm.pools import Pool
from flashkm.seeding import parallel
from flashkm.seeding.greedy import greedy_bytes, greedy_seeds
from flashkm.seeding.missed import Beyond, Coverage, far_seeds
from flashkm.seeding.sample import sample, sample_bytes
from flashkm.sources import ArraySource, SparseSource
from flashkm.store import Budget, Rows
from flashkm.store.host import least_bytes

METHODS = ("k-means||", "k-means++", "random")


@dataclass(frozen=True)
class Seeding:
    rows: Rows
    clusters: int
    method: str
    rounds: int
    oversampling: float
    threads: int | None

    @property
    def _round_size(self) -> int:
        return parallel.round_size(self.clusters, self.oversampling)

    @property
    def _all_are_candidates(self) -> bool:
        """Whether the rows are so few that k-means|| goes straight to its last step."""
        cheap = 2 * parallel.LEAST_ROWS  # the rounds' fixed costs are more than they save
        most = max(self.rounds * self._round_size, parallel.sample_size(self.clusters), cheap)
        return self.rows.source.rows <= most

    def memory(self) -> tuple[int, int]:
        """The least budget, and what more would let it run at full speed."""
        rows, source = self.rows, self.rows.source
        seeds = 24 * self.clusters * source.dim + sample_bytes(rows, self.clusters)
        if self.method == "random":
            return seeds, 0
        if self.method == "k-means++" or self._all_are_candidates:
            least, more = greedy_bytes(rows, self.clusters)
            return seeds + least, more
        count = parallel.sample_size(self.clusters)
        like = np.broadcast_to(np.zeros((), source.dtype), (count + self.clusters, source.dim))
        alike = source.slice(0, count) if isinstance(source, SparseSource) else ArraySource(like)
        stand_in = Rows(alike, like[: alike.rows, 0], rows.cosine)
        widest = max(self._round_size, self.clusters)
        search = least_bytes(stand_in, single_pass(widest, source.dim)) + 16 * widest * source.dim
        least, more = greedy_bytes(stand_in, self.clusters)
        return seeds + sample_bytes(rows, count) + max(least, search), more

    def start(self, pool: Pool, frame: Frame, key: Key, budget: Budget) -> Array:
        """Starting centroids, in the pool's backend."""
        if self.method == "random":
            drawn = sample(self.rows, self.clusters, key, pool)[1]
            return self._upload(pool, drawn.read(0, drawn.rows))
        if self.method == "k-means++" or self._all_are_candidates:
            return self._upload(pool, self._greedy(pool, self.rows, frame, key, budget))
        return self._parallel(pool, frame, key, budget.rest())

    def _upload(self, pool: Pool, vectors: np.ndarray) -> Array:
        """Too few distinct rows leave repeats, whose clusters stay empty."""
        if not len(vectors):
            raise InputError(f"every row of {self.rows.source.name} with any weight is zero")
        repeated = vectors[np.arange(self.clusters) % len(vectors)]
        return pool.backend.upload(as_centroids(repeated, self.rows))

    def _greedy(self, pool: Pool, rows: Rows, frame: Frame, key: Key, budget: Budget) -> np.ndarray:
        ids = greedy_seeds(
            rows, self.clusters, key / "greedy", frame, budget, self.threads, backend=pool.backend
        )
        return rows.source.take(ids)

    def _parallel(self, pool: Pool, frame: Frame, key: Key, budget: Budget) -> Array:
        rows, clusters, cosine = self.rows, self.clusters, self.rows.cosine
        budget.take(sample_bytes(rows, parallel.sample_size(clusters)), "the seeding sample")
        ids, vectors, weights = sample(rows, parallel.sample_size(clusters), key / "sample", pool)
        if not len(ids):
            return self._upload(pool, vectors.take(ids))
        drawn, options = Rows(vectors, weights, cosine), (clusters, self.rounds, self._round_size)
        gathered = parallel.candidates(pool.backend, drawn, *options, key / "rounds", frame, budget)
        (kept,) = gathered.nonzero()
        weighted = Rows(vectors.subset(kept), gathered[kept], cosine)
        seeds = self._greedy(pool, weighted, frame, key, budget)
        centroids = self._upload(pool, seeds)

        coverage = Coverage(pool.backend, drawn, seeds, budget)
        beyond = pool.scan(centroids, Beyond(coverage.reach, Top(clusters, key / "missed")))
        far = far_seeds(rows, beyond, coverage.places(clusters))
        if not far:
            return centroids
        pool.forget()
        by_place = dict(enumerate(seeds)) | far
        return self._upload(pool, np.array(list(by_place.values())))
