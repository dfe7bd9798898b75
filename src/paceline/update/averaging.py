"""The one vector that several learners average in a step: gradients, changed buffers and metrics."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paceline.distributed import Ranks


class Buffers:
    """Tells which of a module's floating-point buffers have changed since this was made."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before = {name: (buffer, buffer._version) for name, buffer in module.named_buffers()}

    def changed(self) -> list[Tensor]:
        named = self._module.named_buffers()
        return [
            buffer for name, buffer in named if buffer.is_floating_point() and self._differs(name, buffer)
        ]

    def _differs(self, name: str, buffer: Tensor) -> bool:
        old, version = self._before.get(name, (None, 0))
        # torch's batch norm changes its statistics without counting that.
        return (
            old is not buffer or version != buffer._version or name.endswith(("running_mean", "running_var"))
        )


def single_numbers(metrics: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """The scalar metrics, which are averaged. Others, such as each row's error, stay local."""
    return {
        name: x for name, x in metrics.items() if not x.ndim and x.is_floating_point() and x.device == device
    }


def dtype_for(tensors: Sequence[Tensor]) -> torch.dtype:
    floats = (x.dtype for x in tensors if x.is_floating_point())
    return functools.reduce(torch.promote_types, floats, torch.float32)


def packed(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors])


def unpacked(vector: Tensor, like: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Views with the shapes of `like`, and what is left over."""
    sizes = [tensor.numel() for tensor in like]
    *parts, rest = vector.split([*sizes, len(vector) - sum(sizes)])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)], rest


@torch.no_grad()
def average_eagerly(
    ranks: Ranks, parameters: Sequence[Tensor], buffers: list[Tensor], metrics: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The gradients and the buffers in place. Returns the metrics.

    An eager loss may branch on its data, and so use other parameters in one learner than in another.
    """
    device = parameters[0].device
    numbers = single_numbers(metrics, device)
    is_used = torch.tensor([float(x.grad is not None) for x in parameters], device=device)
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in parameters]
    tensors = [*gradients, *buffers, is_used]
    vector = packed([*tensors, *numbers.values()], dtype_for(tensors))
    ranks.average(vector)

    parts, rest = unpacked(vector, tensors)
    torch._foreach_copy_(tensors, parts)
    for parameter, gradient, by_any in zip(parameters, gradients, is_used.tolist(), strict=True):
        parameter.grad = gradient if by_any else None
    return metrics | dict(zip(numbers, rest.clone().unbind(), strict=True))
