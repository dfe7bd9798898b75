"""Starts or resumes a run: builds its learner, loop and trainer from the plan, trains, and evaluates."""

import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from paceline.collect.episodes import NO_EPISODES
from paceline.envs import references
from paceline.envs.sources import EnvLike
from paceline.errors import MaskFound, UsageError
from paceline.launch import given_files, mask_restart, preflight
from paceline.launch.auto_workers import AutoWorkers
from paceline.launch.build import Draft, open_plan
from paceline.launch.digests import digests_of
from paceline.launch.evaluation_result import Evaluation
from paceline.launch.held_out import HeldOut
from paceline.launch.named_code import name_code
from paceline.launch.process_state import explaining_out_of_memory, matmul_precision, safe_import_path
from paceline.launch.ranks.launcher import Launcher, require_room_for_processes
from paceline.launch.ranks.rendezvous import Torchrun
from paceline.launch.ranks.replica_main import run_replica
from paceline.launch.request import Request, Values, env_named_by, find_algorithm, read_config_for
from paceline.launch.warm_start import WarmStart
from paceline.nn import DeterministicPolicy
from paceline.runtime import threads
from paceline.settings import RunSettings, Settings
from paceline.store import checkpoints, digest_file, raw_observations, result_file
from paceline.store.config_file import THREADS_NOTE
from paceline.store.run_folder import CONFIG, RunConfig, RunFolder, require_free
from paceline.training.algorithm import Algorithm, parts_of
from paceline.training.callback import Callback
from paceline.training.evaluations import build_evaluations
from paceline.training.job import Job, torch_threads_of
from paceline.training.reporting.dashboards import require_dashboards
from paceline.training.reporting.progress import EvaluationProgress
from paceline.training.run_envs import RunEnvs
from paceline.training.teams.independent import build_learner_and_loop
from paceline.training.trainer import Trainer

log = logging.getLogger("paceline")


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """Holds what `train` and `resume` return. Any function that takes a run's folder takes this too."""

    path: Path
    """This is the run folder."""
    policy: DeterministicPolicy
    """This is the final policy, as `load_policy` gives it, but on the device that it was trained on."""
    steps: int
    """This counts the steps taken. On-policy algorithms round those asked for up to whole rollouts."""
    evaluation: Evaluation
    """This holds all that the final evaluation found."""
    learner: int = 0
    """This is the process's rank under `torchrun`. Only rank 0 evaluates, and writes the folder."""
    held_out: HeldOut | None = None
    """This holds the action errors and the estimated return, if the run held episodes out of its dataset."""

    @property
    def returns(self) -> list[float]:
        """Lists the returns of the evaluation episodes."""
        return self.evaluation.returns

    @property
    def mean_return(self) -> float:
        """Is the mean of `returns`, or NaN if no episode was evaluated."""
        return self.evaluation.mean_return

    @property
    def success_rate(self) -> float | None:
        """Is the share of evaluation episodes that succeeded, if the env reports success."""
        return self.evaluation.success_rate

    def __fspath__(self) -> str:
        return str(self.path)


@dataclasses.dataclass(frozen=True)
class Caller:
    """Holds the arguments of `train` and `resume` that concern the caller, and that no config keeps."""

    callback: Callback | Sequence[Callback] | None = None
    quiet: bool = False
    trust: bool = False
    is_in_sweep: bool = False
    defaults_of: str | None = None
    imported: frozenset[str] = dataclasses.field(default_factory=lambda: frozenset(sys.modules))
    """This names the modules that the caller has had at hand, and so may have changed."""


