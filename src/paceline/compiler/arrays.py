"""Makes, fills, combines and reduces arrays with plain loops."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paceline.compiler import capi, journal, objects, scalars
from paceline.compiler.code import RAISES, Cell, Ref
from paceline.compiler.flow import Flow
from paceline.compiler.profiles import DTYPES, is_constant
from paceline.compiler.values import (
    NONE,
    Array,
    Const,
    NotNative,
    Number,
    Record,
    Value,
    integers,
    is_none,
    machine_type,
    options_of,
)

Shape = Sequence[Ref]
Operand = Number | Array

_MAX_FOLDED = 4096
_PAIRWISE_FROM = 8  # NumPy adds fewer floats than this one after another.


def allocate(c: Flow, dtype: np.dtype, shape: Shape) -> Array:
    """Returns a new array. It is an `ndarray` only if an earlier pass has seen it outlive the call."""
    if dtype.type not in DTYPES:
        raise NotNative
    for size in shape:
        c.require(c.both(c.compare("sle", 0, size), c.compare("slt", size, 2 ** (56 // len(shape)))))
    if c.site in c.knowledge.escaping:
        owner = capi.new_array(c, dtype, tuple(shape))
        data: Ref = c.load(c.add(owner, capi.ARRAY_DATA))
    else:
        owner, data = 0, journal.allocate(c, c.product([dtype.itemsize, *shape]))
    strides = objects.packed_strides(c, dtype, shape)
    return Array(dtype, data, tuple(shape), strides, owner, True, True, sites=frozenset([c.site]))


def view(array: Array, data: Ref, shape: Shape, strides: Shape, is_packed: Ref = False) -> Array:
    layout = tuple(shape), tuple(strides)
    return Array(array.dtype, data, *layout, array.owner, False, is_packed, array.is_old, array.sites)


def permuted(array: Array, axes: Sequence[int]) -> Array:
    is_packed = list(axes) == sorted(axes) and array.is_packed
    return view(
        array, array.data, [array.shape[i] for i in axes], [array.strides[i] for i in axes], is_packed
    )


def row(c: Flow, array: Array, index: Ref) -> Array:
    """Returns `array[index, ...]` for an index that is in range."""
    return view(array, address(c, array, [index]), array.shape[1:], array.strides[1:], array.is_packed)


def unwrapped(c: Flow, array: Array) -> Operand:
    """Returns the number in an array without axes, as most of NumPy's functions do."""
    return array if array.shape else scalars.load(c, array.data, array.dtype)


def shape_of(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, Array) else ()


def address(c: Flow, array: Array, index: Shape) -> Ref:
    return c.add(array.data, _offset(c, array, index))


def _offset(c: Flow, array: Array, index: Shape) -> Ref:
    return functools.reduce(c.add, [0, *map(c.multiply, index, array.strides)])


def entry(c: Flow, operand: Operand, index: Shape) -> Number:
    if isinstance(operand, Number):
        return operand
    return scalars.load(c, operand.data, operand.dtype, _offset(c, operand, index))


@contextlib.contextmanager
def positions(c: Flow, shape: Shape) -> Iterator[list[Ref]]:
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(c.counting(size)) for size in shape]


def common_shape(c: Flow, operands: Sequence[Operand]) -> Shape:
    shapes, result = [shape_of(x) for x in operands], list[Ref]()
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        known = [size for size in sizes if not isinstance(size, str)]
        widest = functools.reduce(lambda a, b: c.choose(c.compare("eq", a, 1), b, a), known or sizes or [1])
        result.append(widest)
    return result


def broadcast(c: Flow, operand: Operand, shape: Shape) -> Operand:
    if isinstance(operand, Number):
        return operand
    extra = len(shape) - len(operand.shape)
    strides: list[Ref] = [0] * extra
    for axis, (size, stride) in enumerate(zip(operand.shape, operand.strides, strict=True), extra):
        matches = axis >= 0 and c.compare("eq", size, shape[axis])
        c.require(c.either(matches, c.compare("eq", size, 1)))
        strides += [c.choose(matches, stride, 0)] if axis >= 0 else []
    return view(operand, operand.data, shape, strides)


