"""Find a text table's delimiter and header from its first rows."""

import csv
import io
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flashkm.errors import InputError
from flashkm.tables.numbers import PATTERNS, matches, tidy

DELIMITERS = ",;\t|"
_HEAD_ROWS = 100
_HEAD_CELLS = 20_000  # a wide table shows its layout in fewer rows


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # empty for a column that has none
    header_row: int  # from 1, as a spreadsheet counts; 0 if there is no header
    header_lines: int  # of text, up to the header's end


class _Record(NamedTuple):
    row: int
    lines: int  # of text, up to its end
    cells: list[str]
    is_number: np.ndarray
    is_text: np.ndarray

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Split(NamedTuple):
    """The first rows that are not blank, as one delimiter cuts them."""

    delimiter: str
    records: list[_Record]
    width: int  # of most rows that hold a number

    @property
    def merit(self) -> tuple[int, bool, int]:
        """The right delimiter frees the most digits as numbers. "1,5" alone goes by the header."""
        numbers = (itertools.compress(r.cells, r.is_number) for r in self.records)
        digits = sum(map(str.isdigit, "".join(itertools.chain(*numbers))))
        worded = {len(r.cells) for r in self.records if not r.is_number.any()}
        return digits, not worded or self.width in worded, self.width


def _split(lines: list[str], delimiter: str) -> _Split:
    reader, records = csv.reader(lines, delimiter=delimiter), []
    for row, cells in enumerate(reader, 1):
        if "".join(cells).strip():
            values = tidy(pa.array(cells))
            is_number = matches(values, "|".join(PATTERNS.values()))
            is_text = matches(values, "(?s).") & ~is_number
            records.append(_Record(row, reader.line_num, cells, is_number, is_text))
    widths = Counter(len(r.cells) for r in reversed(records) if r.is_number.any())
    return _Split(delimiter, records, widths.most_common(1)[0][0] if widths else 0)


def _head(path: str, skipped: int) -> list[str]:
    """Decodes the rest too: Arrow prints a traceback for a ragged row that it cannot decode."""
    lines: list[str] = []
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="") as file:
        cells = 0
        for line in file:
            if not lines and "\0" in line:  # as in UTF-16
                raise UnicodeError
            lines.append(line)
            cells += sum(map(line.count, DELIMITERS))
            if len(lines) > skipped + (_HEAD_ROWS // 10 if cells > _HEAD_CELLS else _HEAD_ROWS):
                break
        while file.read(2**16):
            pass
    return lines


def find_layout(path: str, header_row: int | None) -> Layout:
    """`header_row` is the user's word on where the header is."""
    try:
        lines = _head(path, header_row or 0)
    except UnicodeError:
        raise InputError(
            f'{path} is not UTF-8 text; save it as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    split = max((_split(lines, each) for each in DELIMITERS), key=lambda split: split.merit)
    if not split.width:
        raise InputError(
            f"{path} starts with no rows of numbers between commas, semicolons, tabs or bars"
        )
    if header_row is None:
        header = _find_header(path, split)
    else:
        header = next((r for r in split.records if r.row == header_row), None)
        if header_row and not header:
            raise InputError(f"row {header_row} of {path} is blank or missing, so not the header")
    if not header:
        return Layout(split.delimiter, [""] * split.width, 0, 0)

    names, body = header.cells, [r for r in split.records if r.row > header.row]
    if not "".join(names[split.width :]).strip() and not any(
        "".join(r.cells[len(names) :]).strip() for r in body
    ):  # a delimiter at the end of the header alone, or of the other rows alone
        names = [*names, *[""] * split.width][: split.width]
    return Layout(split.delimiter, names, header.row, header.lines)


def _find_header(path: str, split: _Split) -> _Record | None:
    """The fullest row above the first one that has numbers where most rows have them."""
    full = [r for r in split.records if len(r.cells) == split.width]
    numeric = np.sum([r.is_number.astype(int) - r.is_text for r in full[1:] or full], axis=0) > 0
    first = next(
        (
            r
            for r in full
            if 2 * r.is_number[numeric].sum() > numeric.sum() and not r.is_text[numeric].any()
        ),
        full[-1],
    )
    above = [r for r in split.records if r.row < first.row]
    rows = {r.row for r in split.records}

    def claim(record: _Record) -> tuple[int, bool, bool]:
        """Of equally full rows, a title is the one that is a remark or has a blank row below."""
        is_remark = record.cells[0].startswith("# ")
        return min(record.filled, split.width), not is_remark, record.row + 1 in rows

    header = max(above, key=claim, default=None)
    if header and 2 * header.filled >= split.width:
        if not any("." in cell for cell in itertools.compress(header.cells, header.is_number)):
            return header
        first = header  # names are seldom fractions: it may be values, with a slip among them

    cells = [cell.strip() for cell in itertools.compress(first.cells, first.is_number)]
    if not above and len(cells) > 2 and cells == [str(number) for number in range(len(cells))]:
        return first  # as pandas names the columns of an array
    counts_up = all(map(str.isdecimal, cells)) and sorted(set(cells), key=int) == cells
    if above or counts_up or first.is_text.any():
        raise InputError(
            f"cannot tell whether row {first.row} of {path} holds values or the columns' names; "
            "give the header's row with --header-row, or 0 if there is none"
        )
    return None
