"""`paceline.train` and `resume`: from an algorithm's name, an env and settings to a finished run folder."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space

from paceline import reading, spaces
from paceline.algorithms.catalogue import ALGORITHMS
from paceline.envs import BatchedEnv, references, suspects
from paceline.errors import UsageError
from paceline.experiments.lookup import Found, with_code_loaded, with_code_named
from paceline.files import StrPath
from paceline.nn import DeterministicPolicy
from paceline.settings import BufferSettings, Settings
from paceline.store.run_folder import RunConfig, RunFolder, require_free
from paceline.training import backends
from paceline.training.algorithm import Algorithm
from paceline.training.callback import Callback
from paceline.training.changes import allowed_changes
from paceline.training.evaluations import evaluations_for
from paceline.training.job import Job
from paceline.training.reporting.dashboards import require_dashboards
from paceline.training.reporting.progress import EvaluationProgress
from paceline.training.runtime import pick_device, with_envs
from paceline.training.task import Task
from paceline.training.trainer import Trainer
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
    algorithm: str | Algorithm | None = None,
    env: Any = None,
    *,
    out: StrPath | None = None,
    config: StrPath | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train an agent, evaluate it, and leave the run in a folder.

    Args:
        algorithm: ppo, a2c, reinforce, dqn, ddpg, td3, sac, redq, cql, iql, dreamer or dreamer-v3; or your
            own `Algorithm`, itself or as `"file.py:name"`.
        env: anything that `make_env` takes.
        out: the run folder, which must not hold a run yet. By default, a new one under `runs/`.
        config: a YAML or JSON file of settings. If it names the algorithm and the env, as a run's
            `config.yaml` does, they may be left out. Any code that it names is imported.
        callback: called with a `LiveRun` after each line of metrics, which is every `log_every` steps and
            after each evaluation. If it raises, so does this, once a checkpoint is written.
        quiet: show no progress.
        settings: such as `steps` and `seed`; they beat the file. `paceline train ppo --help` lists them.
    """
    file = None if config is None else RunConfig.read(Path(config))
    found = Found.of(algorithm_of(file) if algorithm is None else algorithm)
    env = _env_of(file) if env is None else env
    given = _over_file(file, found.name, settings) if file else settings
    folder = None if out is None else Path(out).expanduser()

    def claim() -> RunFolder:
        return RunFolder(folder, found.name, references.name_of(env))

    with found.blamed():
        kind = found.algorithm.settings
        if file:
            _before_importing_code(kind, file, settings)
        chosen = kind.for_new_run(given, env, pick_device(kind.read(given).run.device))
        if folder:
            require_free(folder)
        return _run(found, env, chosen, "num_envs" in given, claim, quiet, callback)