def require_shape(c: Flow, found: Shape, wanted: Shape, reason: str = RAISES) -> None:
    c.require(len(found) == len(wanted), reason)
    for size, other in zip(found, wanted, strict=True):
        c.require(c.compare("eq", size, other), reason)


def fill(c: Flow, target: Array, operands: Sequence[Operand], compute: Callable[..., Ref]) -> Array:
    """Sets each entry to `compute` of the operands' entries, which are broadcast."""
    operands = [broadcast(c, operand, target.shape) for operand in operands]
    with positions(c, target.shape) as index:
        result = compute(*(entry(c, operand, index) for operand in operands))
        scalars.store(c, target.data, target.dtype, result, _offset(c, target, index))
    return target


def cast_into(c: Flow, target: Array, source: Operand) -> Array:
    is_single = isinstance(source, Number)
    return fill(c, target, [source], lambda x: scalars.convert(c, x.ref, x.dtype, target.dtype, is_single))


def copied(c: Flow, source: Operand, dtype: np.dtype | None = None) -> Array:
    return cast_into(c, allocate(c, source.dtype if dtype is None else dtype, shape_of(source)), source)


def folded(c: Flow, result: object) -> Value:
    """Returns the result of a call that was made while compiling, if every call can share or copy it."""
    if type(result) is tuple:
        return Record(tuple, tuple(folded(c, part) for part in result))
    if type(result) is np.ndarray and result.dtype.type in DTYPES and result.size <= _MAX_FOLDED:
        array, data = allocate(c, result.dtype, result.shape), objects.literal(result.tobytes())
        c.copy_bytes(array.data, data + bytes.__basicsize__ - 1, result.nbytes)
        return array
    if type(result) in DTYPES or is_constant(result) or isinstance(result, str | range | np.finfo | np.iinfo):
        return objects.constant(c, result)
    raise NotNative


def before_change(c: Flow, array: Array) -> None:
    """Makes sure that the array may be written, and notes the memory that it spans."""
    if array.is_old is False:
        return
    with c.only_if(array.is_old):
        c.require(capi.has_flags(c, array.owner, capi.WRITEABLE))
    low, high = array.data, c.add(array.data, array.dtype.itemsize)
    for size, stride in zip(array.shape, array.strides, strict=True):
        reach = c.multiply(c.subtract(size, 1), stride)
        falls = c.compare("slt", reach, 0)
        low, high = c.add(low, c.choose(falls, reach, 0)), c.add(high, c.choose(falls, 0, reach))
    with c.only_if(c.both(array.is_old, c.compare("ne", c.product(array.shape), 0))):
        journal.save_bytes(c, low, c.subtract(high, low))


def apart_from(c: Flow, target: Array, source: Operand) -> Operand:
    """Returns `source`, or a copy if changing `target` might change it."""
    if isinstance(source, Number):
        return source
    are_old = source.is_old is not False and target.is_old is not False
    is_exposed = (source.is_old is not False or target.is_old is not False) and 0 not in (
        source.owner,
        target.owner,
    )
    return copied(c, source) if are_old or is_exposed or source.sites & target.sites else source


def assign(c: Flow, target: Array, source: Operand) -> None:
    c.require(bool(target.shape) or not shape_of(source))
    source = apart_from(c, target, source)
    before_change(c, target)
    cast_into(c, target, source)


def as_operands(c: Flow, write: Callable[..., Value | None], *values: Value) -> Value:
    """Writes `write(*values)` with any sequence among the values turned into an array."""

    def as_operand(value: Value) -> Value:
        return value if isinstance(value, Number | Array) else as_array(c, value)

    return c.select(write, *(c.select(as_operand, value) for value in values))


def as_array(c: Flow, value: Value, dtype: np.dtype | None = None) -> Value:
    """Returns a new array, as `np.array` does. Its dtype may depend on the data."""
    if isinstance(value, Number | Array):
        return copied(c, value, dtype)
    if objects.fixed_items(c, value) is None:
        return _converted_by_numpy(c, value, dtype)

    def build(found: Const, shape: Record) -> Array:
        sizes = [scalars.as_number(size).ref for size in shape.items]
        target = allocate(c, scalars.FLOAT if found.value is None else found.value, sizes)
        _write_nested(c, target, nested)
        return target

    nested = _nested(c, value)
    found = _promoted(c, NONE, nested) if dtype is None else Const(dtype)
    return c.select(build, found, _nested_shape(c, nested))


