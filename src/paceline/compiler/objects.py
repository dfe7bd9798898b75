"""Turns Python objects into values, checking their types, and values into Python objects."""

import contextlib
import copy
import enum
import functools
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.compiler import capi, journal
from paceline.compiler.code import PathEnded, Ref
from paceline.compiler.flow import Edge, Flow
from paceline.compiler.journal import Word
from paceline.compiler.profiles import CONTAINERS, DTYPES, MAPPINGS, MISSING, Option, Profile, is_constant
from paceline.compiler.values import (
    ABSENT,
    VIEWS,
    Array,
    Const,
    Container,
    Either,
    NotNative,
    Number,
    Object,
    Record,
    Value,
    key_of,
    machine_type,
)

Keywords = Mapping[str, Value]

_NEW_TYPE = "meets values of too many types, or an integer of more than 64 bits"
_LITERALS: dict[tuple[type, str], object] = {}  # One address for each, so that equal code is compiled once.


def read(c: Flow, pointer: Ref, profile: Profile, may_be_absent: bool = False) -> Value:
    """Returns the object as a value of one of the profile's types. The code gives up if it has another."""
    profile.read_in, edges, missed = c.knowledge.passes, list[Edge](), c.new_label()
    options = [option for option in profile.options.values() if option.example is not MISSING]
    if may_be_absent and len(options) < len(profile.options):
        c.jump_unless(c.compare("eq", pointer, 0), is_present := c.new_label())
        edges.append(c.depart(ABSENT))
        c.place(is_present)
    elif may_be_absent:
        c.jump_unless(c.compare("ne", pointer, 0), missed)
    for option in options:
        following = c.new_label()
        with contextlib.suppress(PathEnded):
            edges.append(
                c.depart(_unbox(c, pointer, option, functools.partial(c.jump_unless, label=following)))
            )
        c.place(following)
    c.jump(missed)
    c.place(missed)
    miss(c, pointer, profile)
    return c.join(edges)


def miss(c: Flow, pointer: Ref, profile: Profile) -> None:
    """Gives up, and has the profile learn this object's type."""
    c.store(journal.word(c, Word.MISSED), pointer)
    c.give_up(_NEW_TYPE, profile)


def _unbox(c: Flow, pointer: Ref, option: Option, check: Callable[[Ref], None]) -> Value:
    kind, example = option.kind, option.example
    if option.is_constant and kind is not str and kind not in DTYPES:
        check(c.compare("eq", pointer, c.address_of(example)))
        return Const(example)
    check(c.compare("eq", c.load(c.add(pointer, capi.TYPE)), c.address_of(kind)))
    if kind in DTYPES:
        ref = _unbox_number(c, pointer, kind, check)
        if not option.is_constant:
            return Number(kind, ref)
        check(c.compare("eq", ref, int(example), machine_type(DTYPES[kind])))
        return constant(c, example)
    if option.is_constant:
        check(c.compare("eq", c.call("i32", "@PyUnicode_Compare", pointer, literal(example)), 0, "i32"))
        return Const(example)
    if option.is_array:
        return _unbox_array(c, pointer, option, check)
    if option.parts is not None:
        first = capi.HEAD if kind is types.MethodType else capi.TUPLE_ITEMS
        if kind is not types.MethodType:
            check(c.compare("eq", c.load(c.add(pointer, capi.HEAD)), len(option.parts)))
        parts = (read(c, c.load(c.add(pointer, first + 8 * i)), x) for i, x in enumerate(option.parts))
        return Record(kind, tuple(parts))
    if kind is types.FunctionType:
        check(c.compare("eq", c.call("i64", "@PyFunction_GetCode", pointer), c.address_of(example.__code__)))
    return Object(option, pointer)


def _unbox_number(c: Flow, pointer: Ref, kind: type, check: Callable[[Ref], None]) -> Ref:
    if DTYPES[kind].kind == "b":
        return c.compare("eq", pointer, id(kind(True)))
    if kind is not int:
        return c.load(c.add(pointer, capi.HEAD), machine_type(DTYPES[kind]))
    ref = c.call("i64", "@PyLong_AsLongLongAndOverflow", pointer, overflow := c.words(0))
    check(c.compare("eq", c.load(overflow, "i32"), 0, "i32"))
    return ref


