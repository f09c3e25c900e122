"""Mini-batch k-means: the order of reading, the running means, and whole fits."""

import itertools
import json
import pickle
import re
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

from flashkm import KMeans, MiniBatchKMeans
from flashkm.cli import main
from flashkm.draws import Key
from flashkm.errors import BudgetError, InputError
from flashkm.minibatch.order import batches
from flashkm.sources import Source
from flashkm.store import Budget, Rows
from tests import oracle

METRICS = ("euclidean", "cosine")


def topics(count, each, dim=8):
    """Separate clusters, one after another."""
    rng = np.random.default_rng(0)
    centres = 100 * rng.normal(size=(count, dim))
    x = np.repeat(centres, each, axis=0) + rng.normal(size=(count * each, dim))
    return x.astype(np.float32), centres


class Numbers(Source):
    """Rows that hold their own ids, as many as asked for."""

    name, dim, dtype, zero_copy = "numbers", 1, np.dtype(np.float64), False

    def __init__(self, rows):
        self.rows, self.reads = rows, []

    def read(self, start, stop, out=None):
        return self.take(np.arange(start, stop))

    def take(self, ids):
        self.reads.append(ids)
        return ids[:, None].astype(np.float64)


def ids_read(source, size, count, limit=2**30):
    stream = batches(Rows(source), 8, size, Key(0), Budget(limit))
    return np.array([b.source.read(0, size)[:, 0] for b in itertools.islice(stream, count)], int)


