"""The formats of the nearest-neighbour benchmarks (.fbin, .fvecs and their kin), and raw values."""

import struct
from dataclasses import dataclass

import numpy as np

from flashkm.errors import InputError
from flashkm.sources.array import check_shape
from flashkm.sources.base import MAX_DIM
from flashkm.sources.file import Hints, PlainFile, check_size
from flashkm.sources.locations import Location

_BIN_HEADERS = struct.Struct("<II"), struct.Struct("<QQ")
_ZIP = b"PK\3\4"


def _whole_rows(location: Location, row_bytes: int, layout: str) -> int:
    rows, extra = divmod(location.size, row_bytes)
    if extra:
        raise InputError(
            f"{location.name} has {location.size:,} bytes, but {rows + 1:,} rows of {layout} "
            f"take {(rows + 1) * row_bytes:,}: it is cut short, or its rows are not all like that"
        )
    return rows


def open_raw(location: Location, hints: Hints) -> PlainFile:
    dtype, dim = hints.dtype, hints.dim
    if location.head(len(_ZIP)) == _ZIP:
        raise InputError(
            f"{location.name} is a zip archive, as numpy.savez and torch.save write; load it, "
            "and save the vectors with numpy.save"
        )
    if dtype is None or dim is None:
        raise InputError(f"{location.name} holds raw values, so give the dtype and the dim")
    rows = _whole_rows(location, dim * dtype.itemsize, f"{dim:,} {dtype} values")
    return PlainFile(location, rows, dim, dtype, None)


def _bin_headers(location: Location) -> list[tuple[int, ...]]:
    """Each way to read the header: its length, the rows and the dim."""
    head = location.head(_BIN_HEADERS[-1].size)
    return [(form.size, *form.unpack_from(head)) for form in _BIN_HEADERS if len(head) >= form.size]


def open_bin(stored: np.dtype, location: Location, hints: Hints) -> PlainFile:
    """Two counts, of rows and of values in a row, then the values."""
    headers = _bin_headers(location)
    if not headers:
        raise InputError(f"{location.name} has {location.size} bytes, but its header takes 8")

    def size_of(header: tuple[int, ...]) -> int:
        return header[0] + header[1] * header[2] * stored.itemsize

    # The size tells which it is. If neither fits, the error speaks of the likelier one.
    header = min(headers, key=lambda h: (size_of(h) != location.size, not 0 < h[2] <= MAX_DIM))
    check_size(location, size_of(header))
    offset, rows, dim = header
    if rows:
        check_shape((rows, dim), location.name)
    return PlainFile(location, rows, dim, stored, None, offset)


def open_untyped_bin(location: Location, hints: Hints) -> PlainFile:
    """A .bin file has a header, unless the user gives a dim that no header there would state."""
    if hints.dtype is None:
        raise InputError(
            f"the name {location.name} does not say what type its values have, so give the dtype, "
            "and the dim too if it has no header"
        )
    if hints.dim is None:
        return open_bin(hints.dtype, location, hints)
    for length, rows, dim in _bin_headers(location):
        if dim == hints.dim or (
            rows * dim and length + rows * dim * hints.dtype.itemsize == location.size
        ):
            return open_bin(hints.dtype, location, hints)
    return open_raw(location, hints)


@dataclass(frozen=True)
class VecsFile(PlainFile):
    """Each row starts with its own length, which is checked as the row is read."""

    @property
    def record(self) -> np.dtype:
        return np.dtype([("dim", "<i4"), ("values", self.dtype, (self.dim,))])

    def values(self, records: np.ndarray) -> np.ndarray:
        if (records["dim"] != self.dim).any():
            self._refuse_first_ragged()
        return records["values"]

    def _refuse_first_ragged(self) -> None:
        """Later rows are out of step, so only the first has a length worth quoting."""
        first = 0
        for records in self._records(0, self.rows):
            for row in np.flatnonzero(records["dim"] != self.dim)[:1]:
                raise InputError(
                    f"{self.locate(first + row)} has {records['dim'][row]:,} values, "
                    f"but row 0 has {self.dim:,}"
                )
            first += len(records)
        raise InputError(f"{self.location.name} changed while it was being read")


def open_vecs(stored: np.dtype, location: Location, hints: Hints) -> PlainFile:
    if not location.size:
        return VecsFile(location, 0, 0, stored, None)
    dim = int.from_bytes(location.head(4), "little", signed=True)
    if not 1 <= dim <= MAX_DIM:
        raise InputError(
            f"row 0 of {location.name} claims {dim:,} values; a row has 1 to {MAX_DIM:,}"
        )
    rows = _whole_rows(location, 4 + dim * stored.itemsize, f"{dim:,} values")
    return VecsFile(location, rows, dim, stored, None)
