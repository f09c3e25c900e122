"""Which reader opens which file. A new format is a `VectorFile` and a line in `READERS`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from flashkm.errors import InputError
from flashkm.sources.base import engine_dtype
from flashkm.sources.binary import open_bin, open_raw, open_untyped_bin, open_vecs
from flashkm.sources.file import Hints, VectorFile
from flashkm.sources.hdf5 import open_hdf5
from flashkm.sources.locations import Location, public
from flashkm.sources.npy import open_npy
from flashkm.sources.parquet import open_parquet

READERS: dict[str, Callable[[Location, Hints], VectorFile]] = {
    ".npy": open_npy,
    ".fbin": partial(open_bin, np.dtype("<f4")),
    ".f16bin": partial(open_bin, np.dtype("<f2")),
    ".u8bin": partial(open_bin, np.dtype("u1")),
    ".i8bin": partial(open_bin, np.dtype("i1")),
    ".bin": open_untyped_bin,
    ".fvecs": partial(open_vecs, np.dtype("<f4")),
    ".bvecs": partial(open_vecs, np.dtype("u1")),
    ".ivecs": partial(open_vecs, np.dtype("<i4")),
    ".raw": open_raw,
    ".parquet": open_parquet,
    ".hdf5": open_hdf5,
}
_ALIASES = {".pq": ".parquet", ".h5": ".hdf5"}
_SIGNATURES = {b"\x93NUMPY": ".npy", b"PAR1": ".parquet", b"\x89HDF\r\n\x1a\n": ".hdf5"}
_TO_NPY = "load it, and save the vectors with numpy.save"
_TO_TABLE = "save it as CSV or Parquet"
# Their bytes would pass for raw values, if their size happened to fit.
_CONVERT = {
    **dict.fromkeys((".npz", ".pkl", ".pickle", ".pt", ".pth", ".safetensors"), _TO_NPY),
    **dict.fromkeys((".xlsx", ".xls", ".json", ".jsonl", ".feather", ".arrow"), _TO_TABLE),
    **dict.fromkeys((".zip", ".tar", ".gz", ".bz2", ".xz", ".zst"), "unpack it first"),
}


def is_text_table(path: str) -> bool:
    return bool(re.search(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|zst))?$", path, re.IGNORECASE))


def format_of(name: str) -> str | None:
    """The key in `READERS` that a file's name implies."""
    name, cropped = re.subn(r"\.crop_nb_\d+$", "", public(name).lower())
    suffix = PurePosixPath(name).suffix
    suffix = _ALIASES.get(suffix, suffix)
    return suffix if suffix in READERS else ".bin" if cropped else None


def _format_by_content(location: Location, hints: Hints) -> str:
    head = location.head(8)
    for signature, suffix in _SIGNATURES.items():
        if head.startswith(signature):
            return suffix
    name = public(location.name)
    if is_text_table(name):
        raise InputError(
            f"{name} is a table, not a file of vectors. Tables are read by flashkm.open_table, "
            "and by the commands fit, assign, select-k and report"
        )
    if (suffix := PurePosixPath(name).suffix.lower()) in _CONVERT:
        raise InputError(f"{name} is a {suffix} file, which is not read; {_CONVERT[suffix]}")
    if hints.dtype is None or hints.dim is None:
        raise InputError(
            f"{location.name} is in no known format ({', '.join(READERS)}). "
            "If it holds raw values, give the dtype and the dim; if it is a table, name it .csv"
        )
    return ".raw"


def open_file(location: Location, hints: Hints) -> VectorFile:
    """Read and check a file's header."""
    name = location.name
    file = READERS[format_of(name) or _format_by_content(location, hints)](location, hints)
    if file.rows:
        engine_dtype(file.dtype, name)
        if hints.dtype is not None and hints.dtype.name != file.dtype.name:
            raise InputError(f"{name} holds {file.dtype.name}, not {hints.dtype.name}")
        if hints.dim not in (None, file.dim):
            raise InputError(f"{name} has {file.dim:,} values in a row, not {hints.dim:,}")
        if hints.column is not None and file.column is None:
            raise InputError(f"{name} holds a single array, so it has no column {hints.column!r}")
    return file
