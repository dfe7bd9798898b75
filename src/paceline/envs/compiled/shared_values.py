"""Puts back what a spare env has changed outside itself, so that a trial leaves no trace in real envs."""

import collections
import contextlib
import copy
import functools
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from paceline.envs.state import introspection

_MAX_OBJECTS, _MAX_ITEMS, _MAX_BYTES = 5000, 1000, 1 << 24

Undo = Callable[[], object]


@contextlib.contextmanager
def preserving(env: gymnasium.Env) -> Iterator[None]:
    """Restores all that the env can reach: its arguments, its classes' variables, and its globals."""
    pending, seen, undos = collections.deque[object]([env]), dict[int, object](), list[Undo]()
    while pending and len(seen) < _MAX_OBJECTS:
        if id(value := pending.popleft()) not in seen and not isinstance(value, str | int | float | None):
            seen[id(value)] = value
            pending += _note(value, undos)
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _note(value: Any, undos: list[Undo]) -> list[object]:
    """Adds what restores one object, and returns the objects that it leads to."""
    if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MAX_BYTES:
        undos.append(functools.partial(np.copyto, value, value.copy()))
    elif isinstance(value, np.random.Generator):
        undos.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
    elif isinstance(value, np.random.RandomState):
        undos.append(functools.partial(value.set_state, value.get_state(legacy=False)))
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        undos.append(functools.partial(value.setstate, value.getstate()))
    elif isinstance(value, list | collections.deque | dict | set | tuple):
        if not isinstance(value, tuple):
            undos.append(functools.partial(_refill, value, copy.copy(value)))
        return [*(value.values() if isinstance(value, dict) else value)][:_MAX_ITEMS]
    elif isinstance(value, types.FunctionType) and not introspection.is_library(str(value.__module__)):
        return _note_variables(value, undos)
    elif isinstance(value, type) and not introspection.is_library(value.__module__):
        undos.append(functools.partial(_reset_class, value, before := introspection.state_of(value)))
        return [*before.values(), *introspection.functions_of(value), *value.__bases__]
    elif isinstance(value, gymnasium.Env | gymnasium.Space) or introspection.is_simple(type(value), ()):
        return [getattr(value, "__dict__", None), type(value)]
    return []


def _note_variables(function: types.FunctionType, undos: list[Undo]) -> list[object]:
    table, codes, found = function.__globals__, [function.__code__], list[object]()
    for code in codes:  # The list grows.
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        found += (used := {name: table[name] for name in code.co_names if name in table}).values()
        undos.append(functools.partial(table.update, used))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            undos.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
            found.append(cell.cell_contents)
    return found


def _refill(container: Any, before: Any) -> None:
    is_dict = isinstance(container, dict)
    ours, theirs = ([*x, *x.values()] if is_dict else x for x in (container, before))
    if [*map(id, ours)] != [*map(id, theirs)]:
        container.clear()
        (container.update if is_dict or isinstance(container, set) else container.extend)(before)


def _reset_class(kind: type, before: dict[str, object]) -> None:
    for name in introspection.state_of(kind).keys() - before.keys():
        introspection.delete_attribute(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, kind) is not value:
            introspection.set_attribute(kind, name, value)