def _unbox_array(c: Flow, pointer: Ref, option: Option, check: Callable[[Ref], None]) -> Array:
    dtype, descriptor = np.dtype(option.example.dtype.char), c.load(c.add(pointer, capi.ARRAY_DTYPE))
    check(c.compare("eq", c.load(c.add(descriptor, capi.DTYPE_CHAR), "i8"), ord(dtype.char), "i8"))
    check(c.compare("ne", c.load(c.add(descriptor, capi.DTYPE_ORDER), "i8"), ord(">"), "i8"))
    check(c.compare("eq", c.load(c.add(pointer, capi.ARRAY_NDIM), "i32"), len(option.shape), "i32"))
    check(capi.has_flags(c, pointer, capi.ALIGNED | capi.PACKED * option.is_packed))

    def sizes(field: int) -> tuple[Ref, ...]:
        start = c.load(c.add(pointer, field))
        return tuple(c.load(c.add(start, 8 * axis)) for axis in range(len(option.shape)))

    shape = list(sizes(capi.ARRAY_SHAPE))
    for axis, size in enumerate(option.shape):
        if size is not None:
            check(c.compare("eq", shape[axis], size))
            shape[axis] = size
    strides = packed_strides(c, dtype, shape) if option.is_packed else sizes(capi.ARRAY_STRIDES)
    data = c.load(c.add(pointer, capi.ARRAY_DATA))
    return Array(dtype, data, tuple(shape), strides, pointer, True, option.is_packed, is_old=True)


def packed_strides(c: Flow, dtype: np.dtype, shape: Sequence[Ref]) -> tuple[Ref, ...]:
    return tuple(c.product([dtype.itemsize, *shape[axis + 1 :]]) for axis in range(len(shape)))


def constant(c: Flow, value: Any) -> Value:
    """Returns the value of an object that is known now. What it contains is read when the code runs."""
    kind = type(value)
    if kind in DTYPES and (kind is not int or abs(value) < 2**63):
        return Number(kind, value.item() if isinstance(value, np.generic) else value)
    if kind is tuple or kind is range or kind is slice:
        parts = value if kind is tuple else (value.start, value.stop, value.step)
        return Record(kind, tuple(constant(c, part) for part in parts))
    if is_constant(value) or isinstance(
        value, str | types.FunctionType | types.UnionType | np.finfo | np.iinfo
    ):
        return Const(value)
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        owner = constant(c, value.__self__)
        return Record(types.MethodType, (Const(getattr(value, "__func__", value.__name__)), owner))
    (profile := c.knowledge.profile(id(value))).observe(value)
    return read(c, c.address_of(value), profile)


def known(c: Flow, value: Value, in_containers: bool = False) -> Any:
    """Returns the Python object that a value is, or raises `NotNative` if that depends on the data."""
    match value:
        case Const() if value.value is not MISSING:
            return value.value
        case Number() if value.is_known:
            return value.kind(value.ref)
        case Record() if value.kind in (tuple, slice, range):
            items = [known(c, item, in_containers) for item in value.items]
            return tuple(items) if value.kind is tuple else value.kind(*items)
        case Container() if in_containers and value.kind is list:
            return [known(c, item, True) for item in content(c, value).items]
    raise NotNative


def content(c: Flow, container: Container) -> Record:
    if not isinstance(found := c.variables.get(container), Record):
        c.make_real(container)
    return found


def fixed_items(c: Flow, value: Value) -> tuple[Value, ...] | None:
    """Returns the items of a tuple, or of a list that lives in registers."""
    if isinstance(value, Container) and value.kind is list:
        return content(c, value).items
    return value.items if isinstance(value, Record) and value.is_tuple else None


def literal(value: object) -> int:
    """Returns the address of a text, a number or a tuple of those."""
    return id(
        _LITERALS.setdefault((type(value), repr(value)), sys.intern(value) if type(value) is str else value)
    )


def box(c: Flow, value: Value) -> Ref:
    """Returns the address of a Python object for the value."""
    match value:
        case Const() if value.value is not MISSING:
            return literal(value.value) if type(value.value) is str else c.address_of(value.value)
        case Number():
            return literal(known(c, value)) if value.is_known else _box_number(c, value)
        case Object():
            return value.pointer
        case Either():
            boxed = c.select(lambda option: Number(int, box(c, option)), value)
            assert isinstance(boxed, Number)
            return boxed.ref
        case Array():
            for site in value.sites:
                c.knowledge.let_escape(site)
            if value.is_whole is True:
                return value.owner
            return capi.new_view(c, value.dtype, value.shape, value.strides, value.data, value.owner)
        case Container():
            c.make_real(value)
        case Record() if value.kind is tuple:
            items = [box(c, item) for item in value.items]
            result = journal.keep(c, c.call("i64", "@PyTuple_New", len(items)))
            for index, item in enumerate(items):
                c.call("void", "@Py_IncRef", item)
                c.call("i32", "@PyTuple_SetItem", result, index, item)
            return result
        case Record() if isinstance(value.kind, type):
            return call(c, Const(value.kind), value.items, {})
        case Record() if value.kind in VIEWS:
            return call(c, value.kind, value.items, {})
    c.leave("keeps or passes on a function or a generator that it has made. Use a method or a list")