def resume(
    run: StrPath,
    steps: int | None = None,
    *,
    device: str | None = None,
    ray_address: str | None = None,
    env: Any = None,
    encoder: Any = None,
    algorithm: str | Algorithm | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Go on with a run from its newest checkpoint, to the result that it would have had unbroken.

    Args:
        steps: a new total, to extend it. Schedules then stretch to that.
        callback, quiet: as for `train`.
        device, ray_address, env, encoder, algorithm: by default those of `config.yaml`. Any code that they
            name is imported.
        settings: new values, such as `lr`, for those that can change; `paceline resume DIR --help` lists
            them. An edit of `config.yaml` does the same.
    """
    path = Path(run).expanduser()
    config = RunConfig.of_run(path)
    found = Found.of(algorithm_of(config) if algorithm is None else algorithm)
    _require_same_built_in(config, found.name)
    source = config.source(env)
    env_name = config.env if env is None else references.name_of(env)
    named = {"steps": steps, "device": device, "ray_address": ray_address, "encoder": encoder}
    changes = settings | {name: value for name, value in named.items() if value is not None}
    with found.blamed():
        chosen = _settings_to_resume(found.algorithm.settings, config, changes)
        with contextlib.closing(RunFolder(path, found.name, env_name, exists=True)) as folder:
            return _run(found, source, chosen, True, lambda: folder, quiet, callback)


def algorithm_of(config: RunConfig | None) -> str:
    if config is None or not config.algorithm:
        mend = f", or add a line such as `algorithm: ppo` to {config.path}" if config else ""
        raise UsageError(f"Name the algorithm and the env first, as in: paceline train ppo CartPole-v1{mend}")
    if config.algorithm == references.UNNAMED:
        raise UsageError(
            f"The algorithm of {config.path} had no importable name. Give it again: as algorithm= in "
            "Python, or as file.py:name."
        )
    config.before_importing("algorithm", None)
    return config.algorithm


def stored_settings(kind: type[Settings], config: RunConfig) -> Settings:
    kind.described()  # whatever is wrong with the class is not the file's fault
    try:
        return kind.read(config.values)
    except UsageError as error:
        raise UsageError(f"{config.path}: {error}") from None


def _run(
    found: Found,
    env: Any,
    settings: Settings,
    insist: bool,
    claim: Callable[[], RunFolder],
    quiet: bool,
    callback: Callback | None,
) -> TrainResult:
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback must be a function that takes a LiveRun, not {callback!r:.60}.")
    require_dashboards(settings.run.report)
    home = Path.cwd()
    with with_envs(settings.run.seed), Task(env, settings, insist) as task, contextlib.ExitStack() as stack:
        _look_over(found, task.env)
        with contextlib.chdir(home):  # the paths in the settings are from there, wherever the env has gone
            settings = resolved(task.settings, task.env.observation_space)
            config = with_code_named(settings)
            task.settings = settings = with_code_loaded(settings)
        torch.set_num_threads(config["threads"])

        job = Job(task)
        learner = found.algorithm.build_learner(settings, job)
        loop = found.algorithm.build_loop(settings, job, learner)
        if evaluations := evaluations_for(task, learner.policy):
            stack.callback(evaluations.close)
        with contextlib.chdir(home):
            folder = stack.enter_context(contextlib.closing(claim()))
        try:
            trainer = Trainer(folder, config, job, learner, loop, evaluations, callback)
        except BaseException:
            folder.discard()
            raise
        trainer.train(quiet)
        stack.close()
        return TrainResult(
            folder.named, trainer.live.policy, trainer.step, _last_returns(task, trainer, quiet)
        )


def _look_over(found: Found, env: BatchedEnv) -> None:
    """`check_env` reports the same."""
    found.require_fit(env.action_space)
    reading.require_numbers(env.observation_space)
    overlooked_mask = spaces.overlooked_mask(env.observation_space, env.action_space)
    for warning in filter(None, [overlooked_mask, *suspects.warnings_about(env.layer_names())]):
        log.warning(warning)


def _last_returns(task: Task, trainer: Trainer, quiet: bool) -> list[float]:
    if not trainer.updates:
        log.warning(
            "The run ended before its first update, so the policy is untrained. The first steps only "
            "fill replay, or measure the observations' scale for one rollout. Raise --steps."
        )
    policy = trainer.live.policy.requires_grad_(False).eval()
    if not (episodes := task.settings.run.report.eval_episodes):
        return []
    env = task.env_for_last_evaluation(is_changed=bool(trainer.live.env_attributes))
    return task.evaluate(policy, episodes, env, watch=None if quiet else EvaluationProgress(episodes))


def _env_of(config: RunConfig | None) -> str:
    if config is None or config.env == references.UNNAMED:
        missing = f" {config.path} names none that can be imported." if config else ""
        raise UsageError(f"Name the env after the algorithm, as in: paceline train ppo CartPole-v1.{missing}")
    return config.source(None)


def _require_same_built_in(config: RunConfig, name: str) -> None:
    """A user's own may well start from another's settings, or have moved."""
    named = config.algorithm.lower()
    if named != name and {named, name} <= ALGORITHMS.keys():
        raise UsageError(f"{config.path} is for {named}, not {name}.")


def _over_file(config: RunConfig, algorithm: str, given: dict[str, Any]) -> dict[str, Any]:
    _require_same_built_in(config, algorithm)
    values = dict(config.values)
    presets = {str(source["preset"]) for source in (given, values) if "preset" in source}
    if config.algorithm and len(presets) > 1:
        raise UsageError(f"The values in {config.path} would beat the preset's. Give only one of the two.")
    if "background" in given and values.get("collector") == "local":
        del values["collector"]  # so that it follows
    return _with_changes(values, given)


def _with_changes(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    values = dict(values)
    if "compile_backend" in given:
        values.pop("compile", None)  # so that it follows
    return values | given


def _before_importing_code(kind: type[Settings], config: RunConfig, given: dict[str, Any]) -> None:
    for name, described in kind.described().items():
        if described.code:
            config.before_importing(name, given.get(name))


def _settings_to_resume(kind: type[Settings], config: RunConfig, changes: dict[str, Any]) -> Settings:
    _before_importing_code(kind, config, changes)
    stored = stored_settings(kind, config)
    settings = kind.read(_with_changes(config.values, changes))
    allowed_changes(stored.flat(), settings.flat(), stored.changeable())
    settings = settings.changed(device=pick_device(settings.run.device))
    if settings.run.compute.compile_backend == NATIVE and settings.run.device != "cpu":
        return settings.changed(compile=None, compile_backend=None)  # it has moved, so choose again
    return settings


def resolved(settings: Settings, observation_space: Space) -> Settings:
    """Settings with nothing left to `auto`. Only the plan decides, never the clock, so runs repeat."""
    settings, filling = settings.resolved(observation_space), settings.find(BufferSettings)
    busy = settings.run.workers if filling and filling.background else 0
    threads = 1 if settings.is_small(observation_space) else max(torch.get_num_threads() - busy, 1)
    settings = settings.changed(threads=settings.run.compute.threads or threads)
    backend = backends.chosen(settings, observation_space)
    return settings.changed(compile=backend is not None, compile_backend=backend)