def start_run(
    algorithm: str | Algorithm | None,
    env: EnvLike | None,
    flags: Values,
    caller: Caller,
    out: Path | None = None,
    config_file: Path | None = None,
) -> TrainResult:
    """Trains a new run in `out`, or by default in a new folder under `runs/`."""
    config = None
    if config_file is not None:
        config = read_config_for(config_file, algorithm, env)
        config.require_consent(_with_names(flags, algorithm, env), caller.trust)
    found = find_algorithm(algorithm, config)
    env = env_named_by(config, flags) if env is None else env
    with found.naming_errors(), given_files.as_files(flags) as flags:
        if result := _run_if_replica({**(config.values if config else {}), **flags}, env, out):
            return result
        if out:
            require_free(out)
        request = Request.to_train(found, env, flags, config, caller.trust)
        request = dataclasses.replace(request, is_in_sweep=caller.is_in_sweep, defaults_of=caller.defaults_of)
        claim_folder = functools.partial(RunFolder, out, found.name, references.name_of(request.env))
        try:
            return _train(request, claim_folder, caller)
        except MaskFound as mask:
            if not mask_restart.can_restart(mask):
                raise
        return _train(mask_restart.with_masks(request), claim_folder, caller)


def resume_run(
    path: Path, algorithm: str | Algorithm | None, env: EnvLike | None, flags: Values, caller: Caller
) -> TrainResult:
    """Goes on with the run in `path`. The algorithm and the env are by default those of its config."""
    if "learners" in flags and not (path / CONFIG).exists() and (result := _run_if_replica(flags, env, path)):
        return result  # A replica's machine need not have the folder.
    config = RunConfig.read_run(path)
    if result := _run_if_replica({**config.values, **flags}, env, path):
        return result
    config.require_consent(_with_names(flags, algorithm, env), caller.trust)
    found = find_algorithm(algorithm, config)
    with found.naming_errors():
        request = Request.to_resume(found, config.source(env), flags, config, caller.trust)
        env_name = config.env if env is None else references.name_of(env)
        with contextlib.closing(RunFolder(path, found.name, env_name, exists=True)) as folder:
            has_checkpoint = any(map(checkpoints.is_full, checkpoints.list_folders(path)))
            return _train(request, lambda: folder, caller, has_checkpoint)


def _train(
    request: Request, claim_folder: Callable[[], RunFolder], caller: Caller, has_checkpoint: bool = False
) -> TrainResult:
    """Builds the run and trains it. The folder is claimed last, so a refused run leaves nothing behind."""
    draft = Draft.of(request)
    draft.check()
    require_dashboards(draft.settings.run.report)
    require_room_for_processes(draft.settings)
    callbacks = _load_callbacks(draft.settings, caller.callback)
    with contextlib.ExitStack() as stack:
        for scope in (safe_import_path(), references.pinned(), explaining_out_of_memory()):
            stack.enter_context(scope)
        launcher = stack.enter_context(Launcher(request, draft.settings))
        plan, envs = stack.enter_context(open_plan(draft))
        run = plan.share.run
        stack.enter_context(matmul_precision(run.device, run.compute.tf32))
        if not has_checkpoint:
            preflight.warn_of_doubtful_defaults(envs, is_count_given="num_envs" in request.given)
            mask_restart.look_before_reading_data(envs)
        with contextlib.chdir(request.home):
            digests = digests_of(request.algorithm, request.env, plan.totals, not has_checkpoint)
        stack.enter_context(threads.only_on_tapes(run.compute.threads or 1))
        preflight.require_reported_metrics(envs, has_callbacks=bool(callbacks))

        job = Job.of(envs, launcher.join(plan.share))
        job.choices = plan.choices
        learner, loop = build_learner_and_loop(request.algorithm.algorithm, job)
        if draft.settings.run.compute.threads is None and not plan.share.is_small(envs.agent_space):
            job.config_notes = [THREADS_NOTE.format(run.compute.threads)]
        if collector := loop.collector:
            terms = AutoWorkers(
                request, job, collector, draft.machine.threads, caller.imported, bool(callbacks)
            )
            job.spreader = terms.attach()
        started_from = None
        if run.start.init_from and not has_checkpoint:
            warm_start = WarmStart.of(job, request.algorithm.name)
            started_from = warm_start.load_into(parts_of(job, learner, loop), learner.policy)
        stack.enter_context(threads.for_torch(torch_threads_of(job)))
        if evaluations := build_evaluations(envs, job, learner.policy):
            stack.callback(evaluations.close)

        with contextlib.chdir(request.home):
            folder = stack.enter_context(contextlib.closing(claim_folder()))
        try:
            config = given_files.keep(name_code(plan.totals), folder.path)
            trainer = Trainer(folder, config, job, learner, loop, evaluations, callbacks)
            digest_file.record(folder.path, trainer.step, digests)
        except BaseException:
            folder.discard()
            raise
        stack.enter_context(mask_restart.discarding_at_a_mask(folder, trainer))
        trainer.train(caller.quiet, started_from)
        launcher.dismiss()
        if evaluations:
            evaluations.close()
        workers = job.spreader.workers if job.spreader else plan.totals.run.workers or 0
        return _evaluate_and_finish(envs, trainer, folder, workers, caller.quiet)


