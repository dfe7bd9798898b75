"""Multiplies matrices, and applies the bias and the activation while the result is in registers.

At the widths of an agent's networks, BLAS spends much of its time on setting up.
"""

import functools

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from paceline.jit import inlined, inner_kernel, summing_kernel
from paceline.tape.kernels import formulas, simd
from paceline.tape.kernels.copies import copy_matrix
from paceline.tape.kernels.simd import LANES, VECTOR_BYTES, floats, longs

# A tile of the result is 12 registers, which leaves 4 of AVX2's for the operands.
TILE_ROWS, _TILE_VECTORS = 6, 2
TILE_COLUMNS = _TILE_VECTORS * LANES
_TILE_ROW_BYTES = 4 * TILE_COLUMNS
PANEL_ROWS = 16384 // _TILE_ROW_BYTES  # half of a first-level cache
# AVX-512 has room for a tile of 24 registers, which needs fewer loads for each multiplication.
_WIDTHS = (_TILE_VECTORS, 2 * _TILE_VECTORS) if LANES == 16 else (_TILE_VECTORS,)
WIDE_COLUMNS = _WIDTHS[-1] * LANES
_SPARE_BYTES = TILE_ROWS * _TILE_ROW_BYTES
SCRATCH_BYTES = _SPARE_BYTES + PANEL_ROWS * 4 * WIDE_COLUMNS
# These are the spare tile's strides. Given plain integers, Numba would compile a callee once more.
_ROW, _COLUMN = np.int64(_TILE_ROW_BYTES), np.int64(4)
_Triple = tuple[int, int, int]

EPILOGUES = ("same", "relu", "relu_backward", "tanh_backward", "unit_elu", "unit_elu_backward")
"""A product can end with these formulas. A second operand has the layout of the result."""


@simd.int_intrinsic
def _tile(builder: IRBuilder, is_wide: Value, *arguments: Value) -> None:
    simd.switch(builder, is_wide, [functools.partial(_emit_tile, builder, x, *arguments) for x in _WIDTHS])


def _emit_tile(builder: IRBuilder, vectors: int, *arguments: Value) -> None:
    """Emits `target = epilogue(start + left @ panel, operand)`. Rows past `last_row` repeat its work."""
    target, target_row, start, start_row, left, left_row, left_column = arguments[:7]
    panel, depth, last_row, epilogue, operand = arguments[7:]
    numbers = map(last_row.type, range(TILE_ROWS))
    rows = [builder.select(builder.icmp_signed("<", row, last_row), row, last_row) for row in numbers]
    cells = [(row, vector) for row in range(TILE_ROWS) for vector in range(vectors)]

    def address(base: Value, row_bytes: Value, row: int, vector: int) -> Value:
        row_start = simd.offset_by(builder, base, rows[row], row_bytes)
        return simd.offset_by(builder, row_start, vector, VECTOR_BYTES)

    initial = {cell: simd.load(builder, address(start, start_row, *cell)) for cell in cells}
    sums = {cell: cgutils.alloca_once_value(builder, initial[cell].value) for cell in cells}
    left_rows = [address(left, left_row, row, 0) for row in range(TILE_ROWS)]
    with cgutils.for_range(builder, depth) as each:
        line = simd.offset_by(builder, panel, each.index, vectors * VECTOR_BYTES)
        right_addresses = [simd.offset_by(builder, line, v, VECTOR_BYTES) for v in range(vectors)]
        right = [simd.load(builder, each_address) for each_address in right_addresses]
        for row in range(TILE_ROWS):
            factor = simd.broadcast(builder, simd.offset_by(builder, left_rows[row], each.index, left_column))
            for vector in range(vectors):
                total = simd.Vector(builder, builder.load(sums[row, vector])) + factor * right[vector]
                builder.store(total.value, sums[row, vector])

    def finish(formula: formulas.Formula) -> None:
        for cell in cells:
            operands = [simd.Vector(builder, builder.load(sums[cell]))]
            if formula.__code__.co_argcount == 2:
                operands.append(simd.load(builder, address(operand, target_row, *cell)))
            formula(*operands).store(address(target, target_row, *cell))

    def finish_in_a_loop(formula: formulas.Formula) -> None:
        """Compiles much sooner than `finish`, and is as fast for a long formula."""
        finish(formulas.FOR_FLOAT32["same"])
        with cgutils.for_range(builder, builder.add(last_row, last_row.type(1))) as row:
            for vector in range(vectors):
                into = simd.offset_by(builder, address(target, target_row, 0, vector), row.index, target_row)
                formula(simd.load(builder, into)).store(into)

    cases = [
        functools.partial(finish_in_a_loop if name == "unit_elu" else finish, formulas.FOR_FLOAT32[name])
        for name in EPILOGUES
    ]
    simd.switch(builder, epilogue, cases)


