"""What goes into a run's checkpoints, and how it is put back."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.collect import Collector, streams
from paceline.errors import UsageError
from paceline.replay.increments import Increments
from paceline.settings import BufferSettings
from paceline.store import checkpoints, policy_file, state_file
from paceline.training.algorithm import parts_of
from paceline.training.job import Job
from paceline.training.protocols import Learner, Loop

log = logging.getLogger("paceline")


class Saver:
    """Saves the policy, the declared parts, the envs' positions, replay and the random streams."""

    def __init__(self, run: Path, job: Job, learner: Learner, loop: Loop) -> None:
        self._run, self._job, self._policy, self._collector = run, job, learner.policy, loop.collector
        self._parts = parts_of(job, learner, loop)
        self._filling = job.settings.find(BufferSettings)
        collects = loop.collector is not None
        self._replay = None if loop.buffer is None else Increments(loop.buffer, rows=collects)
        self._latest: Path | None = None
        if loop.collector is not None:
            loop.collector.keep_journal()

    def read(self) -> dict[str, Any]:
        """The newest intact checkpoint's state. Empty if the run stopped before its first whole one."""
        whole = [path for path in checkpoints.saved(self._run) if checkpoints.was_whole(path)]
        self._latest = checkpoints.newest_intact(whole, whole=True)
        if whole and not self._latest:
            raise UsageError(
                f"Every checkpoint of {self._run} is damaged, so it cannot be resumed. Nothing was changed."
            )
        return state_file.read(self._latest / checkpoints.STATE) if self._latest else {}

    def restore(self, state: Mapping[str, Any], envs: bool) -> None:
        """Of what `read` gave, all but the random streams. This writes nothing."""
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

        if self._replay and self._latest and (self._latest / checkpoints.REPLAY).exists():
            self._replay.load(self._latest / checkpoints.REPLAY)
        if envs and self._collector and (reason := self._collector.go_on_from(state["collector"])):
            log.warning("Resuming with fresh episodes, so not exactly as an unbroken run: %s.", reason)

    def write(self, step: int, score: float | None, progress: Mapping[str, Any] | None) -> None:
        """`progress` is the trainer's own state. Without it, the checkpoint has only the policy."""
        job = self._job
        with checkpoints.writing(self._run, step, score, self._latest) as folder:
            policy = policy_file.to_bytes(self._policy, job.observation_space, job.action_space)
            checkpoints.write_synced(folder / checkpoints.POLICY, policy)
            if progress is None:
                return
            with self._paused():
                self._write_state(folder, progress)
        self._latest = checkpoints.folder_of(self._run, step)
        checkpoints.prune(self._run, job.settings.run.report.keep_checkpoints)
        job.save_films(self._run)

    def _write_state(self, folder: Path, progress: Mapping[str, Any]) -> None:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        state = {
            **progress,
            "agent": {**progress["agent"], "parts": parts},
            "collector": self._collector and self._collector.position(),
            "streams": streams.random_streams(),
        }
        checkpoints.write_synced(folder / checkpoints.STATE, state_file.to_bytes(state))
        if self._replay and (self._filling is None or self._filling.save_replay):
            self._replay.save(folder / checkpoints.REPLAY, self._latest and self._latest / checkpoints.REPLAY)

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
