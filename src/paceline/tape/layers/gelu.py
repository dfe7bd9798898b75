"""Lowers GELU, whose formulas are too long to be among those that every first run compiles."""

import torch

from paceline.jit import Kernel
from paceline.tape.kernels import gelu
from paceline.tape.kernels.simd import LANES
from paceline.tape.tape import Axis, Tape
from paceline.tape.views import View, require


def aten_gelu(tape: Tape, out: View, x: View, approximate: str = "none") -> None:
    _add(tape, gelu.gelu, out, [x], approximate)


def aten_gelu_backward(tape: Tape, out: View, grad: View, x: View, approximate: str = "none") -> None:
    _add(tape, gelu.gelu_backward, out, [grad, x], approximate)


def _add(tape: Tape, kernel: Kernel, out: View, operands: list[View], approximate: str) -> None:
    require(out.dtype == torch.float32 and out.is_dense)
    sources = [tape.with_layout(x, View.new(out.shape, out.dtype, out.order)) for x in operands]
    axis = Axis(out.count, 1 + len(sources), dict.fromkeys(range(1 + len(sources)), 4), LANES)
    tape.call(kernel, out, *sources, out.count, approximate == "tanh", axes=[axis])
