"""The first pass over a table: what each column holds, and how its numbers are written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flashkm.errors import InputError
from flashkm.tables.numbers import DATE, PATTERNS, QUANTITY, matches, plain, tidy
from flashkm.tables.readers import Reader

HEAD_ROWS = 1000


class Cell(NamedTuple):
    row: int
    text: str

    def __str__(self) -> str:
        return f"{self.text[:40]!r} in row {self.row}"


@dataclass(eq=False)
class Column:
    name: str
    index: int
    numbers: int = 0  # cells that are numbers, or were meant as such
    words: int = 0  # the others that are not missing
    stray: Cell | None = None  # the first that cannot be read as a number
    needs: dict[str, Cell] = field(default_factory=dict)  # the first that needs each decimal mark
    either: dict[str, Cell] = field(default_factory=dict)  # such as "1,234", by the mark in it
    currencies: set[str] = field(default_factory=set)
    head: list[str | None] = field(default_factory=list)  # the first cells

    @property
    def is_numeric(self) -> bool:
        return self.numbers > 0 and self.numbers >= self.words

    def add(self, rows: np.ndarray, cells: pa.Array) -> None:
        self.head += tidy(cells[: HEAD_ROWS - len(self.head)].cast(pa.string())).to_pylist()
        values = None if self.words else plain(cells)
        if values is not None and not np.isinf(values).any():
            is_typed = not pa.types.is_string(cells.type)
            if is_typed or "." in self.needs or not pc.any(pc.match_substring(cells, ".")).as_py():
                self.numbers += int(np.count_nonzero(~np.isnan(values)))
                return
        cells = tidy(cells.cast(pa.string()))

        def first(mask: np.ndarray) -> Cell:
            return Cell(int(rows[mask.argmax()]), cells[mask.argmax()].as_py())

        fits = {mark: matches(cells, pattern) for mark, pattern in PATTERNS.items()}
        is_number, both = fits["."] | fits[","], fits["."] & fits[","]
        for mark in PATTERNS:
            if (only := fits[mark] & ~both).any():
                self.needs.setdefault(mark, first(only))
            if both.any() and (open_ := both & matches(cells, f"[{mark}]")).any():
                self.either.setdefault(mark, first(open_))
        if (priced := is_number & matches(cells, r"\p{Sc}")).any():
            signs = pc.replace_substring_regex(cells.filter(priced), r"\P{Sc}", "")
            self.currencies.update(signs.unique().to_pylist())
        strays = cells.is_valid().to_numpy(zero_copy_only=False) & ~is_number
        if strays.any():
            self.stray = self.stray or first(strays)
            is_number |= matches(cells, QUANTITY) & ~matches(cells, DATE)
        self.numbers += int(is_number.sum())
        self.words += int((strays & ~is_number).sum())


def survey(reader: Reader) -> tuple[list[Column], int]:
    """The columns, and the number of rows."""
    columns, count = [Column(name, index) for index, name in enumerate(reader.names)], 0
    for batch in reader.batches():
        count += len(batch.rows)
        for column, cells in zip(columns, batch.columns, strict=True):
            column.add(batch.rows, cells)
    if not count:
        raise InputError(f"{reader.name} has no rows of values")
    return columns, count


def decimal_mark(
    column: Column, reader: Reader, columns: Iterable[Column], given: str | None
) -> str:
    """The mark under which every cell of the column is a number. Raises if there is none, or if
    the choice matters and nothing in the table settles it."""
    where = f"column {column.name!r} of {reader.name}"
    if column.stray:
        if not reader.delimiter and re.match(r"<\w*list<", column.stray.text):
            raise InputError(f"{where} holds lists; for vectors, give --column, not --columns")
        is_at_top = reader.delimiter and column.stray.text in column.head[:3]
        hint = ". If the header is in that row, give --header-row" if is_at_top else ""
        raise InputError(
            f"{where} has {column.stray}, which is not a number; correct it, or leave the column "
            f"out with --exclude{hint}"
        )
    if len(column.currencies) > 1:
        raise InputError(f"{where} mixes the currencies {' and '.join(sorted(column.currencies))}")
    if len(column.needs) > 1:
        point, comma = column.needs["."], column.needs[","]
        raise InputError(f"{where} mixes decimal points ({point}) and decimal commas ({comma})")
    for mark, cell in column.needs.items():
        if given not in (None, mark):
            raise InputError(f"{where} has {cell}, which does not go with --decimal {given}")
        return mark
    if not column.either:
        return "."
    if given:
        return given
    marks = {mark for other in columns if not other.stray for mark in other.needs}
    if len(marks) == 1:
        return marks.pop()
    if "," not in column.either and "," not in marks and reader.delimiter in (",", None):
        return "."
    raise InputError(
        f"{where} has {min(column.either.values())}, whose mark may be for decimals or for "
        "thousands; give --decimal . or --decimal ,"
    )