@pytest.mark.parametrize(("rows", "size"), [(7, 7), (1000, 8), (200_001, 66_667)])
def test_each_epoch_holds_every_row_once(rows, size):
    for epoch in ids_read(Numbers(rows), size, 2 * rows // size).reshape(2, rows):
        assert np.array_equal(np.sort(epoch), np.arange(rows))


def test_a_batch_spans_the_data_but_is_read_in_runs():
    source = Numbers(5 * 10**9)
    for batch in ids_read(source, 1024, 64):
        assert len(np.unique(batch // 10**8)) == 50
    (read,) = source.reads
    assert (np.diff(read) > 0).all() and (np.diff(read) == 1).mean() > 0.9


@pytest.mark.parametrize("metric", METRICS)
def test_the_same_bytes_on_any_device_and_under_any_limit(engine, metric):
    x = oracle.real("sift")[:1200, :24]
    weights = np.random.default_rng(0).random(len(x))
    model = MiniBatchKMeans(
        16,
        batch_size=50,
        max_iter=2,
        max_no_improvement=None,
        reassignment_ratio=0.5,
        metric=metric,
        random_state=0,
    )
    results = []
    limits = {"n_threads": 1, "memory_limit": "4MB", "device_memory_limit": "1MB"}
    for options in ({"device": "cpu"}, {"device": engine, **limits}):
        model.set_params(**options).fit(x, sample_weight=weights)
        truth = oracle.inertia(x, model.cluster_centers_, weights, metric == "cosine")
        assert model.inertia_ == truth
        model.partial_fit(x[:100])
        truth = oracle.labels(x[:100], model.cluster_centers_, metric == "cosine")
        assert np.array_equal(model.labels_, truth)
        results.append((model.cluster_centers_.tobytes(), model.inertia_, model.n_steps_))
    assert results[0] == results[1]


def test_the_least_limit_is_kept_to_and_changes_nothing(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, x := topics(20, 10_000, 64)[0])
    model = MiniBatchKMeans(20, random_state=0, max_no_improvement=3, device="cpu")
    expected = model.fit(x).cluster_centers_
    with pytest.raises(BudgetError) as refusal:
        model.set_params(memory_limit="1MB").fit(path)
    least = float(re.search(r"at least ([\d.]+)MB", str(refusal.value))[1]) * 1e6
    tracemalloc.start()
    model.set_params(memory_limit=int(least)).fit(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < least < path.stat().st_size / 4
    assert model.cluster_centers_.tobytes() == expected.tobytes()


def test_a_file_sorted_by_topic_is_clustered_before_it_has_all_been_read():
    x, centres = topics(50, 8000)
    model = MiniBatchKMeans(50, random_state=0, callback=lambda line, _: line.number == 3).fit(x)
    assert model.n_samples_seen_ < len(x) / 20
    assert oracle.distances(centres, model.cluster_centers_).min(axis=1).max() < 0.5


@pytest.mark.parametrize("init", ["k-means++", "k-means||", "random", "given"])
@pytest.mark.parametrize("batch_size", [2, 1024])
def test_twelve_points_keep_twelve_clusters(engine, init, batch_size):
    x = 10.0 * np.arange(12)[:, None]
    options = {"init": x if init == "given" else init, "n_init": 1, "max_iter": 2, "device": engine}
    options["random_state"] = 0
    model = MiniBatchKMeans(12, batch_size=batch_size, reassignment_ratio=1, **options).fit(x)
    assert np.array_equal(np.sort(model.cluster_centers_, axis=0), x)


def test_equal_rows_give_finite_centroids_and_a_warning():
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(1\)"):
        model = MiniBatchKMeans(3).fit(np.ones((50, 2)))
    assert (model.cluster_centers_ == 1).all()


def test_a_rare_far_cluster_stays_and_a_dead_centroid_moves():
    x = np.concatenate([topics(2, 2000, 2)[0], np.full((3, 2), 5000, np.float32)])
    init = [x[:4000].mean(axis=0), [5000, 5000], [-1e4, 0]]
    model = MiniBatchKMeans(3, init=init, max_no_improvement=None, max_iter=4, random_state=0)
    assert sorted(np.bincount(model.fit(x).labels_)) == [3, 2000, 2000]
    with pytest.warns(ConvergenceWarning):
        model.set_params(reassignment_ratio=0).fit(x)


@pytest.mark.parametrize("seed", range(6))
def test_a_fit_that_has_nothing_left_to_gain_stops(seed):
    x = np.repeat([[0.0], [5.0]], 5000, axis=0)
    model = MiniBatchKMeans(2, init=[[1], [4]], batch_size=np.int8(100), random_state=seed).fit(x)
    assert (model.n_steps_, model.n_iter_) == (11, 1)
    assert model.inertia_ < 1e-24  # the rounding of a mean


@pytest.mark.parametrize("metric", METRICS)
def test_one_batch_of_all_rows_is_lloyds_fit_and_a_stream_can_follow(engine, metric):
    x, options = oracle.real("sift")[:300, :16], {"metric": metric, "device": engine, "tol": 0}
    weights = np.random.default_rng(0).random(len(x))
    model = MiniBatchKMeans(4, init=x[:4], **options).fit(x, sample_weight=weights)
    lloyds = KMeans(4, init=x[:4], **options).fit(x, sample_weight=weights)
    assert model.cluster_centers_.tobytes() == lloyds.cluster_centers_.tobytes()
    assert (model.n_steps_, model.inertia_) == (lloyds.n_iter_, lloyds.inertia_)

    more, cosine = oracle.real("sift")[300:400, :16], metric == "cosine"
    labels, values = np.r_[model.labels_, model.predict(more)], oracle.values([*x, *more], cosine)
    members = (labels == np.arange(4)[:, None]) * np.r_[weights, np.ones(100)]
    means = oracle.values(members @ values / members.sum(axis=1, keepdims=True), cosine)
    np.testing.assert_allclose(model.partial_fit(more).cluster_centers_, means, rtol=1e-6)


def test_real_vectors_come_close_to_lloyds_inertia():
    x = oracle.real("sift")
    model = MiniBatchKMeans(32, batch_size=256, random_state=0).fit(x)
    assert model.inertia_ < 1.02 * KMeans(32, random_state=0).fit(x).inertia_


def test_partial_fit_is_scikit_learns_running_mean():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(600, 5)), rng.random(600)
    options = {"n_clusters": 7, "init": x[:7], "reassignment_ratio": 0}
    ours, theirs = MiniBatchKMeans(**options), cluster.MiniBatchKMeans(**options)
    for part in np.split(np.arange(600), [50, 51, 300]):
        ours = pickle.loads(pickle.dumps(ours))
        for model in (ours, theirs):
            model.partial_fit(x[part], sample_weight=weights[part])
        np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-13)
    assert (ours.n_steps_, ours.n_samples_seen_) == (4, 600)


def test_partial_fit_under_cosine_is_the_direction_of_all_rows():
    x = np.random.default_rng(0).normal(0.3, size=(300, 20))
    model = MiniBatchKMeans(1, metric="cosine")
    for part in np.split(x, 6):
        model.partial_fit(part)
    expected = oracle.values(oracle.values(x, True).mean(axis=0, keepdims=True), True)
    np.testing.assert_allclose(model.cluster_centers_, expected, atol=1e-14)


def test_partial_fit_takes_batches_of_any_scale():
    model = MiniBatchKMeans(2, init=[[0], [1e9]], reassignment_ratio=0)
    model.partial_fit([[1e-12], [3e-12]]).partial_fit([[1e9]], sample_weight=[1e6])
    model.partial_fit([[0.0], [0.0]]).partial_fit([[5.0]], sample_weight=[0])
    np.testing.assert_allclose(model.cluster_centers_, [[1e-12], [1e9]], rtol=1e-14)


@pytest.mark.parametrize("change", [{"n_clusters": 3}, {"cluster_centers_": np.zeros((1, 1))}])
def test_a_stream_keeps_its_number_of_clusters(change):
    model = MiniBatchKMeans(2).partial_fit([[0], [1]])
    vars(model).update(change)
    with pytest.raises(InputError, match="has trained 2 clusters"):
        model.partial_fit([[0], [1]])


def test_a_stream_sorted_by_topic_keeps_far_centroids_for_the_later_topics():
    x, centres = topics(5, 400)
    model = MiniBatchKMeans(5, init=centres)
    for part in np.split(x, 10):
        model.partial_fit(part)
    assert np.array_equal(model.predict(x), np.repeat(np.arange(5), 400))


@pytest.mark.parametrize("metric", METRICS)
def test_sparse_rows_give_the_dense_fit(metric):
    x = sparse.random_array((2000, 300), density=0.03, format="csr", rng=0)
    model = MiniBatchKMeans(6, batch_size=200, max_iter=2, metric=metric, random_state=0)
    dense = model.set_params(init="random", n_init=1).fit(x.toarray()).cluster_centers_
    np.testing.assert_allclose(model.fit(x).cluster_centers_, dense, atol=1e-12)


def test_without_labels_the_inertia_is_estimated():
    x, _ = topics(5, 4000)
    model = MiniBatchKMeans(5, random_state=0).fit(x, sample_weight=3)
    inertia, labels = model.inertia_, model.labels_
    model.set_params(compute_labels=False).fit(x, sample_weight=3)
    assert not hasattr(model, "labels_")
    assert model.inertia_ == pytest.approx(inertia, rel=0.05)
    assert np.array_equal(model.fit_predict(x, sample_weight=3), labels)


@pytest.mark.parametrize(
    "bad",
    [
        {"batch_size": 0},
        {"max_no_improvement": -1},
        {"init_size": 0},
        {"reassignment_ratio": -1},
        {"compute_labels": "yes"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        MiniBatchKMeans(1, **bad).fit([[0.0]])


def test_the_command_gives_the_estimators_result(tmp_path, capsys):
    x, _ = topics(5, 1000)
    np.save(tmp_path / "x.npy", x)
    command = ["fit", str(tmp_path / "x.npy"), "-k", "5", "-o", str(tmp_path / "out")]
    assert main([*command, "--batch-size", "100"])
    assert "--batch-size needs --mini-batch" in capsys.readouterr().err
    assert not main([*command, "--mini-batch", "--batch-size", "100"])

    model = MiniBatchKMeans(5, batch_size=100, random_state=0).fit(x)
    assert np.array_equal(np.load(tmp_path / "out/centroids.npy"), model.cluster_centers_)
    assert np.array_equal(np.load(tmp_path / "out/labels.npy"), model.labels_)
    record = json.loads((tmp_path / "out/model.json").read_text())
    assert (record["settings"]["batch_size"], record["rows"]) == (100, model.n_samples_seen_)