def _converted_by_numpy(c: Flow, value: Value, dtype: np.dtype | None) -> Value:
    def require_array(result: Value) -> Value:
        if not isinstance(result, Array):
            raise NotNative
        return result

    return c.select(require_array, objects.call_and_read(c, Const(np.array), [value, Const(dtype)], {}))


def _nested(c: Flow, value: Value) -> Value:
    """Returns the value as tuples whose leaves are numbers and arrays."""

    def convert(one: Value) -> Value:
        if (rows := objects.fixed_items(c, one)) is not None:
            return Record(tuple, tuple(_nested(c, x) for x in rows))
        if isinstance(one, Const):
            c.require(not is_none(one), "puts None in an array")
            return scalars.as_number(one)
        return one if isinstance(one, Number | Array) else _converted_by_numpy(c, one, None)

    is_ready = all(isinstance(x, Number | Array) for x in options_of(value))
    return value if is_ready else c.select(convert, value)


def _promoted(c: Flow, so_far: Value, nested: Value) -> Value:
    def widen(found: Const, one: Value) -> Value:
        if isinstance(one, Record):
            return functools.reduce(functools.partial(_promoted, c), [found, *one.items])
        assert isinstance(one, Number | Array)
        dtype = one.dtype if found.value is None else np.promote_types(found.value, one.dtype)
        return Const(np.dtype(dtype.char))

    return c.select(widen, so_far, nested)


def _nested_shape(c: Flow, nested: Value) -> Value:
    def measure(one: Value) -> Value:
        if not isinstance(one, Record):
            return integers(*getattr(one, "shape", ()))
        inner = _nested_shape(c, one.items[0]) if one.items else integers()
        return c.select(lambda rest: Record(tuple, (Number(int, len(one.items)), *rest.items)), inner)

    return c.select(measure, nested)


def _write_nested(c: Flow, target: Array, nested: Value) -> None:
    def write(one: Operand | Record) -> None:
        if not isinstance(one, Record):
            require_shape(c, shape_of(one), target.shape)
            cast_into(c, target, one)
            return
        require_shape(c, [len(one.items)], target.shape[:1])
        for index, item in enumerate(one.items):
            _write_nested(c, row(c, target, index), item)

    c.select(write, nested)


def reshaped(c: Flow, array: Array, shape: Shape) -> Array:
    """Returns a view in another shape, in which one size may be -1."""
    if len(array.shape) == 1 and list(shape) == [-1]:
        return array
    if array.is_packed is not True:
        raise NotNative  # Only NumPy can tell whether the result is a view.
    count = c.product(array.shape)
    if -1 in shape:
        c.require(c.compare("slt", 0, rest := c.product(size for size in shape if size != -1)))
        shape = [c.divide(count, rest) if size == -1 else size for size in shape]
    for size in shape:
        c.require(c.compare("sle", 0, size))
    c.require(c.compare("eq", c.product(shape), count))
    return view(array, array.data, shape, objects.packed_strides(c, array.dtype, shape), True)


def flat(c: Flow, array: Array) -> Array:
    return reshaped(c, array if array.is_packed is True or len(array.shape) == 1 else copied(c, array), [-1])


