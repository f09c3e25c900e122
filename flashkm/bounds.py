"""Which bounds a shard keeps, and when it forms its tiles. None of this changes a label."""

import copy
from enum import Enum, auto

import numpy as np

from flashkm.backends.contract import MAX_TILE_ROWS, Array, Backend, PointBounds, TileBounds
from flashkm.sources import Source, SparseSource

ALGORITHMS = ("auto", "lloyd", "hamerly", "elkan")
_RETILE_AFTER = 6  # passes


class _Phase(Enum):
    NONE = auto()
    POINTS = auto()
    NEW_TILES = auto()
    TILES = auto()


def tile_size(source: Source, clusters: int, step: int) -> int:
    """The smallest tile whose margins, two bytes a centroid, do not outweigh its rows."""
    size = -(-2 * clusters // max(source.row_bytes, 16))
    return min(-(-size // step), MAX_TILE_ROWS // step) * step


def _choose(source: Source, clusters: int, tile: int) -> str:
    """Tiles read the rows out of order, which pays once a row meets enough centroids.

    The two ran level at about this many, for d from 3 to 784, on real data and on noise. A GPU
    takes centroids as many at a time as a tile has rows, so it could skip none of fewer.
    """
    enough = max(52 + 3840 // (source.dim + 16), tile)
    return "elkan" if clusters >= enough and source.rows >= 8 * tile else "hamerly"


class Bounds:
    """The plan for one shard, pass by pass."""

    def __init__(self, algorithm: str, backend: Backend, source: Source, clusters: int) -> None:
        if isinstance(source, SparseSource):
            algorithm = "lloyd"  # its backend keeps no bounds
        tile = tile_size(source, clusters, backend.tile_rows)
        self.algorithm = _choose(source, clusters, tile) if algorithm == "auto" else algorithm
        self.tile = tile if self.algorithm == "elkan" else 0
        self._backend, self._clusters = backend, clusters
        self._chosen_for = source if algorithm == "auto" else None
        self._phase = _Phase.NONE
        self._passes = 0

    def layout(self, rows: int) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """A block's state, what is most worth keeping in fast memory first."""
        state: dict[str, tuple[tuple[int, ...], np.dtype]] = {"labels": ((rows,), np.dtype("i4"))}
        if self.algorithm != "lloyd":
            state["upper"] = state["lower"] = (rows,), np.dtype("f4")
        if self.tile:
            state["order"] = (rows,), np.dtype("i4")
            state["margins"] = (-(-rows // self.tile), self._clusters), np.dtype("u2")
        return state

    def narrowed(self, clusters: int) -> "Bounds":
        """A plan for no more clusters than this one's, which works in this one's state."""
        plan, source = copy.copy(self), self._chosen_for
        plan._clusters = clusters
        if source and self.tile and _choose(source, clusters, self.tile) != "elkan":
            plan.algorithm, plan.tile = "hamerly", 0
        return plan

    def restart(self) -> None:
        """Plan a fresh pass. It has no labels to form tiles from."""
        self._passes = 0
        self._phase = _Phase.NONE if self.algorithm == "lloyd" else _Phase.POINTS

    def advance(self, moved: float, computed: float) -> None:
        """Plan the next pass from the last one's shares of rows moved and distances computed."""
        self._passes += 1
        if self.tile:
            # Most rows that will leave their tile's cluster have done so by then. Another full pass
            # is repaid by the twentieth.
            is_stale = self._passes == _RETILE_AFTER and moved > 1e-3 and 0.02 < computed < 0.5
            self._phase = _Phase.NEW_TILES if self._passes == 1 or is_stale else _Phase.TILES

    def of(self, state: dict[str, Array]) -> PointBounds | TileBounds | None:
        """A block's bounds for the planned pass."""
        if self._phase is _Phase.NONE:
            return None
        if self._phase is _Phase.POINTS:
            return PointBounds(state["upper"], state["lower"])
        shape = state["margins"].shape[0], self._clusters
        margins = state["margins"].reshape((-1,))[: shape[0] * shape[1]].reshape(shape)
        tiles = TileBounds(self.tile, state["order"], state["upper"], margins)
        if self._phase is _Phase.NEW_TILES:
            self._backend.form_tiles(state["labels"], tiles)
        return tiles
