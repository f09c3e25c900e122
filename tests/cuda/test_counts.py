"""What an iteration asks of the device, counted by the emulator."""

import numpy as np
import pytest

import flashkm
from flashkm.backends.contract import Sums, Tally, TileBounds
from flashkm.backends.cpu import CpuBackend
from flashkm.backends.cuda import catalog
from flashkm.backends.cuda.backend import CudaBackend
from flashkm.backends.fixed import FixedPoint
from flashkm.geometry import frame_of
from flashkm.lloyd import lloyd
from tests import oracle
from tests.cuda.support import Run, blobs

pytestmark = pytest.mark.emulator_only


@pytest.fixture
def iterations(device, monkeypatch):
    """Gets the counts of each Lloyd iteration, and leaves those after the last on the device."""
    monkeypatch.setattr("flashkm.backends.cuda.discover.visible_devices", lambda: [device])
    CudaBackend(device).self_check()
    seen = []

    def record(*_):
        seen.append(device.counts)
        device.reset_counts()

    def counted(pool, rows, scales, run, max_iter, tol, callback=None):
        device.reset_counts()
        lloyd(pool, rows, scales, run, max_iter, tol, record)

    for module in ("fitting", "batches"):
        monkeypatch.setattr(f"flashkm.{module}.lloyd", counted)
    return seen


@pytest.mark.parametrize(("algorithm", "launches"), [("lloyd", 6), ("hamerly", 7), ("elkan", 7)])
@pytest.mark.parametrize(("n", "k"), [(400, 4), (1500, 40)])
def test_an_iteration_stays_on_the_device(device, iterations, algorithm, launches, n, k):
    x = blobs(n, k, 32, spread=9)[0]
    flashkm.KMeans(k, init=x[:k], max_iter=5, algorithm=algorithm, device="cuda").fit(x)
    first, *later = iterations
    assert len(later) == 4
    assert first.bytes_to_host <= 32 * k + 32 + 16 * 33  # the sums' total, for the default `tol`
    assert first.synchronizations == 3  # two of them send the frame
    for counts in later:
        assert counts.synchronizations == 1
        assert counts.allocations == counts.pinned_allocations == 0
        assert counts.bytes_to_device == 0 and counts.bytes_to_host == 32 * k + 32
    assert [counts.launches.total() for counts in later[1:]] == [launches] * 3
    # The result is the labels, their distances, a summary and the centroids, but not the sums.
    assert device.counts.bytes_to_host == 12 * n + 32 * k + 32 + 8 * k * 32


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_an_empty_cluster_is_refilled_where_the_sums_are(iterations, metric):
    n, k, d = 200, 20, 128
    x = blobs(n, k, d)[0]
    options = {"init": x[np.arange(k) % (k - 2)], "max_iter": 2, "metric": metric, "tol": 0}
    model = flashkm.KMeans(k, device="cuda", **options).fit(x)
    expected = flashkm.KMeans(k, device="cpu", **options).fit(x)
    assert model.cluster_centers_.tobytes() == expected.cluster_centers_.tobytes()
    assert model.history_[0].empty == 2
    assert iterations[0].bytes_to_host <= 12 * n + 72 * k + 32 < k * d * 2
    assert iterations[0].bytes_to_device == 20 * d  # the frame
    refilled = iterations[0]
    iterations.clear()
    full = flashkm.KMeans(k, device="cuda", **options | {"init": x[:k]}).fit(x)
    assert full.history_[0].empty == 0
    assert refilled.peak_bytes - iterations[0].peak_bytes <= 8 * n < 8 * k * d


def test_a_batchs_finished_problems_are_held_on_the_device(iterations):
    x = np.stack([blobs(300, 4, 32, spread=spread)[0] for spread in (0.01, 9)])
    start = np.stack([blobs(1, 4, 32)[1], x[1, :4]])
    result = flashkm.batched_kmeans(x, 4, init=start, max_iter=5, device="cuda")
    assert list(result.n_iter) == [2, 5]
    for counts in iterations[1:]:
        assert counts.synchronizations == 1 and counts.allocations == 0
        assert counts.bytes_to_device == 0 and counts.bytes_to_host == 32 * 8 + 32


