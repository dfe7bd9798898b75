"""`paceline.train` and `resume`: from an algorithm's name, an env and settings to a finished run folder."""

import contextlib
import dataclasses
import logging
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from paceline.algorithms.catalogue import ALGORITHMS
from paceline.collect.episodes import NO_EPISODES
from paceline.envs import references
from paceline.envs.calls import given_again
from paceline.errors import UsageError
from paceline.experiments import preflight
from paceline.experiments.evaluation import Evaluation
from paceline.experiments.learners.crew import Crew
from paceline.experiments.learners.following import follow
from paceline.experiments.learners.meeting import Torchrun
from paceline.experiments.lookup import Found, with_code_loaded, with_code_named
from paceline.experiments.planning import Plan, planned_task, settled, stored_task
from paceline.experiments.warm_start import WarmStart, inherited_settings
from paceline.files import StrPath
from paceline.nn import DeterministicPolicy
from paceline.settings import RunSettings, Settings
from paceline.settings.shares import rounded_up, share_of
from paceline.store import checkpoints, result_file
from paceline.store.run_folder import CONFIG, SWEEP, RunConfig, RunFolder, require_free
from paceline.training.algorithm import Algorithm, parts_of
from paceline.training.callback import Callback
from paceline.training.changes import allowed_changes
from paceline.training.evaluations import evaluations_for
from paceline.training.job import Job
from paceline.training.reporting.dashboards import require_dashboards
from paceline.training.reporting.progress import EvaluationProgress
from paceline.training.runtime import explaining_memory, pick_device, precision
from paceline.training.task import Task
from paceline.training.teams.independent import learner_and_loop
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
    success_rate: float | None = None
    """Of those, if the env reports success."""
    learner: int = 0
    """Under `torchrun`, which one this process was. Only the first evaluates, and writes the folder."""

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
    callback: Callback | Sequence[Callback] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train an agent, evaluate it, and leave the run in a folder.

    Args:
        algorithm: ppo, a2c, impala, reinforce, dqn, rainbow, ddpg, td3, sac, redq, flash-sac, bc, td3-bc,
            cql, iql, distill, dreamer, dreamer-v3, mappo or qmix; or your own `Algorithm`, itself or as
            `"file.py:name"`.
        env: anything that `make_env` takes.
        out: the run folder, which must not hold a run yet. By default, a new one under `runs/`.
        config: a YAML or JSON file of settings. If it names the algorithm and the env, as a run's
            `config.yaml` does, they may be left out. Any code that it names is imported.
        callback: called with a `LiveRun` after each line of metrics, which is every `log_every` steps and
            after each evaluation. If it raises, so does this, once a checkpoint is written. It may be a
            list. Unlike the setting `callbacks`, it is not kept in `config.yaml`.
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
        if result := _as_follower(given, env, folder):
            return result
        if folder:
            require_free(folder)
        plan = Plan(kind, inherited_settings(kind, given), env)
        return _run(found, env, plan.first, planned_task(plan), claim, quiet, callback, is_new=True)


