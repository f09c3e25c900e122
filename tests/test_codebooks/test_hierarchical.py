import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from flashkm import HierarchicalKMeans, KMeans
from flashkm.codebooks.leaves import apportion
from flashkm.errors import InputError
from tests import oracle

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def x():
    return oracle.real("sift")[:2000, :32]


def model_of(clusters, **options):
    return HierarchicalKMeans(clusters, **{"random_state": 0, "device": "cpu"} | options)


def walked(tree, x, cosine=False):
    nodes = np.zeros(len(x), int)
    for centroids, edges in tree:
        parents = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        distances = oracle.distances(oracle.values(x, cosine), centroids)
        nodes = np.where(parents == nodes[:, None], distances, np.inf).argmin(axis=1)
    return nodes


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_labels_follow_the_tree(engine, x, metric):
    x, new, cosine = x[:300], x[300:303], metric == "cosine"
    model = model_of(30, branching=4, max_iter=2, metric=metric, device=engine).fit(x)
    assert [len(level.centroids) for level in model.tree_][::2] == [3, 30]
    np.testing.assert_array_equal(model.labels_, walked(model.tree_, x, cosine))
    np.testing.assert_array_equal(model.predict(x), model.labels_)
    np.testing.assert_array_equal(model.predict(new), walked(model.tree_, new, cosine))
    nearest = oracle.labels(x, model.cluster_centers_, cosine)
    np.testing.assert_array_equal(model.predict(x, exact=True), nearest)
    errors = oracle.values(x, cosine) - model.cluster_centers_[model.labels_]
    assert model.inertia_ == pytest.approx(np.square(errors).sum(), rel=1e-12)
    assert model.imbalance_ == pytest.approx(30 * np.square(np.bincount(model.labels_) / 300).sum())
    on_cpu = clone(model).set_params(device="cpu").fit(x)
    np.testing.assert_array_equal(model.cluster_centers_, on_cpu.cluster_centers_)


@pytest.mark.parametrize(("weights", "expected"), [(None, [1, 3]), ([9] * 100 + [1] * 300, [3, 1])])
def test_leaves_go_by_size(weights, expected):
    x = np.r_[np.arange(100), 1e6 + np.arange(300)][:, None]
    model = model_of(4, branching=2).fit(x, sample_weight=weights)
    assert np.bincount(model.cluster_centers_[:, 0] > 1e5).tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1), st.data())
def test_apportion_keeps_the_total_and_the_limits(nodes, data):
    shares, most = np.array(nodes).T
    total = data.draw(st.integers(len(most), most.sum()))
    counts = apportion(total, shares, np.ones_like(most), most)
    assert counts.sum() == total
    assert ((counts >= 1) & (counts <= most)).all()


@pytest.mark.parametrize("rows_per_node", [8, None])
def test_inertia_is_near_that_of_flat_kmeans(x, rows_per_node):
    flat = KMeans(64, init="random", n_init=1, random_state=0, device="cpu").fit(x)
    model = model_of(64, branching=8, rows_per_node=rows_per_node).fit(x)
    assert -model.score(x) < 1.1 * flat.inertia_


def test_exact_iterations_continue_from_the_leaves(x):
    rough, finished = (model_of(64, branching=8, exact_iter=n).fit(x) for n in (0, 2))
    flat = KMeans(64, init=rough.cluster_centers_, max_iter=2, device="cpu").fit(x)
    np.testing.assert_array_equal(finished.cluster_centers_, flat.cluster_centers_)
    np.testing.assert_array_equal(finished.labels_, flat.labels_)
    np.testing.assert_array_equal(finished.predict(x), flat.labels_)
    np.testing.assert_array_equal(finished.predict(x, exact=False), walked(finished.tree_, x))
    assert finished.inertia_ == flat.inertia_ < -rough.score(x) < rough.inertia_


def test_balanced_mode_evens_out_the_lists(x):
    plain, even = (model_of(100, branching=10, balanced=on).fit(x) for on in (False, True))
    assert even.imbalance_ - 1 < (plain.imbalance_ - 1) / 2
    np.testing.assert_array_equal(even.labels_, walked(even.tree_, x))
    lists = [np.bincount(model.predict(x, exact=True)) for model in (plain, even)]
    assert lists[1].std() < 0.8 * lists[0].std()


def test_duplicates_do_not_waste_leaves(x):
    heavy = np.concatenate([x[:500], np.zeros((1500, 32), x.dtype)])
    assert len(set(model_of(100, branching=10).fit(heavy).labels_)) == 100


def test_as_many_clusters_as_rows_or_as_distinct_rows(x):
    assert model_of(50, branching=3).fit(x[:50]).inertia_ == 0
    assert model_of(1).fit(x).labels_.max() == 0
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(5\)"):
        model = model_of(20, branching=3).fit(np.repeat(x[:5], 10, axis=0))
    assert model.inertia_ == 0
    assert len(model.cluster_centers_) == 20


def test_a_file_larger_than_the_memory_limit(tmp_path):
    x = np.random.default_rng(0).normal(size=(100_000, 32)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    free = model_of(200, branching=16, max_iter=2).fit(x)
    tracemalloc.start()
    bounded = clone(free).set_params(memory_limit="3MB").fit(tmp_path / "x.npy")
    labels = bounded.predict(tmp_path / "x.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6
    np.testing.assert_array_equal(bounded.cluster_centers_, free.cluster_centers_)
    np.testing.assert_array_equal(labels, free.labels_)


def test_save_and_load(x, tmp_path):
    model, path = model_of(30, branching=4, metric="cosine").fit(x), tmp_path / "tree.npz"
    model.save(path)
    loaded = HierarchicalKMeans.load(path, device="cpu")
    np.testing.assert_array_equal(loaded.predict(x), model.labels_)
    saved = dict(np.load(path))
    np.savez(path, **saved | {"edges_1": saved["edges_1"][::-1]})
    with pytest.raises(InputError, match="level 1 does not hang from the one above"):
        HierarchicalKMeans.load(path)


@pytest.mark.parametrize(
    "options",
    [{"branching": 1}, {"exact_iter": -1}, {"rows_per_node": 0}, {"init": "x"}, {"n_clusters": 11}],
)
def test_bad_settings_are_named(x, options):
    with pytest.raises(InputError, match=next(iter(options))):
        model_of(2).set_params(**options).fit(x[:10])


def test_nan_is_named(x):
    bad = x.astype(np.float32)
    bad[1999, 3] = np.nan
    model = model_of(9, branching=3)
    for call in (model.fit, clone(model).fit(x).predict):
        with pytest.raises(InputError, match="row 1999 of X has NaN in column 3"):
            call(bad)


def test_sparse_rows_are_read_as_dense_ones(x):
    model, matrix = HierarchicalKMeans(12, branching=4, random_state=0), sparse.csr_array(x)
    labels = model.fit(x).labels_
    np.testing.assert_array_equal(model.fit(matrix).predict(matrix), labels)


def test_a_fit_that_fails_leaves_the_earlier_one(x):
    model = HierarchicalKMeans(4).fit(x)
    with pytest.raises(InputError, match="NaN"):
        model.fit(np.full((9, 2), np.nan))
    np.testing.assert_array_equal(model.predict(x), model.labels_)