@pytest.mark.parametrize("d", [128, 256])
def test_the_tensor_kernel_reads_each_operand_once_a_panel(device, d):
    backend, (n, k) = CudaBackend(device), (512, 256)
    run = Run(backend, *blobs(n, k, d))
    backend.require(d, tiles=False)
    device.reset_counts()
    run.step()
    row_reads = 1 if d <= 128 else k // 128
    least = 2 * d * (n * row_reads + n // 128 * k)
    assert least <= device.counts.global_bytes_read[catalog.rectangle(True, False)] < 1.1 * least


@pytest.mark.parametrize(
    ("d", "size", "row_reads"), [(128, 128, 1), (128, 256, 1.5), (256, 128, 2)]
)
def test_what_a_pruned_pass_reads_in_all_its_kernels(device, d, size, row_reads):
    """Rows that the stage cannot hold are read again by the block that has just measured them."""
    x, centroids = blobs(512, 4, d)
    run = Run(CudaBackend(device), x, np.vstack([centroids, blobs(1, 252, d, seed=1)[1]]))
    run.step()
    run.form_tiles(size)
    run.step()
    device.reset_counts()
    run.step()
    read = device.counts.global_bytes_read
    del read["screen_centroids"]
    least = row_reads * x.size * 2
    assert least < read.total() < least + 180 * len(x)  # indices, bounds, margins and centroids
    assert read["weigh_tiles"] == len(x) // size * (6 * 256 + 12 * 32)


def test_rows_are_loaded_once_for_several_segments_of_centroids(make_device):
    device = make_device(multiprocessors=1)
    backend, (n, k, d) = CudaBackend(device), (256, 1100, 128)
    run = Run(backend, *blobs(n, k, d))
    backend.require(d, tiles=False)
    device.reset_counts()
    run.step()
    least = 2 * d * (n + n // 128 * k)
    assert least <= device.counts.global_bytes_read[catalog.rectangle(True, False)] < 1.07 * least


@pytest.mark.parametrize("tensor", [True, False])
def test_the_sweep_has_no_bank_conflicts(make_device, tensor):
    """Features of zeros add sweeping and nothing else. What is left is the look-up of winners."""
    device, conflicts = make_device(profile=True), []
    backend = CudaBackend(device, tensor_cores=tensor)
    backend.self_check()
    for zeros in (0, 128):
        run = Run(backend, *(np.pad(a, ((0, 0), (0, zeros))) for a in blobs(256, 256, 32)))
        device.reset_counts()
        run.step()
        conflicts.append(device.counts.bank_conflicts[catalog.rectangle(tensor, False)])
        run.form_tiles()
        run.step()
    assert conflicts[1] == conflicts[0]
    for tiles in (False, True):
        name, counts = catalog.rectangle(tensor, tiles), device.counts
        assert counts.bank_conflicts[name] < 0.03 * counts.shared_requests[name]


def test_few_rows_or_centroids_take_an_atomic_to_raise_a_maximum(device):
    backend, (x, centroids) = CudaBackend(device), blobs(2000, 200, 4)
    run = Run(backend, x, centroids[:4])
    run.step()
    device.reset_counts()
    run.form_tiles()
    backend.prepare(backend.upload(centroids), run.frame)
    written = device.counts.global_bytes_written
    assert written["find_ranges"] < 0.1 * 8 * len(x)
    assert written["screen_centroids"] - 200 * (12 * 4 + 8) < 0.25 * 20 * 200


@pytest.mark.parametrize("tensor", [True, False])
def test_the_two_nearest_take_few_float64_distances(device, tensor):
    backend, (n, k, d) = CudaBackend(device, tensor_cores=tensor), (128, 1100, 32)
    x, centroids = blobs(n, k, d)
    table = backend.prepare(backend.upload(centroids), frame_of(centroids))
    labels, _ = backend.neighbours(backend.load(x, None, False), table, 2)
    assert (labels == np.argsort(oracle.distances(x, centroids))[:, :2]).all()
    read = device.counts.global_bytes_read[catalog.search("neighbours", tensor)]
    assert read < 30 * n * 12 * d  # a distance reads a float32 row and a float64 centroid


@pytest.mark.parametrize(("dtype", "cosine"), [("f2", False), ("f4", True), ("f8", False)])
def test_a_first_pass_adds_up_sorted_rows_before_it_takes_an_atomic(device, dtype, cosine):
    (n, k, d), found = (1001, 20, 110), []
    (x, centroids), weights = blobs(n, k, d, dtype), np.linspace(0, 3, n)
    x[0, 0] *= 1e-4
    form = FixedPoint(limbs=3, bits=40, exponent=-30 if dtype != "f8" else 5)
    for backend in (CpuBackend(), CudaBackend(device)):
        sums = Sums(backend.zeros((k, 3 * d + 3), np.int64), form, form)
        table = backend.prepare(backend.upload(centroids), frame_of(centroids))
        labels, tally = backend.zeros((n,), np.int32), backend.zeros((len(Tally),), np.int64)
        chunk = backend.load(x, weights, cosine)
        device.reset_counts()
        backend.assign(chunk, table, labels, tally, fresh=True, sums=sums)
        found.append(backend.download(sums.digits))
    assert (found[0] == found[1]).all()
    written = device.counts.global_bytes_written
    third_limbs = n * (d + 1)  # at most; they take an atomic each
    assert written["commit"] < 5 * n
    assert written["add_sorted"] // 8 <= 2 * (d + 1) * (16 + k) + third_limbs * (dtype == "f8")


def span(costs, blocks):
    """How long the tiles take, if each in turn goes to the block that is free first."""
    ends = np.zeros(blocks)
    for cost in costs:
        ends[ends.argmin()] += cost
    return ends.max()


@pytest.mark.parametrize("tensor", [True, False])
def test_the_tiles_with_most_candidates_go_first(device, monkeypatch, tensor):
    """Every centroid has two copies, so each row joins the queue as its tile is finished."""
    backend, candidates = CudaBackend(device, tensor_cores=tensor), np.full(24, 3)
    candidates[[15, 22, 23]] = 300, 150, 900
    centres = 9 * blobs(1, 300, 9)[1]
    centroids = np.repeat(centres, 3, axis=0)
    run = Run(backend, np.repeat(centres[:24], 128, axis=0).astype(np.float32), centroids)
    run.table = backend.prepare(backend.upload(centroids), run.frame)
    run.table = backend.prepare(backend.upload(centroids), run.frame, run.table)
    margins = np.where(np.arange(900) < candidates[:, None] - 3, 0, 0x3F80).astype(np.uint16)
    margins[np.arange(24).repeat(3), np.arange(72)] = 0
    order, labels = np.arange(24 * 128, dtype=np.int32), np.arange(24 * 128, dtype=np.int32)
    own = np.full(len(order), 1e3, np.float32)
    bounds = TileBounds(128, *map(backend.upload, (order, own, margins)))
    labels, tally = backend.upload(labels // 128 * 3), backend.zeros((len(Tally),), np.int64)
    backend.require(9, tiles=True)

    def only_the_first_stage(name, grid, *arguments, **options):
        if "true" in name:
            launch(name, 1, *arguments, **options)  # one block takes the tiles in their order
        elif name in ("screen_rows", "weigh_tiles"):
            launch(name, grid, *arguments, **options)

    launch = backend.context.launch
    monkeypatch.setattr(backend.context, "launch", only_the_first_stage)
    backend.assign(run.chunk, run.table, labels, tally, fresh=False, bounds=bounds)
    picked = (margins == 0).sum(axis=1)
    assert backend.download(tally)[Tally.COMPUTED] == 128 * picked.sum()
    lists = backend.download(backend.scratch._buffers["lists"]).view(np.int32).reshape(2, -1)
    taken = lists[int(tensor), ::128] // 128
    assert sorted(taken) == list(range(24)) and list(taken[:3]) == [23, 15, 22]
    panels = -(-picked // 128)
    assert (span(panels, 4), span(panels[taken], 4)) == (14, 9)  # 9 is the mean, rounded up
