"""The rectangle kernel's edges: panels, segments, slabs, split work and long tiles."""

import numpy as np
import pytest

from flashkm.backends.contract import Groups, Tally
from flashkm.backends.cuda.backend import CudaBackend
from flashkm.geometry import frame_of
from tests import oracle
from tests.cuda.support import Run, blobs


def nudged(centroids, size, seed=0):
    return centroids + size * np.random.default_rng(seed).normal(size=centroids.shape)


@pytest.mark.parametrize(
    ("n", "k", "d"),
    [
        *((1, 1, 1), (127, 63, 9), (129, 65, 31), (130, 127, 33), (60, 129, 96), (60, 260, 128)),
        *((60, 260, 129), (40, 130, 300), (520, 1024, 9), (520, 1025, 9), (3, 2, 769)),
    ],
)
def test_every_mode_at_the_edges_of_the_tiling(gpu, n, k, d):
    x, centroids = blobs(n, k, d)
    run = Run(gpu, x, centroids)
    assert run.step()[Tally.COMPUTED] == n * k
    run.step(nudged(centroids, 0.05))
    run.form_tiles()
    assert run.step()[Tally.COMPUTED] == n * k
    run.step(nudged(centroids, 0.1, seed=1))


def test_padding_never_wins(gpu):
    Run(gpu, np.zeros((3, 16), np.float32), np.outer([5.0, 6, 7], np.ones(16))).step()


@pytest.mark.parametrize("size", [128, 384])
def test_picks_span_several_windows_and_segments(gpu, size):
    x, centroids = blobs(300 if size > 128 else 100, 4500, 9, spread=0.05)
    run = Run(gpu, x, centroids)
    run.step()
    run.form_tiles(size)
    run.step()
    moved = centroids.copy()
    idle = np.setdiff1d(np.arange(4500), gpu.download(run.labels))[::3]
    moved[idle] = centroids[idle[::-1]]
    assert 1024 < run.step(moved)[Tally.COMPUTED] / len(x) < 2500


@pytest.mark.parametrize("tensor", [True, False])
def test_few_rows_share_their_centroids_among_blocks(make_device, tensor):
    backend = CudaBackend(make_device(multiprocessors=9), tensor_cores=tensor)
    x, centroids = blobs(140, 700, 12, np.float64)
    centroids[[300, 450, 699]] = centroids[7]  # ties that only the last kernel breaks
    x[:40] = nudged(centroids[[7] * 40], 0.01)
    run = Run(backend, x, centroids)
    assert run.step()[Tally.COMPUTED] == 140 * 700
    assert run.queued()[1] >= 40


@pytest.mark.parametrize("tensor", [True, False])
def test_groups_with_ties_and_split_work(make_device, tensor):
    backend = CudaBackend(make_device(multiprocessors=9), tensor_cores=tensor)
    x, centroids = blobs(150, 40, 12)
    centroids = np.tile(centroids, (12, 1))  # every group has copies, of its own and of others'
    rows, own = np.array([0, 20, 20, 135, 150]), np.array([0, 130, 131, 477, 480])
    labels, tally = backend.zeros((150,), np.int32), backend.zeros((len(Tally),), np.int64)
    table = backend.prepare(backend.upload(centroids), frame_of(centroids))
    groups = Groups(backend.upload(rows), backend.upload(own), 0)
    backend.assign(backend.load(x, None, False), table, labels, tally, fresh=True, groups=groups)
    for g in (0, 2, 3):
        mine = slice(rows[g], rows[g + 1])
        expected = own[g] + oracle.labels(x[mine], centroids[own[g] : own[g + 1]])
        np.testing.assert_array_equal(backend.download(labels)[mine], expected)
    assert backend.download(tally)[Tally.COMPUTED] == np.diff(rows) @ np.diff(own)


@pytest.mark.parametrize(
    ("n", "k", "d", "m"), [(1, 1, 1, 1), (300, 70, 130, 3), (5, 1300, 9, 2), (2, 600, 12, 550)]
)
def test_the_m_nearest_in_pieces_with_ties_and_far_rows(gpu, n, k, d, m):
    x, centroids = blobs(n, k, d)
    centroids[k // 2 :] = centroids[: k - k // 2]
    x[-1] *= 1e30
    table = gpu.prepare(gpu.upload(centroids), frame_of(centroids))
    gpu.piece_bytes = 12 * m * 170
    labels, distances = gpu.neighbours(gpu.load(x, None, False), table, m)
    expected = oracle.distances(x, centroids)
    np.testing.assert_array_equal(labels, np.argsort(expected, kind="stable")[:, :m])
    np.testing.assert_array_equal(distances, np.sort(expected)[:, :m])


def test_margins_are_close_to_the_best_possible(gpu):
    x, centroids = blobs(1024, 4, 48)
    run = Run(gpu, x, np.vstack([centroids, blobs(1, 40, 48, seed=1)[1]]))
    run.step()
    run.form_tiles()
    run.step()
    useful = run.best_margins > 0
    assert useful.mean() > 0.9
    assert (run.margins[useful] > 0.85 * run.best_margins[useful]).all()


def test_tiles_are_sorted_by_label_then_nearly_by_distance(device):
    backend = CudaBackend(device)
    run = Run(backend, *blobs(3000, 5, 4))
    run.step()
    run.form_tiles()
    order = backend.download(run.bounds.order)
    labels, own = backend.download(run.labels)[order], backend.download(run.bounds.own)[order]
    np.testing.assert_array_equal(np.sort(order), np.arange(3000))
    assert (np.diff(labels) >= 0).all()
    for label in range(5):
        mine = own[labels == label]
        assert (np.maximum.accumulate(mine) - mine).max() < np.ptp(mine) / 30
