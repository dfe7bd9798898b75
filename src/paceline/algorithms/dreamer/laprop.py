"""DreamerV3's optimiser."""

from typing import Any

import torch

from paceline.training import LeanOptimizer


class LaProp(LeanOptimizer):
    """Clips each gradient to `clip` times its weights' norm, divides by its running RMS, then adds momentum.

    It stays outside the compiled graph: two norms for each of some 70 tensors would double the compile time.
    """

    def __init__(self, parameters: Any, lr: float, clip: float = 0.3, eps: float = 1e-20) -> None:
        super().__init__(parameters, {"lr": lr, "clip": clip, "eps": eps, "betas": (0.9, 0.999), "step": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight] = {
                        name: torch.zeros_like(weight) for name in ("exp_avg", "square_avg")
                    }
            momenta, squares = ([self.state[p][name] for p in weights] for name in ("exp_avg", "square_avg"))
            gradients = [weight.grad for weight in weights]
            group["step"] += 1
            (first, second), step = group["betas"], group["step"]

            most = group["clip"] * torch.stack(torch._foreach_norm(weights)).clamp(min=1e-3)
            excess = (torch.stack(torch._foreach_norm(gradients)) / most).clamp(min=1)
            clipped = torch._foreach_div(gradients, list(excess))
            torch._foreach_lerp_(squares, torch._foreach_mul(clipped, clipped), 1 - second)
            roots, correction = torch._foreach_sqrt(squares), (1 - second**step) ** 0.5
            torch._foreach_add_(roots, group["eps"] * correction)
            torch._foreach_mul_(momenta, first)
            torch._foreach_addcdiv_(momenta, clipped, roots, (1 - first) * correction)
            torch._foreach_add_(weights, momenta, alpha=-group["lr"] / (1 - first**step))
