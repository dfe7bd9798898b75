"""Defines the trainer, which takes a loop's rounds, and between them logs, evaluates, saves and stops."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from paceline.collect.episodes import NO_EPISODES
from paceline.envs.compiled.transform import may_compile
from paceline.errors import ContractError, EnvDataError, TrainingError, UsageError
from paceline.jit.clock import compile_clock
from paceline.nn import Normalizer
from paceline.runtime import rng
from paceline.runtime.stretch import Stretch, is_built_in
from paceline.specs.plain_values import json_text
from paceline.store import checkpoints, policy_file, result_file
from paceline.store.checkpoint_state import Checkpoint, TrainerState
from paceline.store.metrics_file import METRICS
from paceline.store.run_folder import RunFolder
from paceline.training.callback import Callback, LiveRun
from paceline.training.changes import changes_on_resuming, scores_differ
from paceline.training.evaluations import Evaluations
from paceline.training.job import Job
from paceline.training.loops.replay import OfflineLoop, ReplayLoop
from paceline.training.monitor import EndlessEpisodes, RoundMonitor
from paceline.training.protocols import Loop, Round, Trainable
from paceline.training.ranking import Ranking
from paceline.training.replicas.leader import Leader
from paceline.training.replicas.replica import Replica
from paceline.training.reporting.dashboards import open_dashboards
from paceline.training.reporting.metrics_log import MetricsLog, to_numbers
from paceline.training.reporting.profiling import Profiler
from paceline.training.reporting.progress import Progress, opening_lines
from paceline.training.reporting.time_spent import COMPILE_HINT, TimeSpent, closing_line, is_held_up_by_env
from paceline.training.saver import Saver
from paceline.training.signals import StopRequests

log = logging.getLogger("paceline")

_SECONDS_BETWEEN_LOOKS = 0.2  # at the progress bar, which is drawn four times a second


class Trainer:
    """Trains a run to its end. If `folder` holds the run already, it starts from the newest checkpoint.

    Nothing is written before `train` is called. `config` has the settings that `config.yaml` is to hold.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: Mapping[str, object],
        job: Job,
        learner: Trainable,
        loop: Loop,
        evaluations: Evaluations | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._folder, self._config = folder, config
        self._evaluations, self._callbacks = evaluations, callbacks
        self._job, self._learner, self._loop = job, learner, loop
        self._run, self._report = job.settings.run, job.settings.run.report
        # Without best_by or evaluations, a checkpoint is scored by the return of the latest episodes.
        best_by = self._report.best_by or (evaluations and "eval_return")
        self._ranking = Ranking.parse(best_by) if best_by else None
        self._stretch = Stretch()
        if isinstance(loop, ReplayLoop | OfflineLoop) and is_built_in(loop) and is_built_in(learner):
            self._stretch = loop.stretch
        self._monitor, self._leader = RoundMonitor(loop, self._stretch), Leader(job.ranks)
        self._saver = Saver(folder.path, job, learner, loop, self._leader, callbacks)
        policy = policy_file.deterministic(learner.policy, job.observation_space, job.action_space)
        self.live = LiveRun(folder.path, policy, loop.collector, self._leader, job.env_statistics)

        self.step = self.updates = self._samples = 0
        self._score: float | None = None
        self._metrics: dict[str, Tensor | float] = {}
        self.seconds_in: dict[str, float] = {}
        """Says where the time went, once `train` has taken rounds."""
        self._notes: list[str] = []
        self._scores_differ = False
        self._reports_own_rewards = bool(job.envs and job.envs.reports_own_rewards)
        self._names_logged: set[str] = set()
        self._resumed = self._saver.load_latest(config) if folder.exists else None
        if self._resumed:
            self._restore(self._resumed)
        else:
            self._saver.share_start()
        self._has_replicas = job.ranks.is_distributed
        self._next_event, self._next_look = 0, -math.inf
        self._endless = EndlessEpisodes(self._run, self.step)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._stop = StopRequests(self._report.stop_timeout, lambda: self.step > self._saved_step)

    @property
    def seconds(self) -> float:
        return self._log.seconds

    @property
    def has_success(self) -> bool:
        return self._log.has_success

    def train(self, quiet: bool, start: str | None = None) -> None:
        """Takes rounds until the run ends or is stopped. `start` says what a new run was started from."""
        self._notes += [start] if start else []
        try:
            with self._reporting(quiet, start), self._stop:
                spent = TimeSpent(self._job.phases, self._loop.collector)
                if not self.step:
                    self.save(whole=False)  # so that there is always a good policy
                if self.step < self._run.steps:
                    result_file.remove(self._folder.path)
                    with self._stretch.turned_on(), self._spreading():
                        self._take_rounds()
                    self.seconds_in = spent.seconds()
                self._leader.end()
            if self.seconds_in:
                self._progress.say_once(closing_line(self.seconds_in, self._run.device))
                if is_held_up_by_env(self.seconds_in) and self._job.envs and may_compile(self._job.envs.env):
                    self._progress.say_once(COMPILE_HINT)
            self._warn_of_unlogged()
        except BaseException as error:
            if not (self.step or self.updates):
                self._folder.discard()
            elif self._stop.received and self.step == self._saved_step:
                step = f"{self.step:,}"
                log.warning("Stopped at step %s. To go on: paceline resume %s", step, self._folder.named)
            elif not isinstance(error, TrainingError):
                # In mid-round, only the policy is sure to be consistent. Saving raises if it has diverged,
                # but that must not hide the cause, if the cause is a simulator's NaN that was found late.
                is_found_late = isinstance(error, EnvDataError) and self._monitor.is_deferred
                with contextlib.suppress(TrainingError) if is_found_late else contextlib.nullcontext():
                    self.save(whole=False)
            raise

    def save_start(self, notes: Sequence[str]) -> None:
        """Writes a new run as it is before its first step, with a checkpoint that it can be resumed from."""
        self._notes += notes
        with self._reporting(quiet=True, start=None):
            self.save()

    def advance(self, done: Round) -> None:
        """Counts a round, and then evaluates, logs, saves or stops if that is due."""
        before = self.step
        self.step += done.steps
        self.updates += done.updates
        self._samples += done.samples * self._job.ranks.count
        self._metrics |= done.metrics
        has_diverged = self._monitor.record(done)
        is_quiet = self.step < self._next_event and time.monotonic() < self._next_look
        if is_quiet and not (has_diverged or self._stop.received or self.live.stopping):
            if done.episodes is not NO_EPISODES and done.episodes:
                self._log.add(done.episodes)
        else:
            self._handle_events(done, before)
            self._plan_next_event()

    def _plan_next_event(self) -> None:
        """Sets the step and the time before which a round needs only to be counted."""
        report, total = self._report, self._run.steps
        intervals = filter(None, (report.log_every, report.eval_every, report.checkpoint_every))
        next_tenth = -(-(10 * self.step // total + 1) * total // 10)  # The progress has a line for each.
        self._next_event = min(next_tenth, *(self.step + x - self.step % x for x in intervals), total)
        if not (self._profiler or (self._evaluations and self._evaluations.is_delayed)):
            save_at = self._saved_at + 60 * report.checkpoint_minutes
            self._next_look = min(time.monotonic() + _SECONDS_BETWEEN_LOOKS, save_at)

    def _handle_events(self, done: Round, before: int) -> None:
        """Does all that has fallen due since the step `before`."""
        report = self._report
        last = before < self._run.steps <= self.step

        def passed(interval: int | None) -> bool:
            return interval is not None and self.step // interval > before // interval

        overdue = time.monotonic() - self._saved_at > 60 * report.checkpoint_minutes
        must_save = passed(report.checkpoint_every) or last or overdue or self._stop.received
        must_log = passed(report.log_every) or last
        if must_save or passed(report.eval_every) or self._profiler or (must_log and self._callbacks):
            self._stretch.end()
        self._job.phases.settle()
        if must_save or must_log or passed(report.eval_every):
            done.episodes = self._monitor.take_episodes() or done.episodes
            self._require_finite_loss()
        elif not self._monitor.is_deferred:
            self._require_finite_loss()
        if done.episodes:
            self._log.add(done.episodes)
        evaluated = self._evaluate(passed(report.eval_every), last)
        if evaluated:  # It may be one that began in an earlier round.
            self._stretch.end()
        if evaluated or must_log:
            self._write_line(evaluated)

        if must_save or self._stop.received or self.live.stopping:
            with self._job.phase("checkpoint"):
                self._stop.cancel_timeout()
                self.save()
        if self._stop.received:
            self._leader.end()
            self._stop.raise_received()

        if self._profiler and self.updates:
            self._profiler.step()
        shown = self._log.recent_return
        self._progress.show(self.step, self._score if shown is None else shown, self._log.success_rate)

    def save(self, whole: bool = True) -> None:
        """Writes a checkpoint of everything, or of the policy alone. Raises if the weights are not finite."""
        self._require_finite_policy()
        folder = checkpoints.folder_of(self._folder.path, self.step)
        if folder.exists() and (self.step == self._saved_step or not whole):
            return
        score = self._score if whole and not self._ranking else None
        with self._explaining_write_errors():
            if whole:
                self._record_backend()
            self._saver.write(self.step, score, self._state() if whole else None)
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Goes on from a checkpoint, having checked the settings that have changed since it was written."""
        state = checkpoint["trainer"]
        self.step, self.updates, self._samples = state["step"], state["updates"], state["samples"]
        self._score, self._metrics, self._notes = state["score"], dict(state["metrics"]), state["notes"]
        if min(self.step, state["total_steps"]) > self._run.steps:
            raise UsageError(
                f"The run is at step {self.step:,} already. steps is the total, so it must be above that."
            )
        changes = changes_on_resuming(json.loads(state["settings"]), self._settings(), self._job.settings)
        has_new_rates = any(name.endswith(("lr", "lr_schedule")) for name in changes)
        is_unfinished = self.step < self._run.steps
        keeps_rates = state["rates_match_settings"] and not has_new_rates
        self._saver.restore(checkpoint, envs=is_unfinished, rates=keeps_rates)
        self._notes += [f"Up to step {self.step:,}, {name} was {old}." for name, (old, _) in changes.items()]
        is_rescaled = state["own_rewards"] != self._reports_own_rewards
        if (is_rescaled or scores_differ(changes)) and is_unfinished:
            log.warning("Scores from here on measure something else, so the best checkpoint is chosen anew.")
            self._scores_differ, self._score = True, None
            state["log"]["recent"] = []
        self.live.restore_attributes(state["env_attributes"])

    def _take_rounds(self) -> None:
        if self._resumed:
            rng.set_state(self._resumed["ranks"][0]["rng"])
        self._resumed = None  # or a second copy of all weights would stay in memory
        self._start_round()
        first_step, first_update = self.step, self.updates
        for done in self._loop.rounds(self.step, self.updates):
            # The first round waits for workers to start, and warm-up steps are faster than the rest.
            is_start = self.step == first_step or (done.updates and self.updates == first_update)
            self.advance(done)
            if is_start:
                self._progress.measure_from(self.step)
            if self.live.stopping:
                break
            self._start_round()

    def _spreading(self) -> contextlib.AbstractContextManager[None]:
        spreader = self._job.spreader
        return spreader.training(self._progress.say_once) if spreader else contextlib.nullcontext()

    def _start_round(self) -> None:
        """Releases the replicas, and sets the learner's schedules for the coming round."""
        if self._has_replicas and (signal := self._leader.start_round()):
            self._stop.received = self._stop.received or signal
        values = self._learner.schedule(max(1 - self.step / self._run.steps, 0.0))
        if not isinstance(values, dict):
            raise ContractError(f"The learner's schedule must return a dict to log, not {values!r:.60}.")
        self._metrics |= values

    @contextlib.contextmanager
    def _reporting(self, quiet: bool, start: str | None) -> Iterator[None]:
        """Takes the folder back to this step, and opens the log, dashboards, profiler and progress bar."""
        run, path, job = self._run, self._folder.path, self._job
        with contextlib.ExitStack() as stack:
            with self._explaining_write_errors():
                config = self._write_config()
                for checkpoint in checkpoints.list_folders(path):
                    if int(checkpoint.name) > self.step:
                        checkpoints.remove(checkpoint)
                    elif self._scores_differ:
                        checkpoints.set_score(checkpoint, None)
                log_state = self._resumed["trainer"]["log"] if self._resumed else None
                self._log = MetricsLog(path / METRICS, self.step, log_state)
                stack.callback(self._log.close)
                self._dashboards = open_dashboards(path, config, self.step, stack)
            self._profiler = None
            if run.profiling.profile:
                self._profiler = Profiler(run.profiling, path / "profile", job.phases, self._loop.collector)
                stack.push(self._profiler.close)
            notes = opening_lines(job, start)
            self._progress = Progress(self._folder.title, run.steps, quiet, self.step, notes)
            stack.callback(self._progress.close)
            stack.enter_context(compile_clock.announcing_to(self._progress.say_once))
            yield

    def _state(self) -> TrainerState:
        return TrainerState(
            step=self.step,
            updates=self.updates,
            samples=self._samples,
            total_steps=self._run.steps,
            score=self._score,
            metrics={name: x for name, x in to_numbers(self._metrics).items() if x is not None},
            log=self._log.state(),
            settings=json_text(self._settings()),
            rates_match_settings=True,
            notes=self._notes,
            own_rewards=self._reports_own_rewards,
            env_attributes=self.live.env_attributes,
        )

    def _settings(self) -> dict[str, object]:
        return {**self._config, "env": self._folder.env_name}

    def _record_backend(self) -> None:
        """Writes the backend that the updates have fallen back to, since a resumed run must use it too."""
        backend = self._job.backends[0]
        if backend != self._config["compile_backend"]:
            self._config = {**self._config, "compile": backend is not None, "compile_backend": backend}
            self._write_config()

    def _write_config(self) -> dict[str, object]:
        return self._folder.write_config(self._config, [*self._notes, *self._job.config_notes])

    def _evaluate(self, due: bool, last: bool) -> dict[str, float]:
        """Starts an evaluation if one is `due`, and returns the metrics of any that has finished."""
        if not self._evaluations:
            self._score = self._log.recent_return
            return {}
        with self._job.phase("evaluate"):
            if due:
                self._require_finite_policy()
                self._evaluations.request(self.step)
            watch = self._progress.for_evaluation(self._report.eval_episodes) if due else None
            try:
                evaluated = self._evaluations.take(last, watch)
            except Exception:  # this is between rounds, so everything can be kept
                self.save()
                raise
        if not evaluated:
            return {}
        self._score = float(evaluated.episodes.returns.mean())
        means = {"return": self._score} | self._log.mean_outcomes(evaluated.episodes)
        metrics = {f"eval_{name}": value for name, value in means.items()}
        self._keep_if_best(to_numbers(metrics), evaluated.step, evaluated.policy_file)
        return metrics | ({"eval_step": evaluated.step} if self._evaluations.is_delayed else {})

    def _write_line(self, evaluated: dict[str, float]) -> None:
        """Writes a line of metrics, and calls the callbacks."""
        for episodes in filter(None, self._leader.ask(Replica.take_episodes)):
            self._log.add(episodes, sources=self._job.ranks.count)
            if not self._evaluations:
                self._score = self._log.recent_return
        metrics = self._metrics | self._monitor.take_logged() | evaluated
        if collector := self._loop.collector:
            metrics |= {"policy_lag": collector.lag, "restarts": collector.restarts}
            if self._log.recent_return is None:
                self._endless.warn_if_due(self.step)
        counts = {"steps": self.step, "updates": self.updates, "samples": self._samples}
        with self._explaining_write_errors():
            self.live.metrics = self._log.write(counts, self._job.phases.seconds(), metrics)
        line, self.live.logged = dict(self.live.metrics), {}
        try:
            for callback in self._callbacks:
                callback(self.live)
        except Exception:  # Optuna prunes by raising. This is between rounds, so everything can be kept
            self._finish_line(line, evaluated)
            self.save()
            raise
        self._finish_line(line, evaluated)

    def _finish_line(self, line: dict[str, float | None], evaluated: dict[str, float]) -> None:
        """Adds what the callbacks have logged to the line, and passes it to the dashboards and ranking."""
        line |= self.live.logged
        self._names_logged.update(line)
        with self._explaining_write_errors():
            if self.live.logged:
                self._log.add_to_line(self.live.logged)
            for dashboard in self._dashboards:
                dashboard({name: value for name, value in line.items() if value is not None})
        self._keep_if_best({name: x for name, x in line.items() if name not in evaluated}, self.step)

    def _warn_of_unlogged(self) -> None:
        """Warns of names that were never logged, which cannot be known before the run has ended."""
        if self._report.best_by and not checkpoints.best(self._folder.path):
            log.warning("best_by names %r, which was never logged.", self._report.best_by)
        for key in self._report.info_keys:
            if "episode_return" in self._names_logged and f"info/{key}" not in self._names_logged:
                log.warning("info_keys names %r, which no episode ended with.", key)

    def _keep_if_best(
        self, metrics: Mapping[str, float | None], step: int, policy: bytes | None = None
    ) -> None:
        if self._ranking and (score := self._ranking.score(metrics)) is not None:
            self._require_finite_policy()
            with self._explaining_write_errors():
                self._saver.keep_if_best(step, score, policy)

    def _require_finite_loss(self) -> None:
        if (loss := self._monitor.loss_if_not_finite()) is not None:
            terms = [name for name, x in to_numbers(self._metrics).items() if x is None and name != "loss"]
            hint = f" (see {', '.join(terms)})" if terms else ""
            raise self._divergence_error(f"The loss is {loss}{hint}")

    def _require_finite_policy(self) -> None:
        policy = self._learner.policy
        statistics = [module.var for module in policy.modules() if isinstance(module, Normalizer)]
        if not all(tensor.isfinite().all() for tensor in (*policy.parameters(), *statistics)):
            raise self._divergence_error("The policy's weights are not finite")

    def _divergence_error(self, what: str) -> TrainingError:
        return TrainingError(
            f"{what} at step {self.step:,}, update {self.updates:,}. The last good checkpoint, of step "
            f"{self._saved_step:,}, is kept in {self._folder.path}. "
            "Try a lower learning rate, with `paceline resume --lr`."
        )

    @contextlib.contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        """Turns a failure to write into an error that says how to go on."""
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write to {self._folder.path}: {error.strerror or error}. Its checkpoints are "
                "intact; once that is fixed, `paceline resume` goes on from the last."
            ) from None
