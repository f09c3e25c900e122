"""The arithmetic of a device store: how long the blocks are, and what stays on the device."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flashkm.backends.cuda import passes, selfcheck
from flashkm.backends.cuda.backend import PIECE_BYTES, CudaBackend
from flashkm.backends.cuda.context import allocated
from flashkm.backends.cuda.operands import Chunk
from flashkm.backends.cuda.seam import Buffer
from flashkm.backends.cuda.source import DeviceSource
from flashkm.errors import BudgetError
from flashkm.sources import Source
from flashkm.store.base import SLICE_BYTES, SLICE_ROWS, Demand, Layout, Rows
from flashkm.store.budget import Budget, format_bytes

_MAX_BLOCK_ROWS = 2**30
_RESULT_BYTES = 20  # on the host, for each row of a block: its distance, label and weight
_ROUNDING_BYTES = 4096  # for the caller's arrays, each of which is rounded up
_FEED_BYTES = 2**22  # long enough to fill the bus, and quick to pin
_STREAMED_BYTES = 2**28  # of a spilled block, unless its tiles need more rows
_SEEDING_ROWS = 64  # of the shortest block of a store that is opened beside another
_ROWS_PER_CLUSTER = 256  # in a block, beyond which tiles prune little better
# Up to about here the bus is slower than the distances, so room goes to resident rows, not slots.
_BUS_BOUND_CLUSTERS = 4096
_BUSY_BYTES = 2**26  # of slots whose blocks take longer to send than their kernels do to launch


def state_fields(layout: Layout, rows: int) -> tuple[dict[str, int], int]:
    """Where each state array starts when they share one buffer, and that buffer's size."""
    starts, size = {}, 0
    for name, (shape, dtype) in layout(rows).items():
        starts[name] = size
        size += -(-math.prod(shape) * np.dtype(dtype).itemsize // 16) * 16
    return starts, size


@dataclass(frozen=True)
class Placement:
    """Each count of blocks is of the first ones."""

    block_rows: int
    stored_blocks: int  # whose rows stay on the device as they are stored
    screened_blocks: int  # whose screen copy stays; the others' is made again on every pass
    pinned: bool  # whether the rows after the stored blocks wait in pinned memory
    state_spills: bool  # whether the state after the resident blocks lives on the host
    feed_rows: int  # that a pinned buffer holds
    piece_bytes: int  # for `CudaBackend.piece_bytes`
    host_bytes: int  # taken from the budget, spilled state aside
    claimed_bytes: int  # of the device, between passes

    @property
    def resident_blocks(self) -> int:
        """Those that are not sent on every pass."""
        return max(self.stored_blocks, self.screened_blocks)


def in_place(backend: CudaBackend, source: Source) -> Buffer | None:
    """The rows, if they are on the backend's device already."""
    if isinstance(source, DeviceSource) and source.context is backend.context:
        return source.values
    return None


class _HostCosts:
    """Bytes for a block of a given length, on the host and whatever the device."""

    def __init__(self, rows: Rows, demand: Demand) -> None:
        self.rows, self.demand, source = rows, demand, rows.source
        self.row_bytes = source.row_bytes  # to send
        few = max(1, _FEED_BYTES // 4 // source.row_bytes)
        self.shortest = min(source.rows, CudaBackend.tile_rows, few)
        self.least_piece = CudaBackend.least_piece_bytes(demand.clusters, source.dim)

    def values(self, block: int) -> int:
        return allocated(block * self.row_bytes)

    def weights(self, block: int) -> int:
        return 0 if self.rows.weights is None else allocated(8 * block)

    def sent(self, block: int) -> int:
        return self.values(block) + self.weights(block)

    def state(self, block: int) -> int:
        return allocated(state_fields(self.demand.layout, block)[1])

    def results(self, block: int) -> int:
        each = _RESULT_BYTES + self.demand.result_bytes
        return each * block + SLICE_BYTES * min(block, SLICE_ROWS)

    def host_streaming(self, block: int) -> int:
        """Two pinned buffers of rows, and two each way of state."""
        state = 0 if self.demand.once else 4 * self.state(block)
        return 2 * self.sent(block) + state + self.results(block)


class _Costs(_HostCosts):
    """And on one device."""

    def __init__(self, backend: CudaBackend, rows: Rows, demand: Demand) -> None:
        super().__init__(rows, demand)
        self.backend, self.tensor = backend, backend.wants_tensor(rows.source.dim)
        if in_place(backend, rows.source) is not None:
            self.row_bytes = 0
        if backend.claimed_bytes:
            self.shortest = min(self.shortest, _SEEDING_ROWS)

    def lengths(self, block: int) -> int:
        return allocated(8 * block * self.rows.cosine)

    def screen(self, block: int) -> int:
        return Chunk.screen_bytes(block, self.rows.source.dim, self.tensor)

    def scratch(self, block: int) -> int:
        return passes.scratch_bytes(self.backend.context, block, self.demand.clusters)

    def whole(self, block: int) -> int:
        return self.sent(block) + self.lengths(block) + self.screen(block) + self.state(block)

    def streaming(self, block: int) -> int:
        """Two slots and one screen copy. The caller may still hold the last block's lengths."""
        return 2 * self.whole(block) - self.screen(block) + self.scratch(block)

    def seeding(self) -> int:
        """The least blocks of a store that seeding opens beside this one."""
        rows = min(self.shortest, _SEEDING_ROWS)
        slot = allocated(rows * self.rows.source.row_bytes, 4 * rows) + self.lengths(rows)
        return 2 * slot + self.screen(rows) + self.least_piece + _ROUNDING_BYTES

    def count(self, block: int) -> int:
        return -(-self.rows.source.rows // block)

    def longest(self, most: int, fits: Callable[[int], bool]) -> int:
        """The longest block that fits, shortened so that all the blocks are about equal."""
        n, shortest = self.rows.source.rows, self.shortest
        lengths = range(shortest, max(shortest, min(n, most, _MAX_BLOCK_ROWS)) + 1)
        block = lengths[max(0, bisect.bisect(lengths, False, key=lambda b: not fits(b)) - 1)]
        return -(-n // self.count(block))


def least_host_bytes(rows: Rows, demand: Demand) -> int:
    """The smallest budget for a DeviceStore."""
    costs = _HostCosts(rows, demand)
    return 2 * costs.least_piece + costs.host_streaming(costs.shortest) + rows.source.working_bytes


def place(
    backend: CudaBackend, rows: Rows, demand: Demand, budget: Budget, limit: int, may_pin: bool
) -> Placement:
    """Raises BudgetError if not even the shortest blocks fit."""
    source, k, costs = rows.source, demand.clusters, _Costs(backend, rows, demand)
    held = demand.centroid_bytes + _ROUNDING_BYTES
    lent = 0 if demand.once else costs.seeding()
    fixed = held + lent + backend.table_bytes(k, source.dim, costs.tensor)
    least_device = fixed + costs.least_piece + costs.streaming(costs.shortest)
    if (least := max(least_device, held + selfcheck.DEVICE_BYTES)) > limit:
        raise BudgetError(
            f"the device memory limit of {format_bytes(limit)} is too small: "
            f"{demand.purpose(rows)} needs at least {format_bytes(least)}"
        )
    if backend.claimed_bytes and budget.device_limit:  # seeding, which shares a shard's scratch
        left = budget.device_limit - backend.claimed_bytes + costs.scratch(costs.shortest)
        limit = max(least_device, min(limit, left))
    least_host = least_host_bytes(rows, demand)
    budget.require(least_host, demand.purpose(rows))

    spare = min(limit - least_device, budget.left - least_host)
    piece = max(costs.least_piece, min(PIECE_BYTES, spare // 32 // 512 * 512))
    room = limit - fixed - piece
    host_left = budget.left - 2 * piece - source.working_bytes
    host_room = max(costs.host_streaming(costs.shortest), host_left // 2)
    # Seeding's own centroids go in the second half of `centroid_bytes`.
    claimed = limit - lent - demand.centroid_bytes // 2

    if not demand.once:
        feed_rows = _FEED_BYTES // max(costs.row_bytes, 8)
        feed = costs.longest(feed_rows, lambda b: 4 * costs.sent(b) <= host_room)
        feeding = 2 * costs.sent(feed)
        block = costs.longest(source.rows, lambda b: feeding + costs.results(b) <= host_room)
        count = costs.count(block)
        if (unused := room - count * costs.whole(block) - costs.scratch(block)) >= 0:
            host = 2 * piece + feeding + costs.results(block)
            return Placement(block, count, count, False, False, feed, piece, host, claimed - unused)

    most, share = max(_STREAMED_BYTES // source.row_bytes, _ROWS_PER_CLUSTER * k), room
    if not demand.once:
        share = max(room // 16, min(room // 4, _BUSY_BYTES))
        share = share if k <= _BUS_BOUND_CLUSTERS else room // 2
    elif costs.row_bytes:
        most = 8 * _FEED_BYTES // source.row_bytes
    block = costs.longest(
        most, lambda b: costs.streaming(b) <= share and costs.host_streaming(b) <= host_room
    )
    host = 2 * piece + costs.host_streaming(block)
    if demand.once:
        return Placement(block, 0, 0, False, False, block, piece, host, 0)

    room -= costs.streaming(block)
    all_state = costs.count(block) * costs.state(block)
    state_spills = all_state > room
    pinnable = host_left - costs.host_streaming(block) - all_state * state_spills if may_pin else 0

    def to_pin(stored: int) -> int:
        return max(0, source.rows - stored * block) * costs.row_bytes

    stored, screened = _residents(costs, block, room, state_spills, halves_first=True)
    halves_save = costs.tensor and costs.screen(block) < costs.values(block)
    if not halves_save or to_pin(stored) > pinnable:
        stored, screened = _residents(costs, block, room, state_spills, halves_first=False)
    pinned = 0 < to_pin(stored) <= pinnable
    host += to_pin(stored) * pinned
    claimed -= costs.screen(block)
    return Placement(block, stored, screened, pinned, state_spills, block, piece, host, claimed)


def _residents(
    costs: _Costs, block: int, room: int, state_spills: bool, halves_first: bool
) -> tuple[int, int]:
    """How many blocks stay as stored, and how many screened. One form gets only what is left
    once all blocks have the other."""
    count, values, screen = costs.count(block), costs.values(block), costs.screen(block)
    first, second = (screen, values) if halves_first else (values, screen)
    each = first + costs.weights(block) + costs.lengths(block) + costs.state(block) * state_spills
    room -= 0 if state_spills else count * costs.state(block)
    resident = min(count, room // max(each, 1))
    both = min(count, (room - count * each) // max(second, 1)) if resident == count else 0
    return (both, resident) if halves_first else (resident, both)
