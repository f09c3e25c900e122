"""What a backend computes. Two backends given the same arguments return the same bytes, except
in bounds and counts of work, which change the speed and never the answer.

**A row's value** is its stored numbers as float64. Under cosine each is then divided by the
root of the row's distance to the origin, unless that is zero.

**The distance** between two float64 vectors is squared, and has one order of summation, with no
fused multiply-add: lane `l` of 8 adds `(a[f] - b[f])**2` for `f = l, l + 8, ...` in turn, and
the result is `((l0 + l1) + (l2 + l3)) + ((l4 + l5) + (l6 + l7))`.

**A row's label** is the centroid at the least distance, the lowest index on a tie.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from flashkm.backends.fixed import FixedPoint

# Policy code holds these three and hands them back. It may read an Array's shape and dtype.
Array: TypeAlias = Any  # a C-contiguous array in the backend's memory
Chunk: TypeAlias = Any  # fewer than 2**31 rows in their stored dtype, with weights and metric
Table: TypeAlias = Any  # centroids made ready for `assign`


@dataclass(frozen=True, eq=False)
class Frame:
    """Where the data lies, so that a low-precision screen can centre and scale it.

    Every centroid lies within `radius` (positive) of `pivot`. A row outside it is only slower.
    Bounds are in units that the backend derives from the frame, and last as long as it does.
    """

    pivot: np.ndarray  # (d,) float64, on the host
    radius: float


class PointBounds(NamedTuple):
    """Hamerly's bounds, on unsquared distances. Rows whose bounds hold are not evaluated."""

    upper: Array  # (n,) float32, at least the distance to the row's centroid
    lower: Array  # (n,) float32, at most the distance to any other


class TileBounds(NamedTuple):
    """Elkan's bounds, shared by the rows of a tile.

    Tile `t` is the rows `order[t * size : (t + 1) * size]`. For each of them,
    `margins[t, j] <= (unsquared distance to centroid j) - own[row]`. A margin is the top 16 bits
    of a positive float32, or 0 for "unknown". When the centroids move, `own` is measured again as
    an upper bound on the distance to the row's nearest centroid, and a margin loses its centroid's
    drift and the most that any `own` in the tile grew. The tile is then evaluated against its
    rows' current centroids and those whose margin is unknown or no longer positive.
    """

    size: int  # a multiple of `Backend.tile_rows`, at most `MAX_TILE_ROWS`
    order: Array  # (n,) int32
    own: Array  # (n,) float32
    margins: Array  # (ceil(n / size), K) uint16


MAX_TILE_ROWS = 4096


class Groups(NamedTuple):
    """A batch of independent problems, laid end to end.

    The rows from `rows[g]` to `rows[g + 1]` see only the centroids from `centroids[g]` to
    `centroids[g + 1]`, of which there is at least one. Labels still index all centroids.
    """

    rows: Array  # (problems + 1,) int64, not decreasing
    centroids: Array  # (problems + 1,) int64
    offset: int  # the number, in `rows`, of the chunk's first row


class Sums(NamedTuple):
    """Each cluster's sum of `weight * value` and of `weight`; the product is rounded once."""

    digits: Array  # (K, values.limbs * d + mass.limbs) int64: limb by limb, then the mass
    values: FixedPoint
    mass: FixedPoint


class Tally(IntEnum):
    """The positions of the int64 counters that `assign` adds to."""

    MOVED = 0  # rows whose label changed; every row of a fresh pass
    COMPUTED = 1  # (row, centroid) pairs screened, padding aside
    RECHECKED = 2  # rows that the screen left undecided
    INVALID = 3  # rows with no finite distance (NaN, infinity); they get some label in range


class Summary(IntEnum):
    """The columns that `update` returns. All are zero for a cluster with no mass."""

    MASS = 0
    SHIFT = 1  # distance from the old centroid to the new
    TO_OLD = 2  # distance from the float64 mean to the old centroid
    TO_PIVOT = 3  # distance from the float64 mean to the frame's pivot


