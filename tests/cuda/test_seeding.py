"""Seeding on the device gives the CPU's seeds, and leaves the host almost nothing to do."""

import functools
from contextlib import closing

import numpy as np
import pytest

import flashkm
from flashkm.backends.cpu import CpuBackend
from flashkm.backends.cuda.backend import CudaBackend
from flashkm.draws import Key
from flashkm.geometry import frame_of
from flashkm.seeding import greedy, parallel
from flashkm.seeding.device import DeviceGreedy, DeviceRounds
from flashkm.seeding.sizes import Sizes
from flashkm.sources import ArraySource
from flashkm.store import Budget, Rows
from tests import oracle
from tests.cuda.support import blobs


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr("flashkm.seeding.device._LEAST_WORK", 0)


@pytest.fixture
def no_host(monkeypatch):
    """Call it to make seeding on the host fail."""

    def forbid():
        monkeypatch.delattr(greedy, "HostGreedy")
        monkeypatch.delattr(parallel, "HostRounds")

    return forbid


def sift(n=250, d=24, cosine=False, weighted=True):
    x = oracle.real("sift")[np.arange(n) % (n - 30), :d].copy()  # with repeated rows
    x[7] = 0
    return Rows(ArraySource(x), np.arange(n) % 4 / 3 if weighted else None, cosine)


def frame(rows):
    return frame_of(oracle.values(rows.source.read(0, rows.source.rows), rows.cosine))


def seeds(backend, rows, clusters, trials=3, limit=None):
    budget = Budget(2**26, limit)
    return list(
        greedy.greedy_seeds(rows, clusters, Key(0), frame(rows), budget, 1, trials, backend)
    )


def candidates(backend, rows, clusters, size, limit=None):
    budget = Budget(2**26, limit)
    return parallel.candidates(
        backend, rows, clusters, 2, size, Key(2**63 + 5), frame(rows), budget
    )


@pytest.mark.parametrize(("cosine", "d"), [(False, 24), (True, 24), (False, 3)])
def test_greedy_seeds_are_the_cpus(gpu, no_host, cosine, d):
    rows = sift(d=d, cosine=cosine)
    expected = seeds(None, rows, 40)
    no_host()
    assert seeds(gpu, rows, 40) == expected and len(expected) == 40


def test_a_full_pass_of_proposals_over_wide_rows(gpu, no_host):
    rows = Rows(ArraySource(blobs(14, 3, 130, np.float64)[0]))
    expected = seeds(None, rows, 14, trials=20)
    no_host()
    assert seeds(gpu, rows, 14, trials=20) == expected


def test_a_running_total_of_several_runs(device, no_host):
    rows = Rows(ArraySource(blobs(4500, 9, 2)[0]), np.linspace(0, 1, 4500))
    expected = seeds(None, rows, 3, trials=2)
    no_host()
    assert seeds(CudaBackend(device), rows, 3, trials=2) == expected


def test_pairs_that_do_not_fit_halve_the_proposals(device):
    rows = sift()
    arguments, found = (rows, frame(rows), Budget(2**26)), []
    for make, capacity in [
        (functools.partial(greedy.HostGreedy, CpuBackend()), 10_000),
        (functools.partial(greedy.HostGreedy, CpuBackend()), 2000),
        (functools.partial(DeviceGreedy, CudaBackend(device)), 2000),
    ]:
        with closing(make(*arguments, Sizes(30, 2, 40, capacity))) as state:
            state.begin(Key(1))
            found.append(list(state.seeds(1 + state.advance(1, 40, Key(2), Key(3)))))
    assert found[2] == found[1] and 2 <= len(found[1]) < len(found[0])


@pytest.mark.parametrize(
    "x",
    [
        np.repeat(np.eye(3, 12), 9, axis=0),
        np.r_[blobs(40, 4, 12)[0] * 1e-20, np.full((1, 12), 3e38)].astype(np.float32),
        blobs(40, 4, 12, np.float64)[0] * 1e-161,
    ],
    ids=["three distinct rows", "outlier", "subnormal distances"],
)
def test_awkward_rows(gpu, no_host, x):
    rows = Rows(ArraySource(x), np.ones(len(x)))
    expected = seeds(None, rows, 8), candidates(CpuBackend(), rows, 8, 5).tobytes()
    no_host()
    assert (seeds(gpu, rows, 8), candidates(gpu, rows, 8, 5).tobytes()) == expected


