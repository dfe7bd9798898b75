"""Computes with single numbers, by Python's rules or NumPy's. Where those raise, the code gives up."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paceline.compiler import capi, objects
from paceline.compiler.code import RAISES, Cell, Ref, literal
from paceline.compiler.flow import Flow
from paceline.compiler.profiles import DTYPES
from paceline.compiler.values import Array, Const, NotNative, Number, Value, machine_type

BOOL, INT, FLOAT = DTYPES[bool], DTYPES[int], DTYPES[float]

RELATIONS = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"}
RELATIONS |= {"greater": "gt", "greater_equal": "ge"}

_TOO_LARGE = "needs an integer of more than 64 bits"
_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul"}
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor"}
_ON_BOOLS = _BITWISE | {"add": "or", "multiply": "and", "maximum": "or", "minimum": "and"}
_INTRINSICS = {"sqrt": "sqrt", "absolute": "fabs", "fabs": "fabs", "floor": "floor", "ceil": "ceil"}
_INTRINSICS |= {"rint": "rint", "trunc": "trunc"}
_INLINE = {*RELATIONS, *_ARITHMETIC, *_BITWISE, *_LOGICAL, "logical_not", "invert", "maximum", "minimum"}
_INLINE |= {"negative", "positive", "square", "absolute"}
_INLINE_BY_KIND = {
    "f": {*_INTRINSICS, "divide", "isnan", "isfinite"},
    "i": {"floor_divide", "remainder", "sign"},
}


def evaluate(c: Flow, function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    """Calls a function while compiling. If that raises, so would Python, and the code gives up."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments, **keywords)
    except Exception as error:
        c.leave(f"raises {type(error).__name__}")


def as_number(value: Value) -> Number:
    """Returns a number, or the integer that a member of an `IntEnum` stands for."""
    if isinstance(value, Const) and isinstance(value.value, int) and abs(value.value) < 2**63:
        return Number(int, int(value.value))
    if not isinstance(value, Number):
        raise NotNative
    return value


def is_true(c: Flow, number: Number) -> Ref:
    return convert(c, number.ref, number.dtype, BOOL)


def convert(c: Flow, ref: Ref, source: np.dtype, target: np.dtype, checked: bool = False) -> Ref:
    """Casts as `astype` does. If `checked`, the code gives up on an integer that does not fit."""
    before, after = machine_type(source), machine_type(target)
    if (source.kind, before) == (target.kind, after):
        return ref
    if target.kind in "iu" and source.kind != "b" and (checked or source.kind == "f"):
        c.require(_fits(c, ref, source, target))
    if not isinstance(ref, str):
        with np.errstate(all="ignore"):
            return np.array(ref, source).astype(target).item()
    if target.kind == "b":
        return c.binary("fcmp une" if source.kind == "f" else "icmp ne", before, ref, 0)
    sign = "s" if "i" in (source.kind, target.kind if source.kind == "f" else "") else "u"
    if "f" in (source.kind, target.kind):
        between = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        operation = (
            f"{sign}itofp" if source.kind != "f" else f"fpto{sign}i" if target.kind != "f" else between
        )
    elif before == after:
        return ref
    else:
        grows = source.kind == "b" or target.itemsize > source.itemsize
        operation = ("sext" if sign == "s" else "zext") if grows else "trunc"
    return c.cast(operation, before, ref, after)


def _fits(c: Flow, ref: Ref, source: np.dtype, target: np.dtype) -> Ref:
    low, high = int(np.iinfo(target).min), int(np.iinfo(target).max)
    if not isinstance(ref, str):
        return low - 1 < ref < high + 1
    if source.kind == "f":
        wide = convert(c, ref, source, FLOAT)
        return c.both(compare(c, "gt", FLOAT, wide, low - 1.0), compare(c, "lt", FLOAT, wide, high + 1.0))
    low, high = max(low, int(np.iinfo(source).min)), min(high, int(np.iinfo(source).max))
    return c.both(compare(c, "ge", source, ref, low), compare(c, "le", source, ref, high))


