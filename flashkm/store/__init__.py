"""Memory tiers: which rows and state are where, and how they reach the backend."""

import dataclasses

from flashkm.backends.contract import Backend
from flashkm.backends.cpu import CpuBackend
from flashkm.backends.sparse import SparseBackend
from flashkm.sources.sparse import StoredRows
from flashkm.store.base import Block, Demand, Rows, Store
from flashkm.store.budget import Budget
from flashkm.store.host import HostStore, least_bytes

__all__ = ["Block", "Budget", "Demand", "Rows", "Store", "least_host_bytes", "open_store"]


def least_host_bytes(backend: Backend, rows: Rows, demand: Demand) -> int:
    """The smallest budget for `open_store`."""
    if isinstance(backend, CpuBackend):
        return least_bytes(rows, demand, backend)

    from flashkm.store import placement

    return placement.least_host_bytes(rows, demand)


def open_store(backend: Backend, rows: Rows, demand: Demand, budget: Budget) -> Store:
    """The store that suits the backend. It takes what it needs from the budget."""
    if isinstance(backend, SparseBackend):
        rows = dataclasses.replace(rows, source=StoredRows(rows.source))
    if isinstance(backend, CpuBackend):
        return HostStore(backend, rows, demand, budget)

    from flashkm.backends.cuda.backend import CudaBackend
    from flashkm.store.device import DeviceStore

    assert isinstance(backend, CudaBackend)
    return DeviceStore(backend, rows, demand, budget, budget.device_limit)
