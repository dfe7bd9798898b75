"""Writes machine code for the basic functions of Python, `math` and NumPy. `prelude` builds on these."""

import functools
import math
import operator
import typing
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from paceline.compiler import arrays, containers, indexing, objects, operators, scalars
from paceline.compiler.arrays import Operand
from paceline.compiler.code import Ref
from paceline.compiler.draws import shape_from
from paceline.compiler.flow import Flow
from paceline.compiler.profiles import DTYPES
from paceline.compiler.scalars import BOOL, INT
from paceline.compiler.values import (
    NONE,
    Array,
    Const,
    NotNative,
    Number,
    Object,
    Record,
    Value,
    integers,
    is_none,
    kind_of,
    machine_type,
)

Native = TypeVar("Native", bound=Callable[..., Value])

NATIVES: dict[object, Callable[..., Value]] = {}
"""Has a function of the flow and the arguments for each function. No argument is an `Either`."""

_MAX_UNPACKED = 32
_FALSE, _ZERO, _ONE = Number(bool, False), Number(int, 0), Number(int, 1)


def native(*functions: object) -> Callable[[Native], Native]:
    def register(write: Native) -> Native:
        NATIVES.update(dict.fromkeys(functions, write))
        return write

    return register


def _number(c: Flow, value: Value) -> Number:
    return scalars.as_number(arrays.unwrapped(c, value) if isinstance(value, Array) else value)


def _dtype(c: Flow, value: Value) -> np.dtype | None:
    dtype = None if is_none(value) else scalars.evaluate(c, np.dtype, objects.known(c, value))
    if dtype is not None and not (dtype.type in DTYPES and dtype.isnative):
        raise NotNative
    return dtype


def _axis(c: Flow, value: Value, count: int) -> int:
    if not isinstance(axis := objects.known(c, value), int | np.integer):
        raise NotNative
    return int(indexing.position(c, int(axis), count))


def _on_array(c: Flow, value: Value, write: Callable[[Array], Value]) -> Value:
    return c.select(write, value if isinstance(value, Array) else arrays.as_array(c, value))


NATIVES[len] = lambda c, x, /: Number(int, containers.length(c, x))
NATIVES[type] = lambda c, x, /: Const(kind_of(x))
NATIVES[bool] = lambda c, x, /: Number(bool, operators.truth(c, x))
NATIVES[enumerate] = lambda c, iterable, start=_ZERO: Record(enumerate, (iterable, start))
NATIVES[reversed] = lambda c, x, /: Record(reversed, (x,))
NATIVES[operator.index] = lambda c, x, /: Number(int, indexing.whole_number(c, x))
NATIVES[typing.cast] = lambda c, kind, x: x


@native(zip)
def _zip(c: Flow, first: Value, /, *others: Value, strict: Value = _FALSE) -> Value:
    for other in others if objects.known(c, strict) else ():
        c.require(c.compare("eq", containers.length(c, first), containers.length(c, other)))
    return Record(zip, (first, *others))


@native(range)
def _range(c: Flow, first: Value, stop: Value | None = None, step: Value = _ONE, /) -> Value:
    bounds = (_ZERO, first, step) if stop is None else (first, stop, step)
    return Record(range, tuple(Number(int, indexing.whole_number(c, x)) for x in bounds))


@native(slice)
def _slice(c: Flow, first: Value, stop: Value | None = None, step: Value = NONE, /) -> Value:
    return Record(slice, (NONE, first, step) if stop is None else (first, stop, step))


@native(isinstance)
def _isinstance(c: Flow, value: Value, kinds: Value, /) -> Value:
    return Number(bool, issubclass(kind_of(value), objects.known(c, kinds)))


@native(tuple)
def _tuple(c: Flow, value: Value, /) -> Value:
    if isinstance(value, Object):
        raise NotNative
    items = containers.items_of(c, value)
    if isinstance(count := items.length(), str) or (items.is_uniform and count > _MAX_UNPACKED):
        raise NotNative
    return Record(tuple, tuple(items.item(index) for index in range(int(count))))


@native(dict)
def _dict(c: Flow, /, **entries: Value) -> Value:
    table = containers.new_dict(c)
    for key, value in entries.items():
        containers.set_item(c, table, Const(key), value)
    return table


def _as_kind(kind: type, c: Flow, value: Value, /) -> Value:
    if kind not in (int, float) and not isinstance(value, Number):
        return _on_array(c, _asarray(c, value, Const(kind)), functools.partial(arrays.unwrapped, c))
    number = _number(c, value)
    return Number(kind, scalars.convert(c, number.ref, number.dtype, DTYPES[kind], checked=True))


