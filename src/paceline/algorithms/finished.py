"""Using a run after it has been trained: evaluating its policy, and recording a dataset with it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline import datasets, seeding, spaces, tree
from paceline.algorithms.catalogue import find_algorithm
from paceline.collect import Collector
from paceline.envs import BatchedEnv, sources
from paceline.errors import UsageError, require_count
from paceline.nn import DeterministicPolicy
from paceline.training.policy_file import load_policy
from paceline.training.run_folder import read_finished_config
from paceline.training.runtime import isolated
from paceline.training.task import Task

StrPath = str | os.PathLike[str]

_RECORDED_AT_ONCE = 1000


def evaluate_run(
    run: StrPath,
    episodes: int = 10,
    *,
    checkpoint: str | int = "latest",
    seed: int | None = None,
    env: Any = None,
    env_kwargs: dict[str, Any] | None = None,
    encoder: Any = None,
) -> list[float]:
    """Evaluate a run's policy on the CPU, and return each episode's return.

    Args:
        checkpoint: `"latest"`, `"best"` or a step.
        seed: by default the one that the evaluation after training used.
        env, env_kwargs, encoder: by default those of `config.yaml`. Any code that they name is imported.
    """
    require_count("episodes", episodes)
    with _opened(run, checkpoint, env, env_kwargs, encoder, episodes, seed, "evaluation") as (
        task,
        policy,
        chosen_seed,
    ):
        return task.evaluate(policy, episodes, seed=chosen_seed)


def record(
    run: StrPath,
    steps: int,
    out: StrPath,
    *,
    sample: bool = False,
    random: float = 0.0,
    checkpoint: str | int = "latest",
    seed: int | None = None,
    env: Any = None,
    env_kwargs: dict[str, Any] | None = None,
    encoder: Any = None,
) -> tuple[Path, list[float]]:
    """Write exactly `steps` steps of a run's policy as a Minari dataset. Returns its folder and its returns.

    Args:
        out: an id, such as `"pendulum/mixed-v0"`, for Minari's local store; anything else is a folder.
        sample: explore as in training, instead of taking the likeliest actions.
        random: the share of the steps to take, in episodes of their own, with random actions.
        checkpoint, env, env_kwargs, encoder: as for `evaluate_run`.
    """
    require_count("steps", steps)
    if not 0 <= random <= 1:
        raise UsageError(f"random must be a share from 0 to 1, not {random}.")
    folder, dataset_id = datasets.destination(out)
    returns: list[float] = []
    with _opened(run, checkpoint, env, env_kwargs, encoder, 1, seed, "recording") as (
        task,
        policy,
        chosen_seed,
    ):
        task.env.seed(chosen_seed)
        shares = [
            (policy.policy if sample else policy, steps - round(random * steps)),
            (None, round(random * steps)),
        ]

        def episodes() -> Iterator[datasets.Episode]:
            for acting, count in shares:
                for episode in _episodes(task.env, acting, count):
                    returns.append(float(episode["reward"].sum(dtype=np.float64)))
                    yield episode

        datasets.write(folder, dataset_id, episodes(), task.env.observation_space, task.env.action_space)
    return folder, returns


@contextlib.contextmanager
def _opened(
    run: StrPath,
    checkpoint: str | int,
    env: Any,
    env_kwargs: Any,
    encoder: Any,
    most_envs: int,
    seed: int | None,
    purpose: str,
) -> Iterator[tuple[Task, DeterministicPolicy, int]]:
    algorithm, trained_on, values = read_finished_config(Path(run).expanduser())
    settings: Any = find_algorithm(algorithm).Settings.read(values)
    if env is None and trained_on == sources.UNNAMED:
        raise UsageError(f"{run} was trained on an env that has no importable name. Give one with --env.")
    if encoder is None and values.get("encoder") != sources.UNNAMED:
        encoder = getattr(settings, "encoder", None)
    policy = load_policy(
        run, checkpoint=checkpoint, encoder=sources.load(encoder) if isinstance(encoder, str) else encoder
    )
    seed = seeding.derive(settings.seed, purpose) if seed is None else require_count("seed", seed, 0)

    changes = {
        "num_envs": min(most_envs, settings.num_envs),
        "workers": 0,
        "step_timeout": None,
        "profile_workers": (),
    }
    if env_kwargs is not None:
        changes["env_kwargs"] = env_kwargs
    if hasattr(settings, "collector"):
        changes |= {"collector": "local", "max_restarts": 0, "ray_address": None}
    with (
        isolated(seed),
        Task(trained_on if env is None else env, dataclasses.replace(settings, **changes)) as task,
    ):
        for name in ("observation_space", "action_space"):
            ours, theirs = getattr(policy, name), getattr(task.env, name)
            if spaces.outline(ours) != spaces.outline(theirs) or (
                name == "action_space" and not spaces.same_actions(ours, theirs)
            ):
                raise UsageError(f"The policy's {name} is {ours}, but the env's is {theirs}.")
        yield task, policy, seed


def _episodes(env: BatchedEnv, policy: Any, steps: int) -> Iterator[datasets.Episode]:
    """Episodes of the first env, `steps` long in all. The last is marked as truncated if it is cut short."""
    collector, pieces = Collector(env, policy), []
    while steps:
        rollout = collector.collect(min(steps, _RECORDED_AT_ONCE), stop_at_episode_end=True)
        keys, valid = (
            ("obs", "action", "reward", "next_obs", "terminated", "truncated"),
            rollout["valid"][:, 0],
        )
        if not valid.any():
            continue
        pieces.append(tree.map_leaves(lambda leaf: leaf[valid, 0], {key: rollout[key] for key in keys}))  # noqa: B023
        steps -= len(pieces[-1]["reward"])
        ended = bool(pieces[-1]["terminated"][-1] | pieces[-1]["truncated"][-1])
        if ended or not steps:
            episode, pieces = tree.map_leaves(lambda *parts: torch.cat(parts).cpu().numpy(), *pieces), []
            episode["truncated"][-1] |= not ended
            yield episode
