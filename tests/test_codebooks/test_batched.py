import tracemalloc

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from flashkm import KMeans, batched_kmeans
from flashkm.batches import Solver
from flashkm.errors import InputError
from flashkm.settings import Resources, Settings
from flashkm.sources import ArraySource
from flashkm.store import Rows
from flashkm.store.batch import Batch, edges_of
from tests import oracle


def unlike_problems(problems=6, rows=90, dim=3, dtype=np.float32):
    """Each has its own scale and offset, so a shared tolerance or pivot would show."""
    rng = np.random.default_rng(0)
    scales = np.logspace(-3, 3, problems)[:, None, None]
    offsets = rng.normal(size=(problems, 1, dim)) * 20
    return ((rng.normal(size=(problems, rows, dim)) + offsets) * scales).astype(dtype)


def assert_same(a, b):
    for ours, theirs in zip(a, b, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("tol", [0.0, 0.02])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_each_problem_gets_what_a_separate_fit_gives(engine, tol, metric):
    x = unlike_problems()
    start = x[:, :5].copy()
    start[1, 2:4] = start[4, 0] = -50 * x[1, 0]  # clusters that start empty
    result = batched_kmeans(x, 5, init=start, tol=tol, metric=metric, device=engine)
    for b in range(len(x)):
        alone = KMeans(5, init=start[b], tol=tol, metric=metric, device="cpu").fit(x[b])
        expected = alone.cluster_centers_, alone.labels_, alone.inertia_, alone.n_iter_
        assert_same([each[b] for each in result], expected)
    assert len(set(result.n_iter)) > 1


@pytest.mark.parametrize("algorithm", ["lloyd", "elkan"])
def test_ragged_weighted_problems_far_apart(algorithm):
    rng = np.random.default_rng(1)
    sizes, clusters = np.array([40, 1, 300, 7, 65]), np.array([3, 1, 33, 7, 2])
    batch = Batch(edges_of(sizes), edges_of(clusters))
    x = rng.normal(size=(sizes.sum(), 4)) + np.repeat([0, 5, 1e9, -1e9, 3], sizes)[:, None]
    weights = rng.integers(1, 4, len(x))
    spans = [slice(*batch.rows[p : p + 2]) for p in range(len(batch))]
    starts = [x[span][:k] for span, k in zip(spans, clusters, strict=True)]
    rows, resources = Rows(ArraySource(x), weights), Resources(algorithm, "cpu")
    settings = Settings(int(clusters.sum()), 0, np.concatenate(starts), tol=0.01)
    labels = np.empty(len(x), np.int32)
    budget = resources.budget()
    fit = Solver(rows, resources, budget).fit(rows, batch, settings, budget, labels)
    for p, (span, start) in enumerate(zip(spans, starts, strict=True)):
        own = slice(*batch.centroids[p : p + 2])
        alone = KMeans(len(start), init=start, tol=0.01, device="cpu")
        alone.fit(x[span], sample_weight=weights[span])
        np.testing.assert_allclose(fit.centroids[own], alone.cluster_centers_, rtol=1e-15)
        np.testing.assert_array_equal(labels[span] - own.start, alone.labels_)
        np.testing.assert_array_equal(fit.masses[own], np.bincount(alone.labels_, weights[span]))
        assert fit.iterations[p] == alone.n_iter_


def test_seventy_thousand_problems(request, engine):
    problems = 70_000 if engine == "cpu" or request.config.getoption("--gpu") else 70
    x = (np.arange(problems)[:, None] * 16 + [0, 1, 10, 11]).astype(np.float32)[..., None]
    result = batched_kmeans(x, 2, init=x[:, ::2], device=engine)
    np.testing.assert_array_equal(result.centroids, x[:, ::2] + 0.5)
    assert (result.labels == [0, 0, 1, 1]).all()
    assert (result.inertia == 1).all()


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("weighted", [False, True])
def test_one_seed_gives_one_answer_however_the_batch_is_cut(init, weighted):
    x = unlike_problems(5, 9000, 2, np.float64)  # more rows than seeding samples
    weights = np.random.default_rng(0).random(x.shape[:2]) if weighted else None
    options = {"init": init, "n_init": 2, "max_iter": 3, "random_state": 4, "device": "cpu"}
    whole = batched_kmeans(x, 6, sample_weight=weights, **options)
    cut = batched_kmeans(x, 6, sample_weight=weights, n_threads=1, memory_limit="2MB", **options)
    assert_same(whole, cut)
    other = batched_kmeans(x, 6, sample_weight=weights, **options | {"random_state": 5})
    assert (other.centroids != whole.centroids).any()


def test_problems_that_gain_from_tiles_iterate_alone_to_the_same_answer(monkeypatch):
    x, solve, sets = unlike_problems(3, 600, 4), Solver._solve, []
    options = {"algorithm": "elkan", "n_init": 2, "random_state": 0, "device": "cpu"}
    options["sample_weight"] = np.random.default_rng(0).random(x.shape[:2])

    def counted(self, whole, rows, batch, *others):
        sets.append(len(batch))
        solve(self, whole, rows, batch, *others)

    monkeypatch.setattr(Solver, "_solve", counted)
    together = batched_kmeans(x, 6, **options)
    monkeypatch.setattr("flashkm.batches._LONE_WORK", x[0].size * 6)
    assert_same(batched_kmeans(x, 6, **options), together)
    assert_same(batched_kmeans(x, 6, **options | {"algorithm": "hamerly"}), together)
    assert sets == [3, 1, 1, 1, 3]


def test_devices_agree(engine):
    x = unlike_problems()
    assert_same(*(batched_kmeans(x, 4, random_state=0, device=name) for name in ("cpu", engine)))


def test_greedy_seeding_finds_every_separated_cluster():
    rng = np.random.default_rng(0)
    members = np.r_[np.arange(12), rng.integers(0, 3, 188)]  # nine clusters have one row
    centres = rng.normal(size=(50, 12, 9)) * 1e4
    x = centres[:, members] + rng.normal(size=(50, 200, 9))
    result = batched_kmeans(x, 12, max_iter=1, random_state=0, device="cpu")
    assert result.inertia.max() < 2 * 200 * 9


def test_greedy_seeding_is_as_good_as_that_of_a_single_fit():
    x = oracle.real("sift")[:1600].reshape(8, 200, -1)
    ours = batched_kmeans(x, 60, max_iter=1, random_state=0, device="cpu").inertia.sum()
    single = KMeans(60, init="k-means++", max_iter=1, random_state=0, device="cpu")
    assert ours == pytest.approx(sum(single.fit(each).inertia_ for each in x), rel=0.015)


def test_each_problem_keeps_its_own_best_start():
    x = unlike_problems(20)
    options = {"init": "random", "max_iter": 2, "random_state": 0, "device": "cpu"}
    one, many = (batched_kmeans(x, 8, n_init=starts, **options) for starts in (1, 4))
    assert (many.inertia <= one.inertia).all()
    assert 0 < (many.inertia == one.inertia).sum() < len(x)
    for b in range(len(x)):
        np.testing.assert_array_equal(many.labels[b], oracle.labels(x[b], many.centroids[b]))
        assert many.inertia[b] == oracle.inertia(x[b], many.centroids[b])


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_rows_of_weight_zero_pad_a_problem(init):
    x = np.array([[0, 1, 10, 11, 1e30, -1e30], [7, 7, 7, 7, 2, 4]], np.float32)[..., None]
    weights = [[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 3]]
    result = batched_kmeans(x, 2, init=init, sample_weight=weights, random_state=0, device="cpu")
    assert np.sort(result.centroids[..., 0]).tolist() == [[0.5, 10.5], [2, 4]]


def test_any_strides_and_dtype():
    x = np.random.default_rng(0).integers(0, 200, (4, 50, 6))
    options = {"random_state": 0, "device": "cpu"}
    expected = batched_kmeans(x.astype(np.float32), 3, **options)
    swapped = np.ascontiguousarray(x.swapaxes(0, 1), np.uint8).swapaxes(0, 1)
    for same in (swapped, np.asfortranarray(x, np.float16), x.astype(">f4")):
        assert_same(batched_kmeans(same, 3, **options), expected)


def test_a_problem_of_duplicates_is_named():
    x = unlike_problems()
    x[3] = 2
    with pytest.warns(ConvergenceWarning, match="1 of the 6 problems, first in number 3"):
        result = batched_kmeans(x, 4, device="cpu")
    assert (result.centroids[3] == 2).all()


def test_stays_inside_the_memory_limit():
    x = unlike_problems(400, 200, 32).swapaxes(0, 1)  # 10 MB, which must be gathered
    batched_kmeans(x[:2], 8, device="cpu")  # loads the kernels
    tracemalloc.start()
    batched_kmeans(x, 8, max_iter=4, device="cpu", memory_limit="2MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.zeros((4, 2))}, r"shape \(4, 2\)"),
        ({"x": np.zeros((0, 4, 2))}, "none zero"),
        ({"x": np.full((2, 4, 1), "a")}, "real numbers"),
        ({"x": np.r_[np.ones(7), np.nan].reshape(2, 4, 1)}, r"row 3 of x\[1\] has NaN"),
        ({"x": np.ma.masked_equal(np.arange(8).reshape(2, 4, 1), 5)}, r"row 1 of x\[1\] has NaN"),
        ({"x": np.multiply.outer([1, 1e-90], np.ones((4, 1)))}, r"every value of x\[1\] is below"),
        ({"x": [np.ones((4, 1)), np.ones((3, 1))]}, r"from \(3, 1\) to \(4, 1\); pad"),
        ({"n_clusters": 5}, "problems of 4 rows"),
        ({"init": np.zeros((2, 1))}, r"expected \(2, 2, 1\)"),
        ({"init": "best"}, "init must be"),
        ({"sample_weight": np.ones(8)}, r"expected \(2, 4\)"),
        ({"sample_weight": [[1, 1, 1, 1], [0, 0, 0, 0]]}, r"every row of x\[1\]"),
        ({"sample_weight": [[1, 1, 1, 1], [1, -1, 0, 0]]}, r"row 1 of x\[1\]"),
        ({"memory_limit": 1000}, "too small"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        batched_kmeans(**{"x": np.arange(8.0).reshape(2, 4, 1), "n_clusters": 2} | options)
