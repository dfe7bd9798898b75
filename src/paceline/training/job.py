"""Holds `Job`, from which a learner and a loop build their networks, updates, collector and buffer."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.collect.base import BaseCollector
from paceline.distributed import ALONE, Ranks
from paceline.envs.calls import Call
from paceline.envs.goals import Goals
from paceline.envs.spreading.spreader import Spreader
from paceline.envs.teams.team_spec import AgentGroup, largest_agents_space, team_spec_of
from paceline.errors import UsageError
from paceline.nn import ObservationEncoder, RecurrentPolicy, StochasticPolicy, TeamPolicy
from paceline.nn.normalizer import CLIP
from paceline.replay import ReplayBuffer, SharedStorage
from paceline.replay.samplers import Sampler
from paceline.runtime import seeding
from paceline.runtime.cuda_graphs import CaptureSwitch
from paceline.settings import BufferSettings, NetSettings, Settings
from paceline.settings.learning import EncoderFactory
from paceline.specs import observation_encoding, observation_keys, spaces
from paceline.store import checkpoints, policy_file, raw_observations
from paceline.store.video_file import VideoFile
from paceline.training.env_statistics import EnvStatistics
from paceline.training.reporting.profiling import Phases
from paceline.training.run_envs import RunEnvs
from paceline.update.optimizers import Weights, named_optimizer
from paceline.update.update import INDUCTOR, NATIVE, Update

# A trained policy can do without these wrappers. It has NormalizeObservation built in.
_OPTIONAL_WRAPPERS = re.compile(
    r".*(Reward|Limit|Render|Monitor).*|Record.*|OrderEnforcing|NormalizeObservation"
)


class Job:
    """Holds a run's spaces, and builds a learner's parts for the run's device, backend and collector."""

    def __init__(
        self,
        settings: Settings,
        env_space: Space,
        action_space: Space,
        new_collector: Callable[..., BaseCollector] | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self.settings, self.new_collector, self.ranks = settings, new_collector, ranks
        self.team_spec = team = team_spec_of(env_space)
        if team is None:
            keys = settings.observation_keys
            actor_space, critic_space = observation_keys.actor_critic_spaces(env_space, *keys)
        else:
            actor_space = critic_space = team.for_acting().observation_space
        self.observation_space = actor_space
        """This is the space of one env's observations, with the keys that the actor reads."""
        self.critic_space = critic_space
        """This has the keys that the critic reads."""
        self.env_space = env_space
        """This has the keys of both, as rollouts do."""
        self.action_space = action_space
        """This is the space of one env's actions."""
        self.discrete = spaces.choices(self.action_space) is not None
        """This is true if the actions are discrete."""
        self.backends = _backends_to_try(settings)
        self._capturing = CaptureSwitch("The update", bool(settings.run.compute.cuda_graph))
        self.phases = Phases()
        self._moved: dict[nn.Parameter, nn.Parameter] = {}
        self.updates: list[Update] = []
        self._videos: dict[str, tuple[Callable[[], Iterable[np.ndarray]], float]] = {}
        self._parent: Job | None = None
        self.goals: Goals | None = None
        self.envs: RunEnvs | None = None
        self.env_statistics = EnvStatistics()
        self.choices: Sequence[str] = ()
        self.config_notes: Sequence[str] = ()
        self.spreader: Spreader | None = None
        self.state_space: Space = team.state_space if team else env_space
        """With several agents, this has the keys of a game's observation that show the whole game."""
        self.groups = {group.name: self._for_group(group) for group in (team.groups if team else ())}
        """With several agents, this holds a job for each group, which has one agent's spaces."""

    @classmethod
    def of(cls, envs: RunEnvs, ranks: Ranks = ALONE) -> Self:
        """Returns the job of a run that trains in `envs`."""
        job = cls(envs.settings, envs.env.observation_space, envs.env.action_space, envs.collector, ranks)
        job.envs, job.env_statistics = envs, envs.statistics
        job.goals = envs.goals() if "hindsight" in envs.settings.replay_options else None
        return job

    @property
    def has_privileged_critic(self) -> bool:
        """Is true if the critic's keys differ from the actor's."""
        return spaces.outline(self.critic_space).keys() != spaces.outline(self.observation_space).keys()

    @property
    def has_bounded_actions(self) -> bool:
        """Is true if the actions are all continuous, and have bounds."""
        return spaces.action_kind(self.action_space) == "bounded Box"

    def policy(
        self, net: NetSettings, *, kind: type[StochasticPolicy] | None = None, **options: Any
    ) -> StochasticPolicy:
        """Builds a policy of class `kind`, by default a `StochasticPolicy`, which `cell` makes recurrent."""
        kind = kind or (RecurrentPolicy if "cell" in options else StochasticPolicy)
        read_as = self.settings.run.env.read_as
        defaults: dict[str, Any] = {
            "hidden": net.hidden,
            "activation": net.activation,
            "layer_norm": net.layer_norm,
            "normalize": net.normalize_obs,
            "encoder": net.encoder,
            "encoder_kwargs": net.encoder_kwargs,
            "read_as": observation_encoding.restrict_to(self.observation_space, read_as),
        }
        if net.clip_obs != CLIP:  # A user's own kind of policy need not take this.
            defaults["clip_obs"] = net.clip_obs
        return kind(self.observation_space, self.action_space, **defaults | options)

    def team_policy(self, policies: Sequence[nn.Module]) -> TeamPolicy:
        """Joins a policy for each of the `groups` into one that acts on whole games."""
        assert self.team_spec
        return TeamPolicy(self.team_spec, policies)

    def critic_encoder(self, net: NetSettings) -> ObservationEncoder:
        """Builds an encoder of the critic's keys. A privileged critic takes the user's only for text."""
        space = self.critic_space
        read_as = observation_encoding.restrict_to(space, self.settings.run.env.read_as)
        if self.has_privileged_critic and not spaces.has_text(space):
            return ObservationEncoder(space, net.normalize_obs, None, read_as, clip=net.clip_obs)
        return ObservationEncoder(
            space, net.normalize_obs, net.encoder, read_as, net.encoder_kwargs, net.clip_obs
        )

    def trained_policy(
        self, run: str, checkpoint: str = "latest", encoder: EncoderFactory | None = None
    ) -> nn.Module:
        """Loads another run's policy as `load_policy` does, onto this run's device. It must fit the env."""
        path, which = checkpoints.split_reference(run, checkpoint)
        _, policy = policy_file.read(path, which, lambda: encoder, None, stochastic=False)
        policy.to(self.settings.run.device)
        if not (self.envs and self.envs.normalizes_observations):
            raw_observations.add_normalizer(policy, policy_file.env_statistics_of(policy))
        try:
            spaces.require_same(
                (policy.observation_space, policy.action_space), (self.env_space, self.action_space)
            )
        except UsageError as error:
            is_unbounded = isinstance(self.action_space, Box) and not self.action_space.is_bounded()
            fix = " If it was trained with --action-bounds, give the same." if is_unbounded else ""
            raise UsageError(f"{run} does not fit this env. {error}{fix}") from None
        if self.envs:
            _require_same_layers(path, self.envs)
        return policy

    def optimizer(self, net: NetSettings, *groups: Weights, eps: float = 1e-8) -> Optimizer:
        """Builds the optimiser that `net` names, for these `(modules or parameters, learning rate)` pairs."""
        return named_optimizer(net.optimizer, groups, net.weight_decay, eps)

    def update(
        self,
        loss: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        may_compile: bool = True,
        **options: Any,
    ) -> Update:
        """Builds an `Update` with these `options` on the run's backend, and moves `loss` to its device."""
        run, backend = self.settings.run, self.backends[0] if may_compile else None
        options |= {"compile": True, "backend": backend} if backend else {}
        autocast = getattr(torch, run.compute.autocast) if run.compute.autocast else None
        captures = self._capturing.is_on
        self._move(loss, [optimizer] if isinstance(optimizer, Optimizer) else optimizer)
        update = Update(loss, optimizer, cuda_graph=captures, autocast=autocast, **options)
        if self.ranks.is_distributed:
            update.average_over(self.ranks)
        if captures:
            update.share_capturing(self._capturing)
        if update.compiled:
            update.backends = self.backends
        for job in filter(None, (self, self._parent)):
            job.updates.append(update)
        return update

    def collector(self, policy: nn.Module, **options: Any) -> BaseCollector:
        """Builds a loop's collector as the settings ask, with these `options` too."""
        assert self.new_collector
        collector = self.new_collector(policy, **options)
        collector.ranks = self.ranks
        return collector

    def mean_over_learners(self, tensor: Tensor) -> Tensor:
        """Averages a statistic that is kept outside the loss. Every learner must call this in step."""
        return self.ranks.all_gather(tensor).mean(0)

    def buffer(self, sampler: Sampler, capacity: int | None = None, **options: Any) -> ReplayBuffer:
        """Builds a loop's `ReplayBuffer`, by default of `buffer_size`, which the run's workers can fill."""
        run, filling = self.settings.run, self.settings.find(BufferSettings)
        buffer = ReplayBuffer(
            capacity or self.settings.require(BufferSettings).buffer_size or 0,
            SharedStorage() if filling and filling.background else None,
            sampler,
            seed=seeding.derive(run.seed, "replay"),
            device=None if run.device == "cpu" else run.device,
            **options,
        )
        buffer.has_fixed_info_keys = True  # A resumed run may have other info_keys than its replay.
        return buffer

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Returns a context whose time is logged as `<name>_seconds`, and is named in a profile."""
        return self.phases[name]

    def film(self, name: str, frames: Callable[[], Iterable[np.ndarray]], rate: float) -> None:
        """Has each checkpoint write `frames()`, if there are any, to this `.gif` or `.mp4` of the run."""
        VideoFile(Path(name))  # This raises now if the file could not be written later.
        self._videos[name] = frames, rate

    def _for_group(self, group: AgentGroup) -> Self:
        """Returns a group's job, in which each of the group's agents in each game counts as an env."""
        run, space = self.settings.run, group.observation_space
        read_as = run.env.read_as
        if not spaces.are_equal(space, largest_agents_space(self.env_space)):  # `read_as` suits that one.
            given = observation_encoding.only_channels(read_as)
            if observation_encoding.INTEGERS in read_as.values():
                given = observation_encoding.with_integers(space, given)
            read_as = observation_encoding.resolve_read_as(space, given)
        settings = self.settings.changed(num_envs=run.num_envs * len(group), read_as=read_as)
        job = type(self)(settings, space, group.action_space, ranks=self.ranks)
        job.backends, job.phases, job.state_space = self.backends, self.phases, self.state_space
        job._parent, job._capturing, job._videos = self, self._capturing, self._videos  # noqa: SLF001
        return job

    def _move(self, loss: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Moves `loss` to the device. Where torch makes new parameters for that, the optimisers get them."""
        before = list(loss.parameters())
        self._moved.update(zip(before, loss.to(self.settings.run.device).parameters(), strict=True))
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [self._moved.get(weight, weight) for weight in group["params"]]

    def policy_bytes(self, policy: nn.Module) -> bytes:
        """Returns the content of the policy file for `policy` as it is now."""
        if isinstance(policy, TeamPolicy):
            return policy_file.team_to_bytes(policy, [own.observation_space for own in self.groups.values()])
        others = {"critic_space": self.critic_space, "env_space": self.env_space}
        others = others if self.has_privileged_critic else {}
        statistics = self.env_statistics.current()
        return policy_file.to_bytes(policy, self.observation_space, self.action_space, statistics, **others)

    def save_videos(self, folder: Path) -> None:
        """Writes the videos that `film` has asked for."""
        for name, (frames, rate) in self._videos.items():
            if taken := list(frames()):
                with VideoFile(folder / name).writing(rate) as add_frame:
                    for frame in taken:
                        add_frame(frame)


def torch_threads_of(job: Job) -> int:
    """Returns how many threads torch trains on. That is one if tapes do the work, so that runs repeat."""
    return 1 if job.updates and job.backends[0] == NATIVE else job.settings.run.compute.threads or 1


def _backends_to_try(settings: Settings) -> list[str | None]:
    """Returns the backend that the settings name, and then those to go on with if it fails. None is eager."""
    if not settings.run.compute.compile:
        return [None]
    first = settings.run.compute.compile_backend or INDUCTOR
    return [first, NATIVE, None] if first != NATIVE and settings.supports_native else [first, None]


def _require_same_layers(run: Path, envs: RunEnvs) -> None:
    """Raises if the env lacks a wrapper or transform of `run`, which may change what numbers mean."""
    values, env = policy_file.read_config(run).values, envs.settings.run.env
    ours = {call.name.rpartition(":")[2] for call in env.wrappers + env.transforms}
    ours.update(envs.env.layer_names())
    for setting in ("wrappers", "transforms"):
        for entry in values.get(setting) or ():
            name = str(Call.read(entry, setting).code).rpartition(":")[2]
            if name not in ours and not _OPTIONAL_WRAPPERS.fullmatch(name):
                raise UsageError(
                    f"{run} was trained with {name}, and may act wrongly without it. Add it to --{setting}."
                )
