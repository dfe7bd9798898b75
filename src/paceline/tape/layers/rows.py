"""Lowers softmax and layer norm over the last axes."""

import math
from collections.abc import Sequence

import torch

from paceline.tape.kernels import rows
from paceline.tape.tape import Axis, Operand, Tape
from paceline.tape.views import View, require

_MIN_LOGITS, _MANY_ACTIONS = 4, 32


def _contiguous(tape: Tape, x: Operand, shape: Sequence[int]) -> View:
    return tape.with_layout(x, View.new(shape, torch.float32))


def _sizes(out: View, width: int) -> tuple[int, int]:
    require(out.dtype == torch.float32 and out.is_contiguous and out.count > 0)
    return out.count // width, width


def _last_size(x: View, axis: int) -> int:
    """Leaves short rows, and the logits of a few actions, to the decomposition, which compiles nothing."""
    require(bool(x.shape) and axis in (-1, len(x.shape) - 1) and x.shape[-1] >= _MIN_LOGITS)
    require(len(x.shape) > 2 or x.shape[-1] >= _MANY_ACTIONS)
    return x.shape[-1]


def aten_softmax(
    tape: Tape, out: View, x: View, axis: int, half_to_float: bool, empty: float = math.nan
) -> None:
    sizes = _sizes(out, _last_size(x, axis))
    arrays = (out, _contiguous(tape, x, x.shape))
    axes = [Axis.over_rows(sizes[0], len(arrays), arrays)]
    tape.call(rows.softmax, *arrays, *sizes, tape.number(empty, torch.float32), axes=axes)


def aten_safe_softmax(tape: Tape, out: View, x: View, axis: int) -> None:
    aten_softmax(tape, out, x, axis, False, empty=0.0)


def aten_softmax_backward_data(tape: Tape, out: View, grad: View, y: View, axis: int, _: torch.dtype) -> None:
    sizes = _sizes(out, _last_size(y, axis))
    arrays = (out, *(_contiguous(tape, x, y.shape) for x in (grad, y)))
    tape.call(rows.softmax_backward, *arrays, *sizes, axes=[Axis.over_rows(sizes[0], len(arrays), arrays)])


def aten_native_layer_norm(
    tape: Tape,
    out: Sequence[View],
    x: View,
    shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    epsilon: float,
) -> None:
    sizes = _sizes(out[0], math.prod(shape))
    affine = _contiguous(tape, weight or 1, shape), _contiguous(tape, bias or 0, shape)
    arrays = (*out, _contiguous(tape, x, x.shape))
    axes, last = [Axis.over_rows(sizes[0], len(arrays) + 2, arrays)], tape.number(epsilon, torch.float32)
    tape.call(rows.layer_norm, *arrays, *affine, *sizes, last, writes=range(3), axes=axes)


def aten_native_layer_norm_backward(
    tape: Tape,
    out: Sequence[View | None],
    grad: View,
    x: View,
    shape: Sequence[int],
    mean: View,
    scale: View,
    weight: View | None,
    bias: View | None,
    output_mask: Sequence[bool],
) -> None:
    grads = [own or View.new(size, x.dtype) for own, size in zip(out, (x.shape, shape, shape), strict=True)]
    sizes = _sizes(grads[0], math.prod(shape))
    inputs = [_contiguous(tape, view, view.shape) for view in (grad, x, mean, scale)]
    inputs.append(_contiguous(tape, weight or 1, shape))
    tape.call(rows.layer_norm_backward, *grads, *inputs, *sizes, writes=range(3))
