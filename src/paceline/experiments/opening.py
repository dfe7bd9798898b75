"""A trained run's policy, and the env to try it in."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from torch import nn

from paceline import seeding, spaces
from paceline.envs import sources
from paceline.errors import require_count
from paceline.files import StrPath
from paceline.nn import DeterministicPolicy
from paceline.settings import Settings
from paceline.store import policy_file
from paceline.store.run_folder import RunConfig
from paceline.training.runtime import with_envs
from paceline.training.task import Task, settings_to_play

log = logging.getLogger("paceline")

Kwargs = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """`policy` takes the likeliest actions, and `exploring` acts as in training."""

    config: RunConfig
    settings: Settings
    exploring: nn.Module
    policy: DeterministicPolicy

    @classmethod
    def read(cls, run: StrPath, checkpoint: str | int, encoder: Any, policy: Any) -> Self:
        """This imports the encoder, if the run has one, but neither the env nor the algorithm."""
        path = Path(run).expanduser()
        config = RunConfig.of_run(path)

        def find_encoder() -> Any:
            config.before_importing("encoder", encoder)
            stored = config.values.get("encoder")
            return _loaded(encoder or (stored if ":" in str(stored) else None))

        policies = policy_file.read(path, checkpoint, find_encoder, _loaded(policy))
        return cls(config, settings_to_play(config.values), *policies)

    def seed_for(self, purpose: str, given: int | None) -> int:
        if given is None:
            return seeding.derive(self.settings.run.seed, purpose)
        return require_count("seed", given, 0)

    def env_kwargs(self, instead: Kwargs | None, extra: Kwargs | None) -> Kwargs:
        own = self.settings.run.env.env_kwargs
        if instead and (dropped := own.keys() - instead.keys()):
            log.warning(
                "The run's env_kwargs %s are left out. --extra-env-kwargs changes some and keeps the rest.",
                ", ".join(sorted(dropped)),
            )
        return (own if instead is None else instead) | (extra or {})

    @contextlib.contextmanager
    def task(self, source: Any, env_kwargs: Kwargs, most_envs: int, seed: int) -> Iterator[Task]:
        """Envs in this process, with the run's transforms."""
        settings = settings_to_play(self.config.values, most_envs).changed(env_kwargs=env_kwargs)
        with with_envs(seed), Task(source, settings) as task:
            ours, theirs = ((x.observation_space, x.action_space) for x in (self.policy, task.env))
            spaces.require_same(ours, theirs)
            yield task


def _loaded(code: Any) -> Any:
    return sources.load(code) if isinstance(code, str) else code
