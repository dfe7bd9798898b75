"""One gradient step, run eagerly or as a single compiled graph."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.errors import UsageError
from paceline.training.step_parts import (
    Metrics,
    TargetPairs,
    clip_factor,
    move_targets,
    split_result,
    total_norm,
)

log = logging.getLogger("paceline")

# Compiling takes about 20 s (5 s once cached) and saves about 1 ms an update on small networks.
UPDATES_TO_REPAY_COMPILING = 20_000


class Update:
    """Forward, backward, gradient clipping, optimiser step and target averaging, in one call.

    The result lands in the very modules and optimisers that were passed in. A schedule may change an
    optimiser's `param_groups` or fill a buffer of the loss at any time; neither causes recompiling.

    Args:
        loss: a module that maps a batch to `(scalar, metrics)` and holds all that is trained.
        optimizer: one, or several over different parameters. Compiling takes Adam, AdamW, RMSprop and SGD.
        max_grad_norm: the norm that each optimiser's gradient is clipped to.
        targets: `(module, target)` pairs inside `loss`. After the step, each target's parameters move a
            fraction `tau` of the way to the module's.
        compile: trace all of the above into one graph, and compile that with Inductor, once for each
            shape of batch. The loss must not read a tensor's value in Python. Where there is no C++
            compiler, the update says so and runs eagerly.
    """

    def __init__(
        self,
        loss: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        max_grad_norm: float | None = None,
        targets: Sequence[tuple[nn.Module, nn.Module]] = (),
        tau: float = 0.005,
        compile: bool = False,
    ) -> None:
        self.loss = loss
        self.optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
        self.max_grad_norm, self.tau = max_grad_norm, tau
        self.targets: TargetPairs = [
            pair
            for module, target in targets
            for pair in zip(module.parameters(), target.parameters(), strict=True)
        ]
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise UsageError(f"max_grad_norm must be positive, or None, not {max_grad_norm}.")
        self._graph = None
        if compile and can_compile():
            from paceline.training.graph import CompiledStep

            self._graph = CompiledStep(self)

    @property
    def compiled(self) -> bool:
        return self._graph is not None

    def __call__(self, batch: Mapping[str, Any]) -> Metrics:
        """Take one step. Returns the loss's metrics, `loss`, and `grad_norm` if clipping, as tensors."""
        if self._graph:
            return self._graph(batch)
        groups = [
            [p for group in optimizer.param_groups for p in group["params"]] for optimizer in self.optimizers
        ]
        for parameters in groups:
            for parameter in parameters:
                parameter.grad = None
        with torch.enable_grad():
            value, metrics = split_result(self.loss(batch))
        value.backward()
        with torch.no_grad():
            norms = []
            for optimizer, parameters in zip(self.optimizers, groups, strict=True):
                gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
                if self.max_grad_norm is not None and gradients:
                    norms.append(total_norm(list(torch._foreach_norm(gradients))))
                    torch._foreach_mul_(gradients, clip_factor(norms[-1], self.max_grad_norm))
                optimizer.step()
            move_targets(self.targets, self.tau)
        return metrics | ({"grad_norm": total_norm(norms)} if norms else {})

    def warm_up(self, batch: Mapping[str, Any]) -> None:
        """Compile for batches shaped like this one. No weight, optimiser state or random stream changes."""
        if self._graph:
            self._graph.prepare(batch)


def can_compile() -> bool:
    compiler = os.environ.get("CXX") or (
        "clang++" if shutil.which("clang++") and not shutil.which("g++") else "g++"
    )
    if shutil.which(compiler):
        return True
    log.warning(
        "No C++ compiler was found (%s), so updates run eagerly. Install one to speed them up.", compiler
    )
    return False
