"""The backend contract on one GPU."""

import math
import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from flashkm.backends.contract import Frame, Groups, PointBounds, Summary, Sums, TileBounds
from flashkm.backends.cuda import catalog, passes, selfcheck
from flashkm.backends.cuda.context import OCTET, Scratch, allocated, carve, context_of, flat
from flashkm.backends.cuda.operands import Chunk, Space, Table
from flashkm.backends.cuda.seam import Buffer, Device
from flashkm.errors import BudgetError, DeviceError, DeviceWarning

PIECE_BYTES = 2**23
# Below these, halves leave many rows undecided and are mostly padding. Above, the bound on the
# accumulator's error is too wide to decide much.
TENSOR_DIMS = range(9, 2**14 + 1)
_TENSOR_SHARED_BYTES = passes.TENSOR_STAGE_BYTES + passes.STATIC_SHARED_BYTES


class CudaBackend:
    tile_rows = passes.TILE

    def __init__(
        self, device: Device, *, tensor_cores: bool = True, threads: int | None = None
    ) -> None:
        self.device, self.name = device, f"cuda:{device.index}"
        self.context = context_of(device)
        self.scratch = Scratch(self.context)
        self.piece_bytes = PIECE_BYTES  # the most that one transfer stages; a store may lower it
        self.claimed_bytes = 0  # by an open store, and so not for one that is opened beside it
        self.threads = threads  # that fill pinned buffers
        card = device.properties
        able = card.capability >= 80 and card.shared_bytes >= _TENSOR_SHARED_BYTES
        self._tensor_cores = tensor_cores and able
        self._space: Space | None = None

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        array = self.context.empty(shape, dtype)
        self.clear(array)
        return array

    def clear(self, array: Buffer) -> None:
        self.context.clear(array)

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.context.empty(array.shape, array.dtype)
        self.context.upload(buffer, np.ascontiguousarray(array), self.piece_bytes)
        return buffer

    def download(self, array: Buffer) -> np.ndarray:
        out = np.empty(array.shape, array.dtype)
        target, source = out.reshape(-1).view(np.uint8), flat(array)
        for span in self._pieces(len(target), 1):
            self.context.download_into(target[span], source[span])()
        return out

    def download_later(self, array: Buffer) -> Callable[[], np.ndarray]:
        out = np.empty(array.shape, array.dtype)
        wait = self.context.download_into(out, array)

        def result() -> np.ndarray:
            wait()
            return out.copy()

        return result

    def load(self, rows: np.ndarray, weights: np.ndarray | None, cosine: bool) -> Chunk:
        on_device = None if weights is None else self.upload(weights)
        return Chunk(self.context, self.upload(rows), on_device, cosine)

    def magnitudes(self, chunk: Chunk) -> tuple[float, float]:
        self.require(chunk.dim, tiles=False)
        extremes = self.scratch.get("results", (2,), np.uint64)
        self.clear(extremes)
        grid = self.context.blocks(chunk.rows * chunk.dim)
        self.context.launch("magnitudes", grid, *chunk.arguments(), extremes)
        largest, negated = map(int, self.download(extremes))
        if not largest:
            return 0.0, math.inf
        dtype = chunk.values.dtype
        bits = np.array([largest, 2**64 - negated], f"u{dtype.itemsize}")
        both = bits if dtype.kind in "iu" else bits.view(dtype)
        return float(both[0]), float(both[1])

    def prepare(self, centroids: Buffer, frame: Frame, previous: Table | None = None) -> Table:
        clusters, dim = centroids.shape
        table = previous or Table(
            self.context, self._space_of(frame), clusters, dim, self.require(dim, tiles=False)
        )
        table.set(centroids, moved=previous is not None)
        return table

    def assign(
        self,
        chunk: Chunk,
        table: Table,
        labels: Buffer,
        tally: Buffer,
        *,
        fresh: bool,
        bounds: PointBounds | TileBounds | None = None,
        sums: Sums | None = None,
        groups: Groups | None = None,
    ) -> None:
        tensor = self.require(chunk.dim, tiles=isinstance(bounds, TileBounds))
        passes.assign(
            *(self.context, self.scratch, chunk, table, labels, tally),
            tensor=tensor,
            fresh=fresh,
            bounds=bounds,
            sums=sums,
            groups=groups,
        )

    def neighbours(self, chunk: Chunk, table: Table, count: int) -> tuple[np.ndarray, np.ndarray]:
        labels, distances = np.empty((chunk.rows, count), np.int32), np.empty((chunk.rows, count))
        tensor = self._require_neighbours(table.halves is not None)
        for span in self._pieces(chunk.rows, 12 * count):
            shape = labels[span].shape
            raw = self.scratch.get("results", (12 * math.prod(shape),), np.uint8)
            far = carve(raw, shape, np.float64)
            near = carve(raw[far.nbytes :], shape, np.int32)
            arguments = chunk, table, shape[0], span.start, shape[0], int(count), near, far
            passes.search(self.context, "neighbours", *arguments, tensor=tensor)
            self.context.download_into(labels[span], near)
            self.context.download_into(distances[span], far)()
        return labels, distances

    def form_tiles(self, labels: Buffer, bounds: TileBounds) -> None:
        passes.form_tiles(self.context, self.scratch, labels, bounds)

    def distances(
        self, chunk: Chunk, centroids: Buffer | None, labels: Buffer | None
    ) -> np.ndarray:
        """With neither centroids nor labels, to the origin."""
        out = np.empty(chunk.rows)
        for span in self._pieces(chunk.rows, out.itemsize):
            piece = self.scratch.get("results", out[span].shape, out.dtype)
            self.context.launch(
                "distances",
                self.context.blocks(OCTET * piece.shape[0]),
                *(*chunk.arguments(span), centroids, None if labels is None else labels[span]),
                piece,
            )
            self.context.download_into(out[span], piece)()
        return out

    def all_distances(self, chunk: Chunk, centroids: Buffer, out: np.ndarray | Buffer) -> None:
        clusters, size = centroids.shape[0], out.dtype.itemsize

        def measure(span: slice, into: Buffer) -> None:
            self.context.launch(
                "all_distances",
                self.context.blocks(max(into.shape[0], 32) * max(clusters, 32) // 4),
                *(*chunk.arguments(span), centroids, clusters, size == 4, into),
            )

        if not isinstance(out, np.ndarray):
            return measure(slice(None), out)
        for span in self._pieces(chunk.rows, clusters * size):
            piece = self.scratch.get("results", out[span].shape, out.dtype)
            measure(span, piece)
            self.context.download_into(out[span], piece)()

    def squared_lengths(self, centroids: Buffer) -> np.ndarray:
        return self.distances(Chunk(self.context, centroids, None, False), None, None)

    def column_totals(self, digits: Buffer) -> Buffer:
        totals = self.zeros(digits.shape[1:], np.int64)
        grid = self.context.blocks(math.prod(digits.shape))
        self.context.launch("add_columns", grid, digits, *digits.shape, totals)
        return totals

    def transfer(
        self, values: np.ndarray, weights: np.ndarray | None, moves: np.ndarray, sums: Sums
    ) -> None:
        weights = np.ones(len(moves)) if weights is None else weights
        choices = np.stack([moves[:, 1], np.full(len(moves), -1)], axis=1, dtype=np.int32)
        arrays = values, weights, choices, moves[:, 0].astype(np.int32)
        for span in self._pieces(len(moves), 8 * values.shape[1] + 20):
            with self.context.lent(*(array[span] for array in arrays)) as (rows, masses, new, old):
                chunk = Chunk(self.context, rows, masses, False)
                passes.commit(self.context, chunk, None, new, old, None, sums, fresh=False)

    def update(
        self,
        sums: Sums,
        old: Buffer,
        new: Buffer,
        frame: Frame,
        *,
        single: bool,
        cosine: bool,
        held: np.ndarray | None = None,
    ) -> np.ndarray:
        clusters, dim = old.shape
        out = np.empty((clusters, len(Summary)))
        summary = self.scratch.get("results", out.shape, out.dtype)
        with self.context.lent(held) as (marks,):
            self.context.launch(
                "update",
                self.context.blocks(32 * clusters),
                *(sums.digits, *passes.formats(sums, encode=False), clusters, dim, old, marks),
                *(self._space_of(frame).pivot, bool(single), bool(cosine), new, summary),
            )
            self.context.download_into(out, summary)
        return out

    # Beyond the contract

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.device.copy(self.context.stream, target, source)

    def wants_tensor(self, dim: int) -> bool:
        return self._tensor_cores and dim in TENSOR_DIMS

    def require(self, dim: int, *, tiles: bool) -> bool:
        """Self-check the kernels that this work needs. Returns whether it uses tensor cores."""
        if self.wants_tensor(dim):
            self._require_portable(tiles=False)  # it takes the rows that halves cannot decide
            failure = self._rectangle_failure(tensor=True, tiles=tiles)
            if failure is None:
                return True
            self._tensor_cores = False
            _give_way(failure)
        self._require_portable(tiles)
        return False

    def self_check(self) -> str:
        """Check every assignment that this device can run, and say which engines passed."""
        for tiles in (False, True):
            self._require_portable(tiles)
            self.require(TENSOR_DIMS.start, tiles=tiles)
        if self._tensor_cores:
            return "passed (tensor-core and portable kernels)"
        failures = "".join(f"; {why}" for why in self.context.verdicts.values() if why)
        return f"passed (portable kernels){failures}"

    def failure(
        self, subject: str, check: Callable[["CudaBackend"], str | None], tensor: bool = False
    ) -> str | None:
        """Why the subject failed its check, if it did. The check runs once on each device."""
        verdicts = self.context.verdicts
        if subject not in verdicts:
            trial = _Unchecked(self.device, tensor_cores=tensor)
            trial.piece_bytes = selfcheck.PIECE_BYTES
            try:
                why = check(trial)
            except (MemoryError, BudgetError):
                raise
            except Exception as error:  # a kernel that does not compile or launch has failed too
                why = f"{type(error).__name__}: {error}"
            place = f"{self.name} ({self.device.properties.name})"
            verdicts[subject] = why and f"{subject} failed its self-check on {place}: {why}"
        return verdicts[subject]

    @staticmethod
    def least_piece_bytes(clusters: int, dim: int) -> int:
        """The largest transfer that is never cut: a summary, or a frame."""
        return allocated(max(8 * len(Summary) * clusters, 16 * dim))

    @staticmethod
    def table_bytes(clusters: int, dim: int, tensor: bool) -> int:
        """One table, its frame and the frame before."""
        return Table.device_bytes(clusters, dim, tensor) + 2 * Space.device_bytes(dim)

    def _require_portable(self, tiles: bool) -> None:
        _refuse(self._rectangle_failure(tensor=False, tiles=tiles))
        _refuse(self.failure("add_sorted", selfcheck.sorted_sums))

    def _rectangle_failure(self, tensor: bool, tiles: bool) -> str | None:
        subject = f"the {'tiled ' * tiles}{'tensor-core' if tensor else 'portable'} kernel"
        return self.failure(subject, lambda trial: selfcheck.assignment(trial, tiles), tensor)

    def _require_neighbours(self, tensor: bool) -> bool:
        """Returns whether the search uses tensor cores."""
        failure = self.failure(catalog.search("neighbours", tensor), selfcheck.neighbours, tensor)
        if failure and tensor:
            _give_way(failure)
            return self._require_neighbours(tensor=False)
        _refuse(failure)
        return tensor

    def _space_of(self, frame: Frame) -> Space:
        if self._space is None or self._space.frame is not frame:
            self._space = None
            self._space = Space(self.context, frame)
        return self._space

    def _pieces(self, count: int, each: int) -> list[slice]:
        step = max(1, self.piece_bytes // each)
        return [slice(start, start + step) for start in range(0, count, step)]


def _give_way(failure: str) -> None:
    warnings.warn(f"{failure}; using the slower portable one", DeviceWarning, stacklevel=3)


def _refuse(failure: str | None) -> None:
    if failure:
        raise DeviceError(f'{failure}; use device="cpu"')


class _Unchecked(CudaBackend):
    """What the self-check itself runs on."""

    def require(self, dim: int, *, tiles: bool) -> bool:
        return self._tensor_cores

    def _require_neighbours(self, tensor: bool) -> bool:
        return tensor
