"""MiniBatchKMeans beside scikit-learn's: both with their defaults, from seeding to labels."""

import pytest
from sklearn import cluster
from sklearn.datasets import load_iris

import flashkm
from bench.test_calls import require_no_slower

CLUSTERS = 1024


@pytest.mark.parametrize("name", ["sift", "glosses"])
def test_mini_batch(race, dataset, name):
    x = dataset(name)
    ours, theirs = (home.MiniBatchKMeans(CLUSTERS, random_state=0) for home in (flashkm, cluster))
    race.ours(f"mini-batch, {name}, K={CLUSTERS}", lambda: ours.fit(x))
    race.peer("scikit-learn", lambda: theirs.fit(x))

    judge = flashkm.KMeans(CLUSTERS)  # scikit-learn's own inertia is a float32 sum
    judge.cluster_centers_ = theirs.cluster_centers_
    inertia = -judge.score(x)
    race.note("flashkm", inertia=ours.inertia_, steps=ours.n_steps_)
    race.note("scikit-learn", inertia=inertia, steps=theirs.n_steps_)
    race.require("inertia over scikit-learn's", ours.inertia_ / inertia, at_most=1)
    race.require("times scikit-learn", race.speedup(), at_least=3)


def test_small_mini_batch(race):
    """Each round takes the next seed, since the number of steps depends on it."""
    x = load_iris().data

    def fits(home):
        seeds = iter(range(32))
        return lambda: home.MiniBatchKMeans(3, random_state=next(seeds)).fit(x)

    race.ours("mini-batch, Iris", fits(flashkm), rounds=31)
    race.peer("scikit-learn", fits(cluster), rounds=31)
    require_no_slower(race)
