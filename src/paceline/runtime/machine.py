"""Reports this machine's memory and cores, and refuses what cannot fit."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from paceline.errors import UsageError
from paceline.runtime import cgroups

_BYTES_FOR_ANY_TENSOR = 256  # so that a great many small layers count too


def total_memory() -> int:
    """Returns the machine's physical memory, in bytes."""
    return psutil.virtual_memory().total


def available_memory() -> int:
    """Returns the bytes that can be allocated now without swapping, within a container's limit."""
    return int(min(psutil.virtual_memory().available, cgroups.free_memory()))


def usable_cores() -> int:
    """Returns the cores that this process may keep busy, by its affinity, quota and `OMP_NUM_THREADS`."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cores = within_limits(os.cpu_count() or 1)
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def cores_for_a_run() -> int:
    """Returns the cores that a run may keep busy.

    torch's thread count stands for `OMP_NUM_THREADS` here, so that a script or a sweep can set it too.
    """
    return within_limits(torch.get_num_threads())


def within_limits(cores: int) -> int:
    """Lowers `cores` to what any affinity or quota allows. Part of a core is left, since it would stall."""
    if hasattr(os, "sched_getaffinity") and (allowed := len(os.sched_getaffinity(0))) < (os.cpu_count() or 1):
        cores = min(cores, allowed)
    return max(int(min(cores, cgroups.cpu_quota())), 1)


def require_memory(needed: float, what: str, settings: str) -> None:
    """Raises if `what` needs more bytes than the machine has, and names the `settings` to lower."""
    if needed > (total := total_memory()):
        raise UsageError(
            f"{what} would take {gigabytes(needed)}, but this machine has {gigabytes(total)}. "
            f"Lower {settings}."
        )


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


class WeightBudget(TorchFunctionMode):
    """Lets the layers built in its block allocate `most` bytes in all, and then raises `refuse(shape)`."""

    def __init__(self, most: float, refuse: Callable[[list[int]], str]) -> None:
        super().__init__()
        self._left, self._refuse = most, refuse

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in (torch.empty, torch.zeros, torch.ones) and args:
            shape = list(args if isinstance(args[0], int) else args[0])
            self._left -= 4 * math.prod(shape) + _BYTES_FOR_ANY_TENSOR
            if self._left < 0:
                raise UsageError(self._refuse(shape))
        return func(*args, **kwargs or {})
