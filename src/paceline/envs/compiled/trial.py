"""Plays a spare env, to learn its types and to check its compiled code against its Python class."""

import collections
import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from paceline.envs import masking, masks, outcomes
from paceline.envs.compiled import comparison
from paceline.envs.compiled.batch import CompiledEnv, Verdict
from paceline.envs.compiled.step_writer import observe
from paceline.envs.random_actions import RandomActor
from paceline.envs.serial import SerialEnv
from paceline.errors import MaskFound, UsageError
from paceline.specs import spaces, tree

# Short episodes show what resets change, and long ones what steps do.
_EPISODES_TO_LEARN, _EPISODES_TO_CHECK = (1, 2, 2, 2, 3, 10, 60), (5, 15, 60, 220)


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
    try:
        verdict = _Trial(spare, None).verdict
    except MaskFound:
        verdict = _Trial(spare, True).verdict
    if verdict.left.total() > verdict.steps / 2:
        raise UsageError(f"The env cannot be compiled, since {verdict.left.most_common(1)[0][0]}")
    return verdict


class _Trial:
    """Runs each step by compiled code, undoes it, and runs it again by the class."""

    def __init__(self, spare: gymnasium.Env, has_masks: bool | None) -> None:
        self.verdict = verdict = Verdict()
        self._has_masks, self._resets = has_masks, collections.Counter[bool]()
        plain = SerialEnv([_InfoTap(spare, verdict.info_seen)])
        for actions in self._episodes(plain, _EPISODES_TO_LEARN):
            for action in actions:
                observe(verdict.knowledge, spare)
                if self._raises(plain.step, action):
                    plain.reset()

        self._env = env = CompiledEnv([spare], verdict, level=0)
        env.track_outcomes(outcomes.keys_by_metric(()))
        for actions in self._episodes(env, _EPISODES_TO_CHECK):
            for action in actions:
                self._check_step(action)
            self._check_reset()
        verdict.compiles_resets &= self._resets[True] > self._resets[False]
        verdict.left, verdict.python_calls = env.compiled.left, env.compiled.program.python_calls

    def _episodes(self, env: SerialEnv, lengths: tuple[int, ...]) -> Iterator[Iterator[tree.Tree]]:
        """Resets the env with a seed, and then yields this many legal actions at random, for each length."""
        path = masks.observed_mask(env.observation_space, env.action_space)
        masked = masking.with_masks(self._has_masks, env)
        actor = RandomActor(masked, np.random.default_rng(0), hold=2)

        def act(t: int) -> tree.Tree:
            if path and masked is not env:  # The steps pass this transform by.
                masked.out.obs[spaces.ACTION_MASK][...] = tree.get(env.out.obs, path)
            return actor.act(t)

        for seed, length in enumerate(lengths):
            masked.reset(seed=seed)
            actor.begin(length)
            yield map(act, range(length))

    def _check_step(self, action: tree.Tree) -> None:
        env = self._env
        env.set_action(action)
        left_before, compiled = env.compiled.left.copy(), self._compiled_state(0)
        has_raised = self._raises(env.step_in_python, 0)
        if compiled is not None:
            self._compare(compiled, {"an exception": True} if has_raised else comparison.state_of(env, False))
        if has_raised:
            env.compiled.left = left_before
        self.verdict.steps += not has_raised
        if has_raised or env.out.terminated[0] or env.out.truncated[0]:
            self._check_reset()

    def _check_reset(self) -> None:
        compiled = self._compiled_state(~0) if self.verdict.compiles_resets else None
        self._env.reset_in_python(0)
        self._resets[compiled is not None] += 1
        try:
            if compiled is not None:
                self._compare(compiled, comparison.state_of(self._env, True))
        except UsageError:
            self.verdict.compiles_resets = False

    def _compiled_state(self, row: int) -> comparison.State | None:
        if not self._env.compiled.attempt(row):
            return None
        state = comparison.state_of(self._env, row < 0)
        self._env.compiled.program.undo()
        return state

    def _compare(self, compiled: comparison.State, python: comparison.State) -> None:
        difference = comparison.difference(compiled, python)
        self.verdict.largest_difference = max(self.verdict.largest_difference, difference)

    @staticmethod
    def _raises(step: Callable[[Any], object], argument: object) -> bool:
        """Hides the env's error, which the real run will raise if it gets there."""
        try:
            step(argument)
        except MaskFound:
            raise
        except Exception:
            return True
        return False


@contextlib.contextmanager
def own_global_rngs() -> Iterator[None]:
    """Seeds Python's and NumPy's global generators, and puts their states back afterwards."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
