"""Says how many threads compute, and guards the objects that only one thread may use at a time."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

from paceline.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

_holders: dict[int, list[int]] = {}
_for_tapes: int | None = None


def for_tapes() -> int:
    """Returns the most threads that a tape may use. Outside a run, that is as many as torch has."""
    return _for_tapes or torch.get_num_threads()


@contextlib.contextmanager
def only_on_tapes(threads: int) -> Iterator[None]:
    """Gives tapes these threads and torch just one, since torch's results depend on how many it has."""
    global _for_tapes
    before, _for_tapes = _for_tapes, threads
    try:
        with for_torch(1):
            yield
    finally:
        _for_tapes = before


@contextlib.contextmanager
def for_torch(threads: int) -> Iterator[None]:
    """Gives torch so many threads. Changing their number makes it forget its prepared kernels."""
    if threads == (before := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def one_thread_at_a_time(method: Callable[P, R]) -> Callable[P, R]:
    """Makes a method raise while another thread is in any guarded method of the same object."""

    @functools.wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        self, claim = args[0], [threading.get_ident()]
        holder = _holders.setdefault(id(self), claim)  # this is atomic, and a lock could not be pickled
        if holder != claim:
            raise UsageError(f"Another thread is using this {type(self).__name__}. Give each its own.")
        try:
            return method(*args, **kwargs)
        finally:
            if holder is claim:
                del _holders[id(self)]

    return guarded
