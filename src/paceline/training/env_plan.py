"""Turns a run's settings into the arguments that build its envs."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

from paceline.envs import BatchedEnv, masking, ordering, outcomes, references, teaching, transforms, wrapping
from paceline.envs.adapters.simulators.builders import set_standard_simulator
from paceline.envs.compiled.transform import compiled
from paceline.envs.scripted import ScriptedPolicy
from paceline.envs.sources import EnvLike, source_of
from paceline.envs.teams.agent_grouping import AgentGrouping
from paceline.envs.teams.env import with_grouping
from paceline.envs.transforms import for_networks
from paceline.errors import UsageError
from paceline.settings import ImageSettings, NetSettings, Settings, group
from paceline.specs import observation_encoding, tree

# With these arguments of an Atari env, a score would be that of one life.
_TRAINING_AIDS = ("episodic_life", "life_loss_info", "terminal_on_life_loss")

EnvTransform = Callable[[BatchedEnv], BatchedEnv]


@dataclasses.dataclass(frozen=True)
class EnvPlan:
    """Holds the arguments of `make_env` for a run's envs."""

    source: EnvLike
    env_kwargs: dict[str, object]
    transforms: list[EnvTransform]

    @classmethod
    def of(cls, env: EnvLike, settings: Settings) -> Self:
        """Returns the plan for `env` under these settings. This imports their wrappers and transforms."""
        if references.file_of(env):  # An env may change the working directory.
            env = references.name_of(env)
        source, chosen, images = source_of(env), settings.run.env, settings.find(ImageSettings)
        if chosen.pixels and not source.takes_pixels:
            raise UsageError(
                "pixels applies to dmc/ tasks only. For others, have the env return its picture."
            )

        arguments = chosen.env_kwargs | ({"pixels": True} if chosen.pixels else {})
        env, arguments = source.with_atari_protocol(chosen.standard_atari, arguments)
        if source.is_robot_simulator and settings.run.device != "auto":
            arguments = {"device": settings.run.device, **arguments}
        if images and chosen.pixels:
            arguments = {"size": images.image_size or 64, "fast_render": images.fast_render, **arguments}
        return cls(env, arguments, _transforms_of(settings))

    @property
    def has_training_aids(self) -> bool:
        return not self.env_kwargs.keys().isdisjoint(_TRAINING_AIDS)


def evaluation_setup(env: EnvLike, settings: Settings) -> tuple[EnvLike, Settings]:
    """Returns the env that a run on `env` is evaluated in, and the settings that build it."""
    report, env_kwargs = settings.run.report, _without_training_aids(settings.run.env.env_kwargs)
    if report.eval_env is not None and not _is_same_env(report.eval_env, env):
        env, env_kwargs = report.eval_env, {}
    env_kwargs |= report.eval_env_kwargs
    return env, settings.changed(
        env_kwargs=env_kwargs, eval_env=None, eval_env_kwargs={}, teacher=None, compile_env=False
    )


@dataclasses.dataclass(frozen=True)
class _PlaySettings(Settings):
    READS_CRITIC_KEYS: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True)
class _PlaySettingsWithImages(_PlaySettings):
    images: ImageSettings = group()


def settings_to_play(values: Mapping[str, object], most_envs: int = 1) -> Settings:
    """Returns the part of any algorithm's settings that builds its envs in this process, for the actor."""
    kind = _PlaySettingsWithImages if ImageSettings.described().keys() <= values.keys() else _PlaySettings
    names = kind.described().keys() & values.keys() - {"preset"}
    settings = kind.read({name: values[name] for name in names})
    env = settings.run.env
    return settings.changed(
        num_envs=min(most_envs, settings.run.num_envs),
        env_kwargs=_without_training_aids(env.env_kwargs),
        critic_keys=env.actor_keys or env.critic_keys,
        device="auto",
        workers=0,
        learners=1,
        step_timeout=None,
        compile_env=False,
    )


def with_num_envs_of(env: EnvLike, settings: Settings) -> Settings:
    """Returns the settings with `num_envs` set to the size of `env`, if that is a list or is built."""
    return settings.changed(num_envs=source_of(env).count or settings.run.num_envs)


def _transforms_of(settings: Settings) -> list[EnvTransform]:
    """Returns all that a run puts around its env, from the innermost outwards."""
    env, net, images = settings.run.env, settings.find(NetSettings), settings.find(ImageSettings)
    info_keys, teacher = settings.run.report.info_keys, settings.scripted_teacher
    steps: list[EnvTransform] = [
        *wrapping.transforms_for(env.wrappers, taps=teacher is not None),
        *([compiled] if env.compile_env else []),
        functools.partial(set_standard_simulator, bool(env.standard_simulator)),
        functools.partial(with_grouping, _agent_grouping_of(settings)),
        operator.methodcaller("track_outcomes", outcomes.keys_by_metric(info_keys)),
        *(call.loaded("transforms", transforms).bound("transforms") for call in env.transforms),
        functools.partial(masking.with_masks, env.action_masks),
        functools.partial(ordering.in_key_order, env.key_order),
        functools.partial(for_networks.with_only_keys, *settings.observation_keys),
    ]
    if teacher is not None:
        steps.append(teaching.require_own_actions)
    if env.action_bounds:
        steps.append(functools.partial(for_networks.with_action_bounds, env.action_bounds))
    if env.action_repeat > 1:
        steps.append(transforms.ActionRepeat(env.action_repeat))
    if env.step_limit:
        steps.append(transforms.StepLimit(env.step_limit))
    if env.frame_stack > 1:
        steps.append(transforms.FrameStack(env.frame_stack))
    if images and images.image_size and not env.pixels:  # Resizing where the env steps keeps them `uint8`.
        steps.append(functools.partial(_resize_images, images.image_size, env.read_as, env.frame_stack))
    if net and net.encoder:
        steps.append(for_networks.with_text_as_bytes)
    if info_keys:
        steps.append(functools.partial(for_networks.with_info, info_keys))
    if teacher is not None:
        steps.append(teaching.WithTeacher(ScriptedPolicy.load(teacher)))
    return steps


def _agent_grouping_of(settings: Settings) -> AgentGrouping:
    team, env, has_state = settings.run.team, settings.run.env, settings.AGENTS in ("central", "joint")
    opponents = (team.self_play_pool, team.self_play_latest) if team.self_play else ()
    opponents = opponents if team.opponent is None else (1, 0.0)
    grouping = AgentGrouping(team.agent_groups, team.share_policy, team.agent_ids, has_state, *opponents)
    return dataclasses.replace(
        grouping, agent_order=team.agent_order, key_order=env.key_order, action_masks=env.action_masks
    )


def _is_same_env(one: EnvLike, other: EnvLike) -> bool:
    return one is other or references.UNNAMED != references.name_of(one) == references.name_of(other)


def _without_training_aids(env_kwargs: Mapping[str, object]) -> dict[str, object]:
    return {name: False if name in _TRAINING_AIDS else value for name, value in env_kwargs.items()}


def _resize_images(
    size: int, read_as: observation_encoding.ReadAs, frames: int, env: BatchedEnv
) -> BatchedEnv:
    space = env.observation_space
    decided = observation_encoding.resolve_read_as(space, read_as, frames, only_bytes=True)
    paths = observation_encoding.cnn_paths(space, decided)
    keys = None if "*" in read_as else [tree.name(path) for path in paths]
    resize = transforms.Resize(size, keys=keys)
    resize.channels = observation_encoding.channels_of(decided)
    return resize(env) if paths else env
