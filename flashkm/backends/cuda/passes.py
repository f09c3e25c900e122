"""The launches of one assignment, and of sorting rows into tiles. None of them waits for the host.

An assignment is a funnel. Bounds choose a rectangle; the main engine screens it; rows that it
cannot decide are queued for the next, wider one; `commit` turns the choices into labels and sums.
The queues' lengths stay on the device, so every stage is launched, and returns if it has no rows.
"""

from typing import NamedTuple, cast

import numpy as np

from flashkm.backends.contract import Groups, PointBounds, Sums, TileBounds
from flashkm.backends.cuda import catalog
from flashkm.backends.cuda.context import Argument, Context, Scratch, allocated
from flashkm.backends.cuda.operands import Chunk, Table
from flashkm.backends.cuda.seam import Buffer

TILE = 128  # rows of a rectangle's block, and its threads
STATIC_SHARED_BYTES = 17 * 1024  # at most, in a rectangle
TENSOR_STAGE_BYTES = 65536  # sizeof(Tensor::Stage)
_PORTABLE_STAGE_BYTES = 29696  # sizeof(Portable::Stage)
_PANEL = 64  # the narrowest
_EXACT_SIDE = 32
_PARTIAL_BYTES = 20 * TILE  # a Nearest for each of a block's rows; the exact kernel needs less
_STAGES = 3  # tensor, portable, exact
_SCHEDULE_GRADES = 32  # GRADES in margins.cuh
_MAX_LOCAL_DIGITS = 4096
_SORTED_ROWS = 4  # for each cluster, from which sorting a first pass saves most of its atomics
_SORTED_RUN = 64  # RUN in `add_sorted`
_MAX_GRADES, _MAX_BINS, _BIN_ROWS = 256, 2**18, 16


class _Queue(NamedTuple):
    """Row ids and their number. With no ids, the rows in order; with no length, all of them."""

    rows: Buffer | None
    length: Buffer | None


def scratch_bytes(context: Context, rows: int, clusters: int) -> int:
    """The most that `assign` and `form_tiles` keep, for chunks of up to this many rows."""
    grid = _grid(context, rows, clusters, _EXACT_SIDE, _EXACT_SIDE)
    each = 8 * max(rows, clusters)
    return allocated(each, each, 4 * _STAGES * _counters(grid), _PARTIAL_BYTES * grid)


def formats(sums: Sums | None, encode: bool) -> list[Argument]:
    """FORMATS_PARAMETERS."""
    if sums is None:
        return [0, np.float64(0), np.float64(0)] * 2
    sign, arguments = 1 if encode else -1, list[Argument]()
    for form in (sums.values, sums.mass):
        powers = (sign * form.bits, -sign * form.exponent)
        arguments += [form.limbs, *(np.float64(2.0**power) for power in powers)]
    return arguments