def apply_ufunc(c: Flow, ufunc: np.ufunc, *operands: Operand) -> Value:
    operands = tuple(unwrapped(c, x) if isinstance(x, Array) else x for x in operands)
    if ufunc is np.matmul:
        return _matmul(c, *operands)
    if ufunc.signature:
        raise NotNative
    if len(numbers := [x for x in operands if isinstance(x, Number)]) == len(operands):
        return scalars.apply_ufunc(c, ufunc, numbers)
    dtypes = scalars.loop_dtypes(c, ufunc, operands)
    result = allocate(c, dtypes[-1], common_shape(c, operands))
    if scalars.is_inline(ufunc, dtypes):

        def compute(*entries: Number) -> Ref:
            refs = [scalars.as_dtype(c, x, dtype) for x, dtype in zip(entries, dtypes, strict=False)]
            return scalars.compute(c, ufunc, dtypes, refs)

        return fill(c, result, operands, compute)
    typed = [in_dtype(c, x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]
    all_arrays = [
        *(x for x in (broadcast(c, x, result.shape) for x in typed) if isinstance(x, Array)),
        result,
    ]
    with positions(c, result.shape[:-1]) as index:
        starts, strides = [address(c, x, index) for x in all_arrays], [x.strides[-1] for x in all_arrays]
        scalars.call_loop(c, ufunc, dtypes, starts, result.shape[-1:], strides)
    return result


def in_dtype(c: Flow, operand: Operand, dtype: np.dtype) -> Array:
    return operand if isinstance(operand, Array) and operand.dtype == dtype else copied(c, operand, dtype)


def _matmul(c: Flow, a: Operand, b: Operand) -> Operand:
    if not (isinstance(a, Array) and isinstance(b, Array) and max(len(a.shape), len(b.shape)) <= 2):
        raise NotNative
    dtypes = scalars.loop_dtypes(c, np.matmul, [a, b])
    a, b = in_dtype(c, a, dtypes[0]), in_dtype(c, b, dtypes[1])
    c.require(c.compare("eq", a.shape[-1], b.shape[0]))
    result = allocate(c, dtypes[2], [*a.shape[:-1], *b.shape[1:]])
    rows, columns = a.shape[0] if a.shape[1:] else 1, b.shape[1] if b.shape[1:] else 1
    left, right = (0, *a.strides)[-2:], (*b.strides, 0)[:2]
    own = result.strides[0] if a.shape[1:] else 0, result.strides[-1] if b.shape[1:] else 0
    sizes, strides = [1, rows, a.shape[-1], columns], [0, 0, 0, *left, *right, *own]
    scalars.call_loop(c, np.matmul, dtypes, [a.data, b.data, result.data], sizes, strides)
    return unwrapped(c, result)


def reduce(c: Flow, ufunc: np.ufunc, array: Array, axis: int | None, dtype: np.dtype) -> Operand:
    """Combines the entries along an axis, or all of them, in the order in which NumPy does."""
    if axis is None:
        array, axis = flat(c, array), 0
    is_last = axis == len(array.shape) - 1
    array = permuted(array, [*(i for i in range(len(array.shape)) if i != axis), axis])
    count, dtypes = array.shape[-1], (dtype,) * 3
    is_pairwise = (
        ufunc is np.add and dtype.kind == "f" and (isinstance(count, str) or count >= _PAIRWISE_FROM)
    )
    array = in_dtype(c, array, dtype) if is_pairwise else array
    c.require(ufunc.identity is not None or c.compare("slt", 0, count))
    result = allocate(c, dtype, array.shape[:-1])
    with positions(c, result.shape) as index:
        target = address(c, result, index)
        start = entry(c, array, index).ref if ufunc.identity is None else dtype.type(ufunc.identity).item()
        if is_pairwise and is_last:
            scalars.store(c, target, dtype, start)
            addresses = [target, address(c, array, index), target]
            scalars.call_loop(c, ufunc, dtypes, addresses, [count], [0, array.strides[-1], 0])
        else:
            total = Cell(c, machine_type(dtype), start)
            with c.counting(count) as position:
                value = scalars.as_dtype(c, entry(c, array, [*index, position]), dtype)
                total.set(scalars.compute(c, ufunc, dtypes, [total.get(), value]))
            scalars.store(c, target, dtype, total.get())
    return unwrapped(c, result)


def concatenate(c: Flow, parts: Sequence[Array], axis: int, dtype: np.dtype | None) -> Array:
    c.require(bool(parts) and all(len(part.shape) == len(parts[0].shape) > axis for part in parts))
    shape, start = list(parts[0].shape), Number(int, 0).ref
    shape[axis] = functools.reduce(c.add, [part.shape[axis] for part in parts])
    result = allocate(c, np.result_type(*(part.dtype for part in parts)) if dtype is None else dtype, shape)
    for part in parts:
        shape[axis] = part.shape[axis]
        require_shape(c, part.shape, shape)
        data = c.add(result.data, c.multiply(start, result.strides[axis]))
        cast_into(c, dataclasses.replace(result, data=data, shape=tuple(shape)), part)
        start = c.add(start, part.shape[axis])
    return result
