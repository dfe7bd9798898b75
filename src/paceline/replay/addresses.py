"""Memory by address, inside kernels. That lets one compiled call serve columns of any number and dtype.

Nothing here is checked: the caller must hold the arrays, and have checked their sizes.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT, _LONG, _POINTER = ir.IntType(32), ir.IntType(64), cgutils.voidptr_t


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _lowered(generate: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, arguments: generate(builder, *arguments)


@intrinsic  # type: ignore[untyped-decorator]
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(builder: Any, target: Any, source: Any, size: Any) -> None:
        cgutils.raw_memcpy(
            builder, builder.inttoptr(target, _POINTER), builder.inttoptr(source, _POINTER), size, 1
        )

    return types.void(types.int64, types.int64, types.int64), _lowered(generate)


@intrinsic  # type: ignore[untyped-decorator]
def equal(_: Any, one: Any, other: Any, size: Any) -> Any:
    def generate(builder: Any, one: Any, other: Any, size: Any) -> Any:
        order = _call(
            builder, "memcmp", _INT, builder.inttoptr(one, _POINTER), builder.inttoptr(other, _POINTER), size
        )
        return builder.icmp_signed("==", order, _INT(0))

    return types.boolean(types.int64, types.int64, types.int64), _lowered(generate)


@intrinsic  # type: ignore[untyped-decorator]
def flag_at(_: Any, address: Any) -> Any:
    def generate(builder: Any, address: Any) -> Any:
        byte = builder.load(builder.inttoptr(address, _POINTER))
        return builder.icmp_unsigned("!=", byte, byte.type(0))

    return types.boolean(types.int64), _lowered(generate)


@intrinsic  # type: ignore[untyped-decorator]
def int64_at(_: Any, address: Any) -> Any:
    return types.int64(types.int64), _lowered(
        lambda builder, at: builder.load(builder.inttoptr(at, _LONG.as_pointer()))
    )


@intrinsic  # type: ignore[untyped-decorator]
def float32_at(_: Any, address: Any) -> Any:
    return types.float32(types.int64), _lowered(
        lambda builder, at: builder.load(builder.inttoptr(at, ir.FloatType().as_pointer()))
    )


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, address: Any) -> Any:
    """Only a hint to the processor: it reads nothing, and cannot fault."""

    def generate(builder: Any, address: Any) -> None:
        read, into_second_level, data = _INT(0), _INT(2), _INT(1)
        _call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            builder.inttoptr(address, _POINTER),
            read,
            into_second_level,
            data,
        )

    return types.void(types.int64), _lowered(generate)
