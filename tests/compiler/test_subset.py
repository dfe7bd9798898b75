"""Compares compiled functions with Python's own results: values, types, side effects and random draws."""

import collections
import enum
import functools
import random
import time
import types

import numpy as np
import pytest
import snippets
from snippets import State

from paceline.compiler import objects
from paceline.compiler.profiles import Knowledge
from paceline.compiler.program import Program
from paceline.compiler.values import Const

SEEDS = range(6)


def plain(value):
    """Returns something that compares equal only for the same types and the same bits."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [*map(plain, value)]
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState | random.Random):
        return plain(value.getstate() if isinstance(value, random.Random) else value.get_state())
    if isinstance(value, State):
        return plain({name: x for name, x in vars(value).items() if not callable(x)})
    return type(value), value if isinstance(value, enum.Enum | set) else repr(value)


def run_compiled(function, level=0):
    """Yields, for each seed, the state after the compiled function, or None if that gave up."""
    program = Program(knowledge := Knowledge())
    profile = knowledge.profile(State)

    def body(c, row, argument):
        state = objects.read(c, argument(0), profile)
        c.set_attribute(state, "result", c.invoke(Const(function), [state]))
        return 0

    for seed in SEEDS:
        profile.observe(State(seed))
    program.compile(body, level)
    for seed in SEEDS:
        state, left = State(seed), None
        program.set_arguments([(state, id(state))])
        while not program.attempt(0) and (left := program.undo()).is_outdated:
            program.compile(body, level)
            left = None
        yield seed, left or plain(state)
        if not left:
            program.undo()
        assert plain(state) == plain(State(seed))


def name_of(function):
    return f"line{function.__code__.co_firstlineno}" if function.__name__ == "<lambda>" else function.__name__


@pytest.mark.parametrize("level", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", snippets.EXPRESSIONS + snippets.STATEMENTS, ids=name_of)
def test_compiled_code_does_what_python_does_and_can_be_undone(function, level):
    for seed, compiled in run_compiled(function, level):
        expected = State(seed)
        expected.result = function(expected)
        assert isinstance(compiled, list), str(compiled)
        assert dict(compiled) == dict(plain(expected))


@pytest.mark.parametrize("function", snippets.BEYOND, ids=name_of)
def test_code_gives_up_where_python_would_differ(function):
    _, left = next(run_compiled(function))
    assert left.place == (snippets.__file__, function.__code__.co_firstlineno)
    assert "beyond the compiler" not in left.reason


@functools.cache
def cached(number):
    return number


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda s: cached(s.i), "cached, whose decorator cannot be compiled. Remove it"),
        (lambda s: time.time(), "put it behind a flag that is off in training"),
        (lambda s: getattr(s, f"x{s.i}"), "Keep such values or methods in a dict"),
        (lambda s: s.a.resize(2), "Write it in plain Python or NumPy, or call it only in reset()"),
    ],
)
def test_a_refusal_says_what_to_write_instead(function, advice):
    assert next(run_compiled(function))[1].reason.endswith(advice)


def test_a_function_whose_file_has_changed_is_not_compiled(tmp_path):
    path, module = tmp_path / "edited.py", types.ModuleType("edited")
    path.write_text("def cost(s):\n    return s.x * 2\n")
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    path.write_text("def cost(s):\n    return s.x * 30\n")
    assert "has changed since its import" in next(run_compiled(module.cost))[1].reason
