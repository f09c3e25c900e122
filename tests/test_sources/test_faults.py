"""Bad files: each gives one error that names the file."""

import re
import struct

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flashkm import KMeans, open_vectors
from flashkm.errors import InputError
from tests.test_sources.support import FORMATS, lists_of, vectors, write_shards

pytestmark = pytest.mark.timeout(120)


def read_all(path, **hints):
    source = open_vectors(path, **hints)
    return source.read(0, source.rows)


@pytest.mark.parametrize("form", FORMATS)
def test_a_truncated_shard(tmp_path, form):
    hints = write_shards(tmp_path, form, vectors())
    path = next(tmp_path.glob("part-11*"))
    whole = path.read_bytes()
    path.write_bytes(whole[:-3])
    with pytest.raises(InputError, match=re.escape(str(path))) as error:
        open_vectors(tmp_path, **hints)
    if not form.startswith("parquet"):  # whose size is in the part that was lost
        numbers = re.findall(r"\d+", str(error.value).replace(",", ""))
        assert {str(len(whole)), str(len(whole) - 3)} <= set(numbers) or "userblock" in form


@pytest.mark.parametrize("form", ["npy", "parquet"])
def test_a_file_that_changes_after_it_is_opened(tmp_path, form):
    write_shards(tmp_path, form, vectors())
    source, path = open_vectors(tmp_path), next(tmp_path.glob("part-11*"))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"part-11\.\w+ has 200 bytes, but had"):
        source.read(0, source.rows)


@pytest.mark.parametrize("form", ["npy", "fbin", "fvecs", "parquet", "hdf5"])
def test_shards_of_different_lengths(tmp_path, form):
    suffix, dtype, write, _ = FORMATS[form]
    write_shards(tmp_path, form, vectors())
    write(tmp_path / f"part-12{suffix}", vectors(dim=14).astype(dtype))
    with pytest.raises(InputError, match=r"part-12\.\w+ has 14 values .*part-8\.\w+ has 13"):
        open_vectors(tmp_path)


@pytest.mark.parametrize("form", ["npy", "fvecs", "parquet", "hdf5-gzip"])
def test_nan_is_located_in_its_shard(tmp_path, engine, form):
    x = vectors()
    model = KMeans(3, max_iter=1, init=x[:3], device=engine).fit(x[:50])
    x[-1, 4] = np.nan
    write_shards(tmp_path, form, x)
    for call in (model.predict, model.fit):
        with pytest.raises(InputError, match=r"row 348 of .*part-11\.\w+ has NaN in column 4"):
            call(tmp_path)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
@pytest.mark.parametrize(
    ("row", "value", "message"),
    [
        (0, None, "is null"),
        (0, [], "is empty"),
        (137, None, "is null"),
        (137, [1.0], "has 1 values, but row 0 has 2"),
        (199, [1.0, 2.0, 3.0], "has 3 values, but row 0 has 2"),
        (137, [1.0, None], "has a null in column 1"),
    ],
)
def test_a_null_or_ragged_parquet_row(tmp_path, kind, row, value, message):
    rows = [[1.0, 2.0]] * 200
    rows[row] = value
    table = pa.table({"emb": pa.array(rows, kind(pa.float32()))})
    pq.write_table(table, tmp_path / "bad.parquet", row_group_size=50)
    with pytest.raises(InputError, match=rf"^row {row} of .*bad\.parquet {message}"):
        KMeans(2, device="cpu").fit(tmp_path)


def test_ragged_vecs_rows_that_add_up_to_a_whole_size(tmp_path):
    with (tmp_path / "bad.fvecs").open("wb") as file:
        for length in [4] * 70 + [2] + [4] * 100 + [6]:
            file.write(struct.pack("<i", length) + np.ones(length, "<f4").tobytes())
    with pytest.raises(InputError, match=r"row 70 of .*bad\.fvecs has 2 values, but row 0 has 4"):
        KMeans(2, device="cpu").fit(tmp_path)


def test_the_column_is_chosen_only_when_it_is_plain(tmp_path):
    x, path = vectors(), tmp_path / "x.parquet"
    columns = {"text": ["a"] * 600, "tokens": lists_of(x.astype("i4")), "a.b": lists_of(x + 1)}
    pq.write_table(pa.table(columns), path)
    np.testing.assert_array_equal(read_all(path), x + 1)
    np.testing.assert_array_equal(read_all(path, column="tokens"), x)
    with pytest.raises(InputError, match=r"no column 'text' of lists.*tokens \(list"):
        open_vectors(path, column="text")
    pq.write_table(pa.table({"image": lists_of(x)}), tmp_path / "y.parquet")
    with pytest.raises(InputError, match=r"y\.parquet has its vectors in 'image'.*'a\.b'"):
        open_vectors(tmp_path)
    pq.write_table(pa.table(columns | {"image": lists_of(x)}), path)
    with pytest.raises(InputError, match=r"\['a\.b', 'image'\]; choose one"):
        open_vectors(path)


def test_hdf5_datasets(tmp_path):
    x, path = vectors(), tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        file["ids"], file["set/emb"] = np.arange(600), x
    np.testing.assert_array_equal(read_all(path), x)
    with h5py.File(path, "a") as file:
        file["other"] = x + 1
        file["linked"] = h5py.ExternalLink("elsewhere.h5", "/train")
        layout = h5py.VirtualLayout(x.shape, x.dtype)
        layout[:] = h5py.VirtualSource("elsewhere.h5", "train", x.shape)
        file.create_virtual_dataset("virtual", layout)
    np.testing.assert_array_equal(read_all(path, column="other"), x + 1)
    for column, message in [
        (None, r"no dataset 'train'.*'other', 'set/emb'"),
        ("ids", r"'ids' in .*x\.h5 has shape \(600,\)"),
        ("linked", "another file"),
        ("virtual", "other files"),
    ]:
        with pytest.raises(InputError, match=message):
            open_vectors(path, column=column)


