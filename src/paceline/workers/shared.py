"""Arrays in memory that several processes map.

The memory has no name. Processes pass its file descriptor, and the kernel frees it when the last of
them ends, so nothing can be left behind however they end.
"""

import contextlib
import contextvars
import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paceline.errors import UsageError

Layout = Sequence[tuple[tuple[int, ...], Any]]

descriptors_in_message: contextvars.ContextVar[list[int]] = contextvars.ContextVar("descriptors")
"""While a channel pickles or unpickles a message: the descriptors that travel beside it."""

_CACHE_LINE = 64


class SharedMemory:
    """Starts empty and grows as it is mapped. Sent to a worker, it is shared, not copied."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = nameless_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)

    def map(self, layout: Layout) -> list[np.ndarray]:
        """Arrays of these shapes and dtypes, zero at first. One layout gives all processes the same."""
        starts = [0]
        for shape, dtype in layout:
            starts.append(starts[-1] + math.ceil(size_of([(shape, dtype)]) / _CACHE_LINE) * _CACHE_LINE)
        total = max(starts.pop(), 1)
        if os.fstat(self.descriptor).st_size < total:
            os.ftruncate(self.descriptor, total)
        memory = mmap.mmap(self.descriptor, total)
        return [np.ndarray(*entry, memory, start) for entry, start in zip(layout, starts, strict=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        outgoing = descriptors_in_message.get(None)
        if outgoing is None:  # not one of our channels: assume the user's own `multiprocessing`
            from multiprocessing.reduction import DupFd

            return _from_multiprocessing, (DupFd(self.descriptor),)
        outgoing.append(self.descriptor)
        return _from_message, (len(outgoing) - 1,)


class ProcessLock:
    """Excludes threads and processes. The kernel releases it if its holder dies."""

    def __init__(self, file: SharedMemory | None = None) -> None:
        if not hasattr(os, "lockf"):
            raise UsageError(
                "Sharing memory between processes needs Linux or macOS. Use one process, or WSL."
            )
        # A file of its own: closing any descriptor of a locked file, as unmapping does, drops the lock.
        self._file, self._threads = file or SharedMemory(), threading.Lock()

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            os.lockf(self._file.descriptor, os.F_LOCK, 0)
        except BaseException:
            self._threads.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            os.lockf(self._file.descriptor, os.F_ULOCK, 0)
        finally:
            self._threads.release()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Exclude those who hold the lock itself, but not other processes that are reading."""
        import fcntl

        with self._threads:
            try:
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_SH)
                yield
            finally:
                os.lockf(self._file.descriptor, os.F_ULOCK, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, (self._file,)


def size_of(layout: Layout) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout)


def _from_message(position: int) -> SharedMemory:
    return SharedMemory(descriptors_in_message.get()[position])


def _from_multiprocessing(duplicate: Any) -> SharedMemory:
    return SharedMemory(duplicate.detach())


def nameless_file(folder: str | os.PathLike[str] | None = None) -> int:
    """The descriptor of an empty file: in memory, or on the disk that holds `folder`."""
    if folder is None and hasattr(os, "memfd_create"):  # also free of the small /dev/shm that containers have
        return os.memfd_create("paceline")
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())
