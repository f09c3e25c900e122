"""The first two promises: labels are the float64 nearest at every iteration, and a result does not
depend on how the work was done."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashkm import KMeans
from flashkm.backends.cpu import CpuBackend
from flashkm.geometry import as_centroids, pivot_of
from flashkm.lloyd import Run, lloyd
from flashkm.pools import InlinePool
from flashkm.scans import Inertia
from flashkm.shard import Shape
from flashkm.sources import ArraySource
from flashkm.sources.base import NATIVE_DTYPES
from flashkm.store import Budget, Rows
from flashkm.survey import scales_of
from tests import oracle

ALGORITHMS = ["lloyd", "hamerly", "elkan", "auto"]


def follow_oracle(backend, x, start, algorithm, iterations, weights=None, cosine=False):
    """Run one iteration at a time on one shard, whose bounds carry over, and check each."""
    rows = Rows(ArraySource(x), weights, cosine)
    centroids, pivot, labels = as_centroids(start, rows), pivot_of(rows), np.empty(len(x), np.int32)
    mass, floats = 1.0 if weights is None else weights, np.finfo(rows.source.centroid_dtype)
    precision = float(floats.eps)
    with closing(InlinePool(backend, rows, Shape(len(start), algorithm), Budget(2**28))) as pool:
        scales = scales_of(pool.survey(pivot), rows, pivot, centroids)
        pool.begin(scales, len(start))
        run = Run(backend.upload(centroids))
        for number in range(1, iterations + 1):
            inertia = pool.scan(run.centroids, Inertia(), labels).value
            assert (labels == oracle.labels(x, centroids, cosine)).all(), f"iteration {number}"
            assert inertia == oracle.inertia(x, centroids, mass, cosine)
            want = oracle.next_centroids(x, centroids, weights, cosine)
            lloyd(pool, rows, scales, run, number, 0.0)
            centroids = backend.download(run.centroids)
            noise = (
                precision * np.abs(oracle.values(x, cosine)).max(axis=0) + floats.smallest_subnormal
            )
            assert (np.abs(centroids - want) <= 4 * precision * np.abs(want) + noise).all()
            assert abs(run.history[-1].inertia - inertia) <= 1e-5 * (inertia + scales.scatter) + (
                noise @ noise * np.sum(mass) * len(x)
            )
            if run.converged:
                break
    return run.history


def size_for(backend, on_cpu, emulated):
    return on_cpu if isinstance(backend, CpuBackend) else emulated


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", ["sift", "glosses", "pixels"])
def test_real_slices(backend, name, algorithm):
    x = oracle.real(name)[: size_for(backend, 2000, 150 if name == "glosses" else 300)]
    follow_oracle(backend, x, x[:40], algorithm, size_for(backend, 12, 4), cosine=name == "glosses")


@pytest.mark.parametrize("algorithm", ALGORITHMS[:3])
@pytest.mark.parametrize("dtype", [*map(np.dtype, NATIVE_DTYPES)], ids=str)
def test_every_dtype(backend, dtype, algorithm):
    x = oracle.real("sift")[: size_for(backend, 600, 140), :35] / 2.1
    x = (x if dtype == np.uint8 else x - 40).astype(dtype)
    follow_oracle(backend, x, x[:9], algorithm, 4)


@pytest.mark.parametrize("d", [2, 16, 30])
def test_many_centroids_on_short_rows(d):
    x = oracle.real("sift")[:, 40 : 40 + d]
    follow_oracle(CpuBackend(), x, x[:130], "hamerly", 10)


@pytest.mark.parametrize(("algorithm", "most"), [("hamerly", 0.5), ("elkan", 0.25)])
def test_bounds_skip_work(algorithm, most):
    x = oracle.real("pixels")
    history = follow_oracle(CpuBackend(), x, x[:64], algorithm, 20)
    assert history[0].computed == 1 and history[-1].computed < most


def test_tiles_that_form_again(backend):
    x = oracle.real("pixels")[: size_for(backend, 2000, 1500)]
    history = follow_oracle(backend, x, x[:64], "elkan", 9)
    assert [line.number for line in history if line.computed == 1] == [1, 2, 7]


def test_many_centroids_on_long_rows():
    x = oracle.real("sift")
    follow_oracle(CpuBackend(), x, x[:200], "hamerly", 4)
    follow_oracle(CpuBackend(), x, x[:200], "elkan", 8, cosine=True)


SHAPES = {
    "blobs": lambda r, n, d: (
        r.normal(size=(7, d))[r.integers(7, size=n)] * 5 + r.normal(size=(n, d))
    ),
    "lattice": lambda r, n, d: r.integers(0, 3, (n, d)).astype(float),
    "repeats": lambda r, n, d: r.normal(size=(9, d))[r.integers(9, size=n)],
    "offset": lambda r, n, d: 1e6 + r.normal(size=(n, d)),
    "mirror": lambda r, n, d: r.choice([-1e6, 1e6], (n, 1)) + r.normal(size=(n, d)),
    "outliers": lambda r, n, d: r.normal(size=(n, d)) * np.where(r.random((n, 1)) < 0.03, 1e30, 1),
    "uneven columns": lambda r, n, d: r.normal(size=(n, d)) * 10.0 ** r.integers(-12, 12, d),
    "heavy tails": lambda r, n, d: r.standard_cauchy((n, d)),
    "tiny": lambda r, n, d: r.normal(size=(n, d)) * 1e-40,
    "huge": lambda r, n, d: r.normal(size=(n, d)) * 1e37,
}


def problems(most_rows):
    return st.tuples(
        st.integers(0, 2**32 - 1),
        st.integers(1, most_rows),
        st.sampled_from([1, 2, 3, 8, 15, 16, 17, 33, 70]),
        st.integers(1, 70),
        st.sampled_from([np.float32, np.float64]),
        st.sampled_from(ALGORITHMS[:3]),
        st.booleans(),
        st.booleans(),
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_data(backend, shape):
    @settings(max_examples=size_for(backend, 20, 3))
    @given(problems(size_for(backend, 400, 150)))
    def check(problem):
        seed, n, d, k, dtype, algorithm, weighted, cosine = problem
        rng = np.random.default_rng(seed)
        x = SHAPES[shape](rng, n + k, d).astype(dtype)
        x[0, 0] += not x.any()
        weights = np.r_[1, rng.choice([0, 1e-3, 1, 3.7], len(x) - 1)] if weighted else None
        follow_oracle(backend, x, x[:k], algorithm, size_for(backend, 6, 4), weights, cosine)

    check()


@pytest.mark.parametrize("algorithm", ["hamerly", "elkan"])
def test_a_mean_that_rounds_far_from_every_row(backend, algorithm):
    x = np.random.default_rng(0).normal(size=(size_for(backend, 500, 200), 20))
    x[:, 0] = 1e30 / 3  # an error in its last digit outweighs the other columns
    follow_oracle(backend, x, x[:20], algorithm, 3)


def test_a_light_row_at_the_largest_float32_keeps_its_value():
    x = np.array([[np.finfo(np.float32).max], [0], [1]], np.float32)
    weights = [2.0**-26 * (1 + 0.49 * 2.0**-23), 1, 1]
    model = KMeans(2, init=x[:2], device="cpu").fit(x, sample_weight=weights)
    assert model.cluster_centers_.tolist() == [[x[0, 0]], [0.5]]


def outcome(model):
    history = [(line.inertia, line.moved, line.shift) for line in model.history_]
    return model.cluster_centers_.tobytes(), model.labels_.tobytes(), model.inertia_, history


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random"])
def test_one_result_however_the_cpu_works(init, metric):
    rng = np.random.default_rng(0)
    x = (np.tile(oracle.real("sift")[:, :24], (15, 1)) + rng.normal(size=(30_000, 24))).astype("f4")
    weights = rng.uniform(0, 2, len(x))

    def result(x=x, **how):
        model = KMeans(40, init=init, n_init=1, max_iter=8, random_state=1, metric=metric)
        return outcome(model.set_params(device="cpu", **how).fit(x, sample_weight=weights))

    want = result(n_threads=1, algorithm="lloyd")
    assert result(n_threads=5, algorithm="elkan") == want
    assert result(n_threads=3, algorithm="hamerly") == want
    assert result(np.asfortranarray(x), memory_limit="7MB", algorithm="elkan") == want
    assert result(random_state=2) != want


@pytest.mark.parametrize("engine", ["cuda"], indirect=True)
@pytest.mark.parametrize("algorithm", ALGORITHMS[:3])
def test_a_gpu_gives_the_cpus_bytes(engine, algorithm):
    x, weights = oracle.real("sift")[:500, :32], np.random.default_rng(0).uniform(0, 2, 500)
    model = KMeans(12, max_iter=5, random_state=0, algorithm=algorithm)
    on_gpu = outcome(model.set_params(device=engine).fit(x, sample_weight=weights))
    assert model.device_ == "cuda:0"
    assert on_gpu == outcome(model.set_params(device="cpu").fit(x, sample_weight=weights))


def test_a_shards_reply_depends_only_on_the_centroids(backend):
    """After a retry, a jump and a failure halfway through a pass."""
    x = oracle.real("sift")[:300, :32]
    rows = Rows(ArraySource(x))
    pivot, first, second = pivot_of(rows), x[:10].astype(float), x[10:20].astype(float)

    def digits(centroids):
        return backend.download(shard.step(backend.upload(centroids)).sums.digits)

    def fail(*arguments, **options):
        type(backend).assign(backend, *arguments, **options)
        raise MemoryError

    with closing(InlinePool(backend, rows, Shape(10, "elkan"), Budget(2**26))) as shard:
        shard.begin(scales_of(shard.survey(pivot), rows, pivot, None), 10)
        want = digits(first)
        assert (digits(first) == want).all()
        assert (digits(second) != want).any()
        assert (digits(first) == want).all()
        backend.assign = fail
        with pytest.raises(MemoryError):
            digits(second)
        del backend.assign
        assert (digits(first) == want).all()
