"""Applies Python's operators to numbers, arrays and sequences."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline.compiler import arrays, containers, objects, scalars
from paceline.compiler.code import Ref
from paceline.compiler.flow import Flow
from paceline.compiler.values import (
    VIEWS,
    Array,
    Const,
    Container,
    NotNative,
    Number,
    Object,
    Record,
    Value,
    kind_of,
    options_of,
)

_MAX_REPEATED = 32


class Operator(NamedTuple):
    name: str
    """Is the name of its method, without the underscores."""
    ufunc: np.ufunc

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(operator, f"__{self.name}__")

    @property
    def is_comparison(self) -> bool:
        return self.ufunc.__name__ in scalars.RELATIONS


OPERATORS: dict[type, Operator] = {
    ast.Add: Operator("add", np.add),
    ast.Sub: Operator("sub", np.subtract),
    ast.Mult: Operator("mul", np.multiply),
    ast.Div: Operator("truediv", np.divide),
    ast.FloorDiv: Operator("floordiv", np.floor_divide),
    ast.Mod: Operator("mod", np.remainder),
    ast.Pow: Operator("pow", np.power),
    ast.MatMult: Operator("matmul", np.matmul),
    ast.BitAnd: Operator("and", np.bitwise_and),
    ast.BitOr: Operator("or", np.bitwise_or),
    ast.BitXor: Operator("xor", np.bitwise_xor),
    ast.LShift: Operator("lshift", np.left_shift),
    ast.RShift: Operator("rshift", np.right_shift),
    ast.USub: Operator("neg", np.negative),
    ast.UAdd: Operator("pos", np.positive),
    ast.Invert: Operator("invert", np.invert),
    ast.Eq: Operator("eq", np.equal),
    ast.NotEq: Operator("ne", np.not_equal),
    ast.Lt: Operator("lt", np.less),
    ast.LtE: Operator("le", np.less_equal),
    ast.Gt: Operator("gt", np.greater),
    ast.GtE: Operator("ge", np.greater_equal),
}
ABSOLUTE = Operator("abs", np.absolute)


def apply(c: Flow, op: Operator, *values: Value) -> Value:
    """Applies an operator to values that are not `Either`."""
    if all(isinstance(x, Const) for x in values):
        return objects.constant(c, scalars.evaluate(c, op.function, *(objects.known(c, x) for x in values)))
    if constants := [x.value for x in values if isinstance(x, Const)]:
        if isinstance(constants[0], int) and op.is_comparison:  # a member of an IntEnum
            return apply(c, op, *(scalars.as_number(x) if isinstance(x, Const) else x for x in values))
        is_plain = constants[0] is None or type(constants[0]) is str
        if is_plain and op.name in ("eq", "ne") and any(isinstance(x, Number | Record) for x in values):
            return Number(bool, op.name == "ne")
        c.require(constants[0] is not None or op.name in ("eq", "ne"), "computes with None")
        raise NotNative
    if len(numbers := [x for x in values if isinstance(x, Number)]) == len(values):
        return scalars.apply_operator(c, op.function, op.ufunc, numbers)
    if any(isinstance(x, Array) for x in values):
        return arrays.as_operands(c, functools.partial(_on_arrays, c, op), *values)
    return _on_sequences(c, op, values[0], values[-1])


def _on_arrays(c: Flow, op: Operator, *operands: Number | Array) -> Value:
    base, power = operands[0], operands[-1]
    if op.name == "pow" and isinstance(power, Number) and power.is_python and base.dtype.kind == "f":
        shortcuts: dict[Ref, np.ufunc] = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}  # as in NumPy
        if power.ref in shortcuts:
            return arrays.apply_ufunc(c, shortcuts[power.ref], base)
    return arrays.apply_ufunc(c, op.ufunc, *operands)


def _on_sequences(c: Flow, op: Operator, a: Value, b: Value) -> Value:
    if op.name == "mul" and isinstance(a, Number):
        a, b = b, a
    first, second = objects.fixed_items(c, a), objects.fixed_items(c, b)
    if first is None:
        raise NotNative
    is_alike = second is not None and isinstance(a, Container) == isinstance(b, Container)
    if op.name in ("eq", "ne") and second is not None:
        if not all(isinstance(x, Number) for one in (*first, *second) for x in options_of(one)):
            raise NotNative
        equal: Ref = is_alike and len(first) == len(second)
        for pair in zip(first, second, strict=True) if equal else ():
            equal = c.both(equal, truth(c, c.select(functools.partial(apply, c, OPERATORS[ast.Eq]), *pair)))
        return Number(bool, equal if op.name == "eq" else c.negate(equal))
    if op.name == "add" and second is not None and is_alike:
        items = (*first, *second)
    elif op.name == "mul" and kind_of(b) is int and objects.known(c, b) * len(first) <= _MAX_REPEATED:
        items = first * objects.known(c, b)
    else:
        raise NotNative
    return containers.new_list(c, items) if isinstance(a, Container) else Record(tuple, items)


def store_in_place(c: Flow, target: Array, result: Value) -> Array:
    """Finishes `target += ...`, or a call with `out=target`."""

    def store(source: Number | Array) -> None:
        c.require(bool(np.can_cast(source.dtype, target.dtype, "same_kind")), "raises UFuncTypeError")
        c.require(len(arrays.shape_of(source)) <= len(target.shape))
        arrays.assign(c, target, source)

    c.select(store, result)
    return target


def truth(c: Flow, value: Value) -> Ref:
    def test(one: Value) -> Number:
        match one:
            case Number():
                return Number(bool, scalars.is_true(c, one))
            case Const():
                return Number(bool, bool(one.value))
            case Array():
                c.require(c.compare("eq", c.product(one.shape), 1), "asks whether a whole array is true")
                return test(scalars.load(c, one.data, one.dtype))
            case Object():
                c.require(
                    c.compare("sle", 0, status := c.call("i32", "@PyObject_IsTrue", one.pointer), "i32")
                )
                return Number(bool, c.compare("ne", status, 0, "i32"))
            case Container() | Record() if (
                isinstance(one, Container) or one.is_tuple or one.kind in (range, *VIEWS)
            ):
                return Number(bool, c.compare("ne", containers.length(c, one), 0))
        return Number(bool, True)

    return scalars.as_number(c.select(test, value)).ref


def is_same(c: Flow, a: Value, b: Value) -> Number:
    """Returns `a is b`."""
    if isinstance(a, Const) and isinstance(b, Const):
        return Number(bool, a.value is b.value)
    if isinstance(a, Const) or isinstance(b, Const):
        is_object = isinstance(a, Object) or isinstance(b, Object)
        return Number(bool, is_object and c.compare("eq", objects.box(c, a), objects.box(c, b)))
    if a is b or kind_of(a) is not kind_of(b) or isinstance(a, Container) or isinstance(b, Container):
        return Number(bool, a is b)
    if isinstance(a, Number) and isinstance(b, Number) and a.dtype.kind == "b":
        return Number(bool, c.compare("eq", a.ref, b.ref, "i1"))
    is_certain = all(isinstance(x, Object) or (isinstance(x, Array) and x.is_whole is True) for x in (a, b))
    c.require(is_certain, "compares values with `is`. Use ==")
    return Number(bool, c.compare("eq", objects.box(c, a), objects.box(c, b)))
