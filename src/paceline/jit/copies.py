"""Copies between arrays within a `CallList`."""

import contextlib
import functools
import operator

import numpy as np

from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call


def copying(target: np.ndarray, source: np.ndarray) -> Call:
    """Returns a call that does `target[...] = source` for arrays of one shape, as a kernel if it can."""
    if is_compilable(target) and is_compilable(source):
        with contextlib.suppress(ValueError):
            return BoundKernel(_copy, *(x.reshape(len(x), -1, copy=False) for x in (target, source)))
    return functools.partial(operator.setitem, target, ..., source)


def is_compilable(array: np.ndarray) -> bool:
    """Returns whether Numba has a type for the array's numbers."""
    return array.dtype.isnative and (array.dtype.kind in "biu" or array.dtype.char in "fd")


def bytes_of(array: np.ndarray) -> np.ndarray:
    """Returns a contiguous array's rows as bytes, so that one kernel serves all dtypes and shapes."""
    return array.reshape(len(array), array.size // len(array), copy=False).view(np.uint8)


@in_place_kernel
def copy_vector(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@in_place_kernel
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for row in range(len(target)):
        copy_vector(target[row], source[row])
