"""Other shapes, dtypes and options: 25 iterations unless stated"""

import functools

import ml_dtypes
import numpy as np
import pytest

from bench.peers import noise, our_lloyd, peer_lloyd, start_of
from flashkm import KMeans


def lloyd_race(race, title, x, k, iterations=25):
    start = start_of(x, k)
    rounds = 3 if x.size * k < 1e9 and len(x) <= 10**6 else 1
    title += f", {iterations} iterations" * (iterations != 25)
    model = our_lloyd(race, title, x, start, max(rounds, 2), iterations)
    race.require("times the peers", peer_lloyd(race, x, start, rounds, iterations), at_least=2)
    return model


@pytest.mark.parametrize(
    ("name", "rows", "k"),
    [
        ("fashion", None, 256),
        ("pixels", None, 64),
        ("fashion", None, 10),
        ("glosses", 1000, 300),
        ("fashion", 45_000, 2000),
        ("tokens", 40_000, 60),
    ],
)
def test_real(race, dataset, name, rows, k):
    lloyd_race(race, name, dataset(name, rows), k)


@pytest.mark.parametrize(
    ("rows", "dim", "k", "iterations"),
    [
        (131_072, 128, 512, 25),
        (10**7, 2, 8, 25),
        (200_000, 64, 8, 25),
        (700_000, 12, 20, 25),
        (300_000, 40, 100, 25),
        (30_000, 1536, 50, 25),
        (80_000, 200, 350, 25),
        (131_072, 16, 65_536, 3),
    ],
)
def test_noise(race, rows, dim, k, iterations):
    lloyd_race(race, "noise", noise(rows, dim), k, iterations)


@pytest.mark.parametrize(
    ("name", "rows", "k"),
    [
        ("pixels", 500_000, 32),
        ("pixels", 300_000, 700),
        ("fashion", 30_000, 80),
        ("sift", 60_000, 200),
    ],
)
def test_auto(race, dataset, name, rows, k):
    x = dataset(name, rows)
    start = start_of(x, k)
    our_lloyd(race, f'`algorithm="auto"`, {name}', x, start, rounds=5)
    for algorithm in ("lloyd", "hamerly", "elkan"):
        model = KMeans(k, init=start, max_iter=25, tol=0, algorithm=algorithm, device="cpu")
        race.peer(algorithm, functools.partial(model.fit, x), rounds=3)
    race.require("of the best fixed choice's time", 1 / race.speedup(), at_most=1.15)


def test_dtypes_and_layouts(race, dataset):
    x = dataset("sift", 100_000) // 2  # whole numbers that every dtype holds
    model = our_lloyd(race, "float32 beside other dtypes, sift", x, start_of(x, 256))
    others = {
        np.dtype(t).name: x.astype(t) for t in ("f8", "f2", ml_dtypes.bfloat16, "u1", "i1", "i4")
    }
    for name, data in (others | {"Fortran order": np.asfortranarray(x)}).items():
        race.peer(name, functools.partial(model.fit, data))


def test_weights(race, dataset):
    x = dataset("sift", 100_000)
    start, weights = start_of(x, 256), np.random.default_rng(0).uniform(0, 2, len(x)).astype("f4")
    our_lloyd(race, "weights, sift", x, start, weights=weights)
    race.require("times the peers", peer_lloyd(race, x, start, weights=weights), at_least=2)


def test_cosine(race, dataset):
    """The peers run Euclidean iterations on these unit vectors."""
    x = dataset("glosses", 50_000)
    start = start_of(x, 256)
    our_lloyd(race, "cosine, glosses", x, start, metric="cosine")
    race.require("times the peers", peer_lloyd(race, x, start), at_least=2)
