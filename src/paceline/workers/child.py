"""What a worker process runs: build an object, then answer calls to it."""

import contextlib
import dataclasses
import gc
import os
import pickle
import select
import socket
import sys
import traceback
from typing import Any

import cloudpickle

from paceline.workers.channel import Channel, pack, wait


@dataclasses.dataclass
class Failure:
    """An exception on its way to the parent. The text arrives even if the object cannot."""

    traceback: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        return cls("".join(traceback.format_exception(error)).rstrip(), pickled)

    def exception(self) -> BaseException | None:
        with contextlib.suppress(Exception):
            return pickle.loads(self.pickled)
        return None


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    server: Any = None
    gc.disable()  # until all is imported. Searching torch for garbage, then and at exit, takes a second
    while True:
        wait(poller, None)
        try:
            request = channel.receive()
        except EOFError:
            break
        except Exception as error:
            reply: Any = pack(Failure.of(error))
        else:
            try:
                if server is None:
                    server, result = request(), None
                    gc.freeze()
                    gc.enable()
                else:
                    result = server.step() if request is None else getattr(server, request[0])(*request[1])
                reply = None if result is None else pack(result)
            except Exception as error:
                reply = pack(Failure.of(error))
        try:
            channel.send(reply)
        except OSError:
            break
    if server is not None:
        server.close()
    sys.exit(0)
