import pickle
import subprocess
import sys

import faiss
import numpy as np
import pytest
from scipy import sparse

from flashkm.errors import InputError
from flashkm.faiss_compat import Kmeans
from tests import oracle

X = oracle.real("sift")[:800].astype(np.float32)
K, D = 10, 128
WEIGHTS = np.arange(len(X), dtype=np.float32) % 5 + 1


def trained(x=X, k=K, **options):
    kmeans = Kmeans(x.shape[1], k, **options)
    kmeans.train(x)
    return kmeans


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_from_one_start_it_gives_what_faiss_gives(engine, spherical, weights):
    x = X * (1 + np.arange(len(X), dtype=np.float32)[:, None] % 3)  # lengths matter to FAISS
    ours = Kmeans(D, K, niter=4, spherical=spherical, device=engine)
    theirs = faiss.Kmeans(D, K, niter=4, spherical=spherical)
    last = ours.train(x, weights, x[:K])
    theirs.train(x, weights, x[:K])
    np.testing.assert_allclose(ours.centroids, theirs.centroids, rtol=1e-4, atol=1e-6)
    assert (ours.centroids.dtype, last, ours.rows_trained) == (np.float32, ours.obj[-1], len(x))
    for mine, other in zip(ours.assign(x), theirs.assign(x), strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-4)
        assert mine.dtype == other.dtype
    assert type(ours.index) is type(theirs.index)
    np.testing.assert_array_equal(ours.index.search(x, 1)[1], theirs.index.search(x, 1)[1])
    for mine, other in zip(ours.iteration_stats, theirs.iteration_stats, strict=True):
        assert mine.keys() == other.keys()
        assert 0 < mine["time_search"] <= mine["time"]
        if weights is None:
            assert mine["obj"] == pytest.approx(other["obj"], rel=1e-4)
        if weights is None and not spherical:
            assert mine["imbalance_factor"] == pytest.approx(other["imbalance_factor"])


def test_the_objective_is_weighted():
    kmeans = Kmeans(D, K, niter=1)
    assert kmeans.train(X, WEIGHTS, X[:K]) == pytest.approx(oracle.inertia(X, X[:K], WEIGHTS))


def test_every_option_of_faiss_is_known_with_its_default():
    native, ours = faiss.ClusteringParameters(), Kmeans(D, K).cp
    names = [name for name in dir(native) if not name.startswith(("_", "this"))]
    differing = [name for name in names if getattr(ours, name) != getattr(native, name)]
    assert differing == ["max_points_per_centroid"]


def test_it_samples_only_when_asked():
    x = np.arange(2000.0)[:, None]
    assert (trained(x, 1).rows_trained, trained(x, 1).centroids.item()) == (2000, 999.5)
    samples = [trained(x, 2, max_points_per_centroid=50, seed=seed) for seed in (1, 1, 2)]
    assert [kmeans.rows_trained for kmeans in samples] == [100] * 3
    assert samples[0].obj[-1] == samples[1].obj[-1] != samples[2].obj[-1]
    assert samples[0].obj[-1] < trained(x, 2).obj[-1] / 10


def test_sampled_rows_keep_their_weights_and_their_numbers():
    x = np.arange(2000.0)[:, None] % 2
    kmeans = Kmeans(1, 1, max_points_per_centroid=1999)
    kmeans.train(x, weights=x[:, 0])
    assert kmeans.centroids.item() == 1
    x[-1] = np.nan
    with pytest.raises(InputError, match="row 1999 of x has NaN"):
        kmeans.train(x)


def test_starts():
    kmeans = Kmeans(D, K, niter=0)
    assert (kmeans.train(X, init_centroids=X[:3] + 0.5), len(kmeans.obj)) == (0, 0)
    np.testing.assert_array_equal(kmeans.centroids[:3], X[:3] + 0.5)
    assert not oracle.distances(kmeans.centroids[3:], X).min(axis=1).any()

    once, often = (oracle.inertia(X, trained(niter=2, nredo=n).centroids) for n in (1, 8))
    assert often < once
    assert trained(seed=-1).obj[0] != trained(seed=-1).obj[0]
    x = np.vstack([X, np.full((1, D), 1e5, np.float32)])
    assert trained(x, init_method=faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS).obj[0] < 1e10
    assert trained(x).obj[0] > 1e10