@inlined
def _panel_product(
    target: _Triple, start: _Triple, left: _Triple, panel: int, sizes: _Triple, ending: _Triple
) -> None:
    """Multiplies `left` by the contiguous `panel`. Each other matrix is given as its address and strides."""
    (rows, depth, columns), (epilogue, operand, spare) = sizes, ending
    # A tile that is narrow, or not contiguous, is computed in the spare tile.
    target_fits = columns >= TILE_COLUMNS and target[2] == 4
    start_fits = columns >= TILE_COLUMNS and start[2] == 4
    for top in range(0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - top)
        into, base = target[0] + top * target[1], start[0] + top * start[1]
        if not start_fits:
            copy_matrix(spare, _ROW, _COLUMN, base, start[1], start[2], height if start[1] else 1, columns)
        _tile(
            (
                np.int64(columns > TILE_COLUMNS),
                into if target_fits else spare,
                target[1] if target_fits else _TILE_ROW_BYTES,
                base if start_fits else spare,
                start[1] if start_fits or start[1] == 0 else _TILE_ROW_BYTES,
                left[0] + top * left[1],
                left[1],
                left[2],
                panel,
                depth,
                height - 1,
                epilogue,
                operand + top * target[1],
            )
        )
        if not target_fits:
            copy_matrix(into, target[1], target[2], spare, _ROW, _COLUMN, height, columns)


@inner_kernel
def matmul(instruction: int, scratch: int) -> None:
    """Computes `target = epilogue(start + left @ right, operand)` for a batch of matrices.

    The fields are: an address and 3 strides for each of those four; batch, rows, depth, columns; the rows,
    depth and columns of a block; the epilogue and its operand. Blocks change no bit of the result.
    """
    field = longs(instruction)
    for matrix in range(field[16]):
        for column in range(0, field[19], field[22]):
            for done in range(0, field[18], field[21]):
                for top in range(0, field[17], field[20]):
                    _multiply_block(instruction, scratch, matrix, top, done, column)


@inlined
def _multiply_block(instruction: int, scratch: int, matrix: int, top: int, done: int, column: int) -> None:
    """Packs `right` into panels for the first block of rows. The later ones find them in `scratch`."""
    field = longs(instruction)
    rows, depth = min(field[20], field[17] - top), min(field[21], field[18] - done)
    end, keeps_panels = min(field[19], column + field[22]), field[17] > field[20]
    left = (field[8] + matrix * field[9] + top * field[10] + done * field[11], field[10], field[11])
    epilogue, free = field[23] if done + depth == field[18] else 0, scratch + _SPARE_BYTES
    if keeps_panels and field[10] == 4:  # A transposed matrix would crowd a few of the cache's sets.
        copy_matrix(free, 4 * rows, _COLUMN, left[0], field[11], _COLUMN, depth, rows)
        left = (free, field[10], 4 * rows)
    free += keeps_panels * -(-4 * field[20] * depth // VECTOR_BYTES) * VECTOR_BYTES
    while column < end:
        is_wide = end - column >= WIDE_COLUMNS and field[3] == field[7] == 4
        width = WIDE_COLUMNS if is_wide else min(TILE_COLUMNS, end - column)
        panel = right = field[12] + matrix * field[13] + done * field[14] + column * field[15]
        panel_row = 4 * max(width, TILE_COLUMNS)
        if not (field[14] == panel_row == 4 * width and field[15] == 4):
            if not top:
                copy_matrix(free, panel_row, _COLUMN, right, field[14], field[15], depth, width)
            panel, free = free, free + keeps_panels * depth * panel_row
        offset = matrix * field[1] + top * field[2] + column * field[3]
        target = (field[0] + offset, field[2], field[3])
        bias = (field[4] + matrix * field[5] + top * field[6] + column * field[7], field[6], field[7])
        ending = (epilogue, field[24] + offset, scratch)
        _panel_product(target, target if done else bias, left, panel, (rows, depth, width), ending)
        column += width


@summing_kernel
def dot(instruction: int) -> None:
    """Does what `matmul` does, for a result of a few columns. Both operands are contiguous in depth."""
    field = longs(instruction)
    for matrix in range(field[16]):
        for column in range(field[19]):
            target = field[0] + matrix * field[1] + column * field[3]
            start = field[4] + matrix * field[5] + column * field[7]
            right = floats(field[12] + matrix * field[13] + column * field[15])
            for row in range(field[17]):
                left, total = floats(field[8] + matrix * field[9] + row * field[10]), np.float32(0)
                for i in range(field[18]):
                    total += left[i] * right[i]
                floats(target + row * field[2])[0] = total + floats(start + row * field[6])[0]
