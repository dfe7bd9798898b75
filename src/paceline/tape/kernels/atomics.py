"""Gives kernels atomic operations on int64, all sequentially consistent, and the means to wait."""

import platform
import sys
from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.jit import Kernel
from paceline.tape.kernels import simd

_LONG, _ORDER = ir.IntType(64), "seq_cst"
_POINTER = _LONG.as_pointer()


def _returning_long(emit: Callable[..., Value]) -> Kernel:
    """Does what `simd.int_intrinsic` does, for a function that has a result."""

    def typed(_: object, integers: types.BaseTuple) -> tuple[object, Callable[..., Value]]:
        def lower(context: object, builder: IRBuilder, _: object, args: list[Value]) -> Value:
            return emit(builder, *cgutils.unpack_tuple(builder, args[0]))

        return types.int64(types.UniTuple(types.int64, len(integers))), lower

    function: Kernel = intrinsic(typed)
    return function


@_returning_long
def load(builder: IRBuilder, address: Value) -> Value:
    return builder.load_atomic(builder.inttoptr(address, _POINTER), _ORDER, align=8)


@simd.int_intrinsic
def store(builder: IRBuilder, address: Value, value: Value) -> None:
    builder.store_atomic(value, builder.inttoptr(address, _POINTER), _ORDER, align=8)


@_returning_long
def add(builder: IRBuilder, address: Value, value: Value) -> Value:
    """Returns the sum."""
    return builder.add(builder.atomic_rmw("add", builder.inttoptr(address, _POINTER), value, _ORDER), value)


@_returning_long
def replace(builder: IRBuilder, address: Value, expected: Value, value: Value) -> Value:
    """Stores `value` only in place of `expected`, and returns 1 if it did."""
    outcome = builder.cmpxchg(builder.inttoptr(address, _POINTER), expected, value, _ORDER, _ORDER)
    return builder.zext(builder.extract_value(outcome, 1), _LONG)


@simd.int_intrinsic
def pause(builder: IRBuilder, times: Value) -> None:
    """Leaves the core's arithmetic units to its other hardware thread for a moment."""
    if platform.machine() in ("x86_64", "AMD64"):
        kind = ir.FunctionType(ir.VoidType(), [])
        with cgutils.for_range(builder, times):
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])


def _c_function(name: str, arguments: int) -> Kernel:
    function: Kernel = types.ExternalFunction(name, types.int32(*[types.int64] * arguments))
    return function


give_way = _c_function("SwitchToThread" if sys.platform == "win32" else "sched_yield", 0)
# Python's locks need no GIL, and one thread may release what another waits for.
acquire, release = _c_function("PyThread_acquire_lock", 2), _c_function("PyThread_release_lock", 1)
get_float_modes, set_float_modes = _c_function("fegetenv", 1), _c_function("fesetenv", 1)
# Only Linux has these.
get_core = _c_function("sched_getcpu", 0)
get_affinity, set_affinity = _c_function("sched_getaffinity", 3), _c_function("sched_setaffinity", 3)