def resume(
    run: StrPath,
    steps: int | None = None,
    *,
    device: str | None = None,
    ray_address: str | None = None,
    env: Any = None,
    encoder: Any = None,
    algorithm: str | Algorithm | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Go on with a run from its newest checkpoint, as if it had never stopped.

    Given a sweep's folder, it goes on with that, and returns a `SweepResult`. It then takes only `jobs`,
    `ray_address` and `quiet`.

    Args:
        steps: a new total, to extend it. Schedules then stretch to that.
        callback, quiet: as for `train`.
        device, ray_address, env, encoder, algorithm: by default those of `config.yaml`. Any code that they
            name is imported.
        settings: new values, such as `lr`, for those that can change; `paceline resume DIR --help` lists
            them. An edit of `config.yaml` does the same.
    """
    path = Path(run).expanduser()
    named = {"steps": steps, "device": device, "ray_address": ray_address, "encoder": encoder}
    changes = settings | {name: value for name, value in named.items() if value is not None}
    if (path / SWEEP).is_file() and not (path / CONFIG).exists():
        from paceline.experiments.sweeps.launch import resume_sweep  # which is built on this

        others = {"env": env, "algorithm": algorithm, "callback": callback}
        changes |= {name: value for name, value in others.items() if value is not None}
        return typing.cast(TrainResult, resume_sweep(path, quiet, changes))

    if (
        "learners" in changes
        and not (path / CONFIG).exists()
        and (result := _as_follower(changes, env, path))
    ):
        return result  # its machine need not have the folder
    config = RunConfig.of_run(path)
    if result := _as_follower(config.values | changes, env, path):
        return result
    found = Found.of(algorithm_of(config) if algorithm is None else algorithm)
    _require_same_built_in(config, found.name)
    source = config.source(env)
    env_name = config.env if env is None else references.name_of(env)
    with found.blamed():
        chosen = _settings_to_resume(found.algorithm.settings, config, changes)
        with contextlib.closing(RunFolder(path, found.name, env_name, exists=True)) as folder:
            is_new = not any(map(checkpoints.was_whole, checkpoints.saved(path)))
            building = stored_task(source, share_of(chosen))
            return _run(found, source, chosen, building, lambda: folder, quiet, callback, is_new)


def settings_to_show(found: Found, env: str | None, config: str | None, given: dict[str, Any]) -> Settings:
    """Those that `train` would start from. If its name does not tell the preset, the env is built."""
    kind = found.algorithm.settings
    if config:
        file = RunConfig.read(Path(config))
        given = _over_file(file, found.name, given)
        env = env or (None if file.env == references.UNNAMED else file.source(None))
    plan = Plan(kind, inherited_settings(kind, given), env)
    if env is None or plan.first.run.preset != "classic":
        return plan.first
    with planned_task(
        dataclasses.replace(plan, given=plan.given | {"workers": 0, "step_timeout": None})
    ) as task:
        return plan.fitted_to(task)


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


def _as_follower(given: dict[str, Any], env: Any, folder: Path | None) -> TrainResult | None:
    """None unless `torchrun` has started this process as a learner other than the first."""
    if (job := Torchrun.job()) is None:
        return None
    run = RunSettings.read({name: given[name] for name in given.keys() & {"learners", "learner_timeout"}})
    if "learners" not in given:
        log.warning(
            "Each process of torchrun's has a run of its own. For one run, give --learners %d.", job.count
        )
    if run.learners == 1 or not job.rank:
        return None
    policy, steps = follow(job.place(run.learners, run.learner_timeout), env)
    return TrainResult(folder or Path(), policy, steps, [], learner=job.rank)


def _run(
    found: Found,
    env: Any,
    first_plan: Settings,
    building: contextlib.AbstractContextManager[Task],
    claim: Callable[[], RunFolder],
    quiet: bool,
    callback: Callback | Sequence[Callback] | None,
    is_new: bool,
) -> TrainResult:
    home = Path.cwd()
    require_dashboards(first_plan.run.report)
    callbacks = _callbacks(first_plan, callback)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explaining_memory())
        crew = stack.enter_context(Crew(found, env, first_plan))
        task = stack.enter_context(building)
        stack.enter_context(precision(task.settings.run.device, task.settings.run.compute.tf32))
        preflight.look_over(found, task)
        with contextlib.chdir(home):  # the paths in the settings are from there, wherever the env has gone
            totals = settled(task)
            config = with_code_named(totals)
            task.settings = settings = with_code_loaded(share_of(totals))
        torch.set_num_threads(config["threads"])
        preflight.require_reported(task, has_callbacks=bool(callbacks))

        with contextlib.chdir(home):
            ranks = crew.join(share_of(totals))
        job = Job.of(task, ranks)
        learner, loop = learner_and_loop(found.algorithm, job)
        start = None
        if is_new and settings.run.start.init_from:
            start = WarmStart.of(job, found.name).load_into(parts_of(job, learner, loop), learner.policy)
        if evaluations := evaluations_for(task, job, learner.policy):
            stack.callback(evaluations.close)
        with contextlib.chdir(home):
            folder = stack.enter_context(contextlib.closing(claim()))
        try:
            trainer = Trainer(folder, config, job, learner, loop, evaluations, callbacks)
        except BaseException:
            folder.discard()
            raise
        trainer.train(quiet, start)
        crew.dismiss()
        if evaluations:
            evaluations.close()
        return _finish(task, trainer, folder, quiet)


def _callbacks(settings: Settings, given: Callback | Sequence[Callback] | None) -> list[Callback]:
    listed = (
        given if isinstance(given, Sequence) and not isinstance(given, str) else [given] * (given is not None)
    )
    callbacks = [call.loaded("callbacks").bound("callbacks") for call in settings.run.report.callbacks]
    for callback in (callbacks := callbacks + list(listed)):
        if not callable(callback):
            raise UsageError(f"callback must be a function that takes a LiveRun, not {callback!r:.60}.")
    return callbacks


def _finish(task: Task, trainer: Trainer, folder: RunFolder, quiet: bool) -> TrainResult:
    """Evaluate, and write `result.json`."""
    if not trainer.updates:
        log.warning(
            "The run ended before its first update, so the policy is untrained. The first steps only "
            "fill replay, or measure the observations' scale for one rollout. Raise --steps."
        )
    policy, played = trainer.live.policy.requires_grad_(False).eval(), NO_EPISODES
    if episodes := task.settings.run.report.eval_episodes:
        env = task.env_for_last_evaluation(is_changed=bool(trainer.live.env_attributes))
        played = task.evaluate(policy, episodes, env, watch=None if quiet else EvaluationProgress(episodes))
    returns = Evaluation.of(played, trainer.has_success)
    spent = {"steps": trainer.step, "seconds": round(trainer.seconds, 3)}
    result_file.write(folder.path, {"success_rate": None} | returns.summary() | spent)
    return TrainResult(folder.named, policy, trainer.step, returns, returns.success_rate)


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
    lists = [name for name in changes if kind.described()[name].code and kind.described()[name].takes_names]
    settings = settings.changed(
        **{name: given_again(settings.flat()[name], stored.flat()[name]) for name in lists}
    )
    allowed_changes(stored.flat(), settings.flat(), stored.changeable())
    settings = rounded_up(settings, changes).changed(device=pick_device(settings.run.device))
    if settings.run.learners != stored.run.learners and "threads" not in changes:
        settings = settings.changed(threads=None)
    if settings.run.compute.compile_backend == NATIVE and settings.run.device != "cpu":
        return settings.changed(compile=None, compile_backend=None, cuda_graph=None)  # it has moved
    if settings.run.device != stored.run.device and "cuda_graph" not in changes:
        return settings.changed(cuda_graph=None)
    return settings