NATIVES |= {kind: functools.partial(_as_kind, kind) for kind in DTYPES if kind is not bool}


def _rounded(how: str, c: Flow, value: Value, /) -> Value:
    if (number := _number(c, value)).dtype.kind == "f":
        number = Number(number.kind, scalars.intrinsic(c, how, number.dtype, number.ref))
    return _as_kind(int, c, number)


def _c_math(name: str, count: int, c: Flow, *values: Value) -> Value:
    if len(values) != count:
        raise NotNative
    return scalars.c_math(c, name, *(_number(c, x) for x in values))


NATIVES |= {getattr(math, how): functools.partial(_rounded, how) for how in ("floor", "ceil", "trunc")}
NATIVES[round] = functools.partial(_rounded, "rint")
NATIVES |= {x: functools.partial(_c_math, x.__name__, 2) for x in (math.atan2, math.pow)}
for _function in (
    *(math.sin, math.cos, math.tan, math.asin, math.acos, math.atan, math.sinh, math.cosh, math.tanh),
    *(math.exp, math.expm1, math.log, math.log1p, math.log2, math.log10, math.sqrt, math.fabs, math.erf),
):
    NATIVES[_function] = functools.partial(_c_math, _function.__name__, 1)


@native(np.array)
def _array(c: Flow, value: Value, /, dtype: Value = NONE, *, copy: Value = _ONE) -> Value:
    return (
        arrays.as_array(c, value, _dtype(c, dtype)) if objects.known(c, copy) else _asarray(c, value, dtype)
    )


@native(np.asarray, np.asanyarray)
def _asarray(c: Flow, value: Value, /, dtype: Value = NONE) -> Value:
    wanted = _dtype(c, dtype)
    is_ready = isinstance(value, Array) and (wanted is None or wanted == value.dtype)
    return value if is_ready else arrays.as_array(c, value, wanted)


