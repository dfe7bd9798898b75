"""Finds out the facts about an env and about this machine that a run's settings may depend on."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import torch
from gymnasium import Space

from paceline.collect import Collector
from paceline.envs import sources
from paceline.envs.adapters.device import DeviceAdapter
from paceline.envs.no_env import NoEnv
from paceline.envs.outcomes import SUCCESS
from paceline.envs.sources import EnvLike, source_of
from paceline.envs.teams.team_spec import TeamSpec, largest_agents_space, team_spec_of
from paceline.errors import UsageError
from paceline.launch.ranks.rendezvous import Torchrun
from paceline.runtime import machine
from paceline.specs import spaces
from paceline.training.isolation import isolated_rng
from paceline.training.run_envs import RunEnvs
from paceline.update.torch_backend import missing_compiler


@dataclasses.dataclass(frozen=True)
class Machine:
    """Describes the machine. Nothing here is timed, so that the same request resolves alike each time."""

    device: str = "cpu"
    """This is the device that was asked for, or for `auto` the best that there is."""
    threads: int = 1
    """This counts the cores that the run may keep busy, which `budget.py` divides."""
    missing_compiler: str | None = None
    """This names the C++ compiler that Inductor would call, if it is not installed."""
    is_under_torchrun: bool = False

    @classmethod
    def find(cls, device: str) -> Self:
        """Describes this machine. It raises if `device` cannot be trained on."""
        cores = machine.cores_for_a_run()
        return cls(pick_device(device), cores, missing_compiler(), bool(Torchrun.current()))

    def free_memory(self, device: torch.device) -> float:
        """Returns the free bytes on an accelerator. Asking starts CUDA, so it is not done in advance."""
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.total_memory()


@dataclasses.dataclass(frozen=True)
class BuiltEnv:
    """Describes a run's envs as they have been built, with the run's wrappers and transforms."""

    observation_space: Space
    action_space: Space
    device: torch.device | None
    """This is where a simulator keeps its tensors. It is None for envs that use NumPy."""
    layout: Mapping[str, object]
    """This holds one learner's `num_envs` and `workers`, and the `agent_order` and `key_order`."""
    fix_for_one_simulator: str | None
    """If no second simulator can be built, this tells the user how to get one."""

    @classmethod
    def of(cls, envs: RunEnvs) -> Self:
        env, values = envs.env, envs.settings.flat()
        layout = {name: values[name] for name in ("num_envs", "workers", "agent_order", "key_order")}
        fix = envs.fix_for_one_simulator if envs.has_one_simulator else None
        return cls(env.observation_space, env.action_space, env.device, layout, fix)

    @property
    def agents(self) -> TeamSpec | None:
        """Describes the env's agents, if it has several."""
        return team_spec_of(self.observation_space)

    @property
    def agent_space(self) -> Space:
        """Is the space of one agent's observations, or the largest if they differ."""
        return largest_agents_space(self.observation_space)


@dataclasses.dataclass(frozen=True)
class EnvInfo:
    """Holds all that a run's settings may depend on about its env."""

    # `describe` finds these without building the env.
    preset: str = "classic"
    count: int | None = None
    """This is the number of envs in a list, or in a batch that the user has built."""
    default_num_envs: int | None = None
    """This is the number of envs that suits a robot simulator on the run's device."""
    is_users_object: bool = False
    builds_once: bool = False
    is_absent: bool = False
    """This is true if the run has only a dataset, whose spaces stand for the env's."""

    # `probe` adds these.
    built: BuiltEnv | None = None
    actor_key: str | None = None
    """This is the key of the observations that a robot simulator means for the actor."""
    has_simulator_conventions: bool = False
    ends_on_success: bool = False


def describe(env: EnvLike, device: str) -> EnvInfo:
    """Returns what is known of an env before it is built. This imports a user's file."""
    source = source_of(env)
    return EnvInfo(
        source.preset(),
        source.count,
        source.default_num_envs(device),
        source.is_built,
        source.builds_once,
        is_absent=isinstance(env, NoEnv),
    )


def probe(info: EnvInfo, envs: RunEnvs) -> EnvInfo:
    """Returns `info` with what a new run's built envs show. A ManiSkill task takes one step for this."""
    simulator, robot = envs.env.innermost_env, envs.env.innermost_env.as_robot
    outer_keys = {path[0] for path in spaces.outline(envs.env.observation_space) if path}
    is_maniskill = isinstance(simulator, DeviceAdapter) and simulator.is_maniskill
    return dataclasses.replace(
        info,
        preset=sources.preset_of_built(envs.env) if info.preset == "classic" else info.preset,
        built=BuiltEnv.of(envs),
        actor_key=robot.actors_group if robot and robot.actors_group in outer_keys else None,
        has_simulator_conventions=isinstance(simulator, DeviceAdapter) and simulator.has_own_conventions,
        ends_on_success=is_maniskill and _reports_success(envs),
    )


def pick_device(name: str) -> str:
    """Returns torch's name of a device that works here. For `auto`, that is a GPU if there is one."""
    if name.lower() == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name.lower().partition(":")[0] == "mps":
        raise UsageError(f"Training needs float64, which {name} does not have. Use --device cpu, or auto.")
    try:
        device = torch.device(name.lower())
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(
            f"The device {name!r} is not available to torch {torch.__version__} here. Use cpu, or auto."
        ) from None
    return str(device)


def _reports_success(envs: RunEnvs) -> bool:
    """Takes one random step to find out, since ManiSkill's control tasks have no success."""
    with isolated_rng(envs.settings.run.seed):
        Collector(envs.env, None, steps=1).collect()
    return not envs.env.out.outcomes[SUCCESS].isnan().all()
