"""Lowers matrix products: chooses the kernel, which way round it multiplies, and its blocks."""

import math

import torch

from paceline.tape import one_hots
from paceline.tape.kernels.interpreter import Opcode
from paceline.tape.kernels.products import PANEL_ROWS, SCRATCH_BYTES, TILE_COLUMNS, TILE_ROWS, WIDE_COLUMNS
from paceline.tape.kernels.simd import LANES
from paceline.tape.tape import Axis, Instruction, Tape
from paceline.tape.views import View, require

_MAX_DOT_COLUMNS, _MIN_DOT_DEPTH = 3, 16
_TRANSPOSED = (0, 2, 1)
_FLOATS_IN_CACHE, _BLOCK_DEPTH, _BLOCK_COLUMNS = 2**18, 512, 16 * LANES


def add_product(tape: Tape, out: View, bias: View, left: View, right: View) -> None:
    _add(tape, out, left, right, bias)


def multiply(tape: Tape, out: View, left: View, right: View) -> None:
    _add(tape, out, left, right, None)


def _add(tape: Tape, target: View, left: View, right: View, start: View | None) -> None:
    """Adds `target = start + left @ right`, for matrices or batches of matrices."""
    require(target.dtype == torch.float32 and left.count > 0 and right.count > 0)
    require(not any(view and view.block is target.block for view in (left, right, start)))
    if len(target.shape) == 2 and one_hots.add_look_up(tape, target, left, right, start):
        return
    target, left, right = (x if len(x.shape) == 3 else x.expand((1, *x.shape)) for x in (target, left, right))
    start = start and start.expand(target.shape)
    flipped = [view.permute(_TRANSPOSED) for view in (target, right, left)]
    if _estimate_cycles(*flipped) < _estimate_cycles(target, left, right):
        target, left, right = flipped
        start = start and start.permute(_TRANSPOSED)
    (batch, rows, columns), depth, result = target.shape, left.shape[2], target
    if _is_transposed_afterwards(target, left):
        target = View.new(target.shape, target.dtype)
        if start and start.strides[2] != 1:
            start = tape.with_layout(start, View.new(target.shape, target.dtype))
    if is_dot := _suits_dot(left, right):
        right = tape.with_layout(right, View.new(right.shape, torch.float32, _TRANSPOSED))
    start = start or tape.constant(torch.zeros(columns, dtype=torch.float32)).expand(target.shape)
    fields: list[View | int] = []
    for view in (target, start, left, right):
        fields += [view, *view.byte_strides]
    block = _choose_block(left, columns)
    fields += [batch, rows, depth, columns, *block, 0, 0]
    is_blocked = block[0] < rows
    axes = _axes(target, start, left, right, is_blocked)
    product = Instruction(Opcode.DOT if is_dot else Opcode.MATMUL, fields, axes=axes)
    product.cycles += batch * _estimate_cycles(target, left, right)
    product.scratch = SCRATCH_BYTES + 4 * block[1] * (block[0] + block[2] + TILE_COLUMNS) * is_blocked
    tape.entries.append(product)
    if target is not result:
        tape.copy(result, target)


def _is_transposed_afterwards(target: View, left: View) -> bool:
    """Returns whether to compute the result in rows, since a tile at a time would be slow to transpose."""
    _, rows, columns = target.shape
    return target.strides[2] != 1 and min(rows, columns) >= 8 and left.shape[2] > PANEL_ROWS


def _choose_block(left: View, columns: int) -> tuple[int, int, int]:
    """Returns a block's rows, depth and columns.

    A small product keeps one panel of `right` in the first-level cache, and passes all rows by it. For a
    large one, the rows would then come from memory again for each panel. So it keeps many panels in the
    second-level cache, and passes those by a few rows at a time.
    """
    _, rows, depth = left.shape
    if rows * (depth + columns) + depth * columns <= _FLOATS_IN_CACHE or rows <= 4 * TILE_ROWS:
        return rows, PANEL_ROWS, columns
    if left.strides[1] == 1:  # These rows are packed too, and a block should use most of each cache line.
        return 4 * TILE_ROWS, PANEL_ROWS, 2 * _BLOCK_COLUMNS
    return TILE_ROWS, math.ceil(depth / math.ceil(depth / _BLOCK_DEPTH)), _BLOCK_COLUMNS


def _axes(target: View, start: View, left: View, right: View, is_blocked: bool) -> list[Axis]:
    """Returns the batch, the rows and the columns. Cutting the depth would change the order of the sums."""

    def steps(axis: int, factors: dict[int, View]) -> dict[int, int]:
        return {
            i: view.byte_strides[axis] for i, view in ({0: target, 4: start, 24: target} | factors).items()
        }

    # Pieces of rows each pack all of `right`, and pieces of columns each read or pack all of `left`.
    batch, rows, columns = target.shape
    row_grain = 1 if is_blocked and left.strides[1] == 1 else 4
    return [
        Axis(batch, 16, steps(0, {8: left, 12: right})),
        Axis(rows, 17, steps(1, {8: left}), TILE_ROWS, row_grain * max(rows, columns)),
        Axis(columns, 19, steps(2, {12: right}), WIDE_COLUMNS, max(rows, columns)),
    ]


def _suits_dot(left: View, right: View) -> bool:
    return right.shape[2] <= _MAX_DOT_COLUMNS and left.shape[2] >= _MIN_DOT_DEPTH and left.strides[2] == 1


def _estimate_cycles(target: View, left: View, right: View) -> float:
    """Estimates the cost of the arithmetic, of packing `right` into panels, and of strided results."""
    (_, rows, columns), depth = target.shape, left.shape[2]
    if _suits_dot(left, right):
        return rows * columns * (depth / 8 + 8)
    tiles = math.ceil(rows / TILE_ROWS) * math.ceil(columns / TILE_COLUMNS)
    packing = depth * columns / (8 if right.strides[2] == 1 else 2)
    stray_columns = columns % TILE_COLUMNS if target.strides[2] == 1 else columns
    return tiles * (TILE_ROWS * depth + 30) + packing + 2 * rows * stray_columns
