"""What the screens share: the centroids' table, a thread's panels, and the error bound.

A screen scores a panel of 32 rows against some centroids: `narrow` in int16, `single` in float32
and `wide` in float64. The first two measure the distance `D` between the *rounded* row and
centroid, both centred and scaled. Rounding moved each by at most `rho` times its length, and the
centroid's length is at most the row's plus `D`. So the true distance is within
`2 rho |row| + rho D` of `D`: a bound that a far centroid cannot spoil.

A *score* is `D**2` less the float32 error of forming it. Each screen states what is `known` of its
scores as three terms: the most that this took off (`arithmetic`), and the error of the root, one
part `absolute` and one `relative`. `lower` and `upper` turn a score into bounds on the true,
unsquared distance, in units of `1 / scale`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from flashkm.backends.contract import Frame
from flashkm.backends.cpu.jit import inline
from flashkm.backends.cpu.rows import padded
from flashkm.backends.cpu.simd import fma, load, minimum, sqrt, where

PANEL = 32  # rows scored together
HALF = 16  # rows in the registers at once
WIDTH = 6  # the most centroids in the registers at once
BLOCK = 32  # words of four int8 whose products are added up in int16

SHORTEST = 2.0**-40  # below this length, a vector's error no longer shrinks with it
LONGEST = 2.0**60  # a longer vector, or NaN, is rounded to zero and given the error UNBOUNDED
UNBOUNDED = 2.0**100
SLACK = 2.0**-19  # covers the float32 rounding of the bounds, and float64 that of the truth
_RADIUS = 2.0**40  # the frame's radius in screen units: float32 squares have room on both sides


class Coarse(NamedTuple):
    """Vectors in int8. For centroids, `steps` and `slack` are times -2."""

    codes: np.ndarray  # int32, four each: (K, quads + blocks), or (PANEL / HALF, quads, HALF)
    steps: np.ndarray  # float32, the size of one unit of a code
    slack: np.ndarray  # float32


class Table(NamedTuple):
    """Centroids as the screen needs them."""

    centroids: np.ndarray  # (K, d) float64, as given
    codes: np.ndarray  # (K, pairs) int32, two int16 each: the values i and pairs + i
    steps: np.ndarray  # (K,) float32, -2 times the size of one unit of a code
    squares: np.ndarray  # (K,) float32, the rounded centroid's squared length
    singles: np.ndarray  # (K, d + 1) float32: -2 times each, then its squared length; or no rows
    coarse: Coarse  # of no rows where it would not pay
    longest: np.ndarray  # (1,) float32, the largest of `squares`
    drift: np.ndarray  # (K,) float32, at least how far each moved
    pivot: np.ndarray  # (d padded,) float64, times `scale`
    single_pivot: np.ndarray  # the same in float32, or empty if that would change it or `scale`
    scale: float  # a power of two
    floor: float  # the error that does not shrink with a vector's length


class Panels(NamedTuple):
    """One thread's rounded rows, and its scratch."""

    codes: np.ndarray  # (rows / HALF, pairs, HALF) int32
    steps: np.ndarray  # (rows,) float32
    squares: np.ndarray  # (rows,) float32
    error: np.ndarray  # (rows,) float32, the part of the bound that does not grow with D
    coarse: Coarse  # of one panel
    centred: np.ndarray  # (8, 2 * pairs + 16) float32, zero past d
    partial: np.ndarray  # (8, 8) float32, each centred row's squared length in lanes
    singles: np.ndarray  # (d padded, HALF) float32
    wide: np.ndarray  # (d, HALF) float64
    row: np.ndarray  # (d padded,) float64
    scores: np.ndarray  # (centroids + PANEL + 2 * WIDTH, PANEL) float32


def aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 128, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


def uses_singles(clusters: int, dim: int) -> bool:
    """Whether a row has so few products that rounding it to int16 would not pay."""
    return dim <= 16 or (clusters <= 12 and dim <= 256)


def uses_coarse(clusters: int, dim: int) -> bool:
    """Whether ruling centroids out in int8 can repay a second rounding. Its sums limit d."""
    return clusters >= 128 and 48 <= dim <= 2**15


def _quads(dim: int) -> int:
    return padded(dim) // 4


def _new_coarse(shape: tuple[int, ...], count: int) -> Coarse:
    return Coarse(aligned(shape, np.int32), *np.zeros((2, count), np.float32))


def new_table(clusters: int, dim: int, frame: Frame) -> Table:
    scale = 2.0 ** min(math.floor(math.log2(_RADIUS / frame.radius)), 500)
    pivot = aligned((padded(dim),), np.float64)
    single = aligned(pivot.shape, np.float32)
    pivot[:dim] = frame.pivot * scale
    with np.errstate(over="ignore"):
        single[:] = pivot
    is_single = 2.0**-100 < scale < 2.0**100 and (single == pivot).all()
    coarse, quads = clusters * uses_coarse(clusters, dim), _quads(dim)
    return Table(
        np.zeros((clusters, dim)),
        np.zeros((clusters, (dim + 1) // 2), np.int32),
        np.zeros(clusters, np.float32),
        np.zeros(clusters, np.float32),
        np.zeros((clusters * uses_singles(clusters, dim), dim + 1), np.float32),
        _new_coarse((coarse, quads + -(-quads // BLOCK)), coarse),
        np.zeros(1, np.float32),
        np.zeros(clusters, np.float32),
        pivot,
        single if is_single else single[:0],
        scale,
        floor=2 * SHORTEST + scale * 2.0**-525,  # the last: 2**20 float64 squares that underflow
    )


def new_panels(rows: int, dim: int, clusters: int) -> Panels:
    pairs = padded(dim, 16) // 2
    return Panels(
        aligned((rows // HALF, pairs, HALF), np.int32),
        np.zeros(rows, np.float32),
        np.zeros(rows, np.float32),
        np.zeros(rows, np.float32),
        _new_coarse((PANEL // HALF, _quads(dim), HALF), PANEL),
        aligned((8, 2 * pairs + 16), np.float32),
        aligned((8, 8), np.float32),
        aligned((2 * pairs, HALF), np.float32),
        np.empty((dim, HALF)),
        np.zeros(padded(dim) + 8),
        aligned((clusters + PANEL + 2 * WIDTH, PANEL), np.float32),
    )


def panel_bytes(rows: int, dim: int, clusters: int) -> int:
    scores = 4 * PANEL * (clusters + PANEL + 4 * WIDTH)
    return (2 * rows + 17 * HALF) * padded(dim, 16) + 12 * rows + scores


@inline
def lower(scores: Any, known: Any) -> Any:
    _, absolute, relative = known
    return sqrt(scores) * (np.float32(1) - relative) - absolute


@inline
def upper(scores: Any, known: Any) -> Any:
    arithmetic, absolute, relative = known
    bound = fma(sqrt(scores + arithmetic), np.float32(1) + relative, absolute)
    return where(scores < LONGEST**2, bound, UNBOUNDED)


@inline
def reach_of(panels: Panels, count: int, known: Any) -> Any:
    """At least each row's distance to its nearest centroid, from the first `count` scores."""
    best = load(panels.scores, 0, PANEL)
    for q in range(1, count):
        best = minimum(load(panels.scores, q * PANEL, PANEL), best)
    return upper(best, known)


@inline
def limit(reach: Any, known: Any) -> Any:
    """The highest score of a centroid that is truly within `reach`."""
    _, absolute, relative = known
    root = (reach + absolute) / (np.float32(1) - relative)
    return root * root
