"""Reads and writes parts of arrays by NumPy's rules for indices, slices, masks and index arrays."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from paceline.compiler import arrays, objects, scalars
from paceline.compiler.arrays import Operand, Shape
from paceline.compiler.code import Cell, Ref
from paceline.compiler.flow import Flow
from paceline.compiler.scalars import INT
from paceline.compiler.values import Array, Const, NotNative, Number, Object, Record, Value, is_none

_OUT_OF_RANGE = "has an index that is out of range"


def whole_number(c: Flow, value: Value) -> Ref:
    """Returns what Python's `operator.index` would."""
    number = scalars.as_number(arrays.unwrapped(c, value) if isinstance(value, Array) else value)
    c.require(number.dtype.kind in "iu" or number.kind is bool, "uses something other than an integer as one")
    return scalars.convert(c, number.ref, number.dtype, INT, checked=True)


def position(c: Flow, index: Ref, size: Ref) -> Ref:
    """Returns the index, counted from the start. The code gives up if it is out of range."""
    index = c.add(index, c.choose(c.compare("slt", index, 0), size, 0))
    c.require(c.both(c.compare("sle", 0, index), c.compare("slt", index, size)), _OUT_OF_RANGE)
    return index


def count_between(c: Flow, start: Ref, stop: Ref, step: Ref) -> Ref:
    """Returns `len(range(start, stop, step))`."""
    c.require(c.compare("ne", step, 0))
    falls = c.compare("slt", step, 0)
    span = c.choose(falls, c.subtract(start, stop), c.subtract(stop, start))
    size = c.choose(falls, c.subtract(0, step), step)
    return c.choose(c.compare("slt", 0, span), c.divide(c.add(span, c.subtract(size, 1)), size), 0)


def slice_bounds(c: Flow, part: Record, size: Ref) -> tuple[Ref, Ref, int]:
    """Returns the first index of a slice, how many it has, and its step."""
    step = 1 if is_none(part.items[2]) else int(objects.known(c, part.items[2]))
    low, high = (0, size) if step > 0 else (-1, c.subtract(size, 1))

    def bound(value: Value, default: Ref) -> Ref:
        def clamped(one: Value) -> Number:
            if is_none(one):
                return Number(int, default)
            index = whole_number(c, one)
            return Number(
                int, c.clamp(c.add(index, c.choose(c.compare("slt", index, 0), size, 0)), low, high)
            )

        return scalars.as_number(c.select(clamped, value)).ref

    start, stop = (
        bound(part.items[0], low if step > 0 else high),
        bound(part.items[1], high if step > 0 else low),
    )
    return start, count_between(c, start, stop, step), step


def nonzero(c: Flow, mask: Array) -> list[Array]:
    """Returns, for each axis, the indices of the entries that are not zero."""
    found = [arrays.allocate(c, INT, [c.product(mask.shape)]) for _ in mask.shape]
    count = Cell(c, "i64", 0)
    with (
        arrays.positions(c, mask.shape) as index,
        c.only_if(scalars.is_true(c, arrays.entry(c, mask, index))),
    ):
        for array, coordinate in zip(found, index, strict=True):
            c.store(arrays.address(c, array, [count.get()]), coordinate)
        count.set(c.add(count.get(), 1))
    total = count.get()
    return [arrays.view(array, array.data, [total], array.strides, True) for array in found]


def get(c: Flow, array: Array, index: Value) -> Value:
    def read(*parts: Value) -> Operand:
        selection = _Selection(c, array, parts)
        if not selection.picks:
            return arrays.unwrapped(c, selection.rest) if selection.is_entry else selection.rest
        result = arrays.allocate(c, array.dtype, selection.shape)
        with selection.entries() as (at, address):
            value = scalars.load(c, address, array.dtype).ref
            scalars.store(c, arrays.address(c, result, at), array.dtype, value)
        return arrays.unwrapped(c, result)

    return c.select(read, *_parts(c, index))


