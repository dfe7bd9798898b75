"""A trained run's policy, and the env to try it in."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from paceline import seeding, spaces
from paceline.algorithms.catalogue import find_algorithm
from paceline.envs import sources
from paceline.errors import UsageError, require_count
from paceline.files import StrPath
from paceline.nn import DeterministicPolicy
from paceline.store.policy_file import load_policy
from paceline.store.run_folder import RunConfig
from paceline.training.runtime import isolated
from paceline.training.task import Task


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    config: RunConfig
    settings: Any
    policy: DeterministicPolicy

    @classmethod
    def read(cls, run: StrPath, checkpoint: str | int, encoder: Any) -> Self:
        """This imports the encoder, if the run has one, but not the env."""
        config = RunConfig.of_run(Path(run).expanduser())
        settings = find_algorithm(config.algorithm).Settings.read(config.values)
        config.require_unmoved("encoder", encoder)
        if encoder is None and config.values.get("encoder") != sources.UNNAMED:
            encoder = getattr(settings, "encoder", None)
        encoder = sources.load(encoder) if isinstance(encoder, str) else encoder
        return cls(config, settings, load_policy(run, checkpoint=checkpoint, encoder=encoder))

    def seed_for(self, purpose: str, given: int | None) -> int:
        return (
            seeding.derive(self.settings.seed, purpose) if given is None else require_count("seed", given, 0)
        )

    @contextlib.contextmanager
    def task(self, source: Any, env_kwargs: Any, most_envs: int, seed: int) -> Iterator[Task]:
        """Envs in this process, with the run's transforms."""
        changes = {
            "num_envs": min(most_envs, self.settings.num_envs),
            "workers": 0,
            "step_timeout": None,
            "profile_workers": (),
        }
        if env_kwargs is not None:
            changes["env_kwargs"] = env_kwargs
        if self.settings.collector != "local":
            changes |= {"collector": "local", "max_restarts": 0, "ray_address": None}
        with isolated(seed), Task(source, dataclasses.replace(self.settings, **changes)) as task:
            for name in ("observation_space", "action_space"):
                ours, theirs = getattr(self.policy, name), getattr(task.env, name)
                if spaces.outline(ours) != spaces.outline(theirs) or (
                    name == "action_space" and not spaces.same_actions(ours, theirs)
                ):
                    raise UsageError(f"The policy's {name} is {ours}, but the env's is {theirs}.")
            yield task
