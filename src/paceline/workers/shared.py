"""Arrays in memory that several processes map.

The memory has no name. Processes pass its file descriptor, and the kernel frees it when the last of
them ends, so nothing can be left behind however they end.
"""

import contextvars
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

Layout = list[tuple[tuple[int, ...], np.dtype]]

descriptors_in_message: contextvars.ContextVar[list[int]] = contextvars.ContextVar("descriptors")
"""While a channel pickles or unpickles a message: the descriptors that travel beside it."""

_CACHE_LINE = 64


class SharedArrays:
    """Zeroed NumPy `arrays` of the given shapes and dtypes. Sent to a worker, they are shared, not copied."""

    def __init__(self, layout: Sequence[tuple[Sequence[int], Any]], descriptor: int | None = None) -> None:
        self.layout: Layout = [(tuple(shape), np.dtype(dtype)) for shape, dtype in layout]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.layout]
        offsets = np.cumsum([0] + [-(-size // _CACHE_LINE) * _CACHE_LINE for size in sizes]).tolist()
        total = max(offsets[-1], 1)
        self.descriptor = _nameless_file(total) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        memory = mmap.mmap(self.descriptor, total)
        self.arrays: list[np.ndarray] = [
            np.ndarray(shape, dtype, memory, offset)
            for (shape, dtype), offset in zip(self.layout, offsets, strict=False)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        outgoing = descriptors_in_message.get(None)
        if outgoing is None:  # not one of our channels: assume the user's own `multiprocessing`
            from multiprocessing.reduction import DupFd

            return _from_multiprocessing, (self.layout, DupFd(self.descriptor))
        outgoing.append(self.descriptor)
        return _from_message, (self.layout, len(outgoing) - 1)


def _from_message(layout: Layout, position: int) -> SharedArrays:
    return SharedArrays(layout, descriptors_in_message.get()[position])


def _from_multiprocessing(layout: Layout, duplicate: Any) -> SharedArrays:
    return SharedArrays(layout, duplicate.detach())


def _nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):  # also free of the small /dev/shm that containers have
        descriptor = os.memfd_create("paceline")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
