"""Turns torch's basic operations into instructions. `decompositions` builds the rest from these.

The function `aten_x` lowers the operation `x`, and its in-place form. It takes the tape, the view to write
to, and the operation's arguments with torch's defaults. If it does not accept an argument, or raises
`Unsupported`, then torch runs the operation instead.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from paceline.tape import one_hots, products
from paceline.tape.kernels import indexing
from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.tape import Instruction, Number, Operand, Tape
from paceline.tape.views import Block, View, require
from paceline.trace_guard.torch_modes import Func

Axes = Sequence[int] | int | None


def by_operation(namespace: Mapping[str, Func]) -> dict[str, Func]:
    """Returns the functions named `aten_x` in a module's variables, by the operation's name `x`."""
    return {name.removeprefix("aten_"): x for name, x in namespace.items() if name.startswith("aten_")}


# Elementwise operations


def _unary(formula: str, tape: Tape, out: View, x: View) -> None:
    tape.pointwise(formula, out, x)


def _binary(formula: str, tape: Tape, out: View, a: Operand, b: Operand) -> None:
    if isinstance(a, View) and not isinstance(b, View) and not a.is_scalar:
        distinct = [size if stride else 1 for size, stride in zip(a.shape, a.strides, strict=True)]
        if math.prod(distinct) < a.count:  # A mean's gradient, say, is divided before it is repeated.
            tape.pointwise(
                formula, once := View.new(distinct, out.dtype), a.as_strided(distinct, a.strides), b
            )
            tape.copy(out, once)
            return
    tape.pointwise(formula, out, a, b)


def _compare(formula: str, is_swapped: bool, tape: Tape, out: View, a: View, b: Operand) -> None:
    first = torch.empty(a.shape and 1, dtype=a.dtype)
    second = torch.empty(b.shape and 1, dtype=b.dtype) if isinstance(b, View) else b
    operands = (b, a) if is_swapped else (a, b)
    tape.pointwise(formula, out, *operands, dtype=torch.result_type(first, second))


def aten_eq(tape: Tape, out: View, a: View, b: Operand) -> None:
    _compare("eq", False, tape, out, a, b)
    one_hots.note_equality(tape, out, a, b)


def _on_masks(formula: str, tape: Tape, out: View, a: View, b: Operand) -> None:
    require(out.dtype == torch.bool)
    tape.pointwise(formula, out, a, b)


def aten_bitwise_not(tape: Tape, out: View, x: View) -> None:
    _on_masks("eq", tape, out, x, 0)


def aten_add(tape: Tape, out: View, a: Operand, b: Operand, alpha: Number = 1) -> None:
    if alpha == 1:
        tape.pointwise("add", out, a, b)
    else:
        tape.pointwise("add_scaled", out, a, b, alpha)


def aten_sub(tape: Tape, out: View, a: Operand, b: Operand, alpha: Number = 1) -> None:
    aten_add(tape, out, a, b, -alpha)


def aten_rsub(tape: Tape, out: View, a: View, b: Operand, alpha: Number = 1) -> None:
    aten_add(tape, out, b, a, -alpha)


def aten_neg(tape: Tape, out: View, x: View) -> None:
    tape.pointwise("mul", out, x, -1)


def aten_reciprocal(tape: Tape, out: View, x: View) -> None:
    tape.pointwise("div", out, 1, x)


def aten_pow(tape: Tape, out: View, x: Operand, power: Operand) -> None:
    special_cases: dict[Operand, tuple[str, *tuple[Operand, ...]]] = {
        1: ("same", x),
        2: ("mul", x, x),
        -1: ("div", 1, x),
        0.5: ("sqrt", x),
        -0.5: ("rsqrt", x),
    }
    formula, *operands = special_cases.get(power, ("pow", x, power))
    tape.pointwise(formula, out, *operands)


def aten_clamp(
    tape: Tape, out: View, x: View, low: Operand | None = None, high: Operand | None = None
) -> None:
    bounds = [bound for bound in (low, high) if bound is not None]
    tape.pointwise("minimum" if low is None else "maximum" if high is None else "clamp", out, x, *bounds)


def aten_where(tape: Tape, out: View, mask: View, a: View, b: View) -> None:
    tape.pointwise("where", out, mask, a, b)


def aten_masked_fill(tape: Tape, out: View, x: View, mask: View, value: Operand) -> None:
    tape.pointwise("where", out, mask, tape.with_dtype(value, out.dtype), x)


def aten_lerp(tape: Tape, out: View, start: View, end: View, weight: Operand) -> None:
    tape.pointwise("lerp", out, start, end, weight)


def aten_threshold_backward(tape: Tape, out: View, grad: View, x: View, threshold: Number) -> None:
    require(threshold == 0)
    tape.pointwise("relu_backward", out, grad, x)


def aten_softplus(tape: Tape, out: View, x: View, beta: Number = 1, threshold: Number = 20) -> None:
    tape.pointwise("softplus", out, x, beta, threshold)


def aten_elu(
    tape: Tape, out: View, x: View, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1
) -> None:
    require(input_scale == 1)
    if alpha == 1:
        tape.pointwise("unit_elu", out, x)
    else:
        tape.pointwise("elu", out, x, alpha)
    if scale != 1:
        tape.pointwise("mul", out, out, scale)


def aten_elu_backward(
    tape: Tape,
    out: View,
    grad: View,
    alpha: Number,
    scale: Number,
    input_scale: Number,
    is_result: bool,
    x: View,
) -> None:
    require(input_scale == 1)
    if alpha == scale == 1 and (result := x if is_result else _find_unit_elu(tape, x)):
        tape.pointwise("unit_elu_backward", out, grad, result)  # So the input need not be kept.
        return
    if is_result:  # An in-place activation has overwritten its input.
        tape.pointwise("add", slope := View.new(x.shape, x.dtype), x, alpha * scale)
        tape.pointwise("le", is_below := View.new(x.shape, x.dtype), x, 0)
        tape.pointwise("where", slope, is_below, slope, scale)
        tape.pointwise("mul", out, grad, slope)
        return
    tape.pointwise("elu_backward", out, grad, x, alpha)
    if scale != 1:
        tape.pointwise("mul", out, out, scale)


def _find_unit_elu(tape: Tape, x: View) -> View | None:
    """Returns the ELU of `x`, if the tape has computed it and has changed neither since."""
    changed: set[Block] = set()
    for entry in reversed(tape.entries):
        if x.block in entry.written:
            break
        if isinstance(entry, Instruction) and entry.formula == "unit_elu" and entry.views[1] == x:
            return None if entry.views[0].block in changed else entry.views[0]
        changed.update(entry.written)
    return None


# Copies


def aten_clone(tape: Tape, out: View, x: View) -> None:
    tape.copy(out, x)
    one_hots.note_conversion(tape, out, x)


def aten_copy(tape: Tape, out: View, _: View, source: Operand, non_blocking: bool = False) -> None:
    tape.copy(out, source)


def aten_fill(tape: Tape, out: View, _: View, value: Operand) -> None:
    tape.copy(out, value)


def aten_zero(tape: Tape, out: View, _: View) -> None:
    tape.copy(out, 0)


def aten_cat(tape: Tape, out: View, parts: list[View], axis: int = 0) -> None:
    start = 0
    for part in parts:
        if part.count:
            tape.copy(out.narrow(axis, start, part.shape[axis]), part)
            start += part.shape[axis]


def aten_flip(tape: Tape, out: View, x: View, axes: Sequence[int]) -> None:
    for axis in axes if x.shape else ():
        strides = list(x.strides)
        strides[axis] *= -1
        x = x.as_strided(x.shape, strides, (x.shape[axis] - 1) * x.strides[axis])
    tape.copy(out, x)


# Reductions. The shape of `out` says whether the axes are kept.


def _list_axes(x: View, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return [axis % max(len(x.shape), 1) for axis in listed]


def aten_sum(tape: Tape, out: View, x: View, axes: Axes = None, keepdim: bool = False) -> None:
    counts_exactly = x.dtype == torch.bool and out.dtype == torch.int64 and x.count <= 2**24
    if counts_exactly or out.dtype == torch.float32:
        tape.reduce(Opcode.SUM, out, x, _list_axes(x, axes))
        return
    # float32 would round integers, so they are scattered to totals that repeat along the summed axes.
    require(out.dtype == torch.int64 and out.is_contiguous and x.count > 0)
    kept = [1 if axis in _list_axes(x, axes) else size for axis, size in enumerate(x.shape)]
    totals = out.as_strided(kept, View.new(kept, out.dtype).strides).expand(x.shape)
    tape.copy(out, 0)
    terms, index = tape.with_dtype(x, out.dtype), tape.number(0, torch.int64).expand((*x.shape, 1))
    terms, totals = (view.as_strided(index.shape, (*view.strides, 0)) for view in (terms, totals))
    tape.indexed(indexing.SCATTER_ADD, terms, totals, -1, index)


def aten_mean(tape: Tape, out: View, x: View, axes: Axes = None, keepdim: bool = False) -> None:
    aten_sum(tape, out, x, axes)
    tape.pointwise("div", out, out, x.count // out.count)


def aten_linalg_vector_norm(
    tape: Tape, out: View, x: View, order: Number = 2, axes: Axes = None, keepdim: bool = False
) -> None:
    require(order == 2 and out.dtype == torch.float32)
    tape.reduce(Opcode.NORM, out, x, _list_axes(x, axes))


def _extreme(
    sign: int, returns_index: bool, tape: Tape, out: View, x: View, axes: Axes = None, keepdim: bool = False
) -> None:
    require(x.dtype in (torch.float32, torch.bool))
    tape.reduce(Opcode.EXTREME, out, x, _list_axes(x, axes), sign, returns_index)


# Indices


def aten_gather(tape: Tape, out: View, x: View, axis: int, index: View, sparse_grad: bool = False) -> None:
    tape.indexed(indexing.GATHER, out, x, axis, index)


def _scatter(mode: int, tape: Tape, out: View, x: View, axis: int, index: View, values: Operand) -> None:
    if not isinstance(values, View):
        values = tape.number(values, out.dtype).expand(index.shape)
    if values.is_scalar and index.strides[-1:] == (0,):  # The kernels move whole rows much faster.
        values = tape.with_layout(values.as_strided((), ()), View.new(index.shape, values.dtype))
    if out != x:
        tape.copy(out, x)
    tape.indexed(mode, values, out, axis, index)


def aten_scatter(tape: Tape, out: View, x: View, axis: int, index: View, values: Operand) -> None:
    is_one_hot = one_hots.is_scattering_ones(tape, x, axis, index, values)
    _scatter(indexing.SCATTER, tape, out, x, axis, index, values)
    if is_one_hot and out.is_contiguous:
        one_hots.note_scatter(tape, out, index)


def aten_scatter_reduce(
    tape: Tape,
    out: View,
    x: View,
    axis: int,
    index: View,
    values: View,
    reduce: str,
    include_self: bool = True,
) -> None:
    require(out.dtype == torch.float32 and reduce in _SCATTER_REDUCTIONS)
    mode, neutral = _SCATTER_REDUCTIONS[reduce]
    if not include_self:
        _scatter(indexing.SCATTER, tape, out, x, axis, index, neutral)
    _scatter(mode, tape, out, x if include_self else out, axis, index, values)
    if reduce == "mean":
        tape.copy(counts := View.new(out.shape, out.dtype), int(include_self))
        _scatter(indexing.SCATTER_ADD, tape, counts, counts, axis, index, 1)
        tape.pointwise("maximum", counts, counts, 1)
        tape.pointwise("div", out, out, counts)


_SCATTER_REDUCTIONS = {
    "sum": (indexing.SCATTER_ADD, 0.0),
    "mean": (indexing.SCATTER_ADD, 0.0),
    "prod": (indexing.SCATTER_MULTIPLY, 1.0),
    "amax": (indexing.SCATTER_MAX, -math.inf),
    "amin": (indexing.SCATTER_MIN, math.inf),
}
_UNARY = "abs sign floor ceil round sqrt rsqrt sin cos exp expm1 log log1p erf relu tanh sigmoid silu"
_BINARY = "mul div maximum minimum tanh_backward sigmoid_backward silu_backward"
_COMPARISONS = "ne lt le logical_and logical_or"

LOWERINGS: dict[str, Func] = by_operation(globals()) | {
    **{name: partial(_unary, name) for name in _UNARY.split()},
    **{name: partial(_binary, name) for name in _BINARY.split()},
    **{name: partial(_compare, name, False) for name in _COMPARISONS.split()},
    "gt": partial(_compare, "lt", True),
    "ge": partial(_compare, "le", True),
    "sgn": partial(_unary, "sign"),
    "clamp_min": partial(_binary, "maximum"),
    "clamp_max": partial(_binary, "minimum"),
    "bitwise_and": partial(_on_masks, "logical_and"),
    "bitwise_or": partial(_on_masks, "logical_or"),
    "bitwise_xor": partial(_on_masks, "ne"),
    "amax": partial(_extreme, 1, False),
    "amin": partial(_extreme, -1, False),
    "argmax": partial(_extreme, 1, True),
    "argmin": partial(_extreme, -1, True),
    "scatter_add": partial(_scatter, indexing.SCATTER_ADD),
    "_to_copy": aten_clone,
    "full_like": aten_fill,
    **dict.fromkeys(("mm", "bmm"), products.multiply),
    **dict.fromkeys(("addmm", "baddbmm"), products.add_product),
}
