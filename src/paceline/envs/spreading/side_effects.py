"""Keeps the copy of an env in a worker from doing again what the env itself has done to the world."""

import os
import sys
import types

from paceline.envs.state.introspection import is_library

_WRITES, _CONNECTS, _STARTS = "writes files", "uses the network", "starts processes"
# These are Python's audit events.
_EVENTS = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link"), _WRITES),
    **dict.fromkeys(("os.symlink", "fcntl.flock", "fcntl.lockf", "sqlite3.connect", "open"), _WRITES),
    **dict.fromkeys(("socket.bind", "socket.connect", "socket.sendto"), _CONNECTS),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.fork", "os.exec", "os.posix_spawn"), _STARTS),
}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class SideEffectGuard:
    """Until `lift`, drops all that this process prints, and refuses files, sockets and child processes.

    It guards against accidents, and sees only what goes through Python.
    """

    def __init__(self) -> None:
        self.is_on = True
        self.blocked: str | None = None
        """Says what was refused, even if the env has caught the error."""
        self._streams = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            for descriptor in self._streams:
                os.dup2(nowhere.fileno(), descriptor)
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)

    def lift(self) -> None:
        self.is_on = False
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, saved in self._streams.items():
            os.dup2(saved, descriptor)
            os.close(saved)

    def _audit(self, event: str, args: tuple) -> None:
        if not (self.is_on and event in _EVENTS):
            return
        if event == "open" and (not args[2] & _WRITING_FLAGS or args[0] == os.devnull):
            return
        if not _is_housekeeping(sys._getframe(1)):  # noqa: SLF001
            self.blocked = f"the env {_EVENTS[event]}"
            raise PermissionError(f"A copy of the env may not do this: {event}.")


def _is_housekeeping(frame: types.FrameType | None) -> bool:
    """Returns whether a library is being imported, or is keeping its cache, with no user's code within."""
    while frame and is_library(module := frame.f_globals.get("__name__", "")):
        if frame.f_code.co_name == "<module>" or module.startswith(("numba.", "ctypes.util")):
            return True
        frame = frame.f_back
    return False
