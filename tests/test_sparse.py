"""Sparse rows give the answer of the same rows made dense, at a cost that follows the non-zeros."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from flashkm import KMeans, MiniBatchKMeans, nearest
from flashkm.backends.cpu import CpuBackend
from flashkm.backends.sparse import SparseBackend
from flashkm.errors import InputError
from flashkm.estimators.base import as_source
from flashkm.store import Budget, Rows
from tests import oracle

METRICS = ("euclidean", "cosine")


def documents(rows, dim, terms=6, dtype=np.float64, seed=0):
    """Unit rows, mostly orthogonal: their distances tie but for rounding."""
    rng = np.random.default_rng(seed)
    columns = (dim * rng.random((rows, terms)) ** 3).astype(int)
    values = rng.random((rows, terms)) + 0.1
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    at = np.repeat(np.arange(rows), terms), columns.ravel()
    return sparse.csr_array((values.ravel(), at), (rows, dim), dtype=dtype)


def model_at(centroids, metric="euclidean"):
    model = KMeans(len(centroids), metric=metric)
    model.cluster_centers_ = centroids
    return model


@given(
    seed=st.integers(0, 2**32),
    dim=st.sampled_from([1, 3, 8, 17, 300]),
    rows=st.sampled_from([1, 3, 200]),
    offset=st.sampled_from([0, 0, 1e8]),
    scale=st.sampled_from([1, 0.1, 1e-160, 1e80]),
    metric=st.sampled_from(METRICS),
)
def test_labels_are_those_of_the_dense_definition(seed, dim, rows, offset, scale, metric):
    rng = np.random.default_rng(seed)
    both = rng.integers(-2, 3, (rows + 11, dim)) * (rng.random((rows + 11, dim)) < 4 / (dim + 3))
    both = (both + offset * (np.arange(dim) == 0)) * scale
    x, centroids = both[:rows], oracle.values(both[rows:], metric == "cosine")
    table = oracle.distances(oracle.values(x, metric == "cosine"), centroids)
    model, matrix = model_at(centroids, metric), sparse.csr_array(x)

    assert np.array_equal(model.predict(matrix), table.argmin(axis=1))
    np.testing.assert_allclose(model.transform(matrix), np.sqrt(table), rtol=1e-11)
    assert model.score(matrix) == pytest.approx(-table.min(axis=1).sum(), rel=1e-11, abs=0)
    problem = Rows(as_source(matrix), None, metric == "cosine")
    ((_, labels, found),) = nearest.neighbours(
        SparseBackend(), problem, centroids, 3, Budget(2**30)
    )
    assert np.array_equal(labels, np.argsort(table, axis=1, kind="stable")[:, :3])
    np.testing.assert_allclose(found, np.sort(table, axis=1)[:, :3], rtol=1e-11)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fit_from_one_start_has_the_dense_fits_bytes(metric, dtype):
    x = documents(1500, 203, dtype=dtype)
    weights = np.random.default_rng(1).random(1500)
    model = KMeans(12, init=x[:12].toarray(), metric=metric, tol=0, device="cpu")
    dense = vars(model.fit(x.toarray(), sample_weight=weights)).copy()
    model.fit(x, sample_weight=weights)
    assert model.n_iter_ == dense["n_iter_"] > 3
    assert model.cluster_centers_.tobytes() == dense["cluster_centers_"].tobytes()
    assert np.array_equal(model.labels_, dense["labels_"])
    assert model.inertia_ == pytest.approx(dense["inertia_"], rel=1e-12)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random"])
def test_every_init_is_repeatable_and_exact(init, metric, small_sample):
    x = sparse.vstack([documents(9000, 100), sparse.csr_array((30, 100))])
    options = {"init": init, "metric": metric, "n_init": 1, "max_iter": 4, "random_state": 3}
    model = KMeans(9, **options).fit(x)
    other = KMeans(9, n_threads=1, memory_limit="6MB", algorithm="elkan", **options).fit(x)
    assert model.cluster_centers_.tobytes() == other.cluster_centers_.tobytes()
    assert model.inertia_ == other.inertia_
    truth = oracle.labels(x.toarray(), model.cluster_centers_, metric == "cosine")
    assert np.array_equal(model.labels_, truth)


@pytest.mark.parametrize("init", ["k-means||", "k-means++"])
def test_seeding_finds_every_distinct_row(init):
    x = sparse.vstack([documents(20, 5000)] * 15)
    assert KMeans(20, init=init, max_iter=1, random_state=0).fit(x).inertia_ < 1e-25


@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random"])
def test_wide_rows_are_never_made_dense(init):
    x, model = documents(10_000, 200_000), KMeans(4, init=init, n_init=1, max_iter=2)
    model.set_params(metric="cosine").fit(documents(300, 50))  # compiles
    tracemalloc.start()
    model.fit(x).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * model.cluster_centers_.nbytes  # as much as 64 dense rows


@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
def test_wide_rows_fit_in_less_than_the_dense_screens_scratch(estimator):
    x, limit = documents(20_000, 100_000), 50 * 10**6
    assert limit < CpuBackend.thread_bytes(2, x.shape[1], 0)
    model = estimator(2, max_iter=2, random_state=0)
    expected = model.fit(x).cluster_centers_
    tracemalloc.start()
    model.set_params(memory_limit=limit).fit(x).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit and model.cluster_centers_.tobytes() == expected.tobytes()


@pytest.mark.parametrize("clusters", [1, 9, 40])
def test_the_table_takes_no_more_than_is_charged(clusters):
    x, backend = as_source(documents(2000, 20_000, terms=12)), SparseBackend(1)
    chunk, centroids = backend.load(x.stored(0, x.rows), None, False), x.read(0, clusters)
    backend.neighbours(chunk, backend.prepare(centroids, None), 1)  # compiles
    tracemalloc.start()
    backend.neighbours(chunk, table := backend.prepare(centroids, None), 1)
    backend.prepare(centroids, None, table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.8 < peak / backend.table_bytes(clusters, x.dim) <= 1


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool])
def test_every_format_and_dtype(form, dtype):
    x = np.array([[0, 0, 1], [0, 0, 2], [9, 0, 0], [7, 0, 0], [0, 0, 0]], dtype)
    expected = KMeans(2, init=x[[0, 2]]).fit(x).cluster_centers_
    found = KMeans(2, init=x[[0, 2]]).fit(sparse.csr_matrix(x).asformat(form)).cluster_centers_
    assert found.dtype == expected.dtype and np.array_equal(found, expected)


def test_untidy_csr_is_tidied_in_a_copy():
    parts = np.array([1.0, 2, 3, 0, 5]), np.array([2, 0, 2, 1, 1]), np.array([0, 3, 4, 5])
    for part in parts:
        part.flags.writeable = False
    x = sparse.csr_array(parts, (3, 3))
    model = KMeans(2, metric="cosine", random_state=0).fit(x)
    expected = oracle.values([[0, 5, 0], [2, 0, 4]], cosine=True)
    np.testing.assert_allclose(sorted(model.cluster_centers_.tolist()), expected)
    assert x.nnz == 5


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_bad_value_is_named(metric, value, word):
    x = documents(5000, 100_000)
    model = KMeans(2, metric=metric, max_iter=1).fit(x)
    x.data[-1] = value
    for method in (model.fit, model.predict, model.transform, model.score):
        with pytest.raises(InputError, match=f"row 4999 of X has {word} in column {x.indices[-1]}"):
            method(x)


def test_a_column_out_of_range_is_refused():
    x = documents(10, 20)
    x.indices[-1] = 20
    with pytest.raises(ValueError, match="20"):
        KMeans(2).fit(x)


def test_sparse_rows_do_not_go_to_a_gpu():
    with pytest.raises(InputError, match="sparse input runs on the CPU"):
        KMeans(2, device="cuda").fit(documents(10, 20))
