"""Sends messages between two processes, over a Unix socket."""

import os
import pickle
import select
import socket
import struct
import time
from typing import Any

import cloudpickle
import numpy as np

from paceline.workers.shared import descriptors_in_message

# Going to sleep and being woken costs tens of microseconds, as much as a whole step of a light env.
_SPIN_SECONDS = 200e-6

_HEADER = struct.Struct("QII")  # It counts the pickle's bytes, the descriptors and the large buffers.
_NOTHING = _HEADER.pack(0, 0, 0)
_LARGE_BYTES = 2**16

Packed = tuple[bytes, list[int], list[memoryview]]  # These are a pickle, descriptors and large buffers.


def pack(message: object) -> Packed:
    """Pickles `message`, with lambdas and a script's own classes by value.

    Large arrays are not copied into the pickle, so send the result before they change.
    """
    descriptors: list[int] = []
    large: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LARGE_BYTES:
            large.append(raw)
        return raw.nbytes < _LARGE_BYTES

    token = descriptors_in_message.set(descriptors)
    try:
        return cloudpickle.dumps(message, 5, is_in_band), descriptors, large
    finally:
        descriptors_in_message.reset(token)


class Channel:
    """Wraps one end of a connection. `None` travels as a bare header, which is all that a step needs."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, packed: Packed | None) -> None:
        if packed is None:
            self.connection.sendall(_NOTHING)
            return
        payload, descriptors, large = packed
        header = _HEADER.pack(len(payload), len(descriptors), len(large))
        if descriptors:
            self.connection.sendall(header)
            socket.send_fds(self.connection, [b"\0"], descriptors)
            self.connection.sendall(payload)
        else:
            self.connection.sendall(header + payload)
        for buffer in large:
            self.connection.sendall(buffer.nbytes.to_bytes(8))
            self.connection.sendall(buffer)

    def receive(self) -> Any:
        """Waits for the next message, and raises EOFError if the other end is gone."""
        header = self._read(_HEADER.size)
        if header == _NOTHING:
            return None
        size, count, large = _HEADER.unpack(header)
        descriptors = socket.recv_fds(self.connection, 1, count)[1] if count else []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        token = descriptors_in_message.set(descriptors)
        try:
            payload = self._read(size)
            return pickle.loads(payload, buffers=[self._read_large() for _ in range(large)])
        finally:
            descriptors_in_message.reset(token)

    def _read_large(self) -> np.ndarray:
        buffer, filled = np.empty(int.from_bytes(self._read(8)), np.uint8), 0
        while filled < len(buffer):
            try:
                size = self.connection.recv_into(buffer[filled:].data, 0, socket.MSG_WAITALL)
            except ConnectionError:
                size = 0
            if not size:
                raise EOFError
            filled += size
        return buffer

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


def wait(poller: "select.poll", seconds: float | None, spin: float = _SPIN_SECONDS) -> list[tuple[int, int]]:
    """Spins for `spin` seconds, then sleeps, until a descriptor of `poller` can be read or time is up."""
    deadline = time.perf_counter() + (spin if seconds is None else min(spin, seconds))
    while not (ready := poller.poll(0)):
        if time.perf_counter() >= deadline:
            return poller.poll(None if seconds is None else 1000 * seconds)
        os.sched_yield()  # With more processes than cores, those that have work go first.
    return ready
