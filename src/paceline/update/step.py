"""The parts of an update that the eager and the compiled path share."""

from typing import Any

import torch
from torch import Tensor

from paceline import tree
from paceline.errors import UsageError

Metrics = dict[str, Tensor]
TargetPairs = list[tuple[Tensor, Tensor]]


def split_result(result: Any) -> tuple[Tensor, Metrics]:
    """The scalar to minimise, and detached metrics that include it as `loss`."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and tree.is_mapping(result[1])
    if not (is_pair and isinstance(result[0], Tensor) and result[0].numel() == 1):
        raise UsageError(
            "A loss must return (scalar, metrics): a tensor of one element and a dict of tensors."
        )
    value, metrics = result
    return value, {name: torch.as_tensor(x).detach() for name, x in {**metrics, "loss": value}.items()}


def total_norm(norms: list[Tensor]) -> Tensor:
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What to multiply gradients of this joint norm by, as in `clip_grad_norm_`."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def move_targets(parameters: TargetPairs, buffers: TargetPairs, tau: float) -> None:
    """Buffers, such as running statistics, are averages already, so they are copied."""
    if parameters and tau:
        torch._foreach_lerp_([target for _, target in parameters], [online for online, _ in parameters], tau)
        for online, target in buffers:
            target.copy_(online)
