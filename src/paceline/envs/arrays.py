"""Operations that work on NumPy arrays and tensors alike. Torch is imported only for a tensor."""

import contextlib
from typing import Any

import numpy as np

Array = Any  # a NumPy array; a tensor in an env that lives on a device

_SMALL_BYTES = 4096


def namespace(array: Array) -> Any:
    """The module, `numpy` or `torch`, whose functions take `array`."""
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def place(array: np.ndarray, device: Any) -> Array:
    """`array` as a tensor on `device`. With no device, or if it holds objects, it stays as it is."""
    if device is None or array.dtype == object:
        return array
    import torch

    return torch.tensor(array, device=device)


def constant(values: Any, like: Array) -> Array:
    """`values` as an array that can be combined with `like`."""
    return place(np.asarray(values), None if isinstance(like, np.ndarray) else like.device)


def cast(array: Array, dtype: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(namespace(array), np.dtype(dtype).name))


def put(target: Array, source: Array, mask: Array | None) -> None:
    """Copy the rows of `source` where `mask` is true (None: all), without waiting for a device."""
    if mask is None:
        target[...] = source
        return
    mask = mask.reshape(-1, *[1] * (target.ndim - 1))
    if isinstance(target, np.ndarray):
        np.copyto(target, source, where=mask if isinstance(mask, np.ndarray) else mask.cpu().numpy())
    else:
        target.copy_(namespace(target).where(mask, source, target))


def may_be_set(mask: Array) -> bool:
    """Whether any of `mask` is true. For a tensor always yes, since looking would wait for the device."""
    return bool(np.count_nonzero(mask)) if isinstance(mask, np.ndarray) else True


def host_floats(array: Array) -> np.ndarray | None:
    """A NumPy view of `array` if it holds floats that can be read without waiting for a device."""
    if isinstance(array, np.ndarray):
        return array if array.dtype.kind == "f" else None
    with contextlib.suppress(TypeError, RuntimeError):
        return host_floats(array.numpy())
    return None


def side_by_side(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Move the small ones into one block of bytes, like dtypes together.

    NumPy takes as long over a call as over kilobytes. A block can be checked, or recorded, in one call.
    """
    small = [
        i for i, array in enumerate(arrays) if array.dtype != object and 0 < array.nbytes <= _SMALL_BYTES
    ]
    block, start, placed = np.zeros(sum(arrays[i].nbytes for i in small), np.uint8), 0, list(arrays)
    for i in sorted(small, key=lambda i: (-arrays[i].itemsize, arrays[i].dtype.kind)):  # so all are aligned
        placed[i] = np.ndarray(arrays[i].shape, arrays[i].dtype, block, start)
        placed[i][...] = arrays[i]
        start += arrays[i].nbytes
    return placed


def block_of(array: Array) -> tuple[np.ndarray, int] | None:
    """The block that `side_by_side` put `array` in, if any, and its offset there."""
    block = getattr(array, "base", None)
    if type(block) is np.ndarray and block.dtype == np.uint8 and block.ndim == 1 and array.flags.c_contiguous:
        return block, array.ctypes.data - block.ctypes.data
    return None


def merged(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """As few arrays as cover the same numbers: neighbours in a block become one."""
    result: list[np.ndarray] = []
    for array in sorted(arrays, key=lambda array: array.ctypes.data):
        here, before = block_of(array), block_of(result[-1]) if result else None
        if (
            here
            and before
            and here[0] is before[0]
            and array.dtype == result[-1].dtype
            and before[1] + result[-1].nbytes == here[1]
        ):
            result[-1] = np.ndarray(result[-1].size + array.size, array.dtype, *before)
        else:
            result.append(array)
    return result


def merged_pairs(pairs: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """`(target, source)` pairs as a single pair, if both sides are neighbours in a block, in order."""
    sides = [merged(list(side)) for side in zip(*pairs, strict=True)]
    gaps = {target.ctypes.data - source.ctypes.data for target, source in pairs}
    return [(sides[0][0], sides[1][0])] if len(gaps) == 1 and all(len(side) == 1 for side in sides) else pairs
