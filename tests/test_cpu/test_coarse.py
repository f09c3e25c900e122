"""The int8 screen: its scores on the vectors that strain it, and the passes that use it."""

import numba
import numpy as np
import pytest

from flashkm.backends.contract import Frame, Groups, Tally
from flashkm.backends.cpu import CpuBackend, coarse, narrow, settle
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


def assign_once(x, centroids, groups=None):
    cpu = CpuBackend(1)
    labels, tally = np.zeros(len(x), np.int32), np.zeros(len(Tally), np.int64)
    table = cpu.prepare(centroids, Frame(np.zeros(x.shape[1]), 20.0))
    cpu.assign(cpu.load(x, None, False), table, labels, tally, fresh=True, groups=groups)
    return labels, tally


def test_rows_that_are_not_finite_are_counted_and_spoil_no_other():
    rng = np.random.default_rng(0)
    x, centroids = rng.normal(size=(200, 64)), rng.normal(size=(256, 64))
    x[3, 5], x[70], x[130, 0] = np.nan, np.inf, 1e30
    labels, tally = assign_once(x, centroids)
    finite = np.isfinite(x).all(axis=1)
    assert tally[Tally.INVALID] == 2 and tally[Tally.COMPUTED] == 200 * 256
    assert (labels[finite] == oracle.distances(x[finite], centroids).argmin(axis=1)).all()


def test_each_problem_of_a_batch_sifts_its_own_centroids():
    rng = np.random.default_rng(0)
    x, centroids = (rng.normal(size=(600, 2)) @ np.eye(2, 50) for _ in range(2))
    x *= 0.2  # near few centroids, so that the sifting never rests
    groups = Groups(np.array([0, 170, 170, 600]), np.array([0, 200, 400, 600]), 0)
    labels, _ = assign_once(x, centroids, groups)
    assert (labels[:170] == oracle.labels(x[:170], centroids[:200])).all()
    assert (labels[170:] == 400 + oracle.labels(x[170:], centroids[400:])).all()


def test_panels_whose_rows_share_one_clear_winner_each():
    """One centroid is left of each panel, and the next panel needs the one after it."""
    rng = np.random.default_rng(0)
    centroids, wanted = rng.normal(size=(200, 64)), np.repeat([0, 1, 7, 1], PANEL)
    labels, _ = assign_once(centroids[wanted] + 0.01 * rng.normal(size=(4 * PANEL, 64)), centroids)
    assert (labels == wanted).all()


def test_a_few_near_twins_do_not_send_all_centroids_to_the_float64_screen():
    """That screen would decide the rows, but at many times the cost of rechecking them."""
    rng = np.random.default_rng(0)
    centroids = np.repeat(rng.normal(size=(32, 64)), 8, axis=0) + 1e-4 * rng.normal(size=(256, 64))
    x = centroids[0] + 0.01 * rng.normal(size=(10 * PANEL, 64))
    labels, tally = assign_once(x, centroids)
    assert (labels == oracle.labels(x, centroids)).all() and tally[Tally.RECHECKED] == len(x)


def fenced(value, fences):
    """A copy in which each array lies between two runs of bytes, which are added to `fences`."""
    if isinstance(value, tuple):
        return type(value)(*(fenced(part, fences) for part in value))
    memory = np.full(value.nbytes + 2048, 0xA5, np.uint8)
    fences += [memory[:1024], memory[-1024:]]
    array = memory[1024:-1024].view(value.dtype).reshape(value.shape)
    array[...] = value
    return array


@pytest.mark.parametrize("tile", [0, 96])
@pytest.mark.parametrize(("clusters", "dim"), [(13, 1), (33, 17), (35, 34), (193, 49), (197, 135)])
def test_no_write_passes_the_end_of_the_scratch(monkeypatch, clusters, dim, tile):
    rng, fences, new = np.random.default_rng(0), [], settle.new_scratch
    monkeypatch.setattr(settle, "new_scratch", lambda *sizes: fenced(new(*sizes), fences))
    x, centroids = rng.normal(size=(301, dim)), rng.normal(size=(clusters, dim))
    x[::50] *= 1e9  # too long to round, so their panels keep every centroid
    check_passes(x, [centroids, centroids, centroids * 1.01], 20, tile)
    assert fences and all((fence == 0xA5).all() for fence in fences)
