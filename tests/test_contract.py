"""Every backend against the contract, one method at a time."""

from fractions import Fraction

import numpy as np
import pytest

from flashkm.backends.contract import Groups, PointBounds, Summary, Sums, Tally, TileBounds
from flashkm.backends.fixed import FixedPoint
from flashkm.geometry import frame_of
from flashkm.sources.base import NATIVE_DTYPES
from tests import oracle


def problem(n, k, d, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    centres = rng.uniform(10, 100, (k, d))
    x = (centres[rng.integers(k, size=n)] + rng.uniform(-9, 9, (n, d))).astype(dtype)
    return x, centres.astype(np.float32).astype(np.float64)


def fresh_pass(backend, x, centroids, cosine=False, weights=None, **more):
    labels, tally = backend.zeros((len(x),), np.int32), backend.zeros((len(Tally),), np.int64)
    table = backend.prepare(backend.upload(centroids), frame_of(centroids))
    backend.assign(backend.load(x, weights, cosine), table, labels, tally, fresh=True, **more)
    return backend.download(labels), backend.download_later(tally)()


def new_sums(backend, k, d):
    values, mass = FixedPoint.covering(512, 2**-20, 53, 1000), FixedPoint.covering(4, 0.1, 53, 1000)
    return Sums(backend.zeros((k, values.limbs * d + mass.limbs), np.int64), values, mass)


def digits_of(numbers, form):
    """Each number's digits by the documented rule, in rational arithmetic."""
    out = np.zeros((form.limbs, *numbers.shape), np.int64)
    for at, number in np.ndenumerate(numbers):
        rest = Fraction(number) / Fraction(2) ** form.exponent
        for limb in range(form.limbs):
            out[limb, *at] = round(rest)
            rest = (rest - round(rest)) * 2**form.bits
    return np.concatenate(out, axis=1)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("dtype", [*map(np.dtype, NATIVE_DTYPES)], ids=str)
def test_labels_and_distances(backend, dtype, cosine):
    x, centroids = problem(70, 9, 21, dtype)
    x[5] = 0
    x[6] = -x[6] if dtype != np.uint8 else x[6]
    centroids = oracle.values(centroids, cosine)
    table = oracle.distances(oracle.values(x, cosine), centroids)
    labels, tally = fresh_pass(backend, x, centroids, cosine)
    assert (labels == table.argmin(axis=1)).all()
    assert (tally[Tally.MOVED], tally[Tally.COMPUTED], tally[Tally.INVALID]) == (70, 70 * 9, 0)

    chunk, held = backend.load(x, None, cosine), backend.upload(centroids)
    assert (backend.distances(chunk, held, backend.upload(labels)) == table.min(axis=1)).all()
    assert (backend.distances(chunk, held, None) == table[:, 0]).all()
    out = np.empty(table.shape, np.float64 if dtype == np.float64 else np.float32)
    backend.all_distances(chunk, held, out)
    assert (out == np.sqrt(table).astype(out.dtype)).all()
    sizes = np.abs(x.astype(np.float64))
    assert backend.magnitudes(chunk) == (sizes.max(), sizes[sizes > 0].min())


def test_every_float16_and_subnormals_are_read_exactly(backend):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    tiny = np.array([[1e-45, 1e-40, 0]], np.float32)
    for x in (halves[np.isfinite(halves)].reshape(-1, 64), tiny):
        origin = np.zeros((1, x.shape[1]))
        found = backend.distances(backend.load(x, None, False), backend.upload(origin), None)
        assert (found == oracle.distances(x, origin)[:, 0]).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("cosine", [False, True])
def test_invalid_rows_are_counted_and_spoil_no_other(backend, bad, cosine):
    x, centroids = problem(40, 5, 19, np.float16)
    want = oracle.labels(x, centroids, cosine)
    x[39, 18] = bad
    labels, tally = fresh_pass(backend, x, centroids, cosine)
    assert tally[Tally.INVALID] == 1 and 0 <= labels[39] < 5
    assert (labels[:39] == want[:39]).all()
    assert not np.isfinite(backend.magnitudes(backend.load(x, None, cosine))[0])


@pytest.mark.parametrize("spread", [1e-2, 1e-5, 1e-9, 0])
def test_near_ties_are_settled_in_float64(backend, spread):
    rng = np.random.default_rng(1)
    centroids = np.repeat(rng.normal(size=(4, 24)), 10, axis=0) + spread * rng.normal(size=(40, 24))
    x = rng.normal(size=(150, 24))
    labels, tally = fresh_pass(backend, x, centroids)
    assert (labels == oracle.labels(x, centroids)).all()
    assert spread > 1e-9 or tally[Tally.RECHECKED] > 100


def test_rows_far_outside_the_frame(backend):
    x, centroids = problem(64, 7, 20, np.float64)
    x *= np.logspace(-60, 60, 64)[:, None]
    assert (fresh_pass(backend, x, centroids)[0] == oracle.labels(x, centroids)).all()


@pytest.mark.parametrize("tiles", [0, 1, 3], ids=["points", "tiles", "long tiles"])
def test_bounds_and_sums_follow_moving_centroids(backend, tiles):
    (x, centroids), rng = problem(600, 37, 17), np.random.default_rng(2)
    n, weights, frame = len(x), rng.uniform(0.1, 4, len(x)), frame_of(2 * centroids - 55)
    chunk, sums, table = backend.load(x, weights, False), new_sums(backend, 37, 17), None
    labels, tally = backend.zeros((n,), np.int32), backend.zeros((len(Tally),), np.int64)
    bounds = PointBounds(backend.zeros((n,), np.float32), backend.zeros((n,), np.float32))
    each = np.hstack(
        [digits_of(x * weights[:, None], sums.values), digits_of(weights[:, None], sums.mass)]
    )
    before, computed = np.full(n, -1), []
    for step, drift in enumerate([0, 12, 8, 0.01, 0, 15]):
        centroids = centroids + drift * rng.uniform(-1, 1, centroids.shape)
        table = backend.prepare(backend.upload(centroids), frame, table)
        if tiles and step == 1:
            size = tiles * backend.tile_rows
            margins = backend.upload(np.full((-(-n // size), 37), 0x7000, np.uint16))
            bounds = TileBounds(size, backend.zeros((n,), np.int32), bounds.upper, margins)
            backend.form_tiles(labels, bounds)
            order = backend.download(bounds.order)
            assert sorted(order) == list(range(n)) and (np.diff(before[order]) >= 0).all()
        backend.clear(tally)
        backend.assign(chunk, table, labels, tally, fresh=not step, bounds=bounds, sums=sums)

        want, counts = oracle.labels(x, centroids), backend.download(tally)
        assert (backend.download(labels) == want).all()
        assert counts[Tally.MOVED] == (want != before).sum()
        totals = [each[want == j].sum(axis=0) for j in range(37)]
        assert (backend.download(sums.digits) == totals).all()
        before = want
        computed.append(counts[Tally.COMPUTED])
    assert computed[3] < 0.8 * computed[0]


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("cosine", [False, True])
def test_update(backend, single, cosine):
    x, centroids = problem(90, 6, 11)
    centroids[3] = centroids[2]  # stays empty
    centroids, sums = oracle.values(centroids, cosine), new_sums(backend, 6, 11)
    fresh_pass(backend, x, centroids, cosine, sums=sums)
    new, frame = backend.zeros((6, 11), np.float64), frame_of(centroids)
    summary = backend.update(
        sums, backend.upload(centroids), new, frame, single=single, cosine=cosine
    )

    new, digits = backend.download(new), backend.download(sums.digits)
    assert (new[3] == centroids[3]).all() and not summary[3].any()
    for j in (0, 1, 2, 4, 5):
        mass = sums.mass.decode(digits[j, -sums.mass.limbs :])
        mean = sums.values.decode(digits[j, : -sums.mass.limbs].reshape(-1, 11))[None] / mass
        want = oracle.values(mean, cosine).astype(np.float32 if single else np.float64)
        assert (new[j] == want).all() and summary[j, Summary.MASS] == mass
        assert summary[j, Summary.SHIFT] == oracle.distances(want, centroids)[0, j]
        assert summary[j, Summary.TO_OLD] == oracle.distances(mean, centroids)[0, j]
        assert summary[j, Summary.TO_PIVOT] == oracle.distances(mean, frame.pivot[None])[0, 0]


def test_held_centroids_stay(backend):
    (x, centroids), sums = problem(90, 6, 11), new_sums(backend, 6, 11)
    fresh_pass(backend, x, centroids, sums=sums)
    old, new, held = backend.upload(centroids), backend.zeros((6, 11), "f8"), np.arange(6) % 2 > 0
    arguments, options = (sums, old, new, frame_of(centroids)), {"single": True, "cosine": False}
    summary, means = backend.update(*arguments, **options), backend.download(new)
    summary[held, Summary.SHIFT], means[held] = 0, centroids[held]
    assert (backend.update(*arguments, **options, held=held) == summary).all()
    assert (backend.download(new) == means).all()
    lengths = oracle.distances(centroids, np.zeros((1, 11)))[:, 0]
    assert (backend.squared_lengths(old) == lengths).all()


def test_a_transfer_moves_rows_between_sums_and_keeps_their_total(backend):
    (x, centroids), sums = problem(90, 70, 11, np.float64), new_sums(backend, 70, 11)
    weights = np.linspace(0.1, 4, 90)
    labels, _ = fresh_pass(backend, x, centroids, weights=weights, sums=sums)
    backend.piece_bytes = 500  # so that a GPU takes the rows in several pieces
    backend.transfer(x[:9], weights[:9], np.c_[labels[:9], 60 + np.arange(9)], sums)
    labels[:9] = 60 + np.arange(9)
    each = np.hstack(
        [digits_of(x * weights[:, None], sums.values), digits_of(weights[:, None], sums.mass)]
    )
    assert (backend.download(sums.digits) == [each[labels == j].sum(0) for j in range(70)]).all()
    assert (backend.download(backend.column_totals(sums.digits)) == each.sum(axis=0)).all()


@pytest.mark.parametrize("count", [1, 2, 7, 45])
def test_neighbours(backend, count):
    x = np.random.default_rng(3).integers(0, 3, (115, 18)).astype(np.float32)  # many ties
    centroids, x = x[:45].astype(np.float64), x[45:]
    table = oracle.distances(x, centroids)
    x[69, 0] = np.nan
    prepared = backend.prepare(backend.upload(centroids), frame_of(centroids))
    labels, distances = backend.neighbours(backend.load(x, None, False), prepared, count)
    assert (labels == np.argsort(table, kind="stable")[:, :count])[:69].all()
    assert (distances == np.sort(table)[:, :count])[:69].all() and np.isinf(distances[69]).all()


def test_groups_see_only_their_own_centroids(backend):
    x, centroids = problem(330, 60, 20)
    rows, own = np.array([0, 30, 31, 31, 200, 203, 400]), np.array([0, 3, 10, 11, 52, 53, 60])
    groups = Groups(backend.upload(rows), backend.upload(own), 20)
    group = np.searchsorted(rows, 20 + np.arange(330), side="right")[:, None] - 1
    allowed = (own[group] <= np.arange(60)) & (np.arange(60) < own[group + 1])
    chunk, table, frame = backend.load(x, None, False), None, frame_of(2 * centroids - 55)
    labels, tally = backend.zeros((330,), np.int32), backend.zeros((len(Tally),), np.int64)
    bounds = PointBounds(backend.zeros((330,), np.float32), backend.zeros((330,), np.float32))
    for step in range(3):
        centroids = centroids + np.random.default_rng(step).uniform(-3, 3, centroids.shape)
        table = backend.prepare(backend.upload(centroids), frame, table)
        backend.assign(chunk, table, labels, tally, fresh=not step, bounds=bounds, groups=groups)
        want = np.where(allowed, oracle.distances(x, centroids), np.inf).argmin(axis=1)
        assert (backend.download(labels) == want).all()
