"""Traced steps, captured so that the GPU replays all of their kernels at one launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline import cuda_graphs
from paceline.cuda_graphs import Capturing

Step = Callable[..., Sequence[Tensor]]

_REHEARSALS = 3


class CapturedStep:
    """A capture is tied to addresses. The first `kept` inputs are used in place; the rest are copied in."""

    def __init__(self, step: Step, kept: int, capturing: Capturing) -> None:
        self._step, self._kept, self._capturing = step, kept, capturing
        self._addresses: list[int] = []

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        kept, batch = inputs[: self._kept], inputs[self._kept :]
        if self._capturing.is_on and (addresses := [tensor.data_ptr() for tensor in kept]) != self._addresses:
            try:
                self._batch = [tensor.clone() for tensor in batch]
                self._replay, self._outputs = capture(self._step, [*kept, *self._batch])
                self._addresses = addresses
            except RuntimeError as error:
                self._capturing.give_up(error)
        if not self._capturing.is_on:
            return self._step(*inputs)
        for target, source in zip(self._batch, batch, strict=True):
            target.copy_(source, non_blocking=True)
        self._replay()
        return [output.clone() for output in self._outputs]  # the next replay overwrites them


def capture(step: Step, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """A function that replays `step(*inputs)`, and the tensors that it writes. Nothing is trained yet."""
    device, copies = inputs[0].device, [tensor.clone() for tensor in inputs]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for rehearsal in range(1, _REHEARSALS + 1):
            with cuda_graphs.rehearsing(device, refuse_waits=rehearsal == _REHEARSALS):
                step(*copies)
    del copies
    return cuda_graphs.record(lambda: step(*inputs), device)
