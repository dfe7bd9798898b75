"""Pools images whose channels are innermost, and takes the gradient. A table lists each window's pixels."""

import functools
import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from llvmlite.ir import IRBuilder, Value

from paceline.tape.kernels import lanes, loops, on_demand, products, simd
from paceline.tape.kernels.loops import Integer, Span, Variable, copy_rows, each, spans
from paceline.tape.kernels.simd import Vector, longs, where

MEAN, MAX, ARGMAX, MEAN_BACKWARD, MAX_BACKWARD = range(5)

Address = TypeVar("Address")


class Fields(NamedTuple, Generic[Address]):
    """Describes a pooling of `pixels` pixels to as many as there are `windows`, in each image."""

    result: Address
    images: Address
    grad: Address
    mode: int
    batch: int
    channels: int
    pixels: int
    windows: int
    bounds: Address
    """Lists where each window starts in `members`, and then where the last one ends."""
    members: Address
    scales: Address
    """Lists the factor that turns each window's sum into its mean."""
    epilogue: int = 0
    operand: int = 0


_read = on_demand.reader(Fields)


@simd.int_intrinsic
def _pool_window(builder: IRBuilder, mode: Value, *arguments: Value) -> None:
    """`result` is a pixel, or backward, a whole image, to which the pixel `grad` is added."""
    result, image, grad, channels, members, count, scale = (Integer(builder, x) for x in arguments)
    zero = channels.splat(0)

    def fold(base: Integer, step: Callable[..., list[Vector]], *initial: Vector) -> list[Vector]:
        """Emits `state = step(pixel's address, its number, *state)` for each pixel of the window."""
        state = [Variable(vector) for vector in initial]
        for i in each(count):
            member = (members + 8 * i).load_integer()
            after = step(base + member * 4 * channels, member.as_floats(), *(x.now for x in state))
            for vector, variable in zip(after, state, strict=True):
                variable.now = vector
        return [x.now for x in state]

    def largest(part: Span) -> list[Vector]:
        def step(pixel: Integer, number: Vector, best: Vector, index: Vector) -> list[Vector]:
            value = part.load(pixel)
            wins = (value > best) | value.is_nan()  # As in torch, the first of equals wins, or the last NaN.
            return [where(wins, value, best), where(wins, number, index)]

        return fold(image, step, zero.like(-math.inf), members.load_integer().as_floats())

    def spread(part: Span, share: Callable[[Vector], Vector]) -> None:
        def step(pixel: Integer, number: Vector) -> list[Vector]:
            part.store(pixel, part.load(pixel) + share(number))
            return []

        fold(result, step)

    def mean(part: Span) -> None:
        [total] = fold(image, lambda pixel, _, total: [total + part.load(pixel)], zero)
        part.store(result, total * scale.broadcast())

    def maximum(part: Span) -> None:
        part.store(result, largest(part)[0])

    def argmax(part: Span) -> None:
        part.store(result, largest(part)[1])

    def mean_backward(part: Span) -> None:
        share = part.load(grad) * scale.broadcast()
        spread(part, lambda _: share)

    def max_backward(part: Span) -> None:
        (_, winner), whole = largest(part), part.load(grad)
        spread(part, lambda number: where(number.equals(winner), whole, zero))

    def over_channels(emit: Callable[[Span], None]) -> None:
        for span in spans(channels):
            emit(span)

    modes = (mean, maximum, argmax, mean_backward, max_backward)
    simd.switch(builder, mode, [functools.partial(over_channels, emit) for emit in modes])


@on_demand.kernel(lanes, loops, products)
def pool(instruction: int, scratch: int) -> int:
    f = _read(instruction)
    is_backward, pixel_bytes, bounds = f.mode >= MEAN_BACKWARD, 4 * f.channels, longs(f.bounds)
    size = f.channels * (f.pixels if is_backward else f.windows)
    for i in range(f.batch):
        result, image = f.result + 4 * i * size, f.images + i * f.pixels * pixel_bytes
        for j in range(size if is_backward else 0):
            simd.floats(result)[j] = 0
        for j in range(f.windows):
            into = result if is_backward else result + j * pixel_bytes
            grad = f.grad + (i * f.windows + j) * pixel_bytes
            members, count = f.members + 8 * bounds[j], bounds[j + 1] - bounds[j]
            _pool_window((f.mode, into, image, grad, f.channels, members, count, f.scales + 4 * j))
        if f.epilogue:
            copy_rows((result, 0, result, 0, 1, size, f.epilogue, f.operand + 4 * i * size))
    return 0
