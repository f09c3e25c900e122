"""How a table is to be read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flashkm.errors import InputError
from flashkm.settings import check_choice, check_integer

MISSING = ("drop", "mean")
DECIMAL_MARKS = (".", ",")


@dataclass(frozen=True, eq=False)
class TableOptions:
    columns: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    missing: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    means: np.ndarray | None = None  # for missing values, in place of the table's own

    def __post_init__(self) -> None:
        if isinstance(self.columns, str) or isinstance(self.exclude, str):
            raise InputError("columns and exclude are lists of names, not a single text")
        if self.missing is not None:
            check_choice("missing", self.missing, MISSING)
        if self.decimal is not None:
            check_choice("decimal", self.decimal, DECIMAL_MARKS)
        if self.header_row is not None:
            check_integer("header_row", self.header_row, 0)

    def like(self, described: dict[str, Any]) -> "TableOptions":
        """With the columns and means of the table, if it was one, that `describe` was called on.

        Columns that are given here stand for its columns, in order.
        """
        if "table" not in described:
            return self
        try:
            columns = [str(name) for name in described["table"]["columns"]]
            means = np.array(described["table"]["means"], float).reshape(len(columns))
        except (KeyError, TypeError, ValueError):
            raise InputError("the model's record of its table is damaged") from None
        return dataclasses.replace(self, columns=self.columns or columns, means=means)
