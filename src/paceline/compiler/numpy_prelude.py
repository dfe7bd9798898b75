"""Restates functions of NumPy and Gymnasium in the compiled subset, as `prelude` does for Python's."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium.vector.utils
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from paceline.compiler.prelude import Array, replaces


@replaces((Array, "tolist"))
def _tolist(a: Array) -> list[object]:
    if a.ndim != 1:
        raise NotImplementedError
    return [x.item() for x in a]


@replaces((Array, "astype"))
def _astype(a: Array, dtype: DTypeLike, copy: bool = True) -> Array:
    result = np.array(np.asarray(a), dtype) if copy else np.asarray(a, dtype)
    return result if isinstance(a, Array) else result[()]


@replaces((Array, "item"))
def _item(a: Array) -> float:
    assert a.size == 1
    x = np.asarray(a).flatten()[0]
    return bool(x) if a.dtype.kind == "b" else float(x) if a.dtype.kind == "f" else int(x)


@replaces((Array, "fill"))
def _fill(a: Array, value: float, /) -> None:
    assert np.ndim(value) == 0
    a[...] = value


@replaces((Array, "sort"))
def _sort(a: Array, axis: int = -1) -> None:
    a[...] = np.sort(a, axis)


@replaces((Array, "flatten"))
def _flatten(a: Array) -> Array:
    return np.array(a).reshape(-1)


@replaces((Array, "reshape"))
def _reshape(a: Array, *shape: Any) -> Array:
    return np.reshape(a, shape[0] if len(shape) == 1 else shape)


@replaces((Array, "transpose"))
def _transpose(a: Array, *axes: Any) -> Array:
    return np.transpose(a, axes[0] if len(axes) == 1 else axes or None)


@replaces(np.ndim)
def _ndim(a: ArrayLike) -> int:
    return np.asarray(a).ndim


@replaces(np.shape)
def _shape(a: ArrayLike) -> tuple[int, ...]:
    return np.asarray(a).shape


@replaces(np.atleast_1d)
def _atleast_1d(value: ArrayLike, /) -> Array:
    return a if (a := np.asarray(value)).ndim else a.reshape(1)


@replaces(np.full_like)
def _full_like(a: ArrayLike, fill_value: float, dtype: DTypeLike | None = None) -> Array:
    return np.full(np.shape(a), fill_value, np.asarray(a).dtype if dtype is None else dtype)


@replaces(np.zeros_like, np.empty_like)
def _zeros_like(a: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    return np.full_like(a, 0, dtype)


@replaces(np.ones_like)
def _ones_like(a: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    return np.full_like(a, 1, dtype)


@replaces(np.append)
def _append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    if axis is None:
        return np.concatenate((np.asarray(arr).flatten(), np.asarray(values).flatten()))
    return np.concatenate((arr, values), axis)


@replaces(np.hstack)
def _hstack(parts: Sequence[ArrayLike], /) -> Array:
    arrays = [np.atleast_1d(part) for part in parts]
    return np.concatenate(arrays, 0 if arrays[0].ndim == 1 else 1)


@replaces(np.vstack)
def _vstack(parts: Sequence[ArrayLike], /) -> Array:
    return np.concatenate([x if np.ndim(x) > 1 else np.atleast_1d(x)[None] for x in parts])


@replaces(np.stack)
def _stack(parts: Sequence[ArrayLike], /, axis: int = 0) -> Array:
    return np.array(parts) if axis == 0 else np.array(np.moveaxis(np.array(parts), 0, axis))


@replaces(np.roll)
def _roll(a: Array, shift: int, axis: int | None = None) -> Array:
    if np.ndim(shift) or isinstance(axis, tuple | list):
        raise NotImplementedError
    result = np.empty_like(a)
    source = np.asarray(a).flatten() if axis is None else np.moveaxis(np.asarray(a), axis, 0)
    target = result.reshape(-1) if axis is None else np.moveaxis(result, axis, 0)
    kept = len(source) - int(shift) % len(source)
    target[len(source) - kept :], target[: len(source) - kept] = source[:kept], source[kept:]
    return result


@replaces(np.flip)
def _flip(m: Array, axis: int | None = None) -> Array:
    if isinstance(axis, tuple) or (axis is None and np.ndim(m) != 1):
        raise NotImplementedError
    return np.moveaxis(np.moveaxis(np.asarray(m), axis or 0, 0)[::-1], 0, axis or 0)


@replaces(np.fliplr)
def _fliplr(m: Array) -> Array:
    return np.asarray(m)[:, ::-1]


@replaces(np.flipud)
def _flipud(m: Array) -> Array:
    return np.asarray(m)[::-1]


@replaces(np.rot90)
def _rot90(m: Array, k: int = 1) -> Array:
    if (m := np.asarray(m)).ndim != 2:
        raise NotImplementedError
    return (m[:], m[:, ::-1].T, m[::-1, ::-1], m.T[:, ::-1])[k % 4]


@replaces(np.insert)
def _insert(arr: Array, obj: int, values: float) -> Array:
    if np.ndim(arr) != 1 or not isinstance(obj, int | np.integer) or np.ndim(values):
        raise NotImplementedError
    a = np.asarray(arr)
    assert -len(a) <= obj <= len(a)
    return np.concatenate((a[:obj], np.full(1, values, a.dtype), a[obj:]))


@replaces(np.delete)
def _delete(arr: Array, obj: int, axis: int | None = None) -> Array:
    if not isinstance(obj, int | np.integer) or (np.ndim(arr) != 1 if axis is None else axis != 0):
        raise NotImplementedError
    a = np.asarray(arr)
    assert -len(a) <= obj < len(a)
    return np.concatenate((a[:obj], a[obj:][1:]))


@replaces(np.pad)
def _pad(array: Array, pad_width: int, mode: str = "constant", *, constant_values: float = 0) -> Array:
    if not isinstance(pad_width, int) or mode != "constant" or np.ndim(constant_values):
        raise NotImplementedError
    assert pad_width >= 0
    result = np.full([n + 2 * pad_width for n in np.shape(array)], constant_values, np.asarray(array).dtype)
    result[tuple([slice(pad_width, pad_width + n) for n in np.shape(array)])] = array
    return result


@replaces(np.column_stack)
def _column_stack(parts: Sequence[Array], /) -> Array:
    return np.concatenate([x if np.ndim(x) > 1 else np.atleast_1d(x)[:, None] for x in parts], 1)


def join_row(parts: tuple[Array, ...]) -> Array:
    """Is `np.r_[parts]`."""
    if not isinstance(parts, tuple) or any(isinstance(x, slice | str) for x in parts):
        raise NotImplementedError
    dtype = np.concatenate([np.atleast_1d(x)[:0] for x in parts]).dtype
    if dtype != np.float64 or not any(isinstance(x, Array) and x.dtype == dtype for x in parts):
        raise NotImplementedError  # Python's numbers would not widen the result.
    return np.concatenate([np.atleast_1d(x) for x in parts])


@replaces(np.trace)
def _trace(a: Array, /) -> Array:
    if (a := np.asarray(a)).ndim != 2:
        raise NotImplementedError
    return a[np.arange(min(a.shape)), np.arange(min(a.shape))].sum()


@replaces(np.nan_to_num)
def _nan_to_num(x: Array, *, nan: float = 0.0) -> Array:
    if (x := np.asarray(x)).dtype.kind != "f":
        raise NotImplementedError
    return np.where(np.isnan(x), nan, np.clip(x, -np.finfo(x.dtype).max, np.finfo(x.dtype).max))[()]


@replaces(np.expand_dims)
def _expand_dims(a: Array, axis: int) -> Array:
    return np.moveaxis(np.asarray(a)[None], 0, axis)


@replaces(np.diff)
def _diff(a: Array) -> Array:
    a = np.asarray(a)
    return a[..., 1:] != a[..., :-1] if a.dtype.kind == "b" else a[..., 1:] - a[..., :-1]


@replaces(np.cumsum)
def _cumsum(a: Array) -> Array:
    flat = np.asarray(a).flatten()
    totals = flat.astype(flat[:0].sum().dtype)
    for i in range(1, len(totals)):
        totals[i] += totals[i - 1]
    return totals


@replaces(np.round, np.around)
def _round(a: Array, decimals: int = 0) -> Array:
    if (a := np.asarray(a)).dtype.kind not in "if" or decimals < 0:
        raise NotImplementedError
    if a.dtype.kind == "i":
        return a.copy()[()]
    return np.rint(a) if decimals == 0 else np.rint(a * 10.0**decimals) / 10.0**decimals


@replaces(np.mean, np.average)
def _mean(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    if isinstance(axis, tuple):
        raise NotImplementedError
    a = np.asarray(a)
    total = np.sum(a if a.dtype.kind == "f" else a.astype(float), axis, keepdims=keepdims)
    return total / (a.size if axis is None else a.shape[axis])


@replaces(np.var)
def _var(a: Array, axis: int | None = None) -> Array:
    return np.mean(np.square(np.asarray(a) - np.mean(a, axis, keepdims=True)), axis)


@replaces(np.std)
def _std(a: Array, axis: int | None = None) -> Array:
    return np.sqrt(np.var(a, axis))


@replaces(np.dot)
def _dot(a: Array, b: Array, /) -> Array:
    if not (0 < np.ndim(a) < 3 and 0 < np.ndim(b) < 3):
        raise NotImplementedError
    return np.asarray(a) @ np.asarray(b)


@replaces(np.outer)
def _outer(a: Array, b: Array, /) -> Array:
    return np.asarray(a).flatten()[:, None] * np.asarray(b).flatten()


@replaces(np.cross)
def _cross(a: Array, b: Array, /) -> Array:
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != (3,) or b.shape != (3,):
        raise NotImplementedError
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


@replaces(np.linalg.norm)
def _norm(x: Array, ord: float | None = None, axis: int | None = None, keepdims: bool = False) -> Array:
    x = np.asarray(x)
    x = x if x.dtype.kind == "f" else x.astype(float)
    if axis is None and not keepdims and (ord is None or (ord == 2 and x.ndim == 1)):
        return np.sqrt(x.flatten() @ x.flatten())
    if (axis is None and x.ndim != 1) or isinstance(axis, tuple) or ord not in (None, 1, 2):
        raise NotImplementedError
    return (
        np.abs(x).sum(axis, keepdims=keepdims) if ord == 1 else np.sqrt((x * x).sum(axis, keepdims=keepdims))
    )


@replaces(np.argmax)
def _argmax(a: Array, /) -> np.int64:
    return _first_equal(flat := np.asarray(a).flatten(), flat.max())


@replaces(np.argmin)
def _argmin(a: Array, /) -> np.int64:
    return _first_equal(flat := np.asarray(a).flatten(), flat.min())


def _first_equal(flat: Array, wanted: float) -> np.int64:
    index = 0
    while flat[index] != wanted:  # With NaN this runs off the end, and Python takes over.
        index += 1
    return np.int64(index)


@replaces(np.flatnonzero)
def _flatnonzero(a: Array, /) -> Array:
    return np.nonzero(np.asarray(a).flatten())[0]


@replaces(np.argwhere)
def _argwhere(a: Array, /) -> Array:
    return np.stack(np.nonzero(a), 1)


@replaces(np.count_nonzero)
def _count_nonzero(a: Array, axis: int | None = None) -> Array:
    return (np.asarray(a) != 0).sum(axis)


@replaces(np.array_equal)
def _array_equal(a: Array, b: Array, /) -> bool:
    a, b = np.asarray(a), np.asarray(b)
    return a.shape == b.shape and bool(np.all(a == b))


@replaces(np.isclose)
def _isclose(a: Array, b: Array, rtol: float = 1e-5, atol: float = 1e-8) -> Array:
    x, y = (one if isinstance(one, int | float) else np.asarray(one) for one in (a, b))
    y = y * 1.0
    return (np.abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)


@replaces(np.allclose)
def _allclose(a: Array, b: Array, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    return bool(np.all(np.isclose(a, b, rtol, atol)))


@replaces(np.random.default_rng)
def _default_rng(seed: object = None) -> np.random.Generator:
    if seed is None:
        raise RuntimeError("makes a generator without a seed. Draw from self.np_random")
    raise NotImplementedError


@replaces((np.random.Generator, "choice"))
def _choice(rng: np.random.Generator, a: Any, size: int | None = None, *, p: Array | None = None) -> object:
    options = np.asarray(a)
    count = len(options) if options.ndim else range(a).stop
    if p is None:
        index = rng.integers(0, count, size)
    else:
        weights = np.asarray(p, float)
        tolerance = 3e-4 if np.asarray(p).dtype == np.float32 and isinstance(p, Array) else 1e-8
        assert weights.shape == (count,) and (weights >= 0).all() and abs(weights.sum() - 1) < tolerance
        totals = weights.cumsum()
        index = (totals / totals[-1] <= np.asarray(rng.random(size))[..., None]).sum(-1)
    if options.ndim:
        return options[np.asarray(index)]  # With a plain number as the index, a row would be a view.
    return int(index) if size is None else index


@replaces((np.random.Generator, "permutation"))
def _permutation(rng: np.random.Generator, x: int | Array, /) -> Array:
    result = np.arange(x) if isinstance(x, int | np.integer) else np.array(x)
    rng.shuffle(result)
    return result


@replaces(spaces.Discrete.contains)
def _is_in_discrete(space: spaces.Discrete, x: object) -> bool:
    if not isinstance(x, int | np.int64) or space.dtype != np.int64:
        raise NotImplementedError
    return bool(space.start <= x < space.start + space.n)


@replaces(spaces.Box.contains)
def _is_in_box(space: spaces.Box, x: object) -> bool:
    if not isinstance(x, Array) or x.dtype != space.dtype:
        raise NotImplementedError
    return bool(x.shape == space.shape and np.all(x >= space.low) and np.all(x <= space.high))


@replaces(spaces.flatten)
def _flatten_space(space: spaces.Space, x: Any) -> Array:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.asarray(x, space.dtype).flatten()
    if not isinstance(space, spaces.Discrete):
        raise NotImplementedError
    one_hot = np.zeros(space.n, space.dtype)
    one_hot[x - space.start] = 1
    return one_hot


@replaces(gymnasium.vector.utils.concatenate)
def _batch(space: spaces.Space, items: Iterable[Array], out: Array) -> Array:
    rows = list(items)
    assert isinstance(space, spaces.Box) and len(rows) == len(out)
    for index, row in enumerate(rows):
        assert row.shape == out.shape[1:] and out.dtype.kind in (row.dtype.kind, "f")
        out[index] = row
    return out
