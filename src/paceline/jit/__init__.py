"""Numba compilation, with the options that all of Paceline's kernels share."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

from paceline.jit.cache import KernelCache

Kernel = Callable[..., Any]

_SHARED_OPTIONS = {"nogil": True, "error_model": "numpy"}
_REORDERING = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Kernel, **options: Any) -> Kernel:
    """Compile `function` at its first call, without the GIL, and keep the result on disk."""
    dispatcher = numba.njit(function, **_SHARED_OPTIONS | options)
    with contextlib.suppress(RuntimeError):  # no folder can be written to, so every process compiles
        dispatcher._cache = KernelCache(function)  # noqa: SLF001  # as `cache=True` sets Numba's own
    return dispatcher


def in_place_kernel(function: Kernel) -> Kernel:
    """A `kernel` that makes no arrays, and so need not count references to those that it passes around."""
    return kernel(function, _nrt=False)


def vector_kernel(function: Kernel) -> Kernel:
    """A `kernel` whose sums may be reordered, so that they vectorise. NaN and infinity still propagate."""
    return kernel(function, fastmath=_REORDERING)


def outer_kernel(function: Kernel, called: Sequence[ModuleType], **options: Any) -> Kernel:
    """A `kernel` that calls those of other modules, and is compiled anew when any of them changes.

    Numba looks only at the function's own file, and would go on running old copies of the others.
    """
    checksum = zlib.crc32(b"".join(Path(str(module.__file__)).read_bytes() for module in called))
    function.__qualname__ += f"_{checksum:x}"  # which names its files in the cache
    return kernel(function, **options)


def inner_kernel(function: Kernel, **options: Any) -> Kernel:
    """One that makes no arrays, and that only an `outer_kernel` calls. It is kept on disk as part of that."""
    bare = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, **_SHARED_OPTIONS | bare | options)


def summing_kernel(function: Kernel) -> Kernel:
    """An `inner_kernel` whose sums may be reordered, as a `vector_kernel`'s may."""
    return inner_kernel(function, fastmath=_REORDERING)


def inlined(function: Kernel) -> Kernel:
    """An `inner_kernel` that is compiled only as part of its caller, which saves time if it is large."""
    return inner_kernel(function, inline="always")
