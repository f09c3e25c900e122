"""flashkm assign"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import flashkm
from flashkm import members, nearest
from flashkm.backends.contract import Backend
from flashkm.backends.cpu.threads import default_threads
from flashkm.cli import tables
from flashkm.cli.options import add_data, add_resources, protect_inputs, resources_from
from flashkm.cli.progress import row_bar
from flashkm.errors import InputError
from flashkm.model import load_model
from flashkm.outputs import new_npy, staged, write_json
from flashkm.settings import check_integer
from flashkm.sources.formats import is_text_table
from flashkm.store import Budget, Rows

FORMAT_VERSION = 1

_ALWAYS = ("labels.npy", "distances.npy", "assign.json")
_MEMBERS = ("offsets.npy", "members.npy")
_TABLE = "assignments.parquet"
_COMMAND_BYTES = 2**17  # for the options, the progress bar and the records


def define(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "OUT/labels.npy and OUT/distances.npy are in the order of DATA. "
        "The distances are squared, and between unit vectors for a cosine model."
    )
    add = parser.add_argument
    add("model", type=Path, metavar="DIR", help="a folder that `flashkm fit` wrote")
    add_data(parser)
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="where the results go")
    add("-m", "--nearest", type=int, metavar="M", help="the M nearest centroids of each row")
    add("--members", action="store_true", help="also list each cluster's rows by distance")
    add("--parquet", action="store_true", help=f"also write the results as OUT/{_TABLE}")
    add("--id-column", metavar="NAME", help="a column to copy to that table; implies --parquet")
    add("--ids", nargs="+", metavar="PATH", help="Parquet files with that column (default: DATA)")
    tables.add_table(parser, new=False)
    add_resources(parser)


def _check_output(folder: Path, names: list[str]) -> None:
    if (folder / "model.json").exists():
        raise InputError(f"{folder} holds a model, with labels of its own; choose another folder")
    for name in (*_MEMBERS, _TABLE, tables.LABELS):
        if name not in names and (folder / name).exists():
            raise InputError(
                f"{folder / name} would not match the new labels; remove it, ask for it again, "
                "or choose another folder"
            )


def _results(
    backend: Backend, rows: Rows, centroids: np.ndarray, count: int | None, budget: Budget
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Some rows at a time: the first one's id, their labels and their distances."""
    found: Iterator[tuple[int, np.ndarray, np.ndarray]]
    for offset, part in nearest.stretches(rows):
        if count is None:
            found = (each[:3] for each in nearest.measure(backend, part, centroids, budget))
        else:
            found = nearest.neighbours(backend, part, centroids, count, budget)
        for start, labels, distances in found:
            yield offset + start, labels, distances


def run(options: argparse.Namespace) -> None:
    began = time.perf_counter()
    model, resources = load_model(options.model), resources_from(options)
    clusters, count = len(model.centroids), options.nearest
    if count is not None:
        check_integer("--nearest", count, 1, clusters)
    if options.ids and options.id_column is None:
        raise InputError("--ids needs --id-column, the name of the column to copy")
    rows = tables.data_for(options, model)
    if options.id_column is not None and not options.ids and is_text_table(options.data[0]):
        raise InputError(
            f"--id-column copies from Parquet; leave it out, and {tables.LABELS} will list each "
            f"row of {rows.source.name} with its cluster, and its id if a column names the rows"
        )
    source, wants_table = rows.source, options.parquet or options.id_column is not None
    names = [*_ALWAYS, *_MEMBERS * options.members, *[_TABLE] * wants_table]
    names += tables.assign_results(source, options.members or wants_table)
    protect_inputs(options, source, names, *map(Path, options.ids or ()))
    _check_output(options.output, names)

    backend, budget = resources.backends(rows.source)[0], resources.budget()
    budget.take(_COMMAND_BYTES + model.centroids.nbytes + 8 * model.centroids.size, "the centroids")
    if options.members:
        budget.require(members.least_bytes(clusters), "sorting the members")
    if wants_table:
        from flashkm import assignments

        ids, group_bytes = None, assignments.group_bytes(budget)
        if options.id_column is not None:
            ids = assignments.IdColumn(options.ids or options.data, options.id_column, source.rows)

    with staged(options.output) as stage:
        shape = (source.rows,) if count is None else (source.rows, count)
        labels = new_npy(stage / "labels.npy", shape, np.int32)
        distances = new_npy(stage / "distances.npy", shape, np.float64)
        if options.members:
            offsets = new_npy(stage / "offsets.npy", (clusters + 1,), np.int64)
            order = new_npy(stage / "members.npy", (source.rows,), np.int64)

        centroids = model.centroids.astype(np.float64)
        with row_bar("assigning", source.rows, options.quiet) as bar:
            for start, *found in _results(backend, rows, centroids, count, budget):
                span = slice(start, start + len(found[0]))
                labels[span], distances[span] = found
                bar.update(len(found[0]))
        del found

        if options.members:
            own = labels.reshape(source.rows, -1)[:, 0], distances.reshape(source.rows, -1)[:, 0]
            members.sort_members(*own, offsets, order, budget, options.threads or default_threads())
        if wants_table:
            assignments.write_parquet(stage / _TABLE, labels, distances, ids, group_bytes)
        tables.save_labels(stage, source)
        record = {
            "format_version": FORMAT_VERSION,
            "flashkm_version": flashkm.__version__,
            "centroids_sha256": model.record["centroids_sha256"],
            "metric": model.metric,
            "distances": "squared",
            "data": source.describe(),
        }
        write_json(stage / "assign.json", record)

    print(
        f"{source.rows:,} rows assigned to {clusters:,} clusters on {backend.name}, "
        f"{time.perf_counter() - began:.1f} s. Saved in {options.output}, with squared distances"
    )
