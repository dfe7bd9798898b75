"""Turns a batch of Gymnasium envs into one whose step is compiled."""

import copy
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import gymnasium

from paceline.envs import wrapping
from paceline.envs.base import BatchedEnv, layers_of
from paceline.envs.compiled.shared_values import preserving
from paceline.envs.serial import SerialEnv, close_each
from paceline.envs.state.introspection import SIMULATOR_PACKAGES, package_of
from paceline.errors import UsageError

if TYPE_CHECKING:
    from paceline.envs.compiled.batch import Verdict

_VERDICTS: dict[Hashable, "Verdict"] = {}
_MAX_VERDICTS = 8
_BEYOND_COMPILING = SIMULATOR_PACKAGES | {"torch", "pandas"}


def compiled(env: BatchedEnv, build_spare: Callable[[], BatchedEnv] | None = None) -> BatchedEnv:
    """Returns a batch of the same envs, once their compiled step has passed its trial on a spare env.

    Among the transforms of `make_env`, it is given `build_spare`.
    """
    from paceline.envs.compiled import batch, trial  # An env worker starts sooner without Numba.

    if isinstance(env, batch.CompiledEnv) or type(env).__module__.startswith("paceline.envs.native"):
        return env
    if type(env) is not SerialEnv or not all(isinstance(one, gymnasium.Env) for one in env.envs):
        raise UsageError(
            "compile_env compiles a Gymnasium env of one agent, but this one has several agents, or comes "
            "as a batch. Leave compile_env out."
        )
    if (key := _kind_of(env)) not in _VERDICTS:
        with preserving(env.envs[0]), trial.own_global_rngs():
            spare, is_built = _spare_for(env, build_spare)
            try:
                _VERDICTS[key] = trial.try_out(spare)
            finally:
                close_each([spare] if is_built else [])
    result = batch.CompiledEnv(env.envs, _VERDICTS[key])
    result.write_into(env.out)
    result.first_env_id, result.seeds = env.first_env_id, env.seeds
    result.outcome_writer, result.mask_reader = env.outcome_writer, env.mask_reader
    wrapping.stand_in_for(env, result)
    if len(_VERDICTS) > _MAX_VERDICTS:
        del _VERDICTS[next(iter(_VERDICTS))]
    return result


def may_compile(env: BatchedEnv) -> bool:
    """Returns whether the envs are in Python, and hold no simulator that the compiler cannot enter."""
    return any(env.in_each_process(_is_plain_python))


def _is_plain_python(env: BatchedEnv) -> bool:
    if type(inner := env.innermost_env) is not SerialEnv:
        return False
    held = [
        x for layer in layers_of(inner.envs[0]) for x in (layer, *getattr(layer, "__dict__", {}).values())
    ]
    return all(package_of(type(x)) not in _BEYOND_COMPILING for x in held)


def _kind_of(env: SerialEnv) -> Hashable:
    """Returns what envs share if one trial serves them all. The code itself checks all that it assumes."""
    layers = layers_of(env.envs[0])
    options = [
        (name, x) for layer in layers for name, x in vars(layer).items() if isinstance(x, str | int | None)
    ]
    return *map(type, layers), *options, str(env.observation_space), str(env.action_space)


def _spare_for(env: SerialEnv, build: Callable[[], BatchedEnv] | None) -> tuple[gymnasium.Env, bool]:
    """Returns an env that training does not step, and whether it was built rather than copied."""
    built = build() if build else None
    if isinstance(built, SerialEnv) and all(built.envs[0].unwrapped is not x.unwrapped for x in env.envs):
        return built.envs[0], True
    try:
        return copy.deepcopy(env.envs[0]), False
    except Exception as error:
        raise UsageError(
            f"compile_env checks its code on a second env, but this one cannot be copied: {error}. Give a "
            "function that builds a new env each time."
        ) from None
