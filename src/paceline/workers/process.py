"""One worker process: how it starts, and how it is sure to end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

from paceline.errors import UsageError
from paceline.workers.channel import Channel

# A fresh interpreter that never imports the parent's script: nothing needs a main guard, and no CUDA
# or GL context, lock or thread is inherited.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from paceline.workers.child import main; main(int(sys.argv.pop()))"
)
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "LP_NUM_THREADS",
)


class WorkerProcess:
    def __init__(self) -> None:
        if os.name != "posix":
            raise UsageError("Worker processes need Linux or macOS. Use workers=0, or WSL.")
        ours, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), json.dumps(sys.path, default=str)],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), watched),
                env=os.environ | dict.fromkeys(_THREAD_VARIABLES, "1"),
                process_group=0,  # Ctrl-C is the parent's to handle; a simulator's own children end with us
            )
            self.pid = self._process.pid
            _kill_group_on_close(watched, self.pid)
            _never_preempt(self.pid)
        finally:
            theirs.close()
            os.close(watched)
        self.channel = Channel(ours)
        self.descriptor = ours.fileno()
        self._owner = os.getpid()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def describe_end(self) -> str:
        """How the process ended, now that its connection has closed."""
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
        """Wait until `deadline` on the monotonic clock for it to exit, then kill it and its children."""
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


def _never_preempt(pid: int) -> None:
    """Otherwise the first worker to be woken may take the parent's core before the others have been asked.

    Linux's batch policy keeps a process's share of the time, and only stops it from doing that.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(pid) == os.SCHED_OTHER:
            os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))


def _kill_group_on_close(watched: int, group: int) -> None:
    """Have Linux kill the process group when the pipe's other end closes, as it does when we die.

    This reaches a worker that is stuck in C code, and is not tied to the thread that started it, as
    PR_SET_PDEATHSIG is. Elsewhere a worker ends when it next finds its connection closed.
    """
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(watched, fcntl.F_SETOWN, -group)
        fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
