"""One gradient step, run eagerly or as a single compiled graph."""

import contextlib
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.errors import UsageError
from paceline.nn.stand_ins import Slot, distinct_slots
from paceline.update import loss_scale
from paceline.update.step import (
    Metrics,
    TargetPairs,
    clip_factor,
    move_targets,
    split_result,
    total_norm,
)

log = logging.getLogger("paceline")


class Update:
    """Forward, backward, gradient clipping, optimiser step and target averaging, in one call.

    The result lands in the very modules and optimisers that were passed in. A schedule may change an
    optimiser's `param_groups` or fill a buffer of the loss at any time; neither causes recompiling.

    Args:
        loss: a module that maps a batch to `(scalar, metrics)` and holds all that is trained.
        optimizer: one, or several over different parameters. Adam, AdamW, RMSprop and SGD can be part of a
            graph; with any other, the graph ends at the gradients.
        max_grad_norm: the norm that each optimiser's gradient is clipped to.
        targets: `(module, target)` pairs inside `loss`. After the step, each target's parameters move a
            fraction `tau` of the way to the module's, and its buffers all of it.
        compile: trace all of the above into one graph, and compile that with Inductor, once for each
            shape of batch. The loss must not read a tensor's value in Python. Where there is no C++
            compiler, the update says so and runs eagerly.
        backend, mode: as for `torch.compile`. The mode is Inductor's, less its own CUDA graphs.
        cuda_graph: capture the traced graph, compiled or not, and replay it at a single launch.
        autocast: `torch.bfloat16` or `torch.float16`, to run the loss in. With the latter, the loss is
            scaled, and a step whose gradients overflow is skipped.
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
        backend: str = "inductor",
        mode: str = "default",
        cuda_graph: bool = False,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.loss = loss
        self.optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
        self.max_grad_norm, self.tau, self.autocast = max_grad_norm, tau, autocast
        self._targets = [pair for module, target in targets for pair in _paired_slots(module, target)]
        self._device = self.optimizers[0].param_groups[0]["params"][0].device
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise UsageError(f"max_grad_norm must be positive, or None, not {max_grad_norm}.")
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise UsageError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}.")
        if cuda_graph and not is_cuda(self._device):
            raise UsageError(f"cuda_graph needs a CUDA device, but the parameters are on {self._device}.")
        self._loss_scale = loss_scale.initial_state(self._device) if autocast is torch.float16 else None
        self.compiled = compile and can_compile()
        """False if that was not asked for, or there is no compiler."""
        self._graph = None
        if self.compiled or cuda_graph:
            from paceline.update.traced import TracedStep, compiler

            self._graph = TracedStep(self, compiler(backend, mode) if self.compiled else None, cuda_graph)

    def __call__(self, batch: Mapping[str, Any], *, tau: float | None = None, **options: Any) -> Metrics:
        """Take one step. Returns the loss's metrics, `loss`, and `grad_norm` if clipping, as tensors.

        `tau` applies to this step alone, and `options` go to the loss. Each choice gets a graph of its own.
        """
        tau = self.tau if tau is None else tau
        if self._graph and self._graph.is_whole:
            return self._graph(batch, tau, options)
        groups = [
            [p for group in optimizer.param_groups for p in group["params"]] for optimizer in self.optimizers
        ]
        for parameters in groups:
            for parameter in parameters:
                parameter.grad = None
        if self._graph:
            metrics = self._graph(batch, tau, options)
        else:
            with torch.enable_grad():
                value, metrics = self._forward(batch, options)
                (value if self._loss_scale is None else value * self._loss_scale[0]).backward()
        with torch.no_grad():
            gradients = [[p.grad for p in parameters if p.grad is not None] for parameters in groups]
            every = [gradient for own in gradients for gradient in own]
            finite = self._loss_scale is None or bool(loss_scale.unscale(every, self._loss_scale))
            norms = []
            for optimizer, own in zip(self.optimizers, gradients, strict=True):
                if self.max_grad_norm is not None and own:
                    norms.append(total_norm(list(torch._foreach_norm(own))))
                    torch._foreach_mul_(own, clip_factor(norms[-1], self.max_grad_norm))
                if finite:
                    optimizer.step()
            self.move_targets(tau)
        return metrics | ({"grad_norm": total_norm(norms)} if norms else {})

    def move_targets(self, tau: float = 1.0) -> None:
        """Move the targets without taking a step. By default, make them copies."""
        with torch.no_grad():
            move_targets(*self._target_pairs(), tau)

    def warm_up(self, batch: Mapping[str, Any], *, tau: float | None = None, **options: Any) -> None:
        """Compile for calls like this one. No weight, optimiser state or random stream changes."""
        if self._graph:
            self._graph.prepare(batch, self.tau if tau is None else tau, options)

    def state_dict(self) -> dict[str, Any]:
        """Of the loss, with all its modules and targets; of the optimisers; and float16's loss scale."""
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"loss": self.loss.state_dict(), "optimizers": optimizers, "loss_scale": self._loss_scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put back what `state_dict` gave."""
        self.loss.load_state_dict(state["loss"])
        for optimizer, own in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)
        if self._loss_scale is not None:
            self._loss_scale.copy_(state["loss_scale"])

    def _forward(self, batch: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[torch.Tensor, Metrics]:
        casting = self.autocast and torch.autocast(self._device.type, self.autocast, cache_enabled=False)
        with casting or contextlib.nullcontext():
            return split_result(self.loss(batch, **options))

    def _target_pairs(self) -> tuple[TargetPairs, TargetPairs]:
        """`(online, target)` for parameters, and for buffers."""
        pairs: tuple[TargetPairs, TargetPairs] = ([], [])
        for (online, name), (target, _), is_buffer in self._targets:
            pairs[is_buffer].append((online[name], target[name]))
        return pairs


def _paired_slots(module: nn.Module, target: nn.Module) -> list[tuple[Slot, Slot, bool]]:
    ours, theirs = distinct_slots(module), distinct_slots(target)
    if [(name, x[name].shape) for x, name in ours] != [(name, x[name].shape) for x, name in theirs]:
        raise UsageError("A target must be a copy of its module, but their tensors differ.")
    saved = set(map(id, module.state_dict(keep_vars=True).values()))
    return [
        ((online, name), (copy, name), not isinstance(online[name], nn.Parameter))
        for (online, name), (copy, _) in zip(ours, theirs, strict=True)
        if id(online[name]) in saved and online[name] is not copy[name]
    ]


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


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
