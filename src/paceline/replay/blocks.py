"""One key's values for many rows, as the buffer handles them.

A block is a NumPy array (of objects, for what is not numbers), or a tensor if it is on a device.
"""

import functools
import math
import operator
from typing import Any

import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from torch import Tensor

from paceline.jit import in_place_kernel

Block = Any

BFLOAT16 = np.dtype([("bfloat16", "<i2")])  # NumPy has none, so it carries the bits
OBJECT = np.dtype(object)
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")


def from_tensor(tensor: Tensor, device: torch.device | None = None) -> Block:
    """A view of `tensor` if possible. It leaves its device only if the storage has no `device`."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # on a device, of bfloat16, or needing a gradient
        pass
    if device is not None and not tensor.is_cpu:
        return tensor.detach()
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True)


def to_tensor(block: Block) -> Any:
    try:
        return torch.from_numpy(block)
    except TypeError:  # a tensor already, objects, or bfloat16
        if type(block) is np.ndarray and block.dtype.kind == "V":
            return torch.from_numpy(block.view(np.int16)).view(torch.bfloat16)
        return block


def to_host(block: Block) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else from_tensor(block)


def copied(block: Block) -> Block:
    return block.clone() if isinstance(block, Tensor) else block.copy()


def dtype_of(block: Block) -> np.dtype:
    return _numpy_dtype(block.dtype) if isinstance(block, Tensor) else block.dtype


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return from_tensor(torch.empty(0, dtype=dtype)).dtype


def dtype_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def objects(values: Any) -> np.ndarray:
    """A one-dimensional array of exactly these objects, whatever they are."""
    return np.fromiter(values, object, len(values))


def are_alike(rows: list[Any]) -> bool:
    """Whether these arrays have one shape and one dtype."""
    return len(set(map(_SHAPE_AND_DTYPE, rows))) == 1


def rows_equal(one: Block, rows: np.ndarray, other: Block, other_rows: np.ndarray, same: np.ndarray) -> None:
    """Clear `same[i]` unless `one[rows[i]]` equals `other[other_rows[i]]`. Rows already clear are skipped."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        device = (one if isinstance(one, Tensor) else other).device
        differs = to_tensor(one).to(device)[rows] != to_tensor(other).to(device)[other_rows]
        same &= ~differs.reshape(len(rows), -1).any(1).cpu().numpy()
    elif OBJECT in (one.dtype, other.dtype):
        for i in np.flatnonzero(same):
            same[i] = _equal(one[rows[i]], other[other_rows[i]])
    else:
        _bytes_equal(_bytes(one), rows, _bytes(other), other_rows, same)


def _equal(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(data_equivalence(one, other, exact=True))
    except (ValueError, RuntimeError):  # an == that gives no truth value: store both
        return False


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:])).view(np.uint8)


@in_place_kernel
def _bytes_equal(one: Block, rows: Block, other: Block, other_rows: Block, same: Block) -> None:
    for i in range(len(same)):
        if same[i]:
            a, b, difference = one[rows[i]], other[other_rows[i]], np.uint8(0)
            for j in range(len(a)):
                difference = np.uint8(difference | (a[j] ^ b[j]))
            same[i] = difference == 0