def _evaluate_and_finish(
    envs: RunEnvs, trainer: Trainer, folder: RunFolder, workers: int, quiet: bool
) -> TrainResult:
    """Evaluates the final policy, and writes `result.json`. So many `workers` have stepped the envs."""
    if not trainer.updates:
        log.warning(
            "The run ended before its first update, so the policy is %s. The first steps only "
            "fill replay, or measure the observations' scale for one rollout. Raise --steps.",
            "as it started" if envs.settings.run.start.init_from else "untrained",
        )
    policy, played = trainer.live.policy.requires_grad_(False).eval(), NO_EPISODES
    if episodes := envs.settings.run.report.eval_episodes:
        env = envs.env_for_last_evaluation(is_changed=bool(trainer.live.env_attributes))
        played = envs.evaluate(policy, episodes, env, watch=None if quiet else EvaluationProgress(episodes))
    raw_observations.add_normalizer(policy, envs.statistics.current())
    evaluation = Evaluation.from_episodes(played, trainer.has_success, envs.settings.run.team.opponent)
    seconds_in = trainer.seconds_in or result_file.read(folder.path).get("seconds_in", {})
    spent = {"steps": trainer.step, "seconds": round(trainer.seconds, 3), "seconds_in": seconds_in}
    held_out = HeldOut.of(envs, policy)
    findings = evaluation.summary() | (held_out.summary() if held_out else {})
    result_file.write(folder.path, {"success_rate": None} | findings | spent | {"workers": workers})
    return TrainResult(folder.named, policy, trainer.step, evaluation, held_out=held_out)


def _run_if_replica(given: Values, env: EnvLike | None, folder: Path | None) -> TrainResult | None:
    """Trains as a replica if `torchrun` has started this process with a rank above 0, or returns None."""
    if (job := Torchrun.current()) is None:
        return None
    run = RunSettings.read({name: given[name] for name in given.keys() & {"learners", "learner_timeout"}})
    if "learners" not in given:
        log.warning(
            "Each process of torchrun's has a run of its own. For one run, give --learners %d.",
            job.world_size,
        )
    if run.learners == 1 or job.rank == 0:
        return None
    policy, steps = run_replica(job.rank_info(run.learners, run.learner_timeout), env)
    return TrainResult(folder or Path(), policy, steps, Evaluation([], None, {}, {}), learner=job.rank)


def _with_names(flags: Values, algorithm: object, env: object) -> dict[str, object]:
    """Returns all that the caller gives in place of a config's entries, which then need no consent."""
    named = {"algorithm": algorithm, "env": env}
    return {**flags, **{name: value for name, value in named.items() if value is not None}}


def _load_callbacks(settings: Settings, given: Callback | Sequence[Callback] | None) -> list[Callback]:
    callbacks = [call.loaded("callbacks").bound("callbacks") for call in settings.run.report.callbacks]
    if isinstance(given, Sequence) and not isinstance(given, str):
        callbacks += given
    elif given is not None:
        callbacks.append(given)
    for callback in callbacks:
        if not callable(callback):
            raise UsageError(f"callback must be a function that takes a LiveRun, not {callback!r:.60}.")
    return callbacks
