"""Executes a tape. The loop is compiled once for each machine, whatever function was recorded."""

import enum

from paceline import jit
from paceline.replay import addresses
from paceline.tape.kernels import acting as acting
from paceline.tape.kernels import (
    adam,
    copies,
    formulas,
    indexing,
    on_demand,
    pointwise,
    products,
    reductions,
    simd,
)
from paceline.tape.kernels.simd import longs

FIELDS = 25
"""An instruction is a row of the tape: its opcode, and then at least this many integers."""
SUCCESS = -1


class Opcode(enum.IntEnum):
    POINTWISE = enum.auto()
    COPY = enum.auto()
    MATMUL = enum.auto()
    DOT = enum.auto()
    SUM = enum.auto()
    EXTREME = enum.auto()
    NORM = enum.auto()
    INDEXED = enum.auto()
    ADAM = enum.auto()
    CALL = enum.auto()
    """The fields are: the address of an `on_demand` kernel, and then that kernel's own."""
    READ_INPUT = enum.auto()
    """The fields are: target, the input's index, bytes in a row, rows, the first row, rows in a batch."""
    READ_RANDOM = enum.auto()
    """The fields are: target, the first step's draw, the stride between steps, bytes to read."""


def _run(
    tape: int, count: int, row_bytes: int, inputs: int, rows: int, first: int, last: int, scratch: int
) -> int:
    """Runs `count` instructions for steps `first` up to `last`. Returns which one failed, or `SUCCESS`.

    `inputs` lists the inputs' addresses. `rows` is the address of a `[steps, batch]` index into them, or 0.
    """
    for step in range(first, last):
        for position in range(count):
            code, instruction = longs(tape + position * row_bytes)[0], tape + position * row_bytes + 8
            field = longs(instruction)
            if code == Opcode.POINTWISE:
                pointwise.pointwise(instruction, scratch)
            elif code == Opcode.COPY:
                copies.copy(instruction)
            elif code == Opcode.MATMUL:
                products.matmul(instruction, scratch)
            elif code == Opcode.DOT:
                products.dot(instruction)
            elif code == Opcode.SUM:
                reductions.sum_axis(instruction)
            elif code == Opcode.EXTREME:
                reductions.extreme(instruction)
            elif code == Opcode.NORM:
                reductions.norm(instruction)
            elif code == Opcode.ADAM:
                adam.adam(instruction)
            elif code == Opcode.INDEXED:
                if not indexing.indexed(instruction):
                    return position
            elif code == Opcode.CALL:
                if on_demand.call(field[0], (instruction + 8, scratch)):
                    return position
            elif code == Opcode.READ_RANDOM:
                addresses.copy(field[0], field[1] + step * field[2], field[3])
            elif rows:
                step_rows = rows + 8 * (step * field[5] + field[4])
                indexing.take_rows(field[0], longs(inputs)[field[1]], field[2], step_rows, field[3])
            else:
                addresses.copy(field[0], longs(inputs)[field[1]] + field[4] * field[2], field[2] * field[3])
    return SUCCESS


_CALLED = [
    acting,
    adam,
    addresses,
    copies,
    formulas,
    indexing,
    on_demand,
    simd,
    pointwise,
    products,
    reductions,
]
run = jit.outer_kernel(_run, _CALLED, _nrt=False)