@pytest.mark.parametrize("spherical", [False, True])
def test_early_stopping_is_that_of_faiss(spherical):
    options = {"niter": 50, "early_stop_threshold": 0.003, "spherical": spherical}
    ours, theirs = Kmeans(D, K, **options), faiss.Kmeans(D, K, **options)
    for kmeans in ours, theirs:
        kmeans.train(X, init_centroids=X[:K])
    assert 2 < len(ours.obj) == len(theirs.obj) < 10


def test_empty_clusters_few_rows_and_verbose(capsys):
    kmeans = Kmeans(1, 3, verbose=True)
    with pytest.warns(UserWarning, match="5 rows for 3 centroids.* 117"):
        kmeans.train([[0], [1], [10], [11], [30]], init_centroids=[[0], [10], [1000]])
    assert kmeans.centroids.ravel().tolist() == [0.5, 10.5, 30]
    assert [stats["nsplit"] for stats in kmeans.iteration_stats][:2] == [1, 0]
    assert "Iteration 0" in capsys.readouterr().out


def test_the_state_follows_the_caller(tmp_path):
    np.save(tmp_path / "x.npy", X)
    kmeans = Kmeans(D, K)
    index, kmeans.cp.niter = kmeans.index, 2
    kmeans.train(tmp_path / "x.npy")
    assert len(kmeans.obj) == 2
    np.testing.assert_array_equal(index.reconstruct_n(), kmeans.centroids)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kmeans)).assign(X), kmeans.assign(X))
    kmeans.centroids = X[:4]
    assert (kmeans.assign(X[:4])[1].tolist(), index.ntotal) == ([0, 1, 2, 3], 4)
    kmeans.reset(3)
    with pytest.raises(InputError, match="train first"):
        kmeans.assign(X)
    kmeans.train(X)
    assert kmeans.centroids.shape == (3, D)


def test_gpu_names_devices(monkeypatch):
    asked = []

    def record(device, *_):
        asked.append(device)
        raise KeyError

    monkeypatch.setattr("flashkm.settings.open_backends", record)
    for gpu in None, False, True, -1, 2:
        with pytest.raises(KeyError):
            trained(gpu=gpu)
    assert asked == ["auto", "cpu", "auto", "auto", ["cuda:0", "cuda:1"]]


@pytest.mark.parametrize(
    "option",
    [
        {"int_centroids": True},
        {"frozen_centroids": True},
        {"use_super_kmeans": True},
        {"progressive_dim_steps": 4},
        {"init_method": faiss.ClusteringInitMethod_AFK_MC2},
        {"max_points_per_centroid": 0},
        {"niters": 3},
        {"gpu": True, "device": "cpu"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_unsupported_option_is_an_error(option):
    with pytest.raises(InputError, match=next(iter(option))):
        Kmeans(D, K, **option)


def test_options_set_later_are_checked_too():
    kmeans = Kmeans(D, K)
    with pytest.raises(AttributeError):
        kmeans.cp.niters = 3
    kmeans.cp.frozen_centroids = True
    with pytest.raises(InputError, match="frozen_centroids"):
        kmeans.train(X)


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[:, :5],), "expected d=128"),
        ((X[:4],), "n_samples=4"),
        ((X[:0],), "n_samples=0"),
        ((X, -WEIGHTS), "sample_weight is -1 for row 0"),
        ((X, None, X[: K + 1]), "init_centroids has shape"),
        ((np.vstack([X, X[:1] * np.nan]),), "row 800 of x has NaN"),
    ],
)
def test_bad_input(arguments, message, spherical):
    with pytest.raises(InputError, match=message):
        Kmeans(D, K, spherical=spherical).train(*arguments)


def test_centroids_past_float32_are_refused():
    with pytest.raises(InputError, match="overflows FAISS"):
        trained(X.astype(float) * 1e40)


def test_it_needs_neither_faiss_nor_scikit_learn():
    script = """
import sys, numpy, flashkm
kmeans, x = flashkm.faiss_compat.Kmeans(2, 2, device="cpu"), numpy.random.rand(99, 2)
kmeans.train(x), kmeans.assign(x)
print("sklearn" in sys.modules, "faiss" in sys.modules, kmeans.index.ntotal)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script]).split() == b"False False 2".split()
    )


def test_sparse_rows_are_read_as_dense_ones():
    assert trained(sparse.csr_array(X)).centroids.tobytes() == trained().centroids.tobytes()
