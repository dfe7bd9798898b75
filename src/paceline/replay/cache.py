"""Asking for a batch's rows before they are copied.

In a large buffer of small rows, a gather spends its time waiting for memory, a few rows at a time. Asked for
all at once, the waits overlap.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.jit import in_place_kernel

_LINE = 64
_SMALL_ROW, _BEYOND_THE_CACHE = 512, 2**22


def worth_fetching(columns: list[np.ndarray]) -> np.ndarray | None:
    """For `fetch`, the address and row size of each column of small rows; None if they are cached anyway."""
    small = [column for column in columns if 0 < column.strides[0] <= _SMALL_ROW]
    if sum(column.nbytes for column in small) < _BEYOND_THE_CACHE:
        return None
    return np.array([(column.ctypes.data, column.strides[0]) for column in small], np.int64)


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, into_second_level, data = number(0), number(2), number(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), read, into_second_level, data]
        )

    return types.void(types.int64), generate


@in_place_kernel
def fetch(columns: np.ndarray, slots: np.ndarray) -> None:
    """Only a hint to the processor: it reads nothing, and cannot fault."""
    for column in range(len(columns)):
        for slot in slots:
            start = columns[column, 0] + slot * columns[column, 1]
            for address in range(start - start % _LINE, start + columns[column, 1], _LINE):
                _prefetch(address)
