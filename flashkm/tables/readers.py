"""A table's cells, a batch of rows at a time, through Arrow's readers."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from flashkm.errors import InputError
from flashkm.sources.formats import format_of
from flashkm.sources.locations import Location, find, public
from flashkm.sources.parquet import parquet_reader
from flashkm.tables.layout import find_layout
from flashkm.tables.numbers import matches

_BATCH_BYTES = 2**20
_BYTES_PER_COLUMN = 2**14  # of a batch, so that a wide table's calls have enough rows to pay


class Batch(NamedTuple):
    rows: np.ndarray  # the numbers by which the user knows them
    columns: list[pa.Array]  # of text, or of a numeric type


class Reader(Protocol):
    name: str
    names: list[str]
    delimiter: str | None
    remarks: list[str]  # what was inferred about the layout

    def batches(self) -> Iterator[Batch]: ...


def _named(names: Sequence[str]) -> list[str]:
    tidied = (" ".join(unicodedata.normalize("NFC", name).split()) for name in names)
    return [name or f"column {number}" for number, name in enumerate(tidied, 1)]


class TextReader:
    """Rows are numbered as a spreadsheet shows them. Blank ones are counted, and skipped."""

    delimiter: str | None

    def __init__(self, path: str, header_row: int | None) -> None:
        self.name = path
        self._layout = layout = find_layout(self.name, header_row)
        self.names, self.delimiter = _named(layout.names), layout.delimiter
        self.remarks = []
        if layout.header_row != 1:
            where = f"the header is row {layout.header_row}"
            self.remarks.append(where if layout.header_row else "there is no header")

    def batches(self) -> Iterator[Batch]:
        layout, keys = self._layout, [str(index) for index in range(len(self.names))]
        skipped: list[int] = []
        ragged: list[csv.InvalidRow] = []

        def on_ragged(row: csv.InvalidRow) -> str:
            if row.text.replace(layout.delimiter, "").strip():
                ragged.append(row)
                return "error"
            skipped.append(self._row_of(row))
            return "skip"

        size = max(_BATCH_BYTES, min(_BYTES_PER_COLUMN * len(keys), 2**25))
        options = (
            csv.ReadOptions(
                use_threads=False, block_size=size, skip_rows=layout.header_lines, column_names=keys
            ),
            csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        last = layout.header_row
        try:
            with csv.open_csv(self.name, *options) as reader:
                for cells in filter(len, reader):
                    span = np.arange(last + 1, last + 1 + len(cells) + len(skipped))
                    rows = span[~np.isin(span, skipped)][: len(cells)]
                    last = int(rows[-1])
                    skipped[:] = [row for row in skipped if row > last]
                    yield self._checked(Batch(rows, cells.columns))
        except pa.ArrowInvalid as error:
            raise self._failure(str(error), ragged) from None

    def _row_of(self, row: csv.InvalidRow) -> int:
        return row.number - self._layout.header_lines + self._layout.header_row

    def _failure(self, message: str, ragged: list[csv.InvalidRow]) -> InputError:
        if ragged:
            row = ragged[0]
            return InputError(
                f"row {self._row_of(row)} of {self.name} has {row.actual_columns} cells between "
                f"{self.delimiter!r}, not {row.expected_columns}: {row.text[:80]!r}"
            )
        if "straddl" in message:
            message = "a row is too long, or a quotation mark is never closed"
        return InputError(f"cannot read {self.name}: {message}")

    def _checked(self, batch: Batch) -> Batch:
        """Without its blank rows. Refuses a stray quotation mark, which swallows the rows below."""
        delimiter = re.escape(self._layout.delimiter)
        cell = rf"[^\r\n{delimiter}]*"
        swallowed = rf"[\r\n]{cell}(?:{delimiter}{cell}){{{len(batch.columns) - 1}}}(?:[\r\n]|$)"
        blank = np.ones(len(batch.rows), bool)
        for name, column in zip(self.names, batch.columns, strict=True):
            if blank.any():
                blank &= ~matches(column, r"\S")
            if b"\n" in (text := column.buffers()[2].to_pybytes()) or b"\r" in text:
                for at in np.flatnonzero(matches(column, rf"{delimiter} *-?\d|\d *{delimiter}")):
                    if re.search(swallowed, column[at].as_py()):
                        raise InputError(
                            f"row {batch.rows[at]} of {self.name} opens a quotation in column "
                            f"{name!r} that runs over the rows below it; close or remove it"
                        )
        if not blank.any():
            return batch
        return Batch(batch.rows[~blank], [column.filter(~blank) for column in batch.columns])


class ParquetReader:
    """Rows are numbered from 0, through all the files."""

    delimiter: str | None = None

    def __init__(self, name: str, locations: Sequence[Location]) -> None:
        self.name, self._locations, self.remarks = name, locations, list[str]()
        with parquet_reader(locations[0]) as file:
            self._stored = file.schema_arrow.names
        self.names = _named(self._stored)

    def batches(self) -> Iterator[Batch]:
        first, size = 0, max(_BATCH_BYTES // len(self.names), _BYTES_PER_COLUMN) // 8
        for location in self._locations:
            with parquet_reader(location) as file:
                if (names := file.schema_arrow.names) != self._stored:
                    raise InputError(
                        f"{location.name} has the columns {names}, unlike {self._locations[0].name}"
                    )
                for cells in file.iter_batches(size, use_threads=False):
                    rows = np.arange(first, first := first + len(cells))
                    yield Batch(rows, list(map(_simplified, cells.columns)))


def _simplified(cells: pa.Array) -> pa.Array:
    kind = cells.type
    if pa.types.is_integer(kind):
        return cells
    if pa.types.is_floating(kind):
        return cells.cast(pa.float64())
    try:
        return pc.cast(cells, pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return pa.repeat(f"<{kind}>", len(cells))


def open_reader(paths: Sequence[str], header_row: int | None) -> Reader:
    """One text file, or any number of Parquet files."""
    locations = [location for path in paths for location in find(path, format_of)]
    first = locations[0]
    if first.head(4) == b"PAR1":
        return ParquetReader(public(paths[0]), locations)
    if format_of(first.name):
        raise InputError(f"{first.name} is not a table of named columns: CSV, TSV or Parquet")
    if len(locations) > 1 or first.system is not None:
        raise InputError(f"a CSV or TSV table is one local file, unlike {public(' '.join(paths))}")
    return TextReader(first.name, header_row)