@pytest.mark.parametrize(
    ("form", "hints", "message"),
    [
        ("npy-headerless", {}, "SemDeDup.*give the dtype and the dim"),
        ("npy-bfloat16", {}, "give bfloat16"),
        ("npy", {"dtype": "float32"}, "holds float16, not float32"),
        ("npy", {"dim": 12}, "has 13 values in a row, not 12"),
        ("npy", {"column": "emb"}, "no column 'emb'"),
        ("npy", {"dtype": "float33"}, "dtype must be"),
        ("npy", {"dtype": "U3"}, "real numbers"),
        ("raw", {"dtype": "float16", "dim": 0}, "dim must be"),
        ("raw", {"dtype": "float16"}, "give the dtype and the dim"),
        ("crop", {}, "give the dtype"),
        ("bin", {"dtype": "float32"}, "has 3,258 bytes, but its header implies 13,008"),
        ("bin", {"dtype": "uint8", "dim": 2}, "has 13 values in a row, not 2"),
    ],
)
def test_hints_that_are_missing_or_wrong(tmp_path, form, hints, message):
    write_shards(tmp_path, form, vectors())
    with pytest.raises(InputError, match=message):
        open_vectors(tmp_path, **hints)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x.npz", "is a .npz file.*numpy.save"),
        ("x.npy", "is a zip archive"),
        ("x.bin", "is a zip archive"),
        ("x.csv", "is a table.*open_table"),
        ("x.fvecs.gz", "unpack it first"),
    ],
)
def test_another_programs_file_is_not_taken_for_raw_values(tmp_path, name, message):
    with (tmp_path / name).open("wb") as file:
        np.savez(file, vectors())
    with pytest.raises(InputError, match=message):
        open_vectors(tmp_path / name, dtype="uint8", dim=1)


def npy_header(path, shape, descr="<f4"):
    with path.open("wb") as file:
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)


def unwritten_hdf5(path, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("train", (10**13, 128), "f4", **storage)


def parquet_claiming(path, copies):
    """The count 100 is two bytes in the footer; as many of them as asked become 2**55."""
    pq.write_table(pa.table({"emb": lists_of(vectors(100))}), path)
    whole = path.read_bytes()
    start = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    footer = whole[start:-8].replace(b"\x16\xc8\x01", b"\x16" + b"\x80" * 8 + b"\x01", copies)
    path.write_bytes(whole[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda path: npy_header(path, (2**62, 2**62))),
        ("a.npy", lambda path: npy_header(path, (2**70, 0))),
        ("a.npy", lambda path: npy_header(path, (-1, -4))),
        ("a.npy", lambda path: npy_header(path, (2**40, 4), "|V0")),
        ("a.npy", lambda path: path.write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")),
        ("a.npy", lambda path: np.save(path, np.array([[{}]]))),
        ("a.fbin", lambda path: path.write_bytes(b"\xff" * 64)),
        ("a.fbin", lambda path: path.write_bytes(struct.pack("<QQ", 2**63, 0))),
        ("a.fvecs", lambda path: path.write_bytes(struct.pack("<ii", 2**31 - 1, 0))),
        ("a.fvecs", lambda path: path.write_bytes(struct.pack("<ii", -1, 0))),
        ("a.h5", unwritten_hdf5),
        ("a.h5", lambda path: unwritten_hdf5(path, chunks=(64, 128))),
        ("a.parquet", lambda path: parquet_claiming(path, 1)),
        ("a.parquet", lambda path: parquet_claiming(path, 2)),
    ],
)
def test_an_absurd_header_is_refused_on_opening(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(InputError, match=re.escape(name)):
        open_vectors(tmp_path / name)


def mutated(whole, reach, rng):
    """Some bytes near the start, or the end if `reach` is negative, changed, dropped or added."""
    data = bytearray(whole)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(abs(reach), len(data))))
        at = at if reach > 0 else len(data) - 1 - at
        tokens = [rng.bytes(1), b"", b"\0", b"\xff" * 4, b"-", b"9" * 20, b"(", b"'", b"0", b"V"]
        token = tokens[rng.integers(len(tokens))]
        data[at : at + (len(token) if rng.random() < 0.8 else 1)] = token
    return data[: rng.integers(len(data) + 1)] if rng.random() < 0.1 else data


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("form", "reach"),
    [
        ("npy", 80),
        ("fbin", 8),
        ("fbin-64", 16),
        ("bin-with-dim", 8),
        ("bvecs", 40),
        ("parquet", -1500),
    ],
)
def test_fuzzed_headers_are_read_or_refused(tmp_path, form, reach):
    suffix, dtype, write, needed = FORMATS[form]
    path, rng, refused = tmp_path / f"x{suffix}", np.random.default_rng(0), 0
    hints = {"dtype": dtype, "dim": 3} if needed else {}
    write(path, vectors(6, 3).astype(dtype))
    whole = path.read_bytes()
    for _ in range(400):
        path.unlink()  # some file systems flush a file that is overwritten
        path.write_bytes(mutated(whole, reach, rng))
        try:
            assert 0 < read_all(path, **hints).size <= path.stat().st_size
        except InputError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 100
