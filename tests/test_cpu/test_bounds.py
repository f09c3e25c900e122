"""The bounds themselves, on inputs that use them up. A label goes wrong only much later."""

import numpy as np
import pytest

from flashkm.backends.contract import Frame, PointBounds, Tally, TileBounds
from flashkm.backends.cpu import CpuBackend
from tests import oracle


def check_passes(x, steps, radius, tile=0):
    """Assign `x` to each set of centroids in turn, about the origin, and check every bound."""
    cpu, n, table = CpuBackend(1), len(x), None
    chunk, frame = cpu.load(x, None, False), Frame(np.zeros(x.shape[1]), radius)
    labels, tally = np.zeros(n, np.int32), np.zeros(len(Tally), np.int64)
    bounds = PointBounds(np.zeros(n, np.float32), np.zeros(n, np.float32))
    for step, centroids in enumerate(steps):
        table = cpu.prepare(centroids, frame, table)
        if tile and step == 1:
            margins = np.zeros((-(-n // tile), len(centroids)), np.uint16)
            bounds = TileBounds(tile, np.zeros(n, np.int32), bounds.upper, margins)
            cpu.form_tiles(labels, bounds)
        cpu.assign(chunk, table, labels, tally, fresh=not step, bounds=bounds)

        squares = oracle.distances(x, centroids)
        assert (labels == squares.argmin(axis=1)).all()
        true = np.sqrt(squares) * table.screen.scale
        nearest, second = np.sort(true)[:, :2].T
        if isinstance(bounds, PointBounds):
            assert (bounds.upper >= nearest).all() and (bounds.lower <= second).all()
        else:
            margins = (bounds.margins.astype(np.uint32) << 16).view(np.float32)
            claimed = margins[np.arange(n) // tile]
            beyond = (true - bounds.own[:, None])[bounds.order]
            assert (bounds.own >= nearest).all() and ((claimed == 0) | (claimed <= beyond)).all()


def rounded_worst(direction, signs, count, rng):
    """Vectors of the int16 screen's length, with each value 0.48 units from an integer."""
    codes = np.rint(direction * 32_000 / np.linalg.norm(direction))
    vectors = codes + rng.integers(-3, 4, (5000, len(codes))) + 0.48 * signs
    return vectors[np.argsort(np.abs(np.linalg.norm(vectors, axis=1) - 32_000))[:count]]


@pytest.mark.parametrize("tile", [0, 32])
@pytest.mark.parametrize("way", [1, -1], ids=["rounded closer", "rounded apart"])
def test_every_rounding_error_points_the_same_way(way, tile):
    rng, signs = np.random.default_rng(0), np.resize([1.0, -1.0], 64)
    x = rounded_worst(1 + 0.1 * signs, way * signs, 32, rng)
    centroids = rounded_worst(1 - 0.1 * signs, -way * signs, 16, rng)
    check_passes(x, [centroids] * 3, 33_000, tile)


@pytest.mark.parametrize("tile", [0, 32])
def test_rounding_reverses_two_short_centroids(tile):
    rng, signs = np.random.default_rng(0), np.resize([1.0, -1.0], 64)
    x = rounded_worst(np.ones(64), signs, 320, rng)
    centroids = 100 * np.vstack([-signs, signs, -np.ones((14, 64))])
    assert ((np.rint(x) @ signs < -25) & (x @ signs > 0)).any()
    check_passes(x, [centroids] * 3, 33_000, tile)


@pytest.mark.parametrize("d", [1, 2, 16, 17, 40])
@pytest.mark.parametrize("spread", [1e-2, 1e-3, 1e-5])
def test_scores_that_cancel(d, spread):
    """Groups far from the pivot, each with two centroids, so that float64 never takes over."""
    rng = np.random.default_rng(d)
    groups = rng.normal(size=(20, d))
    centroids = np.repeat(groups, 2, axis=0) + spread * rng.normal(size=(40, d))
    x = groups[rng.integers(20, size=1000)] + spread * rng.normal(size=(1000, d))
    check_passes(x.astype(np.float32), [centroids], 20)


@pytest.mark.parametrize("tile", [0, 32, 96])
@pytest.mark.parametrize("clusters", [5, 100])
def test_centroids_that_move_along_a_line(clusters, tile):
    """The triangle inequality then holds with nothing to spare."""
    rng = np.random.default_rng(0)
    x, centroids = np.repeat(rng.uniform(-1, 1, (30, 1)), 32, 0), rng.uniform(-1, 1, (clusters, 1))
    sizes = np.array([0, 0, 1e-2, 1e-3, 1e-7, 1e-9, 1e-2, 1e-4])[:, None, None]
    moves = sizes * rng.choice([-1, 0, 1], (len(sizes), clusters, 1))
    check_passes(x, centroids + moves.cumsum(axis=0), 2, tile)


@pytest.mark.parametrize("rows", [7, 64], ids=["one by one", "eight at a time"])
@pytest.mark.parametrize("moves", [(0.01, -0.1), (0.1, -0.01), (0, -0.7)])
def test_a_lower_bound_loses_the_largest_drift_of_the_other_centroids(rows, moves):
    x, centroids = np.linspace(0.1, 0.3, rows)[:, None], np.array([[0.0], [1.0]])
    check_passes(x, [centroids, centroids + np.array(moves)[:, None]], 2)


def test_many_squares_that_underflow():
    """The first centroid is by far the farther, but its float64 distance is zero."""
    cpu, d = CpuBackend(1), 2**18
    centroids = np.zeros((2, d))
    centroids[0], centroids[1, 0] = 0.7 * 2.0**-537, 2.0**-537
    table = cpu.prepare(centroids, Frame(np.zeros(d), 2.0**-520))
    labels, tally = np.ones(1, np.int32), np.zeros(len(Tally), np.int64)
    cpu.assign(cpu.load(np.zeros((1, d)), None, False), table, labels, tally, fresh=True)
    assert np.square(centroids).sum(axis=1).argmin() == labels[0] == 0
