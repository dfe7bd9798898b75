"""Turns a batch of Gymnasium envs into one whose step is compiled."""

import copy
from collections.abc import Callable

import gymnasium

from paceline.envs.base import BatchedEnv, InfoKeys
from paceline.envs.serial import SerialEnv, close_each
from paceline.errors import UsageError


def compiled(
    env: BatchedEnv, build_spare: Callable[[], BatchedEnv] | None = None, info_keys: InfoKeys = ()
) -> BatchedEnv:
    """Returns a batch of the same envs, once their compiled step has passed its trial on a spare env.

    Among the transforms of `make_env`, it is given the other arguments.
    """
    from paceline.envs.compiled import batch, trial  # An env worker starts sooner without Numba.

    if isinstance(env, batch.CompiledEnv) or type(env).__module__.startswith("paceline.envs.native"):
        return env
    if type(env) is not SerialEnv or not all(isinstance(one, gymnasium.Env) for one in env.envs):
        raise UsageError(
            f"compile_env compiles a Gymnasium env of one agent, which is stepped singly, but this is a "
            f"{env.layer_names()[0]}. Leave compile_env out."
        )
    spare, is_built = _spare_for(env, build_spare)
    try:
        verdict = trial.try_out(spare)
    finally:
        close_each([spare] if is_built else [])
    result = batch.CompiledEnv(env.envs, info_keys, verdict.knowledge)
    result.first_env_id, result.compiled.verdict = env.first_env_id, verdict
    return result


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