def test_rows_beyond_the_frame_are_measured_unscreened(gpu, no_host):
    rows, budget = sift(60), Budget(2**26)
    arguments = rows, 9, Key(0), frame_of(np.eye(24) * 1e-20), budget, 1, 2
    expected = list(greedy.greedy_seeds(*arguments))
    no_host()
    assert list(greedy.greedy_seeds(*arguments, gpu)) == expected


def test_no_weight_gives_no_seeds(device, no_host):
    no_host()
    assert seeds(CudaBackend(device), Rows(ArraySource(np.zeros((5, 3))), None, True), 2) == []


@pytest.mark.parametrize(("cosine", "size"), [(False, 30), (True, 7), (False, 900)])
def test_candidates_are_the_cpus(device, no_host, cosine, size):
    x = oracle.real("sift")[np.arange(600) % 500, :12] // 32 + 1  # with many ties
    rows = Rows(ArraySource(x), 1 + np.arange(600) % 4 / 3, cosine)
    expected = candidates(CpuBackend(), rows, 30, size)
    no_host()
    assert candidates(CudaBackend(device), rows, 30, size).tobytes() == expected.tobytes()
    assert np.count_nonzero(expected) >= 30


@pytest.mark.emulator_only
def test_rows_that_do_not_fit_stream_within_the_limit(device, no_host):
    rows = Rows(ArraySource(blobs(700, 9, 64, np.float64)[0]), np.ones(700))
    expected = seeds(None, rows, 4, trials=2), candidates(CpuBackend(), rows, 4, 4).tobytes()
    no_host()
    backend, limit = CudaBackend(device), 520_000
    assert (
        seeds(backend, rows, 4, 2, limit),
        candidates(backend, rows, 4, 4, 400_000).tobytes(),
    ) == expected
    assert device.counts.peak_bytes <= limit and device.counts.bytes_to_device > 4 * 700 * 512


def test_a_device_with_no_room_leaves_the_search_to_the_cpu(device):
    assert seeds(CudaBackend(device), sift(), 20, limit=1000) == seeds(None, sift(), 20)


@pytest.mark.emulator_only
@pytest.mark.parametrize(("n", "size"), [(100, 8), (400, 40)])
def test_a_round_or_a_pass_waits_once_and_reads_back_a_count(device, n, size):
    backend, rows = CudaBackend(device), Rows(ArraySource(blobs(n, 9, 16)[0]), np.ones(n))
    arguments = backend, rows, frame(rows), Budget(2**26), size

    def costs(call):
        device.reset_counts()
        assert call()
        counts = device.counts
        moved = counts.bytes_to_device, counts.bytes_to_host
        return counts.synchronizations, counts.allocations, counts.launches.total(), *moved

    rounds = DeviceRounds(*arguments)
    rounds.draw(1, Key(0), first=True)
    rounds.draw(size, Key(1), first=False)
    assert costs(lambda: rounds.draw(size, Key(2), first=False)) == (1, 0, 9, 0, 4)
    rounds.close()
    state = DeviceGreedy(*arguments[:-1], Sizes(50, 2, size, 2**13))
    state.begin(Key(0))
    found = 1 + state.advance(1, 2, Key(1), Key(2))
    assert costs(lambda: state.advance(found, size, Key(3), Key(4))) == (1, 0, 7, 0, 16)
    state.close()


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("engine", ["cuda"], indirect=True)
def test_a_default_fit_seeds_on_the_device(engine, no_host):
    x, options = oracle.real("sift")[:700, :16], {"max_iter": 1, "random_state": 3}
    expected = flashkm.KMeans(12, device="cpu", **options).fit(x).cluster_centers_
    no_host()
    model = flashkm.KMeans(np.int64(12), device=engine, **options).fit(x)
    assert model.cluster_centers_.tobytes() == expected.tobytes()
