"""Lowers max and average pooling, and nearest upsampling, which is the mean of windows of one pixel.

torch turns the 1-D forms into these. A maximum's gradient finds the maximum again, which is quicker than
storing and checking its int64 index.
"""

import itertools
from collections.abc import Sequence

import torch

from paceline.runtime.torch_private import tree_leaves
from paceline.tape.kernels import pooling
from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.kernels.pooling import ARGMAX, MAX, MAX_BACKWARD, MEAN, MEAN_BACKWARD
from paceline.tape.layouts import as_images, read_channels_last, write_channels_last
from paceline.tape.tape import Axis, Instruction, Tape
from paceline.tape.views import View, require

Sizes = Sequence[int]
Windows = list[list[range]]
"""Has each window's rows, and each window's columns. They may reach into the padding."""


def aten_max_pool2d_with_indices(
    tape: Tape, out: tuple[View, View], x: View,
    kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil_mode: bool = False,
) -> None:  # fmt: skip
    _max_pool(tape, out, x, _sliding(x, out[0], kernel, stride, padding, dilation))


def aten_max_pool2d_with_indices_backward(
    tape: Tape, out: View, grad: View, x: View,
    kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, indices: View,
) -> None:  # fmt: skip
    _pool(tape, MAX_BACKWARD, out, [x, grad], _sliding(x, grad, kernel, stride, padding, dilation))


def aten_adaptive_max_pool2d(tape: Tape, out: tuple[View, View], x: View, size: Sizes) -> None:
    _max_pool(tape, out, x, _adaptive(x, out[0]))


def aten_adaptive_max_pool2d_backward(tape: Tape, out: View, grad: View, x: View, indices: View) -> None:
    _pool(tape, MAX_BACKWARD, out, [x, grad], _adaptive(x, grad))


def aten_avg_pool2d(
    tape: Tape, out: View, x: View, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, counts_padding: bool = True, divisor: int | None = None,
) -> None:  # fmt: skip
    _pool(tape, MEAN, out, [x], _sliding(x, out, kernel, stride, padding), counts_padding, divisor)


def aten_avg_pool2d_backward(
    tape: Tape, out: View, grad: View, x: View, kernel: Sizes, stride: Sizes, padding: Sizes,
    ceil_mode: bool, counts_padding: bool, divisor: int | None,
) -> None:  # fmt: skip
    _pool(
        tape, MEAN_BACKWARD, out, [grad], _sliding(x, grad, kernel, stride, padding), counts_padding, divisor
    )


def aten_adaptive_avg_pool2d(tape: Tape, out: View, x: View, size: Sizes) -> None:
    _pool(tape, MEAN, out, [x], _adaptive(x, out))


def aten_adaptive_avg_pool2d_backward(tape: Tape, out: View, grad: View, x: View) -> None:
    _pool(tape, MEAN_BACKWARD, out, [grad], _adaptive(x, grad))


def aten_upsample_nearest2d(tape: Tape, out: View, x: View, size: Sizes, *scales: float | None) -> None:
    _pool(tape, MEAN, out, [x], _repeating(x, out, scales))


def aten_upsample_nearest2d_backward(
    tape: Tape, out: View, grad: View, size: Sizes, input_shape: Sizes, *scales: float | None
) -> None:
    _pool(tape, MEAN_BACKWARD, out, [grad], _repeating(out, grad, scales))


def _sliding(
    x: View, pooled: View, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> Windows:
    windows = []
    for side, length, count in zip((0, -1), x.shape[-2:], pooled.shape[-2:], strict=True):
        step, pad, gap = (stride or kernel)[side], padding[side], dilation[side]
        starts = range(-pad, count * step - pad, step)
        windows.append([range(start, min(start + kernel[side] * gap, length + pad), gap) for start in starts])
    return windows


def _adaptive(x: View, pooled: View) -> Windows:
    sides = zip(x.shape[-2:], pooled.shape[-2:], strict=True)
    return [[range(i * n // count, -(-(i + 1) * n // count)) for i in range(count)] for n, count in sides]


def _repeating(x: View, larger: View, scales: Sequence[float | None]) -> Windows:
    factors = [count / length for length, count in zip(x.shape[-2:], larger.shape[-2:], strict=True)]
    require(all(factor.is_integer() for factor in factors))
    require(all(scale in (None, factor) for scale, factor in zip(tree_leaves(scales), factors, strict=False)))
    return _adaptive(x, larger)


def _max_pool(tape: Tape, out: tuple[View, View], x: View, windows: Windows) -> None:
    values, indices = out
    _pool(tape, MAX, values, [x], windows)
    _pool(tape, ARGMAX, numbers := View.new(indices.shape, torch.float32, indices.order), [x], windows)
    tape.copy(indices, numbers)


def _pool(
    tape: Tape, mode: int, out: View, sources: list[View], windows: Windows,
    counts_padding: bool = False, divisor: int | None = None,
) -> None:  # fmt: skip
    """`sources` are those of the images and the gradient that the mode reads."""
    out, *sources = (as_images(view, 2) for view in (out, *sources))
    batch, channels, height, width = (out if mode >= MEAN_BACKWARD else sources[0]).shape
    require(out.dtype == torch.float32 and out.count > 0 and height * width <= 2**24)  # A float counts them.
    members, bounds, scales = list[int](), [0], []
    for rows, columns in itertools.product(*windows):
        inside = [i * width + j for i in rows if 0 <= i < height for j in columns if 0 <= j < width]
        require(bool(inside))
        members += inside
        bounds.append(len(members))
        scales.append(1 / (divisor or (len(rows) * len(columns) if counts_padding else len(inside))))
    factors = tape.constant(torch.tensor(scales, dtype=torch.float32))
    tables = (tape.constant(torch.tensor(bounds)), tape.constant(torch.tensor(members)), factors)
    sources = [read_channels_last(tape, source) for source in sources]
    numbers = (mode, batch, channels, height * width, len(scales))
    with write_channels_last(tape, out) as result:
        fields = pooling.Fields[View](result, sources[0], sources[-1], *numbers, *tables)
        axis = Axis.over_rows(batch, fields._fields.index("batch"), (result, sources[0], sources[-1]))
        axis = axis._replace(steps={**axis.steps, len(fields) - 1: axis.steps[0]})  # the epilogue's operand
        call = Instruction(Opcode.CALL, [*fields], kernel=pooling.pool, takes_epilogue=True, axes=[axis])
        call.cycles += batch * channels * len(members) / 4
        tape.entries.append(call)
