"""Implements the worker of a sweep, which checks a run's settings or trains the run."""

import contextlib
import dataclasses
import gc
import logging
import os
import pickle
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from paceline.envs.calls import Call
from paceline.envs.sources import EnvLike
from paceline.errors import PacelineError
from paceline.launch import budget
from paceline.launch.algorithm_ref import AlgorithmRef
from paceline.launch.build import dry_run
from paceline.launch.request import Request
from paceline.launch.run import Caller, resume_run, start_run
from paceline.settings import Settings
from paceline.store.run_folder import CONFIG
from paceline.training.algorithm import Algorithm

_NAMES_CODE = re.compile(r":[^\W\d]")  # file.py:name or module:name, but neither cuda:1 nor host:port


@dataclasses.dataclass(frozen=True)
class Needs:
    """Holds the resources that a run takes, and the number of steps that its progress counts to."""

    cores: int = 1
    gpu: bool = False
    own_process: bool = False
    """Is true for simulators that can be built only once in a process, or never free their memory."""
    steps: int = 1
    learners: int = 1
    memory: int = 0
    """Estimates the bytes that the run comes to take."""

    @property
    def gpus(self) -> int:
        """Counts the GPUs that the run needs, which is one for each learner."""
        return self.learners * self.gpu


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """Describes one run of a sweep. `name` is the run's folder, relative to the sweep's folder."""

    name: str
    folder: Path
    algorithm: str | Algorithm
    env: EnvLike
    settings: dict[str, Any]
    home: Path
    needs: Needs = Needs()
    callbacks: tuple[Callable[..., object], ...] = ()
    defaults_of: str | None = None

    @property
    def log(self) -> Path:
        """Is the file that gets whatever the run prints."""
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def has_outside_code(self) -> bool:
        """Is true if the run uses any code other than Paceline's and that of envs with plain ids."""
        values = [self.algorithm, self.env, *self.settings.values()]
        entries = [x for value in values for x in (value if isinstance(value, tuple | list) else [value])]
        code = [entry.code if isinstance(entry, Call) else entry for entry in entries]
        return any(_NAMES_CODE.search(str(x)) if isinstance(x, str | Path) else _is_code(x) for x in code)


@dataclasses.dataclass
class RunOutcome:
    """Holds what a worker reports about a run or a check. `error` is None if that succeeded."""

    error: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    needs: Needs = Needs()


class SweepWorker:
    """Trains or checks one run at a time, in a worker process.

    `threads` is how many threads torch would have in a process of its own. `gpu` names the visible GPUs.
    """

    def __init__(self, threads: int, gpu: str | None = None) -> None:
        self._threads = threads
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu

    def check(self, spec: RunSpec) -> RunOutcome:
        """Does all that `train` would do before it collects, but writes nothing."""
        with _redirecting_output(Path(os.devnull)), self._recording_outcome(spec) as outcome:
            ref = AlgorithmRef.find(spec.algorithm)
            with ref.naming_errors():
                request = Request.to_train(ref, spec.env, spec.settings, None, trust=True)
                request = dataclasses.replace(request, is_in_sweep=True, defaults_of=spec.defaults_of)
                outcome.needs = _needs_of(*dry_run(request))
        return outcome

    def run(self, spec: RunSpec) -> RunOutcome:
        """Trains the run, and sends what it prints to its log file."""
        spec.folder.parent.mkdir(parents=True, exist_ok=True)
        with _redirecting_output(spec.log):
            outcome = self.train(spec)
        if not spec.log.stat().st_size:
            spec.log.unlink()
        return outcome

    def train(self, spec: RunSpec) -> RunOutcome:
        """Starts the run, or resumes it if its folder has a config."""
        # The sweep's own process has asked for consent, and a worker has no terminal.
        caller = Caller(
            spec.callbacks, quiet=True, trust=True, is_in_sweep=True, defaults_of=spec.defaults_of
        )
        caller = dataclasses.replace(caller, imported=frozenset())  # No script has run in this process.
        with self._recording_outcome(spec) as outcome:
            torch.set_num_threads(min(self._threads, spec.needs.cores))  # This is the run's budget.
            if (spec.folder / CONFIG).exists():
                algorithm = None if isinstance(spec.algorithm, str) else spec.algorithm
                code = {name: value for name, value in spec.settings.items() if _is_code(value)}
                resume_run(spec.folder, algorithm, spec.env if _is_code(spec.env) else None, code, caller)
            else:
                start_run(spec.algorithm, spec.env, spec.settings, caller, spec.folder)
        gc.collect()
        return outcome

    def call_in_fork(self, method: str, pickled_spec: bytes) -> RunOutcome:
        """Calls `method` in a fork of this process, so that this process never imports the run's code."""
        with tempfile.TemporaryFile() as reply:
            if not (child := os.fork()):
                try:
                    outcome = getattr(self, method)(pickle.loads(pickled_spec))
                except Exception as error:  # the child must never return to the worker's loop
                    outcome = RunOutcome(f"{type(error).__name__}: {error}")
                pickle.dump(outcome, reply)
                reply.flush()
                sys.exit(0)
            before = signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM))
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            signal.signal(signal.SIGTERM, before)
            reply.seek(0)
            if content := reply.read():
                return pickle.loads(content)
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = ", which the system also sends when memory runs out" if code == -signal.SIGKILL else ""
        return RunOutcome(f"Its process {ending}{hint}.")

    def close(self) -> None:
        pass

    @contextlib.contextmanager
    def _recording_outcome(self, spec: RunSpec) -> Iterator[RunOutcome]:
        """Sets the process up for a run, and records the run's warnings and any error in the outcome."""
        outcome, log = RunOutcome(), logging.getLogger("paceline")
        handler = _WarningCollector(outcome.warnings)
        log.addHandler(handler)
        torch.set_num_threads(self._threads)
        try:
            with contextlib.chdir(spec.home):
                yield outcome
        except Exception as error:
            is_ours = isinstance(error, PacelineError)
            outcome.error = str(error) if is_ours else f"{type(error).__name__}: {error}"
            print(outcome.error if is_ours else traceback.format_exc(), file=sys.stderr)
        finally:
            log.removeHandler(handler)


def _needs_of(settings: Settings, own_process: bool, memory: int) -> Needs:
    run, cores = settings.run, budget.cores_taken_by(settings)
    return Needs(cores, run.device.startswith("cuda"), own_process, run.steps, run.learners, memory)


def _is_code(value: object) -> bool:
    """Returns whether the value is a code object, which a run's config may have no name for."""
    if isinstance(value, tuple | list):
        return any(isinstance(entry, Call) and not isinstance(entry.code, str) for entry in value)
    return callable(value) or hasattr(value, "learner")


class _WarningCollector(logging.Handler):
    """Collects the text of logged warnings, and prints them too."""

    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())
        print(self._messages[-1], file=sys.stderr)


@contextlib.contextmanager
def _redirecting_output(path: Path) -> Iterator[None]:
    """Redirects the file descriptors, so that a simulator's output and a crash's also go to the file."""
    with path.open("a") as file:
        before = [os.dup(descriptor) for descriptor in (1, 2)]
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, saved, stream in zip((1, 2), before, (sys.stdout, sys.stderr), strict=True):
            stream.flush()
            os.dup2(saved, descriptor)
            os.close(saved)
