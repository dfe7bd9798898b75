"""The calls into CUDA's graphs. Tests without a GPU put a stand-in in their place."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

log = logging.getLogger("paceline")

T = TypeVar("T")


@dataclasses.dataclass
class Capturing:
    """Whether `what` is captured. Those that share one give up together, with one warning."""

    what: str
    is_on: bool = True

    def give_up(self, cause: object) -> None:
        if self.is_on:
            first_line = str(cause).strip().partition("\n")[0]
            log.warning("%s cannot be one CUDA graph, and will be slower: %s", self.what, first_line)
        self.is_on = False


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


@contextlib.contextmanager
def rehearsing(device: torch.device, refuse_waits: bool) -> Iterator[None]:
    """Libraries allocate and tune at their first calls, which a capture cannot hold.

    A wait is better found here too: a capture that fails on one can leave CUDA's random stream unusable.
    """
    with torch.cuda.device(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        side, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        side.wait_stream(torch.cuda.current_stream())
        try:
            torch.cuda.set_sync_debug_mode("error" if refuse_waits else mode)
            with torch.cuda.stream(side):
                yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()


def record(
    function: Callable[[], T], device: torch.device, generators: Sequence[torch.Generator] = ()
) -> tuple[Callable[[], None], T]:
    """A function that replays the kernels of `function`, and its result, which each replay overwrites.

    Recording runs its Python, but none of its kernels. `generators` are any besides the device's own.
    """
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    # The outer context puts the stream back if the capture fails. And a buffer may be prefetching meanwhile.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, capture_error_mode="thread_local"),
    ):
        result = function()
    return graph.replay, result