def assign(
    context: Context,
    scratch: Scratch,
    chunk: Chunk,
    table: Table,
    labels: Buffer,
    tally: Buffer,
    *,
    tensor: bool,
    fresh: bool,
    bounds: PointBounds | TileBounds | None,
    sums: Sums | None,
    groups: Groups | None,
) -> None:
    n, k = chunk.rows, table.clusters
    # Compacted rows mix groups in a tile, which at a high d costs more than the bounds save.
    ages = isinstance(bounds, PointBounds) and not fresh and not (tensor and groups)
    aging = cast(PointBounds, bounds) if ages else None
    chunk.begin_pass(table, tensor, None if fresh else labels, aging)
    operands = table.operands(chunk, tensor)
    batch = _batch(groups)
    exact_grid = _grid(context, n, k, _EXACT_SIDE, _EXACT_SIDE)  # no stage has a larger one
    choices = scratch.get("choices", (n, 2), np.int32)
    length, each = max(n, _SCHEDULE_GRADES), _counters(exact_grid)
    lists = scratch.get("lists", (2 * length,), np.int32)
    partial = scratch.get("partial", (exact_grid * _PARTIAL_BYTES,), np.uint8)
    counters = scratch.get("counters", (_STAGES * each,), np.int32)
    context.clear(counters)

    def stage(index: int) -> tuple[_Queue, Buffer, Buffer]:
        """A stage's queue, ticket and arrivals. It reads one list while it writes the other."""
        mine, first = counters[index * each : (index + 1) * each], index % 2 * length
        return _Queue(lists[first : first + length], mine[:1]), mine[1:2], mine[2:]

    def rectangle(index: int, queue: _Queue, tiles: tuple[Argument, ...], main: bool) -> None:
        """`tiles` is empty, or the kernel's arguments from `own` to `sizes`."""
        upper, lower = bounds if isinstance(bounds, PointBounds) else (None, None)
        size = cast(TileBounds, bounds).size if tiles else TILE
        context.launch(
            catalog.rectangle(tensor=index == 0, tiles=bool(tiles)),
            _grid(context, n, 1 if tiles else k, size, _PANEL),
            *(*operands, *batch, *queue, size, *(tiles or [None] * 6), upper, lower, choices),
            *(*stage(index + 1)[0], *stage(index)[1:], partial, tally if main else None),
            threads=TILE,
            shared_bytes=_stage_bytes(tensor=index == 0),
        )

    first, queue, tiles = 0 if tensor else 1, _Queue(None, None), tuple[Argument, ...]()
    if isinstance(bounds, TileBounds):
        # Tiles have no queue and are never split, so the stage's list and arrivals are free.
        (lines, _), _, sizes = stage(first)
        queue, moved = _Queue(bounds.order, None), (table.drifts, labels)
        tiles = bounds.own, bounds.margins, *moved, lines, sizes
        context.launch(
            "weigh_tiles",
            context.blocks(32 * -(-n // bounds.size)),
            *(n, k, *moved, bounds.size, bounds.order, bounds.margins, lines, sizes),
        )
    elif aging:
        queue = stage(first)[0]
        grid = context.blocks(n)
        context.launch("age_points", grid, *operands, table.drifts, labels, *aging, choices, *queue)
    rectangle(first, queue, tiles, main=True)
    if tensor:
        chunk.fetch("fetch_listed", *stage(1)[0])
        rectangle(1, stage(1)[0], (), main=False)
    queue, _, arrivals = stage(2)
    context.launch(
        "nearest_exact",
        exact_grid,
        *(*chunk.arguments(), *batch, table.centroids, k, *queue),
        *(choices, arrivals, partial, tally),
    )

    chunk.fetch("fetch_changed", choices, labels)
    if sums and fresh and not _local_digits(sums) and n >= _SORTED_ROWS * k:
        commit(context, chunk, table.centroids, choices, labels, tally, None, fresh=True)
        add_sorted(context, chunk, labels, sums, lists[:n], choices.reshape((2 * n,))[:k])
    else:
        commit(context, chunk, table.centroids, choices, labels, tally, sums, fresh=fresh)
    chunk.end_pass()


def commit(
    context: Context,
    chunk: Chunk,
    centroids: Buffer | None,
    choices: Buffer,
    labels: Buffer,
    tally: Buffer | None,
    sums: Sums | None,
    *,
    fresh: bool,
) -> None:
    """The centroids are read only for rows with two choices."""
    digits, local = (sums.digits, _local_digits(sums)) if sums else (None, 0)
    context.launch(
        "commit",
        context.blocks(chunk.rows),
        *(*chunk.arguments(), chunk.weights, centroids, choices, fresh, labels, tally),
        *(digits, *formats(sums, encode=True), local),
        shared_bytes=8 * local,
    )


def _local_digits(sums: Sums) -> int:
    """How many a block adds up in shared memory: all or none."""
    count = sums.digits.nbytes // 8
    return count if count <= _MAX_LOCAL_DIGITS else 0


def add_sorted(
    context: Context, chunk: Chunk, labels: Buffer, sums: Sums, order: Buffer, bins: Buffer
) -> None:
    """`order` and `bins` are scratch: an int32 for each row, and for each cluster."""
    context.clear(bins)
    _sort(context, labels, None, None, 1, bins, order)
    context.launch(
        "add_sorted",
        context.blocks(-(-chunk.rows // _SORTED_RUN) * (chunk.dim + 1)),
        *(*chunk.arguments(), chunk.weights, labels, order, sums.digits),
        *formats(sums, encode=True),
    )


def search(
    context: Context,
    name: str,
    chunk: Chunk,
    table: Table,
    rows: int,
    *arguments: Argument,
    tensor: bool,
) -> None:
    """A kernel of closer.cu, over this many rows. `arguments` follow the centroids."""
    context.launch(
        catalog.search(name, tensor),
        _grid(context, rows, 1, TILE, 1),
        *(*table.operands(chunk, tensor), table.centroids, *arguments),
        threads=TILE,
        shared_bytes=_stage_bytes(tensor),
    )


def form_tiles(context: Context, scratch: Scratch, labels: Buffer, bounds: TileBounds) -> None:
    n, k = labels.shape[0], bounds.margins.shape[1]
    grades, grid = _grades(n, k), context.blocks(n)
    ranges = scratch.get("choices", (k, 2), np.uint32)  # no assignment is using these two
    bins = scratch.get("lists", (k * grades,), np.int32)
    for buffer in (ranges, bins, bounds.margins):
        context.clear(buffer)
    context.launch("find_ranges", grid, n, labels, bounds.own, ranges)
    _sort(context, labels, bounds.own, ranges, grades, bins, bounds.order)


def _sort(
    context: Context,
    labels: Buffer,
    own: Buffer | None,
    ranges: Buffer | None,
    grades: int,
    bins: Buffer,
    order: Buffer,
) -> None:
    """`bins` is zero."""
    n = labels.shape[0]
    context.launch("fill_bins", context.blocks(n), n, labels, own, ranges, grades, bins, None)
    context.launch("scan_bins", 1, bins.shape[0], bins)
    context.launch("fill_bins", context.blocks(n), n, labels, own, ranges, grades, bins, order)


def _batch(groups: Groups | None) -> tuple[Argument, ...]:
    """GROUPS_PARAMETERS."""
    if groups is None:
        return None, None, 0, np.int64(0)
    return groups.rows, groups.centroids, groups.rows.shape[0] - 1, np.int64(groups.offset)


def _grid(context: Context, rows: int, clusters: int, tile: int, panel: int) -> int:
    """Two blocks a multiprocessor, or fewer if the work cannot be split that far."""
    pieces = -(-rows // tile) * -(-clusters // panel)
    return min(pieces, 2 * context.device.properties.multiprocessors)


def _stage_bytes(tensor: bool) -> int:
    return TENSOR_STAGE_BYTES if tensor else _PORTABLE_STAGE_BYTES


def _counters(grid: int) -> int:
    """A stage's: its queue's length, its ticket, and its arrivals or its schedule's sizes."""
    return 2 + max(grid, _SCHEDULE_GRADES)


def _grades(rows: int, clusters: int) -> int:
    return max(1, min(_MAX_GRADES, min(rows // _BIN_ROWS, _MAX_BINS) // clusters))
