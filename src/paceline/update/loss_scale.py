"""Loss scaling for float16, as in `torch.amp.GradScaler`, but in tensor operations that can be traced.

The state is a tensor of two numbers: the scale, and the updates since it last changed.
"""

import torch
from torch import Tensor

_UPDATES_BEFORE_GROWING = 2000


def initial_state(device: torch.device) -> Tensor:
    return torch.tensor([2.0**16, 0.0], device=device)


def unscale(gradients: list[Tensor], state: Tensor) -> Tensor:
    """Divide gradients by the scale and adjust that, both in place. Returns whether all were finite."""
    scale, streak = state.clone()
    finite = torch.stack([gradient.div_(scale).isfinite().all() for gradient in gradients]).all()
    grow = finite & (streak + 1 >= _UPDATES_BEFORE_GROWING)
    scale = torch.where(grow, 2 * scale, torch.where(finite, scale, scale / 2))
    state.copy_(torch.stack([scale, (streak + 1) * (finite & ~grow)]))
    return finite
