"""A trained run's policy, and the env to try it in."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from torch import nn

from paceline import seeding, spaces
from paceline.envs import sources
from paceline.errors import UsageError, require_count
from paceline.files import StrPath
from paceline.nn import DeterministicPolicy
from paceline.settings import Settings
from paceline.store import policy_file
from paceline.store.run_folder import RunConfig
from paceline.training.runtime import isolated
from paceline.training.task import Task, settings_to_play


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
            config.require_unmoved("encoder", encoder)
            stored = config.values.get("encoder")
            return _loaded(encoder or (stored if ":" in str(stored) else None))

        policies = policy_file.read(path, checkpoint, find_encoder, _loaded(policy))
        return cls(config, settings_to_play(config.values), *policies)

    def seed_for(self, purpose: str, given: int | None) -> int:
        if given is None:
            return seeding.derive(self.settings.run.seed, purpose)
        return require_count("seed", given, 0)

    @contextlib.contextmanager
    def task(self, source: Any, env_kwargs: Any, most_envs: int, seed: int) -> Iterator[Task]:
        """Envs in this process, with the run's transforms."""
        settings = settings_to_play(self.config.values, most_envs)
        if env_kwargs is not None:
            settings = settings.changed(env_kwargs=env_kwargs)
        with isolated(seed), Task(source, settings) as task:
            for name in ("observation_space", "action_space"):
                ours, theirs = getattr(self.policy, name), getattr(task.env, name)
                if spaces.outline(ours) != spaces.outline(theirs) or (
                    name == "action_space" and not spaces.same_actions(ours, theirs)
                ):
                    raise UsageError(f"The policy's {name} is {ours}, but the env's is {theirs}.")
            yield task


def _loaded(code: Any) -> Any:
    return sources.load(code) if isinstance(code, str) else code