def put(c: Flow, array: Array, index: Value, value: Value) -> None:
    def write(source: Operand, *parts: Value) -> None:
        parts = tuple(arrays.apart_from(c, array, x) if isinstance(x, Array) else x for x in parts)
        selection = _Selection(c, array, parts)
        if not selection.picks:
            arrays.assign(c, selection.rest, source)
            return
        source = arrays.broadcast(c, arrays.apart_from(c, array, source), selection.shape)
        with selection.entries() as (at, address):
            arrays.assign(c, arrays.view(array, address, (), ()), arrays.entry(c, source, at))

    def as_source(one: Value) -> Value:
        return one if isinstance(one, Number | Array) else arrays.as_array(c, one, array.dtype)

    c.select(write, c.select(as_source, value), *_parts(c, index))


def _parts(c: Flow, index: Value) -> list[Value]:
    def convert(part: Value) -> Value:
        if isinstance(part, Const):
            return part if part.value is None or part.value is Ellipsis else scalars.as_number(part)
        if isinstance(part, Array) and part.dtype.kind == "b":
            return arrays.unwrapped(c, part)
        is_ready = isinstance(part, Number | Array) or (isinstance(part, Record) and part.kind is slice)
        return part if is_ready else arrays.as_array(c, part)

    if isinstance(index, Object) and issubclass(index.option.kind, tuple):
        raise NotNative
    parts = index.items if isinstance(index, Record) and index.is_tuple else [index]
    return [c.select(convert, part) for part in parts]


@dataclasses.dataclass
class _Pick:
    """Is an index array, and the axis that it picks from."""

    indices: Operand
    size: Ref
    stride: Ref


class _Selection:
    """Splits an index into the view that its integers and slices leave, and the picks of its arrays."""

    def __init__(self, c: Flow, array: Array, parts: tuple[Value, ...]) -> None:
        self._c, self.picks = c, list[_Pick]()
        self.is_entry = all(isinstance(part, Number) for part in parts)
        is_packed = array.is_packed is True and all(isinstance(part, Number) for part in parts[:-1])
        axes, data = list(zip(array.shape, array.strides, strict=True)), array.data
        kept, places = list[tuple[Ref, Ref]](), set[int]()
        spare = len(axes) - sum(map(_axes_taken, parts))
        c.require(spare >= 0, "has too many indices")
        for part in parts:
            if isinstance(part, Const):
                kept += [(1, 0)] if part.value is None else [axes.pop(0) for _ in range(spare)]
            elif isinstance(part, Record):
                size, stride = axes.pop(0)
                start, count, step = slice_bounds(c, part, size)
                data, is_packed = c.add(data, c.multiply(start, stride)), is_packed and step == 1
                kept.append((count, c.multiply(stride, step)))
            elif isinstance(part, Number):
                if part.dtype.kind == "b":
                    raise NotNative
                size, stride = axes.pop(0)
                data = c.add(data, c.multiply(position(c, whole_number(c, part), size), stride))
            elif isinstance(part, Array):
                if part.dtype.kind == "b":
                    arrays.require_shape(c, part.shape, [size for size, _ in axes[: len(part.shape)]])
                self.picks += [
                    _Pick(x, *axes.pop(0)) for x in (nonzero(c, part) if part.dtype.kind == "b" else [part])
                ]
            if isinstance(part, Number | Array):
                places.add(len(kept))
        kept += axes
        self.rest = arrays.view(array, data, [size for size, _ in kept], [x for _, x in kept], is_packed)
        self._picked = arrays.common_shape(c, [pick.indices for pick in self.picks])
        self._place = min(places) if len(places) == 1 else 0  # Picks that a slice separates come first.
        self.shape = [*self.rest.shape[: self._place], *self._picked, *self.rest.shape[self._place :]]

    @contextlib.contextmanager
    def entries(self) -> Iterator[tuple[Shape, Ref]]:
        """Repeats the block for each entry, with its index in the selection and its address."""
        c, start, end = self._c, self._place, self._place + len(self._picked)
        indices = [arrays.broadcast(c, pick.indices, self._picked) for pick in self.picks]
        with arrays.positions(c, self.shape) as at:
            picked = [whole_number(c, arrays.entry(c, x, at[start:end])) for x in indices]
            offsets = [
                c.multiply(position(c, i, x.size), x.stride) for i, x in zip(picked, self.picks, strict=True)
            ]
            yield at, functools.reduce(c.add, offsets, arrays.address(c, self.rest, [*at[:start], *at[end:]]))


def _axes_taken(part: Value) -> int:
    if isinstance(part, Array) and part.dtype.kind == "b":
        return len(part.shape)
    return 0 if isinstance(part, Const) else 1
