"""One cluster serves the file. The tests that take workers away come last."""

import os
import pickle
import signal

import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone

from flashkm import KMeans, open_vectors
from flashkm.cli import main
from flashkm.errors import InputError
from flashkm.pools import cluster
from flashkm.settings import Settings
from flashkm.sources.dask import DaskSource
from tests.test_scale.support import assert_same, run, sift
from tests.test_sources.support import write_shards


@pytest.fixture
def shards(tmp_path):
    write_shards(tmp_path / "shards", "npy", sift())
    return tmp_path / "shards"


def refuse(*_):
    raise AssertionError("the driver read the rows itself")


def test_workers_read_their_own_files_and_keep_their_bounds(client, shards):
    source, settings = open_vectors(shards), Settings(40, seed=1, max_iter=6)
    source.read = source.take = refuse
    result = run(source, settings, client=client, algorithm="elkan")
    assert_same(result, run(sift(), settings))
    assert result.device == "3 Dask workers (cpu)"
    assert result.history[-1].moved < 1200
    assert result.history[-1].computed < 1


def test_a_dask_array_with_weights_never_reaches_the_driver(client):
    x, weights = sift(), np.random.default_rng(0).uniform(0, 2, 1200)
    x[17] = 0
    source = DaskSource(da.from_array(x.astype(np.int16), ((500, 0, 300, 400), 12)))
    source.read = source.take = refuse
    settings = Settings(8, seed=2, max_iter=3, metric="cosine")
    result = run(source, settings, da.from_array(weights, 700), client=client)
    assert_same(result, run(x, settings, weights))


def test_an_array_in_pieces_with_sums_added_on_the_workers(client, monkeypatch):
    monkeypatch.setattr(cluster, "BULK_BYTES", 0)
    monkeypatch.setattr(cluster, "PIECE_BYTES", 1000)
    x, weights = sift(900, 2), np.arange(900)
    settings = Settings(3, 0, np.array([[0, 0], [50, 50], [1e4, 1e4]]), max_iter=3)
    assert_same(run(x, settings, weights, client=client), run(x, settings, weights))


@pytest.mark.parametrize("direct", [None, False])
def test_steps_skip_the_scheduler_unless_told_not_to(client, monkeypatch, direct):
    handlers, relayed = client.cluster.scheduler.handlers, []
    proxy = handlers["proxy"]

    async def relay(msg, worker):
        relayed.append(worker)
        return await proxy(msg, worker)

    monkeypatch.setitem(handlers, "proxy", relay)
    monkeypatch.setattr(client, "direct_to_workers", direct)
    assert_same(run(sift(), client=client), run(sift()))
    assert len(set(relayed)) == (3 if direct is False else 0)


def test_a_steps_error_reaches_the_driver(client):
    def spoil(dask_worker):
        for resident in dask_worker.state.actors.values():
            resident.step = lambda *_: {}["spoilt"]

    with pytest.raises(KeyError, match="spoilt"):
        run(sift(), callback=lambda *_: not client.run(spoil), client=client)


def test_a_worker_may_have_no_rows(client):
    result = run(np.array([[1.0], [3.0]]), Settings(1, 0), client=client)
    assert (result.centroids.tolist(), result.inertia) == ([[2.0]], 2)


def test_a_workers_error_names_the_row(client):
    x = sift()
    x[1000, 3] = np.inf
    with pytest.raises(InputError, match="row 1000 of X has infinity in column 3"):
        run(x, client=client)


@pytest.mark.parametrize("kind", ["files", "dask"])
def test_the_estimator_leaves_labels_on_the_cluster_clones_and_pickles(client, shards, kind):
    x = sift()
    alone = KMeans(8, random_state=0, max_iter=2, device="cpu").fit(x)
    model = clone(KMeans(8, random_state=0, max_iter=2, device="cpu", client=client))
    model.fit(shards if kind == "files" else da.from_array(x, 500))
    assert model.client is client
    assert model.device_ == "3 Dask workers (cpu)"
    assert model.cluster_centers_.tobytes() == alone.cluster_centers_.tobytes()
    np.testing.assert_array_equal(client.compute(model.labels_).result(), alone.labels_)

    copy = pickle.loads(pickle.dumps(model))
    assert copy.client is None
    np.testing.assert_array_equal(copy.predict(da.from_array(x, 700)).compute(), alone.labels_)


@pytest.mark.parametrize("more", [[], ["--sample", "500"]])
def test_the_command(client, shards, tmp_path, more):
    np.save(tmp_path / "weights.npy", np.arange(1200))
    command = ["fit", str(shards), "-k", "8", "--max-iter", "2", "-q", "--device", "cpu", *more]
    command += ["--weights", str(tmp_path / "weights.npy"), "-o"]
    assert main([*command, str(tmp_path / "a")]) == 0
    assert main([*command, str(tmp_path / "b"), "--scheduler", client.scheduler.address]) == 0
    for name in ("centroids.npy", "labels.npy"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_a_killed_workers_rows_go_to_the_others(client, shards):
    def kill_one(iteration, _):
        if iteration.number == 3:
            worker, pid = min(client.run(os.getpid).items())
            # Or its nanny would start another.
            client.run(stand_down, workers=[worker], nanny=True)
            os.kill(pid, signal.SIGKILL)

    def stand_down(dask_worker):
        dask_worker.status = type(dask_worker.status).closing_gracefully

    result = run(open_vectors(shards), callback=kill_one, client=client)
    assert_same(result, run(sift()))
    assert result.device == "2 Dask workers (cpu)"


def test_one_worker(client, shards):
    client.retire_workers(list(client.nthreads())[1:])
    result = run(open_vectors(shards), client=client)
    assert_same(result, run(sift()))
    assert result.device == "1 Dask worker (cpu)"