def as_dtype(c: Flow, number: Number, dtype: np.dtype) -> Ref:
    """Converts an operand. A Python integer must fit."""
    return convert(c, number.ref, number.dtype, dtype, checked=number.is_python)


def compare(c: Flow, relation: str, dtype: np.dtype, a: Ref, b: Ref) -> Ref:
    if not (isinstance(a, str) or isinstance(b, str)):
        return bool(getattr(operator, relation)(a, b))
    if dtype.kind == "f":
        return c.binary(f"fcmp {'u' if relation == 'ne' else 'o'}{relation}", machine_type(dtype), a, b)
    sign = "" if relation in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
    return c.binary(f"icmp {sign}{relation}", machine_type(dtype), a, b)


def is_finite(c: Flow, dtype: np.dtype, ref: Ref) -> Ref:
    return compare(c, "lt", dtype, intrinsic(c, "fabs", dtype, ref), math.inf)


def intrinsic(c: Flow, name: str, dtype: np.dtype, *refs: Ref) -> Ref:
    kind = machine_type(dtype)
    return c.call(kind, f"@llvm.{name}.f{8 * dtype.itemsize}", *((kind, ref) for ref in refs))


def loop_dtypes(c: Flow, ufunc: np.ufunc, operands: Sequence[Number | Array]) -> tuple[np.dtype, ...]:
    """Asks NumPy in which dtypes it would compute, and what it would return."""
    is_weak = [isinstance(x, Number) and x.kind in (int, float) for x in operands]
    if all(is_weak) or (ufunc.__name__ in RELATIONS and all(x.dtype.kind != "f" for x in operands)):
        # NumPy compares integers by their values, even where one is too large.
        is_weak = [False] * len(operands)
    kinds = [getattr(x, "kind", None) if weak else x.dtype for x, weak in zip(operands, is_weak, strict=True)]
    dtypes = evaluate(c, ufunc.resolve_dtypes, (*kinds, *[None] * ufunc.nout))
    if ufunc.nout != 1 or not all(dtype.type in DTYPES for dtype in dtypes):
        raise NotNative
    return tuple(dtypes)


def is_inline(ufunc: np.ufunc, dtypes: Sequence[np.dtype]) -> bool:
    """Returns whether `compute` writes instructions, rather than calling NumPy's function."""
    names = _INLINE | _INLINE_BY_KIND.get(dtypes[0].kind, set())
    is_uniform = len({(dtype.kind, dtype.itemsize) for dtype in dtypes[:-1]}) == 1
    return is_uniform and ufunc.__name__ in names and getattr(np, ufunc.__name__) is ufunc


def compute(c: Flow, ufunc: np.ufunc, dtypes: tuple[np.dtype, ...], refs: Sequence[Ref]) -> Ref:
    """Applies a ufunc to operands that have its loop's dtypes."""
    if is_inline(ufunc, dtypes):
        return _instructions(c, ufunc.__name__, dtypes[0], refs[0], refs[-1])
    room = c.words(*[0] * len(dtypes))
    addresses = [c.add(room, 8 * index) for index in range(len(dtypes))]
    for address, dtype, ref in zip(addresses, dtypes, refs, strict=False):
        store(c, address, dtype, ref)
    call_loop(c, ufunc, dtypes, addresses, [1], [dtype.itemsize for dtype in dtypes])
    return load(c, addresses[-1], dtypes[-1]).ref


def call_loop(
    c: Flow,
    ufunc: np.ufunc,
    dtypes: tuple[np.dtype, ...],
    addresses: Sequence[Ref],
    sizes: Sequence[Ref],
    strides: Sequence[Ref],
) -> None:
    if not (loop := capi.inner_loop(ufunc, dtypes)):
        raise NotNative
    c.call("void", loop[0], c.words(*addresses), c.words(*sizes), c.words(*strides), loop[1])
    if dtypes[0].kind != "f":  # An integer's negative power raises.
        c.require(c.compare("eq", c.call("i64", "@PyErr_Occurred"), 0))


