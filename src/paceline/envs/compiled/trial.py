"""Plays a spare env, to learn its types and to check its compiled step against its Python class."""

import collections
import contextlib
import dataclasses
import itertools
import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from paceline.compiler.flow import Exit, Place
from paceline.compiler.profiles import CONTAINERS, MAPPINGS, Knowledge
from paceline.envs import masking, masks, outcomes
from paceline.envs.compiled.batch import CompiledEnv
from paceline.envs.compiled.step_writer import StepWriter
from paceline.envs.random_actions import RandomActor
from paceline.envs.serial import SerialEnv
from paceline.errors import MaskFound, UsageError
from paceline.specs import spaces, tree

# Short episodes show what resets change, and long ones what steps do.
_EPISODES_TO_LEARN, _EPISODES_TO_CHECK = (2, 2, 2, 2, 12, 100), (5, 20, 75, 200)
_TOLERANCE = 1e-5
_MAX_DEPTH, _MAX_ITEMS, _MAX_ENTRIES = 8, 64, 20_000

State = dict[str, Any]


@dataclasses.dataclass
class Verdict:
    """Holds what a trial has found."""

    knowledge: Knowledge = dataclasses.field(default_factory=Knowledge)
    info_seen: dict[str, object] = dataclasses.field(default_factory=dict)
    """Has an example of each entry of `info`, which compiled code does not build."""
    steps: int = 0
    largest_difference: float = 0.0
    """Is relative to the size of the number, where that is above 1."""
    left: collections.Counter[Exit] = dataclasses.field(default_factory=collections.Counter)
    python_calls: dict[Place, str] = dataclasses.field(default_factory=dict)


class _InfoTap(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, seen: dict[str, object]) -> None:
        super().__init__(env)
        self._seen = seen

    def step(self, action: object) -> Any:
        result = self.env.step(action)
        with contextlib.suppress(TypeError, ValueError, IndexError):  # The batch reports a malformed result.
            self._seen.update(result[4])
        return result


def try_out(spare: gymnasium.Env) -> Verdict:
    """Raises if most of the env's steps cannot be compiled, or if any gives other results than in Python."""
    verdict = Verdict()
    with _own_global_rngs():
        try:
            _play(spare, verdict, None)
        except MaskFound:
            _play(spare, verdict := Verdict(), True)
    if verdict.left.total() > verdict.steps / 2:
        raise UsageError(f"The env cannot be compiled, since {verdict.left.most_common(1)[0][0]}")
    return verdict


def _play(spare: gymnasium.Env, verdict: Verdict, has_masks: bool | None) -> None:
    profile = verdict.knowledge.profile(StepWriter, "envs")
    plain = SerialEnv([_InfoTap(spare, verdict.info_seen)])
    for action in _actions(plain, has_masks, _EPISODES_TO_LEARN):
        profile.observe(spare)
        with _suppressing_the_envs_errors(plain):
            plain.step(action)

    env = CompiledEnv([spare], (), verdict.knowledge, level=0).track_outcomes(outcomes.keys_by_metric(()))
    for action in _actions(env, has_masks, _EPISODES_TO_CHECK):
        env.set_action(action)
        left_before, compiled = env.compiled.left.copy(), None
        if env.compiled.attempt(0):
            compiled = _state_of(env)
            env.compiled.program.undo()
        has_raised = True
        with _suppressing_the_envs_errors(env):
            env.step_in_python(0)
            has_raised = False
        if has_raised and compiled is None:
            env.compiled.left = left_before
            continue
        verdict.steps += 1
        if compiled is not None:
            difference = _difference(compiled, {"an exception": True} if has_raised else _state_of(env))
            verdict.largest_difference = max(verdict.largest_difference, difference)
        env.reset_ended(None)
    verdict.left, verdict.python_calls = env.compiled.left, env.compiled.program.python_calls


