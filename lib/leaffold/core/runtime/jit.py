"""Numba decorators for hot loops."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import numba

# No "nnan" or "ninf": NaN represents a missing value.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile on first use, and cache the machine code on disk if the cache directory is writable."""
    try:
        cached = numba.njit(cache=True, **_OPTIONS, **options)(function)
        # For code in a zip, Numba picks a cache directory without testing it, and would fail at the first call.
        os.makedirs(cached.stats.cache_path, exist_ok=True)
        tempfile.TemporaryFile(dir=cached.stats.cache_path).close()
        return cached
    except (RuntimeError, OSError):
        return numba.njit(**_OPTIONS, **options)(function)


def kernel_without_allocation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that allocates no array, without reference counting, which dominates `inline` calls."""
    return kernel(function, _nrt=False)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small function that is inlined into the kernels that call it."""
    return numba.njit(inline="always", **_OPTIONS)(function)