def _instructions(c: Flow, name: str, dtype: np.dtype, a: Ref, b: Ref) -> Ref:
    kind, is_float = machine_type(dtype), dtype.kind == "f"
    if name in RELATIONS:
        return compare(c, RELATIONS[name], dtype, a, b)
    if name in _LOGICAL:
        return c.binary(_LOGICAL[name], "i1", convert(c, a, dtype, BOOL), convert(c, b, dtype, BOOL))
    if name in _BITWISE or (dtype.kind == "b" and name in _ON_BOOLS):
        return c.binary(_ON_BOOLS[name], kind, a, b)
    if is_float and name in _INTRINSICS:
        return intrinsic(c, _INTRINSICS[name], dtype, a)
    match name:
        case "add" | "subtract" | "multiply" | "square":
            return c.binary("f" * is_float + _ARITHMETIC.get(name, "mul"), kind, a, b)
        case "divide":
            return c.binary("fdiv", kind, a, b)
        case "maximum" | "minimum":
            keeps = compare(c, "gt" if name == "maximum" else "lt", dtype, a, b)
            return c.choose(c.either(keeps, is_float and compare(c, "ne", dtype, a, a)), a, b, kind)
        case "negative":
            return c.emit(f"fneg {kind} {literal(kind, a)}") if is_float else c.binary("sub", kind, 0, a)
        case "absolute" if dtype.kind == "i":
            return c.choose(compare(c, "lt", dtype, a, 0), c.binary("sub", kind, 0, a), a, kind)
        case "sign":
            above = c.choose(compare(c, "gt", dtype, a, 0), 1, 0, kind)
            return c.choose(compare(c, "lt", dtype, a, 0), -1, above, kind)
        case "invert":
            return c.binary("xor", kind, a, -1)
        case "logical_not":
            return c.negate(convert(c, a, dtype, BOOL))
        case "isnan":
            return compare(c, "ne", dtype, a, a)
        case "isfinite":
            return is_finite(c, dtype, a)
        case "floor_divide" | "remainder":
            c.require(compare(c, "ne", dtype, b, 0))
            c.require(
                c.either(compare(c, "ne", dtype, b, -1), compare(c, "ne", dtype, a, np.iinfo(dtype).min))
            )
            rest = c.binary("srem", kind, a, b)
            signs_differ = compare(c, "lt", dtype, c.binary("xor", kind, rest, b), 0)
            rounds_down = c.both(compare(c, "ne", dtype, rest, 0), signs_differ)
            plain, step = (rest, b) if name == "remainder" else (c.binary("sdiv", kind, a, b), -1)
            return c.binary("add", kind, plain, c.choose(rounds_down, step, 0, kind))
    return a  # `positive`, or the absolute value of what has no sign


