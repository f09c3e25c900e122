"""A mini-batch fit's first centroids, from a sample of the rows."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flashkm.draws import Key
from flashkm.minibatch.running import Means
from flashkm.minibatch.settings import MiniBatchSettings
from flashkm.problem import NO_LABELS, Problem
from flashkm.seeding.sample import sample, sample_bytes
from flashkm.settings import Resources
from flashkm.sources import Source
from flashkm.store import Rows
from flashkm.update import update, variance_later

Draw = Callable[[Source], np.ndarray]  # starting centroids from a sample, in place of `init`


def best_start(
    rows: Rows, settings: MiniBatchSettings, resources: Resources, draw: Draw | None, warm: bool
) -> tuple[Means, float]:
    """The best start on a sample, and the sample's variance.

    If `warm`, the sample is the first batch of seeds that were drawn from it, so each has mass.
    """
    count, dtype = settings.sample_rows(rows.source.rows), rows.source.centroid_dtype
    drawn, taken, share = rows, 0, 1.0
    if count < rows.source.rows:
        taken = sample_bytes(rows, count)
        resources.budget().require(taken, "the sample for the starting centroids")
        ids, vectors, weights = sample(rows, count, Key(settings.seed) / "sample")
        if len(ids) >= settings.n_clusters:
            drawn, share = Rows(vectors, weights, rows.cosine), len(ids) / rows.source.rows
    plans = [
        replace(settings, init=draw(drawn.source)) if draw else settings
        for _ in range(settings.starts)
    ]
    with Problem(
        drawn, plans, replace(resources, algorithm="lloyd"), NO_LABELS, taken=taken
    ) as problem:
        pool, best, least = problem.pool, None, math.inf
        for start, plan in enumerate(plans):
            problem.begin(plan)
            centroids = problem.seed(plan, start)
            inertia = problem.inertia(centroids) if len(plans) > 1 else 0.0
            if inertia < least:
                best, least = (plan, centroids), inertia
        assert best
        plan, centroids = best
        problem.begin(plan)
        sums = pool.step(centroids).sums
        spread = variance_later(pool, problem.scales, sums)()
        if not (warm and isinstance(plan.init, str)):
            return Means.at(pool.backend.download(centroids), dtype), spread
        spare = pool.backend.zeros(centroids.shape, np.float64)
        moved = update(pool, drawn, problem.scales, sums, centroids, spare)
        means = Means.at(pool.backend.download(spare), dtype)
        return means._replace(masses=moved.masses * share), spread