@native(np.full)
def _full(c: Flow, shape: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    def fill(source: Operand) -> Array:
        wanted = _dtype(c, dtype)
        result = arrays.allocate(c, source.dtype if wanted is None else wanted, shape_from(c, shape))
        return arrays.cast_into(c, result, source)

    return arrays.as_operands(c, fill, fill_value)


NATIVES[np.zeros] = NATIVES[np.empty] = lambda c, shape, dtype=NONE: _full(
    c, shape, Number(float, 0.0), dtype
)
NATIVES[np.ones] = lambda c, shape, dtype=NONE: _full(c, shape, Number(float, 1.0), dtype)


@native(np.reshape)
def _reshape(c: Flow, value: Value, shape: Value, /) -> Value:
    return _on_array(c, value, lambda array: arrays.reshaped(c, array, shape_from(c, shape)))


@native(np.ravel)
def _ravel(c: Flow, value: Value, /) -> Value:
    def ravel(array: Array) -> Array:
        if array.is_packed is not True:
            raise NotNative  # Only NumPy can tell whether the result is a view.
        return arrays.flat(c, array)

    return _on_array(c, value, ravel)


@native(np.transpose)
def _transpose(c: Flow, value: Value, /, axes: Value = NONE) -> Value:
    def transpose(array: Array) -> Array:
        labelled = np.empty(range(1, len(array.shape) + 1))
        shape = scalars.evaluate(c, np.transpose, labelled, objects.known(c, axes, True)).shape
        return arrays.permuted(array, [size - 1 for size in shape])

    return _on_array(c, value, transpose)


@native(np.moveaxis)
def _moveaxis(c: Flow, value: Value, /, source: Value, destination: Value) -> Value:
    def move(array: Array) -> Array:
        axes = list(range(len(array.shape)))
        axes.insert(_axis(c, destination, len(array.shape)), axes.pop(_axis(c, source, len(array.shape))))
        return arrays.permuted(array, axes)

    return _on_array(c, value, move)


@native(np.concatenate)
def _concatenate(c: Flow, values: Value, /, axis: Value = _ZERO, *, dtype: Value = NONE) -> Value:
    def join(*parts: Operand) -> Array:
        c.require(bool(parts) and all(map(arrays.shape_of, parts)))
        found, wanted = [x for x in parts if isinstance(x, Array)], _dtype(c, dtype)
        c.require(wanted is None or all(np.can_cast(x.dtype, wanted, "same_kind") for x in found))
        return arrays.concatenate(c, found, _axis(c, axis, len(found[0].shape)), wanted)

    if (items := objects.fixed_items(c, values)) is None:
        raise NotNative
    return arrays.as_operands(c, join, *items)


@native(np.nonzero)
def _nonzero(c: Flow, value: Value, /) -> Value:
    return _on_array(c, value, lambda array: Record(tuple, tuple(indexing.nonzero(c, array))))


@native(np.where)
def _where(c: Flow, condition: Value, a: Value | None = None, b: Value = NONE, /) -> Value:
    def choose(*operands: Operand) -> Array:
        dtype = np.result_type(
            *(objects.examples(c, x)[0] if isinstance(x, Number) else x.dtype for x in operands[1:])
        )

        def pick(test: Number, x: Number, y: Number) -> Ref:
            then, otherwise = scalars.as_dtype(c, x, dtype), scalars.as_dtype(c, y, dtype)
            return c.choose(scalars.is_true(c, test), then, otherwise, machine_type(dtype))

        return arrays.fill(c, arrays.allocate(c, dtype, arrays.common_shape(c, operands)), operands, pick)

    return _nonzero(c, condition) if a is None else arrays.as_operands(c, choose, condition, a, b)


@native(np.clip)
def _clip(c: Flow, value: Value, /, a_min: Value = NONE, a_max: Value = NONE) -> Value:
    def clip(*operands: Operand) -> Value:
        operands = tuple(arrays.unwrapped(c, x) if isinstance(x, Array) else x for x in operands)
        bounds = (objects.examples(c, x)[0] if isinstance(x, Number) else x.dtype for x in operands[1:])
        dtype = np.result_type(operands[0].dtype, *bounds)
        if dtype.kind in "iu" and dtype != INT and any(kind_of(x) is int for x in operands[1:]):
            limits = np.iinfo(dtype)  # NumPy ignores a bound that the dtype cannot hold.
            operands = tuple(
                Number(int, c.clamp(x.ref, limits.min, min(limits.max, 2**62)))
                if isinstance(x, Number) and x.kind is int
                else x
                for x in operands
            )

        def compute(*entries: Number) -> Ref:
            result, *limits = (scalars.as_dtype(c, x, dtype) for x in entries)
            for ufunc, limit in zip(steps, limits, strict=True):
                result = scalars.compute(c, ufunc, (dtype,) * 3, [result, limit])
            return result

        if not (shape := arrays.common_shape(c, operands)):
            return Number(dtype.type, compute(*(arrays.entry(c, x, ()) for x in operands)))
        return arrays.fill(c, arrays.allocate(c, dtype, shape), operands, compute)

    steps = {ufunc: x for ufunc, x in ((np.maximum, a_min), (np.minimum, a_max)) if not is_none(x)}
    return arrays.as_operands(c, clip, value, *steps.values())


def _reduce(
    ufunc: np.ufunc, c: Flow, value: Value, /, axis: Value = NONE, *, keepdims: Value = _FALSE
) -> Value:
    def reduce(array: Array) -> Value:
        dtype = BOOL if ufunc.__name__.startswith("logical") else ufunc.reduce(np.ones(1, array.dtype)).dtype
        along = None if is_none(axis) else _axis(c, axis, len(array.shape))
        result = arrays.reduce(c, ufunc, array, along, dtype)
        if not objects.known(c, keepdims):
            return result
        shape = [1 if along in (None, i) else size for i, size in enumerate(array.shape)]
        return arrays.reshaped(c, arrays.copied(c, result), shape)

    return _on_array(c, value, reduce)


for _ufunc, *_functions in (
    *((np.add, np.sum), (np.multiply, np.prod), (np.logical_or, np.any), (np.logical_and, np.all)),
    *((np.maximum, np.max, np.amax), (np.minimum, np.min, np.amin)),
):
    NATIVES |= dict.fromkeys(_functions, functools.partial(_reduce, _ufunc))


@native(np.arange)
def _arange(c: Flow, *bounds: Value, dtype: Value = NONE) -> Value:
    if not all(kind_of(x) in (int, np.int64) for x in bounds):
        raise NotNative
    items, wanted = containers.items_of(c, _range(c, *bounds)), _dtype(c, dtype)
    result = arrays.allocate(c, INT if wanted is None else wanted, [items.length()])
    with c.counting(result.shape[0]) as index:
        arrays.cast_into(c, arrays.row(c, result, index), scalars.as_number(items.item(index)))
    return result


def array_attribute(c: Flow, value: Operand, name: str) -> Value | None:
    shape = arrays.shape_of(value)
    match name:
        case "shape":
            return integers(*shape)
        case "ndim" | "size":
            return Number(int, len(shape) if name == "ndim" else c.product(shape))
        case "dtype":
            return Const(value.dtype)
        case "T" if isinstance(value, Array):
            return _transpose(c, value)
    return None
