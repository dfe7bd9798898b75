"""Memory for a policy."""

import torch
from torch import Tensor, nn

from paceline.errors import UsageError, require_shape

_CELLS = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}


def state_size(cell: str, memory_size: int) -> int:
    return memory_size * (2 if cell == "lstm" else 1)


class Recurrent(nn.Module):
    """A GRU or LSTM cell of `memory_size` units. Its inputs and its output together are the features.

    The state is one tensor; an LSTM's holds its two halves side by side.
    """

    def __init__(self, inputs: int, memory_size: int = 64, cell: str = "gru") -> None:
        super().__init__()
        if cell not in _CELLS:
            raise UsageError(f"cell must be one of {list(_CELLS)}, not {cell!r}.")
        self.cell = _CELLS[cell](inputs, memory_size)
        self.memory_size, self.size = memory_size, inputs + memory_size

    def initial_state(self, num_envs: int) -> Tensor:
        """Zeros."""
        return self.cell.weight_hh.new_zeros(
            num_envs, self.memory_size * (1 + isinstance(self.cell, nn.LSTMCell))
        )

    def forward(self, inputs: Tensor, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The features and the next state.

        Given `first`, it and `inputs` are `[T, B, ...]` sequences that start from `state`, and both results
        have a row for each step. The state starts afresh wherever `first` is set.
        """
        require_shape("state", state.shape[:-1], inputs.shape[first is not None : -1])
        if first is None:
            states = self._step(inputs, state)
        else:
            require_shape("first", first.shape, inputs.shape[:-1])
            history = []
            for row, starts in zip(inputs, first, strict=True):
                history.append(state := self._step(row, state.masked_fill(starts[:, None], 0)))
            states = torch.stack(history)
        return torch.cat([inputs, states[..., : self.memory_size]], -1), states

    def _step(self, inputs: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.LSTMCell):
            return torch.cat(self.cell(inputs, state.chunk(2, -1)), -1)
        return self.cell(inputs, state)
