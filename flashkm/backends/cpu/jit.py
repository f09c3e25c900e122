"""How the kernels are compiled: without the GIL, allocation or fast-math, and cached on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Numba checks only a kernel's own file for changes, but kernels inline code from the others.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INNER: dict[str, Any] = {"no_cpython_wrapper": True, **_OPTIONS}


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls."""
    function.__qualname__ += f"-{_VERSION}"  # names the cache file
    return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)


def step(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    return numba.njit(forceinline=False, **_INNER)(function)  # else it is as its first caller


def inline(function: Callable[..., Any]) -> Any:
    """A step too small for a call."""
    return numba.njit(forceinline=True, **_INNER)(function)
