"""`paceline.train` and `resume`: from an algorithm's name, an env and settings to a finished run folder."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from paceline.algorithms.catalogue import find_algorithm, require_fit
from paceline.envs import sources
from paceline.errors import TrainingError, UsageError
from paceline.nn import DeterministicPolicy
from paceline.training.agent import Agent
from paceline.training.evaluations import Evaluations, WorkerEvaluations
from paceline.training.run import Run
from paceline.training.run_folder import RunFolder, read_finished_config, read_run_config, require_free
from paceline.training.runtime import isolated, pick_device
from paceline.training.settings import Settings
from paceline.training.task import Task
from paceline.training.update import can_compile

log = logging.getLogger("paceline")

StrPath = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class TrainResult:
    path: Path
    """The run folder."""
    policy: DeterministicPolicy
    steps: int
    """The steps taken: those asked for, which on-policy algorithms round up to whole rollouts."""
    returns: list[float]
    """Of the evaluation episodes."""

    @property
    def mean_return(self) -> float:
        return sum(self.returns) / len(self.returns) if self.returns else float("nan")


def train(
    algorithm: str,
    env: Any,
    *,
    out: StrPath | None = None,
    config: StrPath | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train an agent, evaluate it, and leave the run in a folder.

    Args:
        algorithm: ppo, a2c, reinforce, dqn, ddpg, td3, sac, redq, cql, iql, dreamer or dreamer-v3.
        env: anything that `make_env` takes.
        out: the run folder, which must not hold a run yet. By default, a new one under `runs/`.
        config: a YAML or JSON file of settings.
        quiet: show no progress.
        settings: such as `steps` and `seed`; they beat the file. `paceline train ppo --help` lists them.
    """
    agent_class = find_algorithm(algorithm)
    algorithm = algorithm.lower()
    if config is not None:
        settings = _over_file(Path(config), algorithm, settings)
    device = pick_device(agent_class.Settings.read(settings).device)
    defaults = agent_class.Settings.defaults(settings, env, device)
    chosen: Any = agent_class.Settings.read(
        defaults | settings | {"preset": defaults["preset"], "device": device}
    )
    folder = None if out is None else Path(out).expanduser()
    if folder:
        require_free(folder)

    def claim() -> RunFolder:
        return RunFolder(folder, algorithm, sources.name_of(env))

    return _run(algorithm, env, chosen, "num_envs" in settings, claim, quiet)


def resume(
    run: StrPath,
    steps: int | None = None,
    *,
    device: str | None = None,
    ray_address: str | None = None,
    env: Any = None,
    encoder: Any = None,
    quiet: bool = False,
) -> TrainResult:
    """Go on with a run from its newest checkpoint, to the result that it would have had unbroken.

    Args:
        steps: a new total, to extend it. Schedules then stretch to that.
        device, ray_address, env, encoder: by default those of `config.yaml`. Any code they name is imported.
    """
    path = Path(run).expanduser()
    algorithm, env_name, values = read_finished_config(path)
    kind = find_algorithm(algorithm).Settings
    if env is None and env_name == sources.UNNAMED:
        raise UsageError(f"{run} was trained on an env that has no importable name. Give one with --env.")
    changes = {"steps": steps, "device": device, "ray_address": ray_address, "encoder": encoder}
    chosen = kind.read(values | {name: value for name, value in changes.items() if value is not None})
    chosen = dataclasses.replace(chosen, device=pick_device(chosen.device))
    name = env_name if env is None else sources.name_of(env)
    with contextlib.closing(RunFolder(path, algorithm, name, exists=True)) as folder:
        return _run(algorithm, env_name if env is None else env, chosen, True, lambda: folder, quiet)


def _run(
    algorithm: str, env: Any, settings: Any, insist: bool, claim: Callable[[], RunFolder], quiet: bool
) -> TrainResult:
    with isolated(settings.seed), Task(env, settings, insist) as task:
        require_fit(algorithm, task.env.action_space)
        task.settings = settings = _resolved(task.settings, task.env.observation_space)
        torch.set_num_threads(settings.threads)
        agent = find_algorithm(algorithm)(task.env.observation_space, task.env.action_space, settings)
        policy = agent.policy.deterministic()
        with _evaluations(task, policy) as evaluations, contextlib.closing(claim()) as folder:
            run = _train(agent, task, folder, evaluations, quiet)
        if not run.updates:
            log.warning("The run ended before its first update, so the policy is untrained. Raise --steps.")
        policy.requires_grad_(False).eval()
        return TrainResult(
            run.path,
            policy,
            run.step,
            task.evaluate(policy, settings.eval_episodes) if settings.eval_episodes else [],
        )


def _over_file(path: Path, algorithm: str, given: dict[str, Any]) -> dict[str, Any]:
    named, _, values = read_run_config(path)
    if named and named.lower() != algorithm:
        raise UsageError(f"{path} is for {named}, not {algorithm}.")
    if named and str(given.get("preset", values.get("preset"))) != str(
        values.get("preset", given.get("preset"))
    ):
        raise UsageError(f"The values in {path} would beat the preset's. Give only one of the two.")
    if "background" in given and values.get("collector") == "local":
        del values["collector"]  # so that it follows
    return values | given


def _evaluations(task: Task, policy: Any) -> contextlib.AbstractContextManager[Evaluations | None]:
    settings = task.settings
    if not (settings.eval_every and settings.eval_episodes):
        return contextlib.nullcontext()
    kind = WorkerEvaluations if getattr(settings, "background", False) else Evaluations
    return contextlib.closing(kind(task, policy))


def _train(agent: Agent, task: Task, folder: RunFolder, evaluations: Evaluations | None, quiet: bool) -> Run:
    run = None
    try:
        with Run(folder, agent, evaluations, quiet) as run:
            if not run.step:
                run.save(whole=False)  # so that there is always a good policy
            agent.train(task, run)
    except BaseException as error:
        if not (run and (run.step or run.updates)):
            folder.discard()
        elif not isinstance(error, TrainingError):
            # In mid-round, only the policy is sure to be whole. If it has diverged, this says so.
            run.save(whole=False)
        raise
    return run


def _resolved(settings: Settings, observation_space: Any) -> Any:
    """Settings with nothing left to `auto`. Only the plan decides, never the clock, so runs repeat."""
    repays = settings.planned_updates >= settings.UPDATES_TO_REPAY_COMPILING
    spare = max(torch.get_num_threads() - settings.workers * getattr(settings, "background", False), 1)
    return dataclasses.replace(
        settings.resolved(observation_space),
        threads=settings.threads or (1 if settings.is_small(observation_space) else spare),
        compile=(repays if settings.compile is None else settings.compile) and can_compile(),
    )
