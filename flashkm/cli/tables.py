"""What the commands do for a table, and for scaled data: its options and its extra results."""

import argparse
import csv
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from flashkm.cli.options import source_from
from flashkm.errors import InputError
from flashkm.model import Model
from flashkm.sources import Source
from flashkm.sources.formats import is_text_table
from flashkm.sources.locations import public
from flashkm.sources.parquet import NoVectorsError
from flashkm.store import Budget, Rows
from flashkm.tables import Scaled, Scaling, TableOptions, export, read_table, table_of
from flashkm.tables.options import DECIMAL_MARKS, MISSING
from flashkm.tables.scaling import SCALES

LABELS, CENTROIDS, UNSCALED = "labels.csv", "centroids.csv", "centroids_unscaled.npy"


def _names(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True))


def add_table(parser: argparse.ArgumentParser, *, new: bool) -> None:
    """`new` is for commands that choose the columns and the scaling, and have no model's."""
    add = parser.add_argument_group(
        "for tables (CSV, TSV, or Parquet with plain columns)"
    ).add_argument
    default = "every numeric one but identifiers" if new else "the model's"
    add("--columns", type=_names, metavar="A,B", help=f"the columns to use (default: {default})")
    add("--exclude", type=_names, default=(), metavar="A,B", help="columns to leave out")
    if new:
        add("--scale", choices=SCALES, help="default: standard for tables, none for vectors")
    add("--missing", choices=MISSING, help="drop such rows, or fill in means (default: an error)")
    add("--decimal", choices=DECIMAL_MARKS, metavar="MARK", help=". or , if the table is unclear")
    add("--header-row", type=int, metavar="N", help="from 1, or 0 for none, if it is unclear")


def _open(options: argparse.Namespace, described: dict[str, Any]) -> Source:
    fields = [field.name for field in dataclasses.fields(TableOptions)]
    given: dict[str, Any] = {
        name: value for name in fields if (value := getattr(options, name, ())) not in (None, ())
    }
    first = public(options.data[0])
    is_named, is_text = options.column or options.dtype or options.dim, is_text_table(first)
    if is_named and is_text:
        raise InputError(
            f"{first} is a table, and --column, --dtype and --dim are for files of vectors; "
            "choose its columns with --columns"
        )
    if is_named or not (options.columns or is_text):
        try:
            source = source_from(options)
        except NoVectorsError as error:
            if is_named:
                raise InputError(f"{error}. Choose plain columns with --columns") from None
        else:
            if given:
                option = next(iter(given)).replace("_", "-")
                raise InputError(f"--{option} is for tables, but {source.name} holds vectors")
            return source
    table = read_table(options.data, TableOptions(**given).like(described))
    print("\n".join(table.summary()), flush=True)
    return table


def data_from(options: argparse.Namespace) -> Source:
    """DATA, whether vectors or a table, with a new scaling."""
    source = _open(options, {})
    scale = options.scale or ("standard" if table_of(source) else "none")
    if options.scale or table_of(source):
        print(f"Scaling: {scale}", flush=True)
    return source if scale == "none" else Scaled(source, Scaling.fit(source, scale))


def data_for(options: argparse.Namespace, model: Model) -> Rows:
    """DATA with the model's columns, scaling and metric."""
    return model.rows(_open(options, model.record["data"]))


def of_kept_rows(values: np.ndarray | None, source: Source) -> np.ndarray | None:
    """An array with an entry for each row of a table, less the rows that were dropped."""
    table = table_of(source)
    if values is None or not table or table.rows == table.table_rows:
        return values
    if values.shape != (table.table_rows,):
        raise InputError(
            f"{table.name} has {table.table_rows:,} rows, but the weights {values.shape}"
        )
    return values[table.positions]


def fit_results(folder: Path, source: Source) -> list[str]:
    """The extra files of a fit to this data. Refuses a folder where others would go stale."""
    written = [LABELS, CENTROIDS] if table_of(source) else [UNSCALED] * isinstance(source, Scaled)
    for name in (LABELS, CENTROIDS, UNSCALED):
        if name not in written and (folder / name).exists() and (folder / "labels.npy").exists():
            raise InputError(
                f"{folder / name} would not match the results; remove it or choose another folder"
            )
    return written


def assign_results(source: Source, lists_rows: bool) -> list[str]:
    """The extra files of `assign`. `lists_rows` is whether others number the rows."""
    table = table_of(source)
    if table and lists_rows and table.rows < table.table_rows:
        raise InputError(
            f"--members and --parquet need every row of {table.name}, but some were dropped; "
            f"use --missing mean, or read {LABELS}"
        )
    return [LABELS] if table else []


def save_centroids(
    stage: Path, rows: Rows, centroids: np.ndarray, labels: np.ndarray, budget: Budget
) -> None:
    """In the original units. A cosine centroid has no length, so its rows' mean stands for it."""
    source, table = rows.source, table_of(rows.source)
    if not (table or isinstance(source, Scaled)):
        return
    if rows.cosine:
        from flashkm.analysis.profiles import profile

        centroids = profile(Rows(source), centroids.astype(np.float64), labels, budget).means
    if isinstance(source, Scaled):
        centroids = source.scaling.undo(centroids)
    if table:
        export.write_centroids(stage / CENTROIDS, table.columns, centroids)
    else:
        np.save(stage / UNSCALED, centroids)


def save_labels(stage: Path, source: Source) -> None:
    """Make `stage`'s results line up with a table's rows, and list them beside its ids."""
    if table := table_of(source):
        for name, fill in (("labels.npy", -1), ("distances.npy", np.nan)):
            if (stage / name).exists():
                export.restore_dropped(stage / name, table, fill)
        labels = np.load(stage / "labels.npy", mmap_mode="r")
        export.write_labels(stage / LABELS, table, labels.reshape(len(labels), -1)[:, 0])
