"""`mjlab/ID`, `maniskill/ID` and `playground/ID`, and telling those simulators' objects by their members."""

import contextlib
import importlib
import os
import sys
from collections.abc import Collection
from typing import Any

import gymnasium

from paceline.errors import UsageError, import_extra, nearest


def make_mjlab(
    task: str, num_envs: int, device: str | None = None, render_mode: Any = None, **changes: Any
) -> Any:
    """`changes` are attributes of the task's config, with dots for nested ones."""
    with contextlib.redirect_stdout(sys.stderr):  # it prints tables
        registry = import_extra("mjlab.tasks.registry", "mjlab")
        _require_known("mjlab", task, registry.list_tasks())
        config = registry.load_env_cfg(task)
        config.scene.num_envs, config.auto_reset = num_envs, False  # so that it gives final observations
        for name, value in changes.items():
            _set_in(config, name, value)
        build = importlib.import_module("mjlab.envs").ManagerBasedRlEnv
        return build(config, device=device or _best_device(), render_mode=render_mode)


def make_maniskill(task: str, num_envs: int, device: str | None = None, **options: Any) -> Any:
    import_extra("mani_skill.envs", "maniskill")
    _require_known(
        "maniskill", task, importlib.import_module("mani_skill.utils.registration").REGISTERED_ENVS
    )
    is_on_cpu = (device or _best_device()) == "cpu"
    if is_on_cpu and num_envs > 1:
        raise UsageError(f"On a CPU, ManiSkill simulates one env, not {num_envs}. Give --num-envs 1.")
    defaults: dict[str, Any] = {
        "obs_mode": "state",
        "sim_backend": "physx_cpu" if is_on_cpu else "physx_cuda",
    }
    if is_on_cpu and options.get("obs_mode", "state").startswith("state") and not options.get("render_mode"):
        defaults["render_backend"] = "none"  # which would look for a GPU
    return gymnasium.make(task, num_envs=num_envs, **defaults | options)


def make_playground(task: str, num_envs: int, device: str | None = None, **changes: Any) -> Any:
    """JAX chooses the device."""
    from paceline.envs.adapters.simulators.playground import Playground

    # Otherwise JAX takes three quarters of the card at once, and torch has to fit in the rest.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    registry = import_extra("mujoco_playground", "playground").registry
    _require_known("playground", task, registry.ALL_ENVS)
    try:
        env = registry.load(task, config_overrides=changes or None)
    except KeyError as error:
        raise UsageError(f"playground/{task} cannot be made with these env_kwargs: {error}") from None
    return Playground(env, num_envs)


BUILDERS = {"mjlab": make_mjlab, "maniskill": make_maniskill, "playground": make_playground}


def is_named(source: Any) -> bool:
    return isinstance(source, str) and source.partition("/")[0] in BUILDERS and ":" not in source


def is_vec_env(env: Any) -> bool:
    """rsl_rl's. Isaac Lab's and mjlab's wrappers for it are too."""
    return hasattr(env, "num_envs") and hasattr(env, "num_actions") and hasattr(env, "get_observations")


def is_playground(env: Any) -> bool:
    has_spaces = hasattr(env, "action_space") or hasattr(env, "single_action_space")
    return hasattr(env, "action_size") and hasattr(env, "step") and not has_spaces


def is_maniskill(env: Any) -> bool:
    core = getattr(env, "unwrapped", env)
    is_its_class = any(base.__module__.startswith("mani_skill") for base in type(core).__mro__)
    return is_its_class or all(hasattr(core, name) for name in ("obs_mode", "control_mode", "elapsed_steps"))


def is_isaac_or_mjlab(env: Any) -> bool:
    core = getattr(env, "unwrapped", env)
    return hasattr(core, "cfg") or hasattr(core, "episode_length_buf")


def _require_known(family: str, task: str, known: Collection[str]) -> None:
    if task not in known:
        hint = nearest(f"{family}/{task}", [f"{family}/{name}" for name in known])
        raise UsageError(f"{family} has no task {task!r}.{hint} It has: {', '.join(known)}.")


def _set_in(config: Any, name: str, value: Any) -> None:
    *path, last = name.split(".")
    try:
        for part in path:
            config = config[part] if isinstance(config, dict) else getattr(config, part)
        own = config if isinstance(config, dict) else vars(config)
        own[last]
    except (AttributeError, KeyError, TypeError):
        raise UsageError(f"env_kwargs names {name!r}, which is not in the task's config.") from None
    own[last] = value


def _best_device() -> str:
    import torch

    return "cuda:0" if torch.cuda.is_available() else "cpu"
