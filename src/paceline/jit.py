"""Numba compilation, with the options that all of Paceline's kernels share."""

from collections.abc import Callable
from typing import Any

import numba

Kernel = Callable[..., Any]


def kernel(function: Kernel, **options: Any) -> Kernel:
    """Compile `function` at its first call, without the GIL, and keep the result on disk."""
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no folder that can be written to: compile in every process
        return numba.njit(function, **options)


def in_place_kernel(function: Kernel) -> Kernel:
    """A `kernel` that makes no arrays, and so need not count references to those that it passes around."""
    return kernel(function, _nrt=False)


def vector_kernel(function: Kernel) -> Kernel:
    """A `kernel` whose sums may be reordered, so that they vectorise. NaN and infinity still propagate."""
    return kernel(function, fastmath={"reassoc", "contract", "nsz", "arcp"})
