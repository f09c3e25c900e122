"""Run a kernel on several threads. Kernels release the GIL and share out the work themselves."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

_WORK_PER_THREAD = 1_000_000  # multiply-adds that take about as long as waking a thread
_MAX_THREADS = 1024
LONG_WORK = 2**32  # a thread's multiply-adds past which Ctrl-C should not have to wait


@functools.cache
def _allowed_cores() -> int:
    from joblib import cpu_count  # honours the affinity mask and the container's quota

    return cpu_count()


def default_threads() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is fewer."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (
        min(int(asked) or _MAX_THREADS, _allowed_cores()) if asked.isdigit() else _allowed_cores()
    )


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "flashkm")  # starts threads only as they are needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def threads_for(work: int, most: int) -> int:
    """Threads are started one after another, each in a third of the time that it takes to wake.
    So `n` of them take `work / n + n / 3` of those times, which is least at `sqrt(3 work)`."""
    shares = work // _WORK_PER_THREAD
    return max(1, min(most, shares, math.isqrt(3 * shares)))


def run(task: Callable[[int], object], threads: int, cursor: np.ndarray | None = None) -> None:
    """Call `task(0)` to `task(threads - 1)` at once, and return when all have ended.

    If the tasks claim their work from `cursor`, Ctrl-C ends them at their next claim.
    """
    if threads == 1 and cursor is None:
        task(0)
        return
    inline = cursor is None  # a thread inside a kernel cannot see Ctrl-C
    futures = [_pool().submit(task, part) for part in range(inline, threads)]
    try:
        if inline:
            task(0)
        for future in futures:
            future.result()
    except BaseException:
        while cursor is not None and not all(future.done() for future in futures):
            cursor[0] = 2**60
            wait(futures, timeout=0.01)
        wait(futures)
        raise


def run_parts(task: Callable[[int, int, int], object], count: int, threads: int, work: int) -> None:
    """Call `task(thread, start, stop)` on equal parts of `range(count)`.

    Long `work`, in multiply-adds, takes several rounds, and Ctrl-C is seen between them.
    """
    parts = threads * (1 + work // (LONG_WORK * threads))
    if parts == 1:
        task(0, 0, count)
        return

    def part(first: int, thread: int) -> None:
        task(thread, count * (first + thread) // parts, count * (first + thread + 1) // parts)

    for first in range(0, parts, threads):
        run(functools.partial(part, first), threads)


def run_ranges(task: Callable[[int, int], object], count: int, threads: int, work: int = 0) -> None:
    """As `run_parts`, for a `task(start, stop)`."""
    run_parts(lambda _, start, stop: task(start, stop), count, threads, work)
