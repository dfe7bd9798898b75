"""Copies what a step has left behind, and compares that between compiled code and Python."""

import itertools
from typing import Any

import gymnasium
import numpy as np

from paceline.compiler.profiles import CONTAINERS
from paceline.envs.serial import SerialEnv
from paceline.errors import UsageError

_TOLERANCE = 1e-5
_MAX_DEPTH, _MAX_ITEMS, _MAX_ENTRIES = 5, 32, 20_000
_DESCRIPTIONS = (gymnasium.Space, gymnasium.envs.registration.EnvSpec)

State = dict[str, Any]


def state_of(env: SerialEnv, is_reset: bool) -> State:
    """Returns copies of the first env's results, and of the numbers that it and its wrappers hold."""
    out = env.out
    results = {"obs": out.obs, "mask": getattr(env.mask_reader, "current", None), "self": env.envs[0]}
    if not is_reset:
        results |= {
            "reward": out.reward,
            "terminated": out.terminated,
            "truncated": out.truncated,
            "info": out.outcomes,
        }
    found: State = {}
    for name, value in results.items():
        _collect(found, name, value, _MAX_ITEMS, _MAX_DEPTH, set())
    return found


def _collect(found: State, name: str, value: Any, width: int, depth: int, seen: set[int]) -> None:
    parts: list[tuple[str, object]] = []
    if value is None or isinstance(value, str | int | float | np.generic):
        found[name] = value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        found[name] = value.copy() if value.size <= _MAX_ENTRIES else value.flat[:_MAX_ENTRIES]
    elif isinstance(value, np.random.Generator):
        found[name] = str(value.bit_generator.state)
    elif isinstance(value, CONTAINERS):
        found[f"len({name})"], count, width = len(value), width, max(width // 8, 2)
        if isinstance(value, dict):
            parts = [(f"[{key!r}]", item) for key, item in itertools.islice(reversed(value.items()), count)]
        elif not isinstance(value, set | frozenset):
            parts = [(f"[{-i}]", item) for i, item in enumerate(itertools.islice(reversed(value), count), 1)]
    elif id(value) not in seen and not (callable(value) or isinstance(value, _DESCRIPTIONS)):
        seen.add(id(value))
        inner = "env" if isinstance(value, gymnasium.Wrapper) else None
        parts = [("" if key == inner else f".{key}", x) for key, x in getattr(value, "__dict__", {}).items()]
    for suffix, part in parts if depth else ():
        _collect(found, name + suffix, part, width, depth - bool(suffix), seen)


def difference(compiled: State, python: State) -> float:
    """Returns the largest difference, or raises if any is more than rounding explains."""
    largest = 0.0
    for name in python | compiled:
        ours, theirs = compiled.get(name, "nothing"), python.get(name, "nothing")
        if _is_identical(ours, theirs):
            continue
        are_numbers = all(np.asarray(x).dtype.kind in "biuf" for x in (ours, theirs))
        tolerance = _TOLERANCE if np.asarray(theirs).dtype.kind == "f" else 0
        is_comparable = are_numbers and np.shape(ours) == np.shape(theirs)
        if not (is_comparable and np.allclose(ours, theirs, tolerance, tolerance, equal_nan=True)):
            raise UsageError(
                f"The compiled env does not agree with its Python class: after the same step, {name} is "
                f"{ours!r:.80} in the one and {theirs!r:.80} in the other. Train it without compile_env."
            )
        with np.errstate(invalid="ignore"):
            gaps = np.abs(np.asarray(ours, float) - theirs) / np.maximum(np.abs(np.asarray(theirs, float)), 1)
        largest = max(largest, float(np.nan_to_num(gaps).max(initial=0)))
    return largest


def _is_identical(a: object, b: object) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    return a is b or (type(a) is type(b) and a == b)
