import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from flashkm import KMeans, ProductQuantizer, ResidualQuantizer
from flashkm.errors import InputError
from tests import oracle

both = pytest.mark.parametrize("kind", [ProductQuantizer, ResidualQuantizer])


@pytest.fixture(scope="module")
def x():
    return oracle.real("sift")[:400, :24]


def test_each_subspace_is_a_separate_fit(engine, x):
    slices = np.split(x, 4, axis=1)
    start = np.stack([each[:8] for each in slices])
    quantizer = ProductQuantizer(4, 8, init=start, max_iter=5, device=engine).fit(x)
    codes = quantizer.encode(x)
    assert codes.dtype == np.uint8
    for m, each in enumerate(slices):
        alone = KMeans(8, init=start[m], max_iter=5, device="cpu").fit(each)
        np.testing.assert_array_equal(quantizer.codebooks_[m], alone.cluster_centers_)
        np.testing.assert_array_equal(codes[:, m], alone.labels_)


def test_each_level_codes_what_the_others_left(engine, x):
    quantizer = ResidualQuantizer(3, 8, max_iter=3, random_state=0, device=engine).fit(x)
    codes, left = quantizer.encode(x), x.astype(np.float32)
    for level, codebook in enumerate(quantizer.codebooks_):
        np.testing.assert_array_equal(codes[:, level], oracle.labels(left, codebook))
        assert quantizer.level_inertia_[level] == oracle.inertia(left, codebook)
        left = left - codebook[codes[:, level]]
    assert (np.diff(quantizer.level_inertia_) < 0).all()


@both
def test_inertia_is_the_error_of_the_reconstruction(kind):
    quantizer = kind(2, 260, max_iter=2, random_state=0, device="cpu")
    x = np.random.default_rng(0).normal(size=(900, 24))
    codes = quantizer.fit(x).encode(x)
    assert codes.dtype == np.uint16
    assert np.square(quantizer.decode(codes) - x).sum() == pytest.approx(quantizer.inertia_)
    assert quantizer.decode(codes[:0]).shape == (0, 24)


def test_semantic_ids_are_distinct(x):
    quantizer = ResidualQuantizer(2, 4, random_state=0, device="cpu").fit(x)
    ids, seen = quantizer.semantic_ids(x), []
    np.testing.assert_array_equal(ids[:, :2], quantizer.encode(x))
    for *codes, earlier in ids.tolist():
        assert earlier == seen.count(codes)
        seen.append(codes)


@both
def test_a_file_larger_than_the_memory_limit(kind, tmp_path):
    x = np.random.default_rng(0).normal(size=(60_000, 64)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    free = kind(2, 4, init="random", max_iter=2, random_state=0, device="cpu").fit(x)
    expected = free.encode(x)
    tracemalloc.start()
    bounded = clone(free).set_params(memory_limit="2MB").fit(tmp_path / "x.npy")
    codes = bounded.encode(tmp_path / "x.npy")
    vectors = bounded.decode(codes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    np.testing.assert_array_equal(codes, expected)
    np.testing.assert_array_equal(vectors, free.decode(expected))


@both
def test_save_and_load(kind, x, tmp_path):
    quantizer = kind(3, np.int64(5), random_state=np.random.default_rng(0), device="cpu").fit(x)
    quantizer.save(tmp_path / "new" / "model")
    loaded = kind.load(tmp_path / "new" / "model", device="cpu")
    np.testing.assert_array_equal(loaded.codebooks_, quantizer.codebooks_)
    np.testing.assert_array_equal(loaded.encode(x), quantizer.encode(x))
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model"]


def test_files_that_are_not_this_model_are_refused(x, tmp_path):
    path = tmp_path / "model.npz"
    ProductQuantizer(2, 4, device="cpu").fit(x).save(path)
    with pytest.raises(InputError, match="it holds a ProductQuantizer"):
        ResidualQuantizer.load(path)
    whole, saved = path.read_bytes(), dict(np.load(path))
    newer = json.dumps(json.loads(saved["header"].item()) | {"format_version": 2})
    for change, message in [
        ({"header": newer}, "format version 2"),
        ({"codebooks": saved["codebooks"][:1]}, "in shape"),
        ({"codebooks": saved["codebooks"] * np.nan}, "not finite"),
        ({"codebooks": np.array([{}])}, "allow_pickle"),
    ]:
        np.savez(path, **saved | change)
        with pytest.raises(InputError, match=message):
            ProductQuantizer.load(path)
    for damaged in (b"", whole[:-30], whole.replace(saved["codebooks"].tobytes(), bytes(384))):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="is not a saved ProductQuantizer"):
            ProductQuantizer.load(path)


@both
def test_bad_input_is_named(kind, x):
    bad = x.astype(np.float32)
    bad[399, 20] = np.nan
    with pytest.raises(NotFittedError):
        kind(2).encode(x)
    with pytest.raises(InputError, match="must be an integer"):
        kind(0).fit(x)
    with pytest.raises(InputError, match="400 rows, fewer than n_centroids=401"):
        kind(2, 401).fit(x)
    with pytest.raises(InputError, match="row 399 of X has NaN in column 20"):
        kind(2, 4).fit(bad)
    quantizer = kind(2, 4, device="cpu").fit(x)
    with pytest.raises(InputError, match="row 399 of X has NaN"):
        quantizer.encode(bad)
    with pytest.raises(InputError, match=r"has 12 values a row, but .* fitted to 24"):
        quantizer.encode(x[:, :12])
    for codes in ([[0, 4]], [[-1, 0]], [[0]], [[0.0, 1.0]]):
        with pytest.raises(InputError, match="expected"):
            quantizer.decode(codes)


def test_subspaces_must_divide_the_columns(x):
    with pytest.raises(InputError, match="n_subspaces=5 does not divide the 24 columns"):
        ProductQuantizer(5).fit(x)


@both
def test_too_few_distinct_rows_warn_and_are_coded_exactly(kind):
    x = np.repeat([[0.0, 3], [0, 9]], 10, axis=0)
    with pytest.warns(ConvergenceWarning):
        quantizer = kind(2, 4, device="cpu").fit(x)
    np.testing.assert_array_equal(quantizer.decode(quantizer.encode(x)), x)


@both
def test_sparse_rows_are_read_as_dense_ones(kind, x):
    quantizer, matrix = kind(2, 4, random_state=0), sparse.csr_array(x)
    codes = quantizer.fit(x).encode(x)
    np.testing.assert_array_equal(quantizer.fit(matrix).encode(matrix), codes)


@both
def test_a_frames_columns_must_keep_their_order(kind, x):
    frame = pd.DataFrame(x).add_prefix("c")
    quantizer = kind(2, 4).fit(frame)
    with pytest.raises(ValueError, match="same order"):
        quantizer.encode(frame.iloc[:, ::-1])


@both
def test_a_fit_that_fails_leaves_the_earlier_one(kind, x):
    quantizer = kind(2, 4).fit(x)
    codes = quantizer.encode(x)
    with pytest.raises(InputError, match="NaN"):
        quantizer.fit(np.full((9, 2), np.nan))
    np.testing.assert_array_equal(quantizer.encode(x), codes)
