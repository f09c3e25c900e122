"""The int8 screen: its scores on the vectors that strain it, and the passes that use it."""

import numba
import numpy as np
import pytest

from flashkm.backends.contract import Frame, Tally
from flashkm.backends.cpu import CpuBackend, coarse, narrow
from flashkm.backends.cpu.screen import PANEL
from flashkm.backends.cpu.spans import spans
from tests import oracle
from tests.test_cpu.test_bounds import check_passes


@numba.njit
def _score(chunk, table, mine, count):
    chunk, table, mine = spans(chunk, table, mine)
    zero, rows, panels = np.int64(0), np.int64(PANEL), mine.panels
    narrow.pack(chunk, mine.ids, rows, table, panels, mine.ids[:0])
    coarse.pack(panels, zero, rows)
    coarse.score(table, panels, zero, mine.picks[:count], panels.scores, chunk, mine.ids[:0])


def coarse_scores(x, centroids):
    cpu, count = CpuBackend(1), len(centroids)
    table = cpu.prepare(centroids, Frame(np.zeros(x.shape[1]), 100.0))
    (mine,) = table.scratch(1)[:1]
    mine.picks[:count], scores = np.arange(count), []
    for first in range(0, len(x), PANEL):
        mine.ids[:PANEL] = first + np.arange(PANEL)
        _score(cpu.load(x, None, False), table.screen, mine, count)
        scores.append(mine.panels.scores[:count].T.astype(np.float64))
    return np.vstack(scores) / table.screen.scale**2


def vectors(kind, count, dim, rng):
    if kind == "noise":
        return rng.normal(size=(count, dim))
    if kind == "two values":  # so the rounding errors lie in the plane of all the vectors
        return rng.normal(size=(count, 2))[:, np.arange(dim) // 4 % 2]
    if kind == "level":  # every int16 sum is at its greatest or its least
        return np.outer(rng.choice([-1, 1], count), 1 + 1e-3 * rng.normal(size=dim))
    if kind == "one quad":  # two neighbouring bytes hold the whole length
        return np.pad(rng.choice([-1, 0, 1, 1, 1], (count, 4)), ((0, 0), (dim - 4, 0))) * 1.0
    assert kind == "lengths"
    return rng.normal(size=(count, dim)) * 10.0 ** rng.integers(-12, 1, (count, 1))


@pytest.mark.parametrize("dim", [48, 61, 128, 129, 700])
@pytest.mark.parametrize("kind", ["noise", "two values", "level", "one quad", "lengths"])
def test_a_score_is_just_below_the_distance(kind, dim):
    rng = np.random.default_rng(dim)
    x, centroids = vectors(kind, 8 * PANEL, dim, rng), vectors(kind, 203, dim, rng)
    lengths = [np.linalg.norm(v, axis=1) for v in (x, centroids)]
    int16_error = 4 * np.sqrt(dim) / 60_000 * np.add.outer(*lengths) ** 2
    shortfall = oracle.distances(x, centroids) - coarse_scores(x, centroids)
    assert (shortfall >= -int16_error).all()
    assert (shortfall <= 0.25 * np.outer(*lengths) + int16_error).all()


@pytest.mark.parametrize("tile", [0, 32, 96])
@pytest.mark.parametrize("kind", ["noise", "two values", "lengths", "repeats"])
def test_bounds_hold_through_it(kind, tile):
    rng = np.random.default_rng(0)
    x = vectors(kind.replace("repeats", "noise"), 1500, 72, rng)
    centroids = x[rng.integers(40, size=300) if kind == "repeats" else slice(300)]
    moves = np.array([0, 0, 0.1, 1e-3, 0.03])[:, None, None] * rng.normal(size=(5, 300, 72))
    check_passes(x, centroids * (1 + moves.cumsum(axis=0)), 20, tile)


def test_rows_that_are_not_finite_are_counted_and_spoil_no_other():
    rng, cpu = np.random.default_rng(0), CpuBackend(1)
    x, centroids = rng.normal(size=(200, 64)), rng.normal(size=(256, 64))
    x[3, 5], x[70], x[130, 0] = np.nan, np.inf, 1e30
    labels, tally = np.zeros(len(x), np.int32), np.zeros(len(Tally), np.int64)
    table = cpu.prepare(centroids, Frame(np.zeros(64), 20.0))
    cpu.assign(cpu.load(x, None, False), table, labels, tally, fresh=True)
    finite = np.isfinite(x).all(axis=1)
    assert tally[Tally.INVALID] == 2 and tally[Tally.COMPUTED] == 200 * 256
    assert (labels[finite] == oracle.distances(x[finite], centroids).argmin(axis=1)).all()
