"""This process among the learners of a run, and what they work out together."""

import pickle
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from paceline.distributed.link import Link


class Ranks:
    """Every learner has to make the same calls in the same order. For a learner that is alone, they are free.

    A copy is alone, so a module that holds this can be sent to a worker.
    """

    def __init__(self, link: "Link | None" = None) -> None:
        self._link = link
        self.rank, self.count = (link.rank, link.count) if link else (0, 1)

    @property
    def are_several(self) -> bool:
        return self._link is not None

    def leave(self) -> None:
        """From now on it is alone."""
        self._link, self.count = None, 1

    def vector(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A scratch vector to `average`, in shared memory if possible. Any other call may overwrite it."""
        assert self._link
        return self._link.vector(size, dtype, device)

    def average(self, vector: Tensor) -> None:
        """Replace a contiguous vector with its mean over the learners."""
        if self._link:
            self._link.add_up(vector, 1 / self.count)

    def stacked(self, tensor: Tensor) -> Tensor:
        """All-gather a tensor, along a new first axis."""
        if not self._link:
            return tensor[None]
        rows = tensor.new_zeros(self.count, *tensor.shape)
        rows[self.rank] = tensor
        self._link.add_up(rows.view(-1))
        return rows

    def numbers(self, own: int) -> list[int]:
        """All-gather one int from each learner, in the order of their ranks."""
        return self.stacked(torch.tensor(int(own))).tolist() if self._link else [own]

    def all_have(self, condition: Any) -> bool:
        return all(self.numbers(bool(condition)))

    def any_has(self, condition: Any) -> bool:
        return any(self.numbers(bool(condition)))

    def least(self, own: int) -> int:
        return min(self.numbers(own))

    def allow_long_wait(self) -> None:
        """Until the next of the other calls, this learner does not take its own silence for a hang."""
        if self._link:
            self._link.allow_long_wait()

    def broadcast(self, value: Any = None) -> Any:
        """Returns the first learner's `value`."""
        if self.rank:
            return self.receive(0)
        pickled = _pickled(value) if self._link else None
        for other in range(1, self.count):
            self._send(other, pickled)
        return value

    def gather(self, value: Any) -> list[Any]:
        """The first learner gets every learner's `value`, and the others an empty list."""
        if self.rank:
            self.send(0, value)
            return []
        return [value, *map(self.receive, range(1, self.count))]

    def send(self, other: int, value: Any) -> None:
        self._send(other, _pickled(value))

    def receive(self, other: int) -> Any:
        assert self._link
        self._link.receive(other, size := torch.zeros(1, dtype=torch.int64))
        self._link.receive(other, pickled := torch.empty(int(size), dtype=torch.uint8))
        return pickle.loads(pickled.numpy().data)

    def _send(self, other: int, pickled: Any) -> None:
        assert self._link
        self._link.send(other, torch.tensor([len(pickled)]))
        self._link.send(other, pickled)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranks, ()


ALONE = Ranks()


def _pickled(value: Any) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(cloudpickle.dumps(value)), np.uint8))