def _actions(env: SerialEnv, has_masks: bool | None, episodes: tuple[int, ...]) -> Iterator[tree.Tree]:
    """Yields legal actions at random, and resets the env after each of these numbers of them."""
    path = masks.observed_mask(env.observation_space, env.action_space)
    masked = masking.with_masks(has_masks, env)
    actor = RandomActor(masked, np.random.default_rng(0), hold=2)
    for seed, steps in enumerate(episodes):
        masked.reset(seed=seed)
        actor.begin(steps)
        for t in range(steps):
            if path and masked is not env:  # The steps pass this transform by.
                masked.out.obs[spaces.ACTION_MASK][...] = tree.get(env.out.obs, path)
            yield actor.act(t)


@contextlib.contextmanager
def _suppressing_the_envs_errors(env: SerialEnv) -> Iterator[None]:
    """Starts a new episode after an error, which the real run will raise if it gets there."""
    try:
        yield
    except MaskFound:
        raise
    except Exception:
        env.reset()


@contextlib.contextmanager
def _own_global_rngs() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _state_of(env: CompiledEnv) -> State:
    """Returns copies of a step's results, and of the numbers that the env and its wrappers hold."""
    out, writer = env.out, env.mask_reader
    results = {
        "obs": out.next_obs,
        "reward": out.reward,
        "terminated": out.terminated,
        "truncated": out.truncated,
    }
    results |= {"info": out.outcomes, "mask": getattr(writer, "following", None), "self": env.envs[0]}
    found: State = {}
    for name, value in results.items():
        _collect(found, name, value, 0, set())
    return found


def _collect(found: State, name: str, value: Any, depth: int, seen: set[int]) -> None:
    parts: list[tuple[str, object]] = []
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        found[name] = value.flat[:_MAX_ENTRIES].reshape(value.shape if value.size <= _MAX_ENTRIES else -1)
    elif value is None or isinstance(value, str | int | float | np.generic | set | frozenset):
        found[name] = value.copy() if isinstance(value, set) else value
    elif isinstance(value, np.random.Generator):
        parts = [("", value.bit_generator.state)]
    elif type(value) in MAPPINGS:
        parts = [(f"[{key!r}]", item) for key, item in itertools.islice(reversed(value.items()), _MAX_ITEMS)]
    elif isinstance(value, CONTAINERS):
        found[f"len({name})"] = len(value)
        parts = [(f"[{-i}]", item) for i, item in zip(range(1, _MAX_ITEMS), reversed(value), strict=False)]
    elif id(value) not in seen and not (
        callable(value) or isinstance(value, gymnasium.Space | gymnasium.envs.registration.EnvSpec)
    ):
        seen.add(id(value))
        is_wrapper = isinstance(value, gymnasium.Wrapper)
        parts = [
            ("" if is_wrapper and key == "env" else f".{key}", x)
            for key, x in getattr(value, "__dict__", {}).items()
        ]
    for suffix, part in parts if depth < _MAX_DEPTH and len(found) < _MAX_ENTRIES else ():
        _collect(found, name + suffix, part, depth + bool(suffix), seen)


def _difference(compiled: State, python: State) -> float:
    """Returns the largest difference, or raises if any is more than rounding explains."""
    largest = 0.0
    for name in {**python, **compiled}:
        ours, theirs = compiled.get(name, "nothing"), python.get(name, "nothing")
        if _is_float(ours) and _is_float(theirs) and np.shape(ours) == np.shape(theirs):
            if np.asarray(ours).tobytes() == np.asarray(theirs).tobytes():
                continue
            if np.allclose(ours, theirs, _TOLERANCE, _TOLERANCE, equal_nan=True):
                with np.errstate(invalid="ignore"):
                    gaps = np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)
                largest = max(largest, float(np.nan_to_num(gaps).max()))
                continue
        elif (
            np.array_equal(ours, theirs)
            if isinstance(ours, np.ndarray) or isinstance(theirs, np.ndarray)
            else ours == theirs
        ):
            continue
        raise UsageError(
            f"The compiled env does not agree with its Python class: after the same step, {name} is "
            f"{ours!r:.80} in the one and {theirs!r:.80} in the other. Train it without compile_env."
        )
    return largest


def _is_float(value: object) -> bool:
    return isinstance(value, float | np.floating) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "f"
    )
