"""Starts one worker process, and makes sure that it ends."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from paceline.errors import UsageError
from paceline.runtime.files import is_run_or_sweep
from paceline.workers.channel import Channel

# A worker is a fresh interpreter that never imports the parent's script. So nothing needs a main guard, and
# no CUDA or GL context, lock or thread is inherited. It is started with -P, so that it does not import from
# the working directory before it has the parent's path.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from paceline.workers.child import main; main(int(sys.argv.pop()))"
)
_THREAD_POOLS = ("OMP_NUM", "MKL_NUM", "OPENBLAS_NUM", "VECLIB_MAXIMUM", "NUMBA_NUM", "LP_NUM")
_PROCESSES_FOR_ANY_MACHINE, _PROCESSES_PER_CORE = 128, 8
# A process needs at least this much private memory for NumPy and Gymnasium, and this much more for torch.
_BYTES_OF_A_PROCESS, _BYTES_OF_TORCH = 20 * 10**6, 100 * 10**6


def require_room(count: int, setting: str, with_torch: int = 0) -> None:
    """Raises if this machine cannot run `count` processes, of which `with_torch` import torch."""
    from paceline.runtime.machine import total_memory  # It imports psutil, which would slow a worker's start.

    cores, memory = os.cpu_count() or 1, total_memory()
    if count > (most := max(_PROCESSES_FOR_ANY_MACHINE, _PROCESSES_PER_CORE * cores)):
        raise UsageError(
            f"That would start {count:,} processes, but this machine's {cores} cores can serve at most "
            f"{most:,}. Lower {setting}."
        )
    if (needed := count * _BYTES_OF_A_PROCESS + with_torch * _BYTES_OF_TORCH) > memory:
        raise UsageError(
            f"That would start {count:,} processes, which take at least {needed / 1e9:,.1f} GB, but this "
            f"machine has {memory / 1e9:,.1f} GB. Lower {setting}."
        )


class WorkerProcess:
    """Runs `child.main` in a new process group, connected to this process by `channel`."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise UsageError("Worker processes need Linux or macOS. Use workers=0, or WSL.")
        ours, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(theirs.fileno()), json.dumps(_import_path())],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), watched),
                env=_environment(),
                process_group=0,  # Only the parent gets Ctrl-C, and a simulator's children end with it.
            )
            self.pid = self._process.pid
            _kill_group_on_close(watched, self.pid)
            _use_batch_scheduling(self.pid)
        finally:
            theirs.close()
            os.close(watched)
        self.channel = Channel(ours)
        self.descriptor = ours.fileno()
        self._owner = os.getpid()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def describe_end(self) -> str:
        """Returns how the process ended, now that its connection has closed."""
        try:
            code = self._process.wait(1.0)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if code >= 0:
            return f"exited with code {code}"
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        hint = ", which the system also sends when memory runs out" if name == "SIGKILL" else ""
        return f"was killed by {name}{hint}"

    def ask_to_stop(self) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self.channel.connection.shutdown(socket.SHUT_RDWR)

    def end(self, deadline: float) -> None:
        """Lets the process exit until the monotonic `deadline`, and then kills it and its children."""
        if os.getpid() != self._owner or self._lifeline < 0:
            return
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            if self.is_alive():
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            os.close(self._lifeline)
            self._lifeline = -1
            self.channel.connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1.0)


def _import_path() -> list[str]:
    """Returns `sys.path`, fixed to the present directory. If that is a run's folder, it is left out."""
    entries = [Path(entry) for entry in sys.path]
    return [str(x.absolute()) for x in entries if x.is_absolute() or not is_run_or_sweep(x)]


def _environment() -> dict[str, str]:
    """Returns a worker's variables. A relative PYTHONPATH entry would import from the working directory."""
    variables = os.environ | {f"{pool}_THREADS": "1" for pool in _THREAD_POOLS}
    entries = variables.get("PYTHONPATH", "").split(os.pathsep)
    return variables | {"PYTHONPATH": os.pathsep.join(x for x in entries if Path(x).is_absolute())}


def _use_batch_scheduling(pid: int) -> None:
    """Stops the first worker to be woken from taking the parent's core before the others have been asked.

    Linux's batch policy leaves a process its share of the time, and only stops it from preempting others.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(pid) == os.SCHED_OTHER:
            os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def waking_promptly_if_it_sleeps(steps: int) -> Iterator[None]:
    """Takes this worker off the batch policy if the block sleeps in most of so many `steps`.

    An env that waits for something would otherwise wait again for its turn each time, on a busy machine.
    """
    import resource  # Windows lacks it.

    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    yield
    with contextlib.suppress(AttributeError, OSError):
        if resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before > steps / 2:
            os.sched_setscheduler(0, os.sched_getscheduler(os.getppid()), os.sched_param(0))


def _kill_group_on_close(watched: int, group: int) -> None:
    """Has Linux kill the process group when the pipe's other end closes, as it does if the parent dies.

    This reaches a worker that is stuck in C code, and is not tied to the thread that started it, as
    PR_SET_PDEATHSIG is. Elsewhere a worker ends when it next finds its connection closed.
    """
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(watched, fcntl.F_SETOWN, -group)
        fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
