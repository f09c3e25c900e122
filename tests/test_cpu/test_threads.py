"""Ctrl-C, forks, and callers that bring threads of their own."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.sparse import csr_array

from flashkm import KMeans
from flashkm.backends.cpu import CpuBackend, backend, threads, transform
from flashkm.backends.sparse import kernels
from flashkm.geometry import frame_of
from tests import oracle


def test_an_interrupt_ends_the_tasks_that_claim_their_work():
    cursor, ended = np.zeros(1, np.int64), []

    def task(part):
        if not part:
            raise KeyboardInterrupt
        for _ in range(10_000):
            if cursor[0]:
                return ended.append(part)
            time.sleep(0.001)

    with pytest.raises(KeyboardInterrupt):
        threads.run(task, 3, cursor)
    assert sorted(ended) == [1, 2]


def test_long_searches_return_to_python_on_the_way(monkeypatch):
    """Only there is Ctrl-C seen."""
    x = oracle.real("sift")[:200].astype(np.float32)
    model = KMeans(20, max_iter=1, random_state=0, device="cpu", n_threads=1).fit(x)
    cpu, centroids = CpuBackend(1), model.cluster_centers_.astype(np.float64)
    table = cpu.prepare(centroids, frame_of(centroids))

    def check(module, name, search):
        want, kernel, ranges = search(), getattr(module, name), []
        with monkeypatch.context() as patch:
            patch.setattr(threads, "LONG_WORK", 100_000)
            patch.setattr(module, name, lambda *given: ranges.append(given[-2:]) or kernel(*given))
            assert (search() == want).all()
        assert max(stop - start for start, stop in ranges) < 50

    check(backend, "neighbours", lambda: cpu.neighbours(cpu.load(x, None, False), table, 3)[0])
    check(transform, "all_distances", lambda: model.transform(x))
    check(kernels, "neighbours", lambda: model.predict(csr_array(x)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own():
    threads.run(lambda _: time.sleep(0.01), 3)  # leaves idle threads, which a child does not have
    child = multiprocessing.get_context("fork").Process(target=threads.run, args=(abs, 3))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_threads_share_one_model():
    x = oracle.real("sift")
    model = KMeans(64, max_iter=2, random_state=0, device="cpu", n_threads=3).fit(x)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda first: model.predict(x[first:]), range(24)))
    assert all((labels == model.labels_[first:]).all() for first, labels in enumerate(found))
