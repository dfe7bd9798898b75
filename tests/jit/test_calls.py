"""Lists of calls that one compiled loop makes."""

import ctypes
import functools
import sys
from typing import NamedTuple

import numpy as np
import pytest

from paceline import jit
from paceline.jit.calls import BoundFunction, BoundKernel, CallList, Check, Repeat, When, after_python


class Scales(NamedTuple):
    single: np.float32
    double: float
    is_negated: bool


@jit.kernel
def _add_scaled(target, sources, scales, nothing, count):
    if count < 0:
        raise ValueError
    for source in sources:
        for i in range(count):
            target[i] += source[i, 1] * scales.single * scales.double * (-1 if scales.is_negated else 1)
    return int(target[0]), nothing is None


def adding(target, count=2):
    sources = np.arange(12.0).reshape(2, 6)[:, ::3], np.ones((2, 4))[:, :2]
    return BoundKernel(_add_scaled, target, sources, Scales(np.float32(0.5), 4.0, True), None, count)


def test_kernels_and_functions_are_called_in_order():
    target, seen = np.zeros(2), []
    kernel = adding(target)
    calls = CallList([kernel, lambda: seen.append(target.tolist()), kernel])
    assert calls.play() and calls.play()
    assert seen == [[-8, -20], [-24, -60]]
    assert kernel.result[0] == -32
    assert kernel() == (-40, True)


def test_a_check_stops_the_calls_or_raises():
    target = np.zeros(2)
    kernel = adding(target)
    calls = CallList([kernel, Check(kernel, -8), kernel])
    assert [calls.play(), calls.play()] == [True, False]
    assert target[0] == -24
    with pytest.raises(KeyError, match="-32"):
        CallList([kernel, Check(kernel, 0, KeyError)]).play()


def test_an_error_stops_the_calls():
    target = np.zeros(2)
    with pytest.raises(ZeroDivisionError):
        CallList([functools.partial(divmod, 1, 0), adding(target)]).play()
    with pytest.raises(RuntimeError, match="kernel has failed"):
        CallList([adding(target, count=-1), adding(target)]).play()
    assert not target.any()


def test_calls_are_repeated_and_chosen_by_a_flag():
    target, turn, seen = np.zeros(2), np.full(1, 7), []
    kernel = adding(target)
    choice = When(
        kernel.result, [lambda: seen.append(turn.item())], [lambda: seen.append("usual")], usual=-16
    )
    calls = CallList([Repeat([kernel, choice], turn, np.full(1, 3)), lambda: seen.append("end")])
    assert calls.play()
    assert seen == [0, "usual", 2, "end"]


def test_a_c_function_says_whether_it_has_run_python_or_raised():
    difference = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(lambda a, b: a - b)
    address, seen = ctypes.cast(difference, ctypes.c_void_p).value, []
    calls = [BoundFunction(address, 5, 5), adding(np.zeros(2)), BoundFunction(address, 5, 4), list]
    assert CallList(after_python(calls, lambda: seen.append(1))).play()
    assert (len(seen), calls[2]()) == (2, 1)
    length = ctypes.cast(ctypes.pythonapi.PyObject_Size, ctypes.c_void_p).value
    with pytest.raises(TypeError, match="has no len"):
        CallList([adding(np.zeros(2)), BoundFunction(length, id(None))]).play()


def test_what_a_function_returns_is_released():
    result = object()
    calls = CallList([lambda: result])
    before = sys.getrefcount(result)
    calls.play()
    assert sys.getrefcount(result) == before