def apply_ufunc(c: Flow, ufunc: np.ufunc, operands: Sequence[Number]) -> Value:
    if all(x.is_known for x in operands):
        return objects.constant(c, evaluate(c, ufunc, *(objects.known(c, x) for x in operands)))
    dtypes = loop_dtypes(c, ufunc, operands)
    refs = [as_dtype(c, x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]
    return Number(dtypes[-1].type, compute(c, ufunc, dtypes, refs))


def apply_operator(
    c: Flow, function: Callable[..., Any], ufunc: np.ufunc, operands: Sequence[Number]
) -> Value:
    """Applies one of Python's operators. `ufunc` is what it means for NumPy's numbers."""
    if all(x.is_known for x in operands):
        return objects.constant(c, evaluate(c, function, *(objects.known(c, x) for x in operands)))
    kind = type(evaluate(c, function, *(x.kind(1) for x in operands)))
    if kind not in DTYPES:
        raise NotNative
    dtype, name = DTYPES[kind], ufunc.__name__
    if name == "power" and dtype.kind == "f":  # Scalars use the C library's function, unlike arrays.
        result = _power(c, dtype, *(as_dtype(c, x, dtype) for x in operands))
        c.require(kind is not float or is_finite(c, dtype, result))
        return Number(kind, result)
    if kind not in (bool, int, float):
        result = as_number(apply_ufunc(c, ufunc, operands)).ref
        return Number(kind, result)
    if kind is int:
        return Number(int, _integer_operator(c, ufunc, [as_dtype(c, x, INT) for x in operands]))
    is_exact = kind is bool and all(x.dtype.kind != "f" for x in operands)
    common = (INT if name in RELATIONS else BOOL) if is_exact else FLOAT
    refs = [as_dtype(c, x, common) if is_exact else _exact_float(c, x) for x in operands]
    if name in ("divide", "floor_divide", "remainder"):
        c.require(compare(c, "ne", FLOAT, refs[1], 0.0))
    return Number(kind, compute(c, ufunc, (*[common] * len(refs), dtype), refs))


def _power(c: Flow, dtype: np.dtype, base: Ref, exponent: Ref) -> Ref:
    """Returns what `pow` does. A square is the plain product, unless that is nearly a tie to round."""
    kind, name = machine_type(dtype), "pow" if dtype == FLOAT else "powf"
    result, is_unsure = Cell(c, kind, square := c.binary("fmul", kind, base, base)), exponent != 2
    with c.only_if(is_unsure or _is_near_tie(c, dtype, base, square)):
        result.set(c.call(kind, f"@{name}", (kind, base), (kind, exponent), options="nobuiltin"))
    return result.get()


def _is_near_tie(c: Flow, dtype: np.dtype, base: Ref, square: Ref) -> Ref:
    kind = machine_type(dtype)
    error = intrinsic(c, "fma", dtype, base, base, c.binary("fmul", kind, square, -1.0))
    return compare(
        c, "ne", dtype, c.binary("fadd", kind, square, c.binary("fmul", kind, error, 1.125)), square
    )


def _exact_float(c: Flow, number: Number) -> Ref:
    """Python compares and divides large integers without rounding them first."""
    if number.kind is int:
        c.require(
            c.both(c.compare("sle", -(2**53), number.ref), c.compare("sle", number.ref, 2**53)), _TOO_LARGE
        )
    return as_dtype(c, number, FLOAT)


def _integer_operator(c: Flow, ufunc: np.ufunc, refs: Sequence[Ref]) -> Ref:
    name, a, b = ufunc.__name__, refs[0], refs[-1]
    if name in _ARITHMETIC:
        pair = c.call("{i64, i1}", f"@llvm.s{_ARITHMETIC[name]}.with.overflow.i64", a, b)
        c.require(c.negate(c.emit(f"extractvalue {{i64, i1}} {pair}, 1")), _TOO_LARGE)
        return c.emit(f"extractvalue {{i64, i1}} {pair}, 0")
    if name == "power" and not isinstance(b, str) and 0 <= b <= 8:
        result: Ref = 1
        for _ in range(int(b)):
            result = _integer_operator(c, np.multiply, [result, a])
        return result
    if not is_inline(ufunc, [INT, INT]):
        raise NotNative
    if name in ("negative", "absolute"):
        c.require(c.compare("ne", a, -(2**63)), _TOO_LARGE)
    return _instructions(c, name, INT, a, b)


def c_math(c: Flow, name: str, *operands: Number) -> Number:
    """Calls a function of the C library as `math` does, which raises if the result is not finite."""
    refs = [as_dtype(c, x, FLOAT) for x in operands]
    result = (
        _power(c, FLOAT, *refs)
        if name == "pow"
        else c.call("double", f"@{name}", *(("double", x) for x in refs))
    )
    c.require(is_finite(c, FLOAT, result), RAISES)
    return Number(float, result)


def load(c: Flow, address: Ref, dtype: np.dtype, offset: Ref = 0) -> Number:
    if dtype.kind == "b":
        return Number(dtype.type, c.compare("ne", c.load(address, "i8", offset), 0, "i8"))
    return Number(dtype.type, c.load(address, machine_type(dtype), offset))


def store(c: Flow, address: Ref, dtype: np.dtype, ref: Ref, offset: Ref = 0) -> None:
    if dtype.kind == "b":
        c.store(address, c.cast("zext", "i1", ref, "i8"), "i8", offset)
    else:
        c.store(address, ref, machine_type(dtype), offset)
