"""Says whether an env compiles, what is left to Python, and how much faster it steps."""

import time
from collections.abc import Callable

import numpy as np

from paceline.envs.base import BatchedEnv
from paceline.envs.compiled.batch import CompiledEnv, Verdict
from paceline.envs.random_actions import RandomActor
from paceline.jit.clock import compile_clock

_WARM_UP_STEPS, _TIMED_STEPS, _MAX_SECONDS, _MAX_NOTES = 20, 300, 1.0, 5


def describe(build: Callable[[bool], BatchedEnv]) -> tuple[list[str], list[str]]:
    """Returns a summary and notes. `build` makes the env, compiled or not, and raises if it cannot be."""
    with build(True) as compiled, build(False) as plain:
        if not isinstance(inner := compiled.innermost_env, CompiledEnv):
            return ["compiled: it is machine code already"], []
        after, before = _microseconds(compiled), _microseconds(plain)
    verdict = inner.compiled.verdict
    closeness = f"within {verdict.largest_difference:.0e}" if verdict.largest_difference else "bit for bit"
    gain = before / after
    summary = [
        f"compiled: it agrees with the Python class in {verdict.steps} steps, {closeness}",
        f"compiled step: {after:.1f} microseconds instead of {before:.1f}, {gain:.1f} times as fast",
    ]
    return summary, _notes(verdict)


def _notes(verdict: Verdict) -> list[str]:
    notes = [
        f"{count} of {verdict.steps} steps were left to Python, since {found}"
        for found, count in verdict.left.most_common(_MAX_NOTES)
    ]
    own = [(place, name) for place, name in verdict.python_calls.items() if "-packages" not in place.file]
    notes += [f"{place} calls {name}, which runs at its usual speed." for place, name in own[:_MAX_NOTES]]
    return notes if verdict.compiles_resets else [*notes, "reset() runs in Python."]


def _microseconds(env: BatchedEnv) -> float:
    """Returns the mean time of one env's step, with its share of the resets."""
    actor, seconds = RandomActor(env, np.random.default_rng(0)), list[float]()
    env.reset(seed=0)
    actor.begin(_WARM_UP_STEPS + _TIMED_STEPS)
    for t in range(_WARM_UP_STEPS + _TIMED_STEPS):
        action, compiling, start = actor.act(t), compile_clock.seconds, time.thread_time()
        env.checked_step(action)
        end = time.thread_time()
        if compile_clock.seconds == compiling:
            seconds.append(end - start)
        if sum(seconds[_WARM_UP_STEPS:]) > _MAX_SECONDS:
            break
    return max(1e6 * float(np.mean(seconds[_WARM_UP_STEPS:])) / env.num_envs, 0.01)
