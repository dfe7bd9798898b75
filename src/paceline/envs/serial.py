"""Steps Gymnasium envs one after another in this process."""

import decimal
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np

from paceline.envs import arrays, own_rewards
from paceline.envs.adapters import minigrid
from paceline.envs.base import BatchedEnv, InfoKeys, Result, Step, log
from paceline.envs.convert import Mismatch, fit, info_writer, writer
from paceline.envs.outcomes import KeysByMetric
from paceline.errors import UsageError, closing_on_error
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree

if TYPE_CHECKING:
    from paceline.envs.spreading.spreader import Spreader

_STEP_RESULT = "step() must return (obs, reward, terminated, truncated, info), as in Gymnasium"
_RESET_RESULT = "reset() must return (obs, info), as in Gymnasium"
_RESET_ARGUMENTS = "Define it as reset(self, *, seed=None, options=None), as in Gymnasium"
_RESULTS = {"reward": np.float32, "terminated": bool, "truncated": bool}
_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64})
_FLAGS = frozenset({bool, np.bool_})
_UNKNOWN_TO_RESET = re.compile(r"\S*reset\(\) got an unexpected keyword argument '(seed|options)'")


class SerialEnv(BatchedEnv[np.ndarray]):
    """Steps a batch of Gymnasium envs in this process. `make_env` builds one from an id or a factory.

    Args:
        envs: the envs, or a function for each that returns it.
        info_keys: the entries of `info` to keep; see `make_env`.
    """

    reads_any_action = reads_info = True
    spreader: "Spreader | None" = None  # A run sets it, to move some of the envs to workers.

    def __init__(
        self, envs: Sequence[gymnasium.Env | Callable[[], gymnasium.Env]], *, info_keys: InfoKeys = ()
    ) -> None:
        self.envs: list[gymnasium.Env] = []
        self._streams: list[int | Mapping[str, object] | None] = []  # a seed, or an RNG's state
        self._planned: dict[int, int | Mapping[str, object] | None] = {}
        with closing_on_error(self._close):
            for env in envs:
                self.envs.append(env() if callable(env) else env)
            _check_alike(self.envs)
        first = self.envs[0]
        super().__init__(len(self.envs), first.observation_space, first.action_space, info_keys=info_keys)
        self._taps = own_rewards.tap_each(self.envs)
        if self._taps:
            self.out.score = np.zeros(self.num_envs)

    def write_into(self, out: Step[np.ndarray]) -> None:
        super().write_into(out)
        self._write_obs = writer(out.obs, ("obs",))
        self._write_next_obs = writer(out.next_obs, ("obs",))
        self._write_info = info_writer(out.info) if out.info else None
        self._obs_pairs = list(zip(tree.leaves(out.obs), tree.leaves(out.next_obs), strict=True))
        self._all_obs_pairs = arrays.merged_pairs(self._obs_pairs)
        for array in out.outcomes.values():
            array.fill(np.nan)

    def track_outcomes(self, wanted: KeysByMetric) -> Self:
        self.envs = [minigrid.add_success_report(env) for env in self.envs]
        return super().track_outcomes(wanted)

    def _reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> None:
        (self.spreader.reset if self.spreader else self.reset_here)(seeds, mask)

    def _step(self, action: Tree, mask: np.ndarray | None) -> None:
        (self.spreader.step if self.spreader else self.step_here)(action, mask)

    def reset_here(self, seeds: list[int] | None, mask: np.ndarray | None) -> None:
        for index in range(self.num_envs) if mask is None else np.flatnonzero(mask).tolist():
            self._reset_one(index, seeds[index] if seeds else None)

    def step_here(self, action: Tree, mask: np.ndarray | None) -> None:
        for index in self.step_without_resets(action, mask):
            self._reset_one(index, None)

    def step_without_resets(self, action: Tree, mask: np.ndarray | None) -> list[int]:
        """Returns the envs whose episodes have ended."""
        out, envs, write_next_obs, write_info = self.out, self.envs, self._write_next_obs, self._write_info
        rewards, terminations, truncations = out.reward, out.terminated, out.truncated
        actions = per_env(action, self.action_space)
        outcomes, masks, ended = self.outcome_writer, self.mask_reader, []
        index = 0
        try:
            for index in range(self.num_envs) if mask is None else np.flatnonzero(mask).tolist():
                result = envs[index].step(actions[index])
                try:
                    obs, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    raise Mismatch(_STEP_RESULT) from None
                if not (
                    type(reward) in _NUMBERS and type(terminated) in _FLAGS and type(truncated) in _FLAGS
                ):
                    reward, terminated, truncated = _convert_results(reward, terminated, truncated)
                rewards[index], terminations[index], truncations[index] = reward, terminated, truncated
                write_next_obs(index, obs)
                if write_info:
                    write_info(index, info)
                if outcomes and (info or outcomes.has_written):
                    outcomes.write(out.outcomes, index, info)
                if masks and (info or masks.reads_empty_info):
                    masks.after_step(index, info)
                if terminated or truncated:
                    ended.append(index)
        except Mismatch as mismatch:
            raise self._bad_data(index, mismatch) from None
        except Exception as error:
            error.add_note(f"Env {self.first_env_id + index} raised this in step().")
            raise
        for index, tap in enumerate(self._taps):
            if mask is None or mask[index]:
                out.score[index] = tap.take() if tap else rewards[index]
        for obs, next_obs in self._all_obs_pairs if mask is None else self._obs_pairs:
            if mask is None:
                obs[...] = next_obs
            else:
                obs[mask] = next_obs[mask]
        return ended

    def _reset_one(self, index: int, seed: int | None) -> None:
        if self._streams:
            seed = self._record_rng(index, seed)
        try:
            result = self.envs[index].reset(seed=seed)
        except Exception as error:
            if isinstance(error, TypeError) and (unknown := _UNKNOWN_TO_RESET.search(str(error))):
                raise self._bad_data(index, f"{unknown[0]}. {_RESET_ARGUMENTS}") from None
            error.add_note(f"Env {self.first_env_id + index} raised this in reset().")
            raise
        if self._taps and (tap := self._taps[index]):
            tap.take()  # a wrapper may have taken steps within the reset
        try:
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise Mismatch(_RESET_RESULT)
            self._write_obs(index, result[0])
            if self.mask_reader:
                self.mask_reader.after_reset(index, result[1])
        except Mismatch as mismatch:
            raise self._bad_data(index, mismatch) from None

    def episode_streams(self, verb: str, streams: list[Any] | None = None) -> list[Any]:
        if verb == "keep" and all(isinstance(env, gymnasium.Env) for env in self.envs):
            self._streams = [None] * self.num_envs
        self._planned = dict(enumerate(streams or ()))
        if verb != "get":
            self._forward("episode_streams", verb, streams)
        return list(self._streams)

    def note_streams(self, streams: Sequence[tuple[int, int | Mapping[str, object] | None]]) -> None:
        """Records the RNG states from which the envs of these numbers have begun episodes in workers."""
        for index, stream in streams:
            self._streams[index] = stream

    def call(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        self.calls_and_sets += 1
        own = [method(*args, **kwargs) for method in super().get_attr(name)]
        return own + self._forward("call", name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        return super().get_attr(name) + self._forward("get_attr", name)

    def set_attr(self, name: str, value: object) -> None:
        super().set_attr(name, value)
        self._forward("set_attr", name, value)

    def in_workers(self, function: Callable[..., Result], *args: object) -> list[Result]:
        return self._forward("in_each_process", function, *args)

    def _forward(self, method: str, /, *args: object, **kwargs: object) -> list[Any]:
        return self.spreader.forward(method, *args, **kwargs) if self.spreader else []

    def _record_rng(self, index: int, seed: int | None) -> int | None:
        """Applies any RNG state that was set for this reset, records the state, and returns the seed."""
        start, env = self._planned.pop(index, seed), self.envs[index].unwrapped
        if start is not None and not isinstance(start, int):
            env.np_random.bit_generator.state = start
        elif start is None:
            start = getattr(getattr(env.np_random, "bit_generator", None), "state", None)
        self._streams[index] = start
        return start if isinstance(start, int) else None

    def _simulators(self) -> list[gymnasium.Env]:
        return self.envs[: self.spreader.envs_here] if self.spreader else self.envs

    def _close(self) -> None:
        close_each(self._simulators())
        if self.spreader:
            self.spreader.close()


def close_each(envs: Sequence[object]) -> None:
    """Closes each env, and only warns of one that fails to close."""
    for env in envs:
        try:
            getattr(env, "close", lambda: None)()
        except Exception as error:
            log.warning("Closing an env failed: %r", error)


def require_distinct(cores: Sequence[object]) -> None:
    """Raises if the same object is twice among these unwrapped envs."""
    if len(set(map(id, cores))) < len(cores):
        raise UsageError(
            "The same env object is in the batch twice. A factory must build a new env each time; "
            "if there can be only one, set num_envs to 1."
        )


def checked_results(reward: object, terminated: object, truncated: object) -> Sequence[Tree]:
    """Returns a step's reward and flags as single numbers, or raises `Mismatch`."""
    is_plain = type(reward) in _NUMBERS and type(terminated) in _FLAGS and type(truncated) in _FLAGS
    return (reward, terminated, truncated) if is_plain else _convert_results(reward, terminated, truncated)


def _convert_results(*values: Tree) -> list[Tree]:
    """Converts a reward and both flags. A flag may be in an array but not a tuple: `(False,)` is true."""
    checked = []
    for (name, dtype), value in zip(_RESULTS.items(), values, strict=True):
        single = value.reshape(()) if math.prod(getattr(value, "shape", (0,))) == 1 else value
        if name == "reward" and isinstance(value, list | tuple) and len(value) == 1:
            [single] = value
        elif name == "reward" and isinstance(value, numbers.Real | decimal.Decimal):
            single = float(value)
        checked.append(fit(single, (), np.dtype(dtype), (name,)))
    return checked


def per_env(action: Tree, space: Tree) -> Tree:
    """Splits a batch of actions into values that each env may keep or change."""
    if type(action) is np.ndarray:
        if action.ndim > 1:
            return action.copy()
        return [np.array(one) for one in action] if type(space) is gymnasium.spaces.Box else action.tolist()
    if isinstance(action, dict):
        columns = [per_env(part, space[key]) for key, part in action.items()]
        return [dict(zip(action, row, strict=True)) for row in zip(*columns, strict=True)]
    return list(zip(*map(per_env, action, space), strict=True))


def _check_alike(envs: Sequence[object]) -> None:
    """Raises unless the envs are distinct Gymnasium envs with the same spaces."""
    if not envs:
        raise UsageError("A batch needs at least one env.")
    require_distinct([getattr(env, "unwrapped", env) for env in envs])
    for index, env in enumerate(envs):
        for name in ("observation_space", "action_space"):
            space = getattr(env, name, None)
            if not isinstance(space, gymnasium.Space):
                raise UsageError(
                    f"{env!r:.80} is not a Gymnasium env: its {name} must be a space from gymnasium.spaces."
                )
            if index and not spaces.are_equal(space, getattr(envs[0], name)):
                raise UsageError(
                    f"All envs must have the same {name}, but env 0 has {getattr(envs[0], name)} "
                    f"and env {index} has {space}."
                )
