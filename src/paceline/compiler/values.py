"""Defines what the compiler knows of a Python value: its type exactly, and its content or where that is."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.compiler.code import Ref
from paceline.compiler.profiles import DTYPES, MISSING, Option

Site = tuple[int, ...]
"""Names an expression, and the calls through which it was reached."""


class NotNative(Exception):
    """Is raised when a function has no machine code for these arguments, so that Python's must be called."""


class Value:
    """Is the base of all values."""


@dataclasses.dataclass(frozen=True, eq=False)
class Const(Value):
    """Is an object that cannot change, and that is known while compiling: None, a text, a function."""

    value: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Number(Value):
    """Is a number of Python's or NumPy's."""

    kind: type
    ref: Ref

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.kind]

    @property
    def is_known(self) -> bool:
        return not isinstance(self.ref, str)

    @property
    def is_python(self) -> bool:
        return self.kind in (bool, int, float)


@dataclasses.dataclass(frozen=True, eq=False)
class Array(Value):
    """Is a NumPy array or a view of one. Its strides are in bytes."""

    dtype: np.dtype
    data: Ref
    shape: tuple[Ref, ...]
    strides: tuple[Ref, ...]
    owner: Ref = 0
    """Is the address of the `ndarray` that has the memory, or 0 for a temporary, which needs none."""
    is_whole: Ref = False
    """Is true if this is the owner itself."""
    is_packed: Ref = False
    """Is true if the entries are known to be adjacent, in C's order."""
    is_old: Ref = False
    """Is true if the memory may be older than this call, so that a change to it must be noted."""
    sites: frozenset[Site] = frozenset()
    """Holds the expressions that may have allocated it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Record(Value):
    """Is a fixed number of values, such as a tuple, a slice, a range, a `zip` or a bound method."""

    kind: Any
    items: tuple[Value, ...]

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.kind, type) and issubclass(self.kind, tuple)


@dataclasses.dataclass(frozen=True, eq=False)
class Container(Value):
    """Is a list or dict that exists only while compiling. Its content is a `Record` among the variables.

    For a dict, the keys are that record's `kind`.
    """

    kind: type
    site: Site


@dataclasses.dataclass(frozen=True, eq=False)
class Object(Value):
    """Is any other Python object, by its address."""

    option: Option
    pointer: Ref


@dataclasses.dataclass(frozen=True, eq=False)
class Either(Value):
    """Is one of several values of different types. `tag` holds its position among them."""

    tag: Ref
    options: tuple[Value, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Generator(Value):
    """Is a generator that is yet to start. `run` writes its loops around what its argument writes."""

    run: Callable[[Callable[[Value], None]], object]


NONE, ABSENT = Const(None), Const(MISSING)
SPENT = Generator(lambda _: None)
"""Stands for an iterator that the code cannot follow any more, and gives up on."""
ITERATORS, VIEWS = (zip, enumerate, reversed), ("keys", "values", "items")
"""Are the kinds of the records that iterate over their items: once, or as a dict's view."""


def kind_of(value: Value) -> type:
    """Returns what Python's `type` would."""
    match value:
        case Const():
            return type(value.value)
        case Array():
            return np.ndarray
        case Object():
            return value.option.kind
        case Number() | Container() | Record() if isinstance(value.kind, type):
            return value.kind
    raise NotNative


def key_of(value: Value) -> object:
    """Returns a key that two values share if one set of registers can hold either."""
    match value:
        case Const():
            return Const, value.value if type(value.value) is str else id(value.value)
        case Number():
            return value.kind
        case Array():
            return value.dtype.char, len(value.shape)
        case Record() if value.kind in ITERATORS + VIEWS:
            return Record, value.kind, *map(key_of, value.items)
        case Record():
            return Record, value.kind, len(value.items)
        case Object():
            return value.option if value.option.is_container else (Object, value.option.key)
    return value


def options_of(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def is_iterator(value: Value) -> bool:
    return isinstance(value, Generator) or (isinstance(value, Record) and value.kind in ITERATORS)


def is_array_like(value: Value) -> bool:
    """Returns whether this is an array with rules of its own, such as a masked array or a table."""
    return isinstance(value, Object) and hasattr(value.option.kind, "__array__")


def is_none(value: Value) -> bool:
    return isinstance(value, Const) and value.value is None


def is_absent(value: Value) -> bool:
    return isinstance(value, Const) and value.value is MISSING


def integers(*refs: Ref) -> Record:
    return Record(tuple, tuple(Number(int, ref) for ref in refs))


def machine_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
