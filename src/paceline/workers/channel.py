"""Messages between two processes, over a Unix socket."""

import os
import pickle
import select
import socket
import struct
import time
from typing import Any

import cloudpickle

from paceline.workers.shared import descriptors_in_message

# Going to sleep and being woken costs tens of microseconds, as much as a whole step of a light env.
SPIN_SECONDS = 200e-6

_HEADER = struct.Struct("QQ")  # bytes of pickle, number of descriptors
_NOTHING = _HEADER.pack(0, 0)

Packed = tuple[bytes, list[int]]


def pack(message: Any) -> Packed:
    """Pickle `message`, with lambdas and a script's own classes by value."""
    descriptors: list[int] = []
    token = descriptors_in_message.set(descriptors)
    try:
        return cloudpickle.dumps(message), descriptors
    finally:
        descriptors_in_message.reset(token)


class Channel:
    """One end of a connection. `None` travels as a bare header, which is all that a plain step needs."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, packed: Packed | None) -> None:
        if packed is None:
            self.connection.sendall(_NOTHING)
            return
        payload, descriptors = packed
        header = _HEADER.pack(len(payload), len(descriptors))
        if descriptors:
            self.connection.sendall(header)
            socket.send_fds(self.connection, [b"\0"], descriptors)
            self.connection.sendall(payload)
        else:
            self.connection.sendall(header + payload)

    def receive(self) -> Any:
        """Wait for the next message. Raise EOFError if the other end is gone."""
        header = self._read(_HEADER.size)
        if header == _NOTHING:
            return None
        size, count = _HEADER.unpack(header)
        descriptors = socket.recv_fds(self.connection, 1, count)[1] if count else []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        token = descriptors_in_message.set(descriptors)
        try:
            return pickle.loads(self._read(size))
        finally:
            descriptors_in_message.reset(token)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self.connection.recv(size - len(data), socket.MSG_WAITALL)
            except ConnectionError:
                part = b""
            if not part:
                raise EOFError
            data += part
        return data


def wait(poller: "select.poll", seconds: float | None) -> list[tuple[int, int]]:
    """Spin briefly, then sleep, until something that `poller` watches can be read or time is up."""
    deadline = time.perf_counter() + SPIN_SECONDS
    while not (ready := poller.poll(0)):
        if time.perf_counter() > deadline:
            return poller.poll(None if seconds is None else 1000 * seconds)
        os.sched_yield()  # with more processes than cores, those that have work go first
    return ready
