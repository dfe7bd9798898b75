"""`paceline.train` and `resume`: from an algorithm's name, an env and settings to a finished run folder."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from paceline import spaces
from paceline.algorithms.catalogue import find_algorithm, require_fit
from paceline.envs import sources
from paceline.errors import TrainingError, UsageError
from paceline.files import StrPath
from paceline.nn import DeterministicPolicy
from paceline.settings.fields import Settings
from paceline.store.run_folder import RunConfig, RunFolder, require_free
from paceline.training import backends
from paceline.training.agent import Agent
from paceline.training.callback import Callback, EndedEarly
from paceline.training.evaluations import Evaluations, WorkerEvaluations
from paceline.training.reporting.dashboards import require_dashboards
from paceline.training.runtime import isolated, pick_device
from paceline.training.task import Task
from paceline.training.trainer import Run
from paceline.update.update import NATIVE

log = logging.getLogger("paceline")


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What `train` and `resume` return."""

    path: Path
    """The run folder."""
    policy: DeterministicPolicy
    """The final policy, as `load_policy` gives it, but on the device that it was trained on."""
    steps: int
    """The steps taken: those asked for, which on-policy algorithms round up to whole rollouts."""
    returns: list[float]
    """Of the evaluation episodes."""

    @property
    def mean_return(self) -> float:
        """Of the evaluation episodes; NaN if there were none."""
        return sum(self.returns) / len(self.returns) if self.returns else float("nan")


def train(
    algorithm: str,
    env: Any,
    *,
    out: StrPath | None = None,
    config: StrPath | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train an agent, evaluate it, and leave the run in a folder.

    Args:
        algorithm: ppo, a2c, reinforce, dqn, ddpg, td3, sac, redq, cql, iql, dreamer or dreamer-v3.
        env: anything that `make_env` takes.
        out: the run folder, which must not hold a run yet. By default, a new one under `runs/`.
        config: a YAML or JSON file of settings.
        callback: called with a `LiveRun` after each line of metrics, which is every `log_every` steps and
            after each evaluation. If it raises, so does this, once a checkpoint is written.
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

    return _run(algorithm, env, chosen, "num_envs" in settings, claim, quiet, callback)


def resume(
    run: StrPath,
    steps: int | None = None,
    *,
    device: str | None = None,
    ray_address: str | None = None,
    env: Any = None,
    encoder: Any = None,
    callback: Callback | None = None,
    quiet: bool = False,
) -> TrainResult:
    """Go on with a run from its newest checkpoint, to the result that it would have had unbroken.

    Args:
        steps: a new total, to extend it. Schedules then stretch to that.
        callback, quiet: as for `train`.
        device, ray_address, env, encoder: by default those of `config.yaml`. Any code they name is imported.
    """
    path = Path(run).expanduser()
    config = RunConfig.of_run(path)
    kind, source = find_algorithm(config.algorithm).Settings, config.source(env)
    config.require_unmoved("encoder", encoder)
    changes = {"steps": steps, "device": device, "ray_address": ray_address, "encoder": encoder}
    chosen = kind.read(config.values | {name: value for name, value in changes.items() if value is not None})
    chosen = dataclasses.replace(chosen, device=pick_device(chosen.device))
    if chosen.compile_backend == NATIVE and chosen.device != "cpu":  # it has moved, so choose again
        chosen = dataclasses.replace(chosen, compile=None, compile_backend=None)
    name = config.env if env is None else sources.name_of(env)
    with contextlib.closing(RunFolder(path, config.algorithm, name, exists=True)) as folder:
        return _run(config.algorithm, source, chosen, True, lambda: folder, quiet, callback)


def _run(
    algorithm: str,
    env: Any,
    settings: Any,
    insist: bool,
    claim: Callable[[], RunFolder],
    quiet: bool,
    callback: Callback | None,
) -> TrainResult:
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback must be a function that takes a LiveRun, not {callback!r:.60}.")
    require_dashboards(settings)
    with isolated(settings.seed), Task(env, settings, insist) as task:
        require_fit(algorithm, task.env.action_space)
        if hint := spaces.overlooked_mask(task.env.observation_space, task.env.action_space):
            log.warning(hint)
        task.settings = settings = _resolved(task.settings, task.env.observation_space)
        torch.set_num_threads(settings.threads)
        agent = find_algorithm(algorithm)(task.env.observation_space, task.env.action_space, settings)
        policy = agent.policy.deterministic()
        with _evaluations(task, policy) as evaluations, contextlib.closing(claim()) as folder:
            run = _train(agent, task, folder, lambda: Run(folder, agent, evaluations, quiet, callback))
        if not run.updates:
            log.warning(
                "The run ended before its first update, so the policy is untrained. The first steps only "
                "fill replay, or measure the observations' scale for one rollout. Raise --steps."
            )
        policy.requires_grad_(False).eval()
        episodes = settings.eval_episodes
        returns = task.evaluate(policy, episodes, apart=run.has_changed_envs) if episodes else []
        return TrainResult(run.path, policy, run.step, returns)


def _over_file(path: Path, algorithm: str, given: dict[str, Any]) -> dict[str, Any]:
    config = RunConfig.read(path)
    named, values = config.algorithm, config.values
    if named and named.lower() != algorithm:
        raise UsageError(f"{path} is for {named}, not {algorithm}.")
    if named and str(given.get("preset", values.get("preset"))) != str(
        values.get("preset", given.get("preset"))
    ):
        raise UsageError(f"The values in {path} would beat the preset's. Give only one of the two.")
    if "background" in given and values.get("collector") == "local":
        del values["collector"]  # so that it follows
    if "compile_backend" in given:
        values.pop("compile", None)  # likewise
    return values | given


def _evaluations(task: Task, policy: Any) -> contextlib.AbstractContextManager[Evaluations | None]:
    settings = task.settings
    if not (settings.eval_every and settings.eval_episodes):
        return contextlib.nullcontext()
    kind = WorkerEvaluations if settings.background else Evaluations
    return contextlib.closing(kind(task, policy))


def _train(agent: Agent, task: Task, folder: RunFolder, start: Callable[[], Run]) -> Run:
    run = None
    try:
        with start() as run, contextlib.suppress(EndedEarly):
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
    spare = max(torch.get_num_threads() - settings.workers * settings.background, 1)
    settings = dataclasses.replace(
        settings.resolved(observation_space),
        threads=settings.threads or (1 if settings.is_small(observation_space) else spare),
    )
    return backends.naming(settings, backends.chosen(settings, observation_space))
