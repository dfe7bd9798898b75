"""A traced update, captured so that the GPU replays all of its kernels at one launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[..., Sequence[Tensor]]

_WARM_UP_CALLS = 3


class CapturedStep:
    """A capture is tied to addresses. The first `kept` inputs are used in place; the rest are copied in."""

    def __init__(self, step: Step, kept: int) -> None:
        self._step, self._kept = step, kept
        self._addresses: list[int] = []

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        kept, batch = inputs[: self._kept], inputs[self._kept :]
        if (addresses := [tensor.data_ptr() for tensor in kept]) != self._addresses:
            self._batch = [tensor.clone() for tensor in batch]
            self._replay, self._outputs = capture(self._step, [*kept, *self._batch])
            self._addresses = addresses
        for target, source in zip(self._batch, batch, strict=True):
            target.copy_(source, non_blocking=True)
        self._replay()
        return [output.clone() for output in self._outputs]  # the next replay overwrites them


def capture(step: Step, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """A function that replays `step(*inputs)`, and the tensors that it writes. Nothing is trained yet."""
    device = inputs[0].device
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        # Libraries allocate and tune at their first calls, which a capture cannot hold.
        with torch.cuda.stream(side), torch.random.fork_rng([device]):
            copies = [tensor.clone() for tensor in inputs]
            for _ in range(_WARM_UP_CALLS):
                step(*copies)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a buffer may be prefetching
            outputs = step(*inputs)
    return graph.replay, outputs
