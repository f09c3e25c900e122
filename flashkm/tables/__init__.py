"""Tables of named columns: CSV, TSV and Parquet. Arrow is imported when one is opened."""

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flashkm.errors import InputError
from flashkm.settings import check_choice
from flashkm.sources import Source
from flashkm.tables.options import TableOptions
from flashkm.tables.scaling import SCALES, Scaled, Scaling

if TYPE_CHECKING:
    from flashkm.tables.table import Table

__all__ = ["Scaled", "Scaling", "TableOptions", "open_table", "read_table", "table_of"]


def read_table(paths: Sequence[str], options: TableOptions) -> "Table":
    from flashkm.tables.readers import open_reader
    from flashkm.tables.table import Table

    return Table(open_reader(paths, options.header_row), options)


def table_of(source: Source) -> "Table | None":
    """The table that the rows come from, if they come from one."""
    source = source.original if isinstance(source, Scaled) else source
    return source if hasattr(source, "left_out") else None  # type: ignore[return-value]


def open_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    exclude: Sequence[str] = (),
    scale: str = "standard",
    missing: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    like: Scaled | None = None,
) -> Scaled:
    """The numeric columns of a CSV, TSV or Parquet table, scaled, for `fit` and `predict`.

    The result's `scaling.undo(centroids)` gives the original units. Its `original` has the
    `columns` used, those `left_out`, and the `positions` of its rows among the table's.

    Parameters
    ----------
    columns, exclude : names; by default, every numeric column that is not an identifier is used
    scale : "standard", "minmax" or "none"
    missing : "drop" or "mean"; by default a missing value is an error
    decimal : "." or ",", for a table in which a number such as 1,234 could be read both ways
    header_row : the header's row, from 1, or 0 for none, if that cannot be told
    like : an opened table whose columns, scaling and means are used, as `predict` needs
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"open_table takes a path, not {type(path).__name__}; fit takes arrays and data frames"
        )
    if not isinstance(like, Scaled | None):
        raise InputError(f"like must be a table from open_table, not {type(like).__name__}")
    check_choice("scale", scale, SCALES)
    options = TableOptions(columns, exclude, missing, decimal, header_row)
    table = read_table([os.fspath(path)], options.like(like.describe()) if like else options)
    if table.set_aside:
        left_out = ", ".join(f"{name} ({reason})" for name, reason in table.set_aside)
        message = f"{table.name}: left out {left_out}; name such columns in exclude or in columns"
        warnings.warn(message, stacklevel=2)
    return Scaled(table, like.scaling if like else Scaling.fit(table, scale))