class Backend(Protocol):
    """Calls take effect in the order made. Only those that return host values wait.

    Centroids are always a (K, d) float64 Array, which holds float32 values unless the data is
    float64. Labels are an (n,) int32 Array.
    """

    name: str  # as `device=` spells it: "cpu", "cuda:0"
    tile_rows: int  # the smallest tile that runs at full speed

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def clear(self, array: Array) -> None:
        """Set every byte to zero."""

    def upload(self, array: np.ndarray) -> Array:
        """A copy in the backend's memory."""

    def download(self, array: Array) -> np.ndarray:
        """A copy on the host."""

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        """Copy a small array without waiting. The result waits, if it still has to."""

    def load(self, rows: np.ndarray, weights: np.ndarray | None, cosine: bool) -> Chunk:
        """A chunk of C-contiguous host rows (at least one) and float64 weights, both left as they
        are. The dtype is float64, float32, float16, bfloat16, uint8 or int8."""

    def magnitudes(self, chunk: Chunk) -> tuple[float, float]:
        """The largest and the smallest non-zero magnitude among the stored numbers.

        (0, inf) if all are zero. The largest is not finite if some number is not.
        """

    def prepare(self, centroids: Array, frame: Frame, previous: Table | None = None) -> Table:
        """Copy the centroids for `assign`, with how far each has drifted since `previous`.

        `previous` has the same shape and frame. Its memory may be reused, so it is spent.
        """

    def assign(
        self,
        chunk: Chunk,
        table: Table,
        labels: Array,
        tally: Array,
        *,
        fresh: bool,
        bounds: PointBounds | TileBounds | None = None,
        sums: Sums | None = None,
        groups: Groups | None = None,
    ) -> None:
        """Set every row's label, and bring `bounds` and `sums` up to date.

        If `fresh`, labels and point bounds hold nothing yet and no row is in the sums; tile
        bounds are never fresh. Otherwise all three are as the table's `previous` left them.
        `groups` does not go with tile bounds.
        """

    def neighbours(self, chunk: Chunk, table: Table, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's `count` nearest centroids in order, the lowest index first on a tie.

        Returns (n, count) int32 labels and float64 distances, on the host. A row with no finite
        distance gets infinities.
        """

    def form_tiles(self, labels: Array, bounds: TileBounds) -> None:
        """Order the rows by label, then as suits `own`, and set every margin to unknown.

        `own` holds the `upper` of point bounds, or the `own` of earlier tiles.
        """

    def distances(self, chunk: Chunk, centroids: Array, labels: Array | None) -> np.ndarray:
        """(n,) float64 on the host: each row's distance to its centroid, or to centroid 0."""

    def all_distances(self, chunk: Chunk, centroids: Array, out: np.ndarray) -> None:
        """Fill the host's (n, K) `out` with the float64 root of every distance, rounded to its
        dtype (float32 or float64)."""

    def squared_lengths(self, centroids: Array) -> np.ndarray:
        """(K,) float64 on the host: each centroid's distance to the origin."""

    def column_totals(self, digits: Array) -> Array:
        """The sum of an int64 matrix's rows."""

    def transfer(
        self, values: np.ndarray, weights: np.ndarray | None, moves: np.ndarray, sums: Sums
    ) -> None:
        """Take the host's float64 `values[i]` out of cluster `moves[i, 0]`, into `moves[i, 1]`."""

    def update(
        self,
        sums: Sums,
        old: Array,
        new: Array,
        frame: Frame,
        *,
        single: bool,
        cosine: bool,
        held: np.ndarray | None = None,
    ) -> np.ndarray:
        """Write the next centroids to `new`, and return the host's (K, 4) float64 `Summary`.

        A mean is the decoded sum divided by the decoded mass. Under `cosine` it is normalised as
        a row is. If `single`, it is then rounded to float32. A cluster with no mass, or under
        `cosine` with a mean at distance zero from the origin, keeps its centroid. So does one that
        is marked in the host's boolean `held`.
        """
