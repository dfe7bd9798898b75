"""Makes a fixed list of calls from one compiled loop, with no Python between them.

Numba unpacks every array of a call anew, which takes longer than a small kernel does. Here a kernel's
arguments are laid out once, and the loop calls it by its address.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from paceline.jit import loop

_LLVM_TYPES = {"int64": "i64", "float64": "double", "float32": "float", "bool": "i8"}
_C_FUNCTION = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_TURNS_BETWEEN_SIGNALS = 256  # It is a power of two.


class BoundKernel:
    """Calls a `kernel` with fixed arguments, and does not work out their types each time.

    The arguments are arrays, numbers, None, or tuples of those. `owners` hold any memory that the kernel
    reaches by address, and are kept alive.
    """

    def __init__(self, dispatcher: Any, *arguments: object, owners: object = None) -> None:
        self._dispatcher, self._signature = dispatcher, tuple(map(numba.typeof, arguments))
        self._call, self._owners = functools.partial(dispatcher.compile(self._signature), *arguments), owners

    def __call__(self) -> Any:
        return self._call()

    @functools.cached_property
    def result(self) -> np.ndarray:
        """Starts with the integers that the kernel has returned, once a `CallList` has called it."""
        slots = [np.zeros(loop.RESULT_WORDS, np.int64), *self._scalars]
        return np.frombuffer(bytearray().join(x.tobytes().ljust(8, b"\0") for x in slots), np.int64)

    @functools.cached_property
    def row(self) -> tuple[int, int, int]:
        """Is this call's row in a `CallList`'s table. The arguments follow the `result` in memory."""
        caller = loop.kernel_caller(tuple(_LLVM_TYPES[x.dtype.name] for x in self._scalars))
        compiled = self._dispatcher.overloads[self._signature]
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return caller, self.result.ctypes.data, address

    @functools.cached_property
    def _scalars(self) -> list[np.ndarray]:
        return list(map(np.asarray, _flatten(self._call.args)))


class BoundFunction:
    """Calls the C function `int64 f(int64, int64)` at an address, with the GIL held. It keeps `owners`.

    The function returns -1 if it has set a Python exception, 1 if it has run Python code, and else 0.
    """

    def __init__(self, address: int, first: int = 0, second: int = 0, owners: object = None) -> None:
        self.result, self._owners = np.array([0, first, second], np.int64), owners
        self.row = loop.address_of("call_function"), self.result.ctypes.data, address
        self._call = functools.partial(_C_FUNCTION(address), first, second)

    def __call__(self) -> int:
        return int(self._call())


class Check(NamedTuple):
    """Stops a `CallList` unless this kernel's latest result starts with the `expected` integer."""

    kernel: BoundKernel
    expected: int
    make_error: Callable[[int], Exception] | None = None
    """Builds an error to raise, from the integer that was found."""


class When(NamedTuple):
    """Makes the `calls` if the first integer of `flag` is not the `usual` one, and else those of `otherwise`.

    `flag` is an int64 array, such as a kernel's `result`. So a kernel can ask for Python when it needs that.
    """

    flag: np.ndarray
    calls: Sequence["Call"]
    otherwise: Sequence["Call"] = ()
    usual: int = 0


class Repeat(NamedTuple):
    """Makes the `calls` `turns[0]` times but at least once, and counts in `turn[0]`. Ctrl-C interrupts it."""

    calls: Sequence["Call"]
    turn: np.ndarray
    turns: np.ndarray


Call = Callable[[], object] | Check | When | Repeat


class CallList:
    """Makes these calls in order. Those that are not kernels are called as Python would call them."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._rows = _rows_of(calls)  # The table has only addresses, so these keep the calls alive.
        self._table = np.array([row[1:] for row in self._rows], np.int64)
        integer, play = ctypes.c_int64, _C_FUNCTION(loop.address_of("play"))
        self._play = functools.partial(play, integer(self._table.ctypes.data), integer(len(self._rows)))

    def play(self) -> bool:
        """Returns false if a `Check` has stopped the calls. What a call raises is passed on."""
        if (position := self._play()) == len(self._rows):
            return True
        if not isinstance(check := self._rows[position].call, Check):
            raise RuntimeError("A compiled kernel has failed, probably for lack of memory.")
        if check.make_error:
            raise check.make_error(int(check.kernel.result[0]))
        return False


def after_python(calls: Iterable[Call], notice: Call) -> list[Call]:
    """Returns the calls, with `notice` after each that runs Python."""
    result: list[Call] = []
    for call in calls:
        if isinstance(call, When):
            branches = after_python(call.calls, notice), after_python(call.otherwise, notice)
            call = When(call.flag, *branches, call.usual)
        elif isinstance(call, Repeat):
            call = call._replace(calls=after_python(call.calls, notice))
        result.append(call)
        if isinstance(call, BoundFunction):
            result.append(When(call.result, [notice]))
        elif callable(call) and not isinstance(call, BoundKernel):
            result.append(notice)
    return result


class _Row(NamedTuple):
    call: Call
    function: int
    first: int = 0
    second: int = 0
    jump: int = 0


def _rows_of(calls: Iterable[Call]) -> list[_Row]:
    return [row for call in calls for row in _encode(call)]


def _encode(call: Call) -> Iterator[_Row]:
    def row(function: str, first: int = 0, second: int = 0, jump: int = 0) -> _Row:
        return _Row(call, loop.address_of(function), first, second, jump)

    if isinstance(call, BoundKernel | BoundFunction):
        yield _Row(call, *call.row)
    elif isinstance(call, Check):
        yield row("differs", call.kernel.result.ctypes.data, call.expected)
    elif isinstance(call, When):
        unusual, usual = _rows_of(call.calls), _rows_of(call.otherwise)
        yield row("differs", call.flag.ctypes.data, call.usual, len(usual) + 2)
        yield from (*usual, row("always", jump=len(unusual) + 1), *unusual)
    elif isinstance(call, Repeat):
        turn = call.turn.ctypes.data
        body = [*_rows_of(call.calls), row("is_interrupted", turn, _TURNS_BETWEEN_SIGNALS - 1)]
        yield from (row("clear", turn), *body, row("has_next_turn", turn, call.turns.ctypes.data, -len(body)))
    else:
        yield row("call_object", id(call))


def _flatten(value: object) -> list[object]:
    """Returns the scalars that Numba passes for this value. An array that has no owner is never freed."""
    if isinstance(value, np.ndarray):
        return [0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides]
    if isinstance(value, tuple):
        return [scalar for part in value for scalar in _flatten(part)]
    return [0 if value is None else value]
