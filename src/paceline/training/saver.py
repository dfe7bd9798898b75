"""What goes into a run's checkpoints, and how it is put back."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline import spaces
from paceline.collect import Collector, streams
from paceline.errors import UsageError
from paceline.replay.device import DeviceReplay
from paceline.replay.increments import Increments, SeveralIncrements
from paceline.settings import BufferSettings
from paceline.store import checkpoints, policy_file, state_file
from paceline.store.checkpoints import POLICY, REPLAY, STATE
from paceline.training.algorithm import parts_of
from paceline.training.job import Job
from paceline.training.protocols import Loop, Trained

log = logging.getLogger("paceline")


class Saver:
    """Saves the policy, the declared parts, the envs' positions, replay and the random streams."""

    def __init__(self, run: Path, job: Job, learner: Trained, loop: Loop) -> None:
        self._run, self._job, self._policy, self._collector = run, job, learner.policy, loop.collector
        self._parts = parts_of(job, learner, loop)
        self._filling = job.settings.find(BufferSettings)
        collects = loop.collector is not None
        self._replay: Increments | SeveralIncrements | DeviceReplay | None = None
        if isinstance(buffer := loop.buffer, DeviceReplay):
            self._replay = buffer
        elif isinstance(buffer, tuple):
            self._replay = SeveralIncrements(buffer)
        elif buffer is not None:
            self._replay = Increments(buffer, rows=collects)
        self._latest: Path | None = None
        self._has_replay = True
        if loop.collector is not None:
            loop.collector.keep_journal()

    def read(self) -> dict[str, Any]:
        """The newest intact checkpoint's state. Empty if the run stopped before its first whole one."""
        whole = [path for path in checkpoints.saved(self._run) if checkpoints.was_whole(path)]
        self._latest = checkpoints.newest_intact(whole, (POLICY, STATE, REPLAY))
        self._has_replay = self._latest is not None
        # Checkpoints share replay's files, so one bad bit there is in all of them.
        self._latest = self._latest or checkpoints.newest_intact(whole, (POLICY, STATE))
        if whole and not self._latest:
            raise UsageError(
                f"Every checkpoint of {self._run} is damaged, so it cannot be resumed. Nothing was changed."
            )
        return state_file.read(self._latest / STATE) if self._latest else {}

    def restore(self, state: Mapping[str, Any], envs: bool, rates: bool) -> None:
        """Of what `read` gave, all but the random streams, and perhaps the rates. This writes nothing."""
        assert self._latest
        job = self._job
        saved = policy_file.StoredPolicy.read(self._latest / POLICY)
        try:
            spaces.require_same((saved.env_space, saved.action_space), (job.env_space, job.action_space))
        except UsageError as error:
            raise UsageError(f"{error} Nothing was changed.") from None
        optimizers = [optimizer for update in job.updates for optimizer in update.optimizers]
        fresh_rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]

        # Version 0.1.0 had what is now `Kept` apart from the parts.
        stored = {name: {"value": value} for name, value in state["agent"].get("kept", {}).items()}
        stored |= state["agent"]["parts"]
        for name, part in self._parts.items():
            if name not in stored:
                raise self._misfit(name, f"it has only {', '.join(stored)}")
            try:
                part.load_state_dict(stored[name])
            except (LookupError, RuntimeError, TypeError, ValueError) as error:
                lines = str(error).splitlines() or [repr(error)]
                raise self._misfit(name, lines[min(1, len(lines) - 1)].strip()) from None

        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        for group, rate in () if rates else zip(groups, fresh_rates, strict=True):
            group["lr"] = rate

        if self._replay is not None and not self._has_replay:
            log.warning(
                "Replay is damaged in every checkpoint. The run goes on from %s, and refills it.",
                self._latest,
            )
        elif self._replay is not None and (self._latest / REPLAY).exists():
            self._replay.load(self._latest / REPLAY)
        if envs and self._collector and (reason := self._collector.go_on_from(state["collector"])):
            log.warning("Resuming with fresh episodes, so not exactly as an unbroken run: %s.", reason)

    def write(self, step: int, score: float | None, progress: Mapping[str, Any] | None) -> None:
        """`progress` is the trainer's own state. Without it, the checkpoint has only the policy."""
        job = self._job
        policy = job.policy_bytes(self._policy)
        if _holds(earlier := checkpoints.folder_of(self._run, step), policy) and score is None:
            score = checkpoints.score_of(earlier)  # these very weights have just been evaluated
        with checkpoints.writing(self._run, step, score, self._latest) as folder:
            checkpoints.write_synced(folder / POLICY, policy)
            if progress is None:
                return
            with self._paused():
                self._write_state(folder, progress)
        self._latest = checkpoints.folder_of(self._run, step)
        checkpoints.prune(self._run, job.settings.run.report.keep_checkpoints)
        job.save_films(self._run)

    def keep_if_best(self, step: int, score: float, policy: bytes | None = None) -> None:
        """`policy` is the file of the weights that earned the score; by default, of the present ones."""
        best, folder = checkpoints.best(self._run), checkpoints.folder_of(self._run, step)
        if best and (checkpoints.score_of(best) or 0.0) > score:
            return
        policy = policy or self._job.policy_bytes(self._policy)
        if _holds(folder, policy):
            checkpoints.set_score(folder, score)
        elif not folder.exists():
            with checkpoints.writing(self._run, step, score, None) as partial:
                checkpoints.write_synced(partial / POLICY, policy)
        checkpoints.prune(self._run, self._job.settings.run.report.keep_checkpoints)

    def _write_state(self, folder: Path, progress: Mapping[str, Any]) -> None:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        state = {
            **progress,
            "agent": {**progress["agent"], "parts": parts},
            "collector": self._collector and self._collector.position(),
            "streams": streams.random_streams(),
        }
        checkpoints.write_synced(folder / STATE, state_file.to_bytes(state))
        if self._replay is not None and (self._filling is None or self._filling.save_replay):
            self._replay.save(folder / REPLAY, self._latest and self._latest / REPLAY)

    def _paused(self) -> contextlib.AbstractContextManager[None]:
        """Workers that write into replay have to pause. Any others that are at work may go on."""
        if self._filling and self._filling.background and not isinstance(self._collector, Collector | None):
            return self._collector.idle()
        return contextlib.nullcontext()

    def _misfit(self, name: str, cause: str) -> UsageError:
        return UsageError(
            f"The checkpoint does not fit the part {name!r} as the algorithm, the env and config.yaml now "
            f"make it: {cause.rstrip('. ')}. Nothing was changed. Undo that, or start a new run."
        )


def _holds(checkpoint: Path, policy: bytes) -> bool:
    return (checkpoint / POLICY).exists() and (checkpoint / POLICY).read_bytes() == policy
