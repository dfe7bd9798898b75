"""Putting off Ctrl-C and SIGTERM until a checkpoint can be written."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from paceline.envs.exits import Terminated

_SIGNALS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_ECHO_SECONDS = 0.2  # a wrapper such as `timeout` passes on a signal that its child has had too


class StopRequests:
    """A second signal, or `patience` seconds, stops the run at once. The user's handlers are left alone."""

    def __init__(self, patience: float, has_unsaved_work: Callable[[], bool]) -> None:
        self._has_unsaved_work = has_unsaved_work
        self.received: int | None = None
        self._received_at = -math.inf
        self._timer = threading.Timer(patience, self._insist)
        self._timer.daemon = True
        self._taken: list[signal.Signals] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._taken = [
                number for number, default in _SIGNALS.items() if signal.getsignal(number) == default
            ]
        for number in self._taken:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        for number in self._taken:
            signal.signal(number, _SIGNALS[number])

    def obey(self) -> None:
        """Raise what the signal would have."""
        raise KeyboardInterrupt if self.received == signal.SIGINT else Terminated(128 + signal.SIGTERM)

    def be_patient(self) -> None:
        """A checkpoint is being written."""
        if self.received:
            self._timer.cancel()

    def _handle(self, number: int, _: Any) -> None:
        if time.monotonic() - self._received_at < _ECHO_SECONDS:
            return
        again, self.received, self._received_at = self.received is not None, number, time.monotonic()
        if again or not self._has_unsaved_work():
            self.obey()
        os.write(2, b"\nFinishing this round and saving. Signal again to stop at once.\n")
        self._timer.start()

    def _insist(self) -> None:
        self._received_at = -math.inf  # this one is no echo
        if hasattr(signal, "pthread_kill"):  # this way, it also ends a system call
            signal.pthread_kill(threading.main_thread().ident or 0, self.received or signal.SIGINT)
        else:
            signal.raise_signal(self.received or signal.SIGINT)