def _box_number(c: Flow, number: Number) -> Ref:
    if number.dtype.kind == "b":
        return c.choose(number.ref, id(number.kind(True)), id(number.kind(False)))
    if number.is_python:
        function = "@PyLong_FromLongLong" if number.kind is int else "@PyFloat_FromDouble"
        return journal.keep(c, c.call("i64", function, (machine_type(number.dtype), number.ref)))
    scalar = journal.keep(c, c.call("i64", "@PyType_GenericAlloc", id(number.kind), 0))
    c.store(c.add(scalar, capi.HEAD), number.ref, machine_type(number.dtype))
    return scalar


def call(c: Flow, function: Value | str, arguments: Sequence[Value], keywords: Keywords) -> Ref:
    """Has Python call a function, or the first argument's method of this name, and returns the result."""
    for value in (*arguments, *keywords.values()):
        is_iterator = isinstance(value, Object) and hasattr(value.option.kind, "__next__")
        c.require(not is_iterator, "advances an iterator, which cannot be undone. Keep an index instead")
    pointers = c.words(*(box(c, value) for value in (*arguments, *keywords.values())))
    names = literal(tuple(keywords)) if keywords else 0
    if isinstance(function, str):
        result = c.call(
            "i64", "@PyObject_VectorcallMethod", literal(function), pointers, len(arguments), names
        )
    else:
        result = c.call("i64", "@PyObject_Vectorcall", box(c, function), pointers, len(arguments), names)
    return journal.keep(c, result)


def call_and_read(c: Flow, function: Const | str, arguments: Sequence[Value], keywords: Keywords) -> Value:
    """Calls as `call` does. The result's type is foreseen by calling the function on examples."""
    kinds = (key_of(value) for value in (*arguments, *keywords.values()) if isinstance(value, Number | Array))
    profile = c.knowledge.profile(c.site, getattr(function, "value", function), *kinds, keeps_constants=False)
    profile.keeps_texts = False
    if isinstance(function, Const) and isinstance(function.value, enum.EnumType):
        for member in list[object](function.value):
            profile.observe(member)
    for which in (0, -1) if not profile.options else ():
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            given = [examples(c, value)[which] for value in arguments]
            named = {name: examples(c, value)[which] for name, value in keywords.items()}
            given = [copy.copy(x) if type(x) in CONTAINERS else x for x in given]  # The call may change them.
            if isinstance(function, str):
                owner = given[0] if type(given[0]) in CONTAINERS else copy.deepcopy(given[0])
                profile.observe(getattr(owner, function)(*given[1:], **named))
            else:
                profile.observe(function.value(*given, **named))
    return read(c, call(c, function, arguments, keywords), profile)


def examples(c: Flow, value: Value) -> list[Any]:
    """Returns objects that a value might be. They differ wherever it is not known."""
    match value:
        case Const():
            return [value.value]
        case Number():
            return [known(c, value)] if value.is_known else [value.kind(0), value.kind(1)]
        case Either():
            return [one for option in value.options for one in examples(c, option)]
        case Array():
            shapes = [[guess if isinstance(x, str) else int(x) for x in value.shape] for guess in (2, 3)]
            return [(np.eye(x[0], x[1]) if len(x) == 2 else np.ones(x)).astype(value.dtype) for x in shapes]
        case Object():
            return [_example_of(value.option)]
        case Record() if isinstance(value.kind, type):
            if not all(parts := [examples(c, item) for item in value.items]):
                return []
            rows = [[part[i % len(part)] for part in parts] for i in range(max(map(len, parts), default=1))]
            return [tuple(row) if value.kind is tuple else value.kind(*row) for row in rows]
        case Record() if value.kind in VIEWS:
            return [getattr(table, value.kind)() for table in examples(c, value.items[0])]
    return []


def _example_of(option: Option) -> Any:
    """Returns the option's example. An empty container is first given the items that it may come to have."""
    if not option.is_container or option.example:
        return option.example
    items = [_example_of(item) for item in option.items.options.values()]
    if option.kind not in MAPPINGS:
        return option.kind(items)
    named = {key: _example_of(x) for key, entry in option.entries.items() for x in entry.options.values()}
    (filled := copy.copy(option.example)).update(named)
    return filled


def expect(c: Flow, profile: Profile, value: Value) -> None:
    """Tells a profile of a value that the code puts in its place."""
    for example in examples(c, value):
        profile.observe(example)
