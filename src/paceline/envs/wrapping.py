"""Puts Gymnasium's wrappers on the envs of a batch."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import gymnasium
from gymnasium import Space
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorObservationWrapper, VectorWrapper

from paceline.envs import registry
from paceline.envs.adapters.dispatch import adapt
from paceline.envs.adapters.vector import VectorAdapter
from paceline.envs.base import BatchedEnv
from paceline.envs.calls import Call
from paceline.envs.serial import SerialEnv
from paceline.envs.teams import zoo
from paceline.envs.teams.env import TeamEnv
from paceline.envs.transforms import ClipAction, MapAction, Transform
from paceline.errors import UsageError
from paceline.specs import spaces

_SPACES_BEFORE: weakref.WeakKeyDictionary[BatchedEnv, tuple[Space, Space]] = weakref.WeakKeyDictionary()
ACTION_LAYERS = (gymnasium.ActionWrapper, VectorActionWrapper, MapAction, ClipAction)
_OBSERVATION_WRAPPERS = (gymnasium.ObservationWrapper, VectorObservationWrapper)
# These are general wrappers by their classes, but they leave the rewards and the episodes' ends alone.
_HARMLESS = ("FrameStackObservation", "MaxAndSkipObservation", "NormalizeReward", "RewardTap")


class ObservationTap(gymnasium.ObservationWrapper):
    """Keeps the latest observation that has passed through it."""

    obs: object = None

    def observation(self, observation: object) -> object:
        self.obs = copy.deepcopy(observation)  # An outer wrapper may change it in place.
        return observation


def spaces_before_wrappers(env: BatchedEnv) -> tuple[Space, Space]:
    """Returns the observation and action space that this batch had before a run's wrappers were put on it."""
    return _SPACES_BEFORE.get(env, (env.observation_space, env.action_space))


def stand_in_for(env: BatchedEnv, other: BatchedEnv) -> None:
    """Notes that `other` holds the same wrapped envs as `env`."""
    _SPACES_BEFORE[other] = spaces_before_wrappers(env)


def change_between(inner: BatchedEnv, outer: BatchedEnv) -> Literal["view", "more"] | None:
    """Tells what the wrappers or transforms do that make `outer` of `inner`.

    None means that they leave the observations and actions alone, and `"view"` that they change only those.
    With `"more"`, they change those, and may change the rewards or the episodes' ends too.
    """
    known = {id(layer) for layer in (*inner.transform_chain(), *inner.layers())}
    transforms = [layer for layer in outer.transform_chain() if id(layer) not in known]
    wrappers = [layer for layer in outer.layers() if id(layer) not in known]
    mappers = (*ACTION_LAYERS, *_OBSERVATION_WRAPPERS)
    is_mapped = any(isinstance(x, mappers) for x in (*transforms, *wrappers))
    writes_obs = any(isinstance(x, Transform) and "obs" in x.owns for x in transforms)
    pairs = (inner.observation_space, outer.observation_space), (inner.action_space, outer.action_space)
    if not (is_mapped or writes_obs) and all(spaces.are_equal(*pair) for pair in pairs):
        return None
    is_known = all(isinstance(x, mappers) or type(x).__name__ in _HARMLESS for x in wrappers)
    return "view" if is_known else "more"


def transforms_for(wrappers: Sequence[Call], taps: bool = False) -> list[Callable[[BatchedEnv], BatchedEnv]]:
    """Imports the wrappers, and returns the transforms that apply them, to come first in `make_env`.

    With `taps`, each env gets an `ObservationTap` beneath them.
    """
    calls = [one.loaded("wrappers", gymnasium.wrappers) for one in wrappers]
    for call in calls:
        call.bound("wrappers", builds_classes=False)  # this checks the arguments
    return [functools.partial(_wrap_batch, calls, taps)] if calls else []


def _wrap_batch(wrappers: Sequence[Call], taps: bool, env: BatchedEnv) -> BatchedEnv:
    """Returns a batch of the same simulators, each inside the wrappers. The first is the innermost."""
    are_for_vectors = all(isinstance(x.code, type) and issubclass(x.code, VectorWrapper) for x in wrappers)
    result: BatchedEnv
    if type(env) is SerialEnv:
        singles = map(ObservationTap, env.envs) if taps else env.envs
        result = SerialEnv([_wrap(wrappers, one, gymnasium.Env) for one in singles])
    elif taps:
        raise UsageError(
            "A scripted teacher needs the env's own observations, which cannot be read beneath the wrappers "
            "of a batch. Use transforms, or build the wrappers into the env."
        )
    elif isinstance(env, TeamEnv) and isinstance(env.adapter, zoo.PettingZooAdapter):
        result = TeamEnv(zoo.PettingZooAdapter([_wrap(wrappers, one, None) for one in env.adapter.envs]))
    elif type(env) is VectorAdapter and are_for_vectors:
        result = adapt(_wrap(wrappers, env.env, VectorEnv), ())
    elif env.device is not None and isinstance(simulator := env.layers()[0], gymnasium.Env):
        result = adapt(_wrap(wrappers, simulator, gymnasium.Env), ())
    else:
        raise UsageError(
            "Gymnasium's wrappers go on single envs, but this env comes as a batch. Use transforms, "
            "or a function that builds one env. To drop the wrappers of --init-from, give --wrappers alone."
        )
    result.first_env_id = env.first_env_id
    _SPACES_BEFORE[result] = env.observation_space, env.action_space
    return result


def _wrap(wrappers: Sequence[Call], env: object, kind: type | None) -> Any:
    """Wraps one env. Each wrapper must return an instance of `kind`, or with None a PettingZoo env."""
    for wrapper in wrappers:
        name = getattr(wrapper.code, "__name__", wrapper.code)
        try:
            with registry.explaining_missing_packages():
                env = wrapper(env)
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"The wrapper {name} cannot be put on {env}: {error!r}") from error
        if not (isinstance(env, kind) if kind else zoo.is_pettingzoo(env)):
            raise UsageError(f"The wrapper {name} must return an env, not {env!r:.60}.")
    return env
