"""Two single-threaded Dask workers against one, beside two threads against one.

On one small machine the driver and the scheduler share the workers' cores.
"""

from contextlib import contextmanager

import numpy as np
import pytest
from distributed import Client

from flashkm import KMeans
from tests.test_scale.conftest import start_cluster


@pytest.mark.parametrize("rows", [2**18, 990_000])
def test_two_workers(race, dataset, tmp_path, rows):
    x, path = dataset("sift", rows), tmp_path / "sift.npy"
    np.save(path, x)
    np.save(few := tmp_path / "few.npy", x[:8192])
    start = x[np.random.default_rng(0).choice(len(x), 1024, replace=False)]

    def fit(data=path, **options):
        model = KMeans(1024, init=start, max_iter=25, tol=0, device="cpu", **options)
        return model.fit(data).cluster_centers_

    @contextmanager
    def warm_cluster(workers):
        with start_cluster(workers) as cluster, Client(cluster) as client:
            fit(few, client=client)  # a file, or the first timed fit alone would import dask.array
            yield client

    title = f"two Dask workers, {len(x):,} rows of sift, K=1024"
    with warm_cluster(2) as client:
        two = race.ours(title, lambda: fit(client=client), rounds=1, warm_up=False)
    with warm_cluster(1) as client:
        one = race.peer("one worker", lambda: fit(client=client))
    assert two.tobytes() == one.tobytes()

    # What the two cores can give: they may be hyperthreads of one.
    fit(x[:8192])
    race.peer("two threads", lambda: fit(n_threads=2))
    race.peer("one thread", lambda: fit(n_threads=1))
    threads = race.seconds["one thread"] / race.seconds["two threads"]
    race.note("two threads", times_one_thread=threads)
    race.require("times one worker", race.speedup("one worker"), at_least=1.7)
