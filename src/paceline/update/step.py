"""Defines the step: forward and backward, then all-reduce, unscale, clip, apply, and move the targets.

The eager backend runs this code, and the other backends trace it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.distributed import ALONE
from paceline.errors import UsageError
from paceline.nn.stand_ins import Slot, distinct_slots
from paceline.runtime import threads
from paceline.specs import tree
from paceline.update import averaging
from paceline.update.batch_layout import rebuild

Batch = Mapping[str, Any]
Options = Mapping[str, object]
Metrics = dict[str, Tensor]
Apply = Callable[[int, Tensor | None], None]
"""Takes the step of the optimiser with this index, unless the tensor is given and false."""

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_STEPS_BEFORE_SCALE_GROWS = 2000

TRAINS_NOTHING = (
    "The optimiser has none of the parameters that the loss uses, so it would train nothing. "
    "They must be part of the loss module."
)


class TargetTensor(NamedTuple):
    """Locates one tensor of a target network, and the online tensor that it follows."""

    online: Slot
    copy: Slot
    is_buffer: bool

    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.online[0][self.online[1]], self.copy[0][self.copy[1]]


def pair_target_tensors(module: nn.Module, target: nn.Module) -> list[TargetTensor]:
    """Pairs the saved tensors of a module and of its target, except for those that they share."""
    ours, theirs = distinct_slots(module), distinct_slots(target)
    if [(name, x[name].shape) for x, name in ours] != [(name, x[name].shape) for x, name in theirs]:
        raise UsageError("A target must be a copy of its module, but their tensors differ.")
    saved = set(map(id, module.state_dict(keep_vars=True).values()))
    return [
        TargetTensor((online, name), (copy, name), not isinstance(online[name], nn.Parameter))
        for (online, name), (copy, _) in zip(ours, theirs, strict=True)
        if id(online[name]) in saved and online[name] is not copy[name]
    ]


@dataclasses.dataclass
class GradientStep:
    """Holds the loss, the optimisers and the options of an update, and takes its step in Python."""

    loss: nn.Module
    optimizers: list[Optimizer]
    targets: list[TargetTensor]
    max_grad_norm: float | None
    autocast: torch.dtype | None
    rate_metric: str | None = None
    after_step: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        self.device = self.optimizers[0].param_groups[0]["params"][0].device
        self.ranks = ALONE
        self.eager_steps = 0
        is_scaled = self.autocast is torch.float16
        self.scale = torch.tensor([2.0**16, 0.0], device=self.device) if is_scaled else None
        """Holds float16's loss scale, and the number of steps since it last changed."""

    def parameters(self) -> list[list[Tensor]]:
        """Returns the parameters of each optimiser."""
        return [[p for group in each.param_groups for p in group["params"]] for each in self.optimizers]

    def clear_gradients(self) -> None:
        for parameters in self.parameters():
            for parameter in parameters:
                parameter.grad = None

    def take(self, batch: Batch, tau: float, options: Options) -> Metrics:
        """Takes one step eagerly, on the threads that a tape would have had."""
        with threads.for_torch(threads.for_tapes()):
            return self._take(batch, tau, options)

    def _take(self, batch: Batch, tau: float, options: Options) -> Metrics:
        self.clear_gradients()
        buffers = averaging.BufferTracker(self.loss) if self.ranks.is_distributed else None
        with torch.enable_grad():
            value, metrics = self.forward(batch, options, self.scale)
            value.backward()
        if all(p.grad is None for own in self.parameters() for p in own):
            raise UsageError(TRAINS_NOTHING)
        if buffers:
            trained = [p for own in self.parameters() for p in own if p.requires_grad]
            metrics = averaging.all_reduce_eagerly(self.ranks, trained, buffers.changed(), metrics)
        metrics |= self.finish_eagerly(tau, metrics)
        self.eager_steps += 1
        return metrics

    def forward(self, batch: Batch, options: Options, scale: Tensor | None) -> tuple[Tensor, Metrics]:
        """Returns the scalar to differentiate, and detached metrics that include `loss`."""
        casting = self.autocast and torch.autocast(self.device.type, self.autocast, cache_enabled=False)
        with casting or contextlib.nullcontext():
            result = self.loss(batch, **options)
        is_pair = isinstance(result, tuple) and len(result) == 2 and tree.is_mapping(result[1])
        if not (is_pair and isinstance(result[0], Tensor) and result[0].numel() == 1):
            raise UsageError(
                "A loss must return (scalar, metrics): a tensor of one element and a dict of tensors."
            )
        value, metrics = result
        if not value.requires_grad:
            raise UsageError("The loss's scalar has no gradient. Is it detached, or made under no_grad?")
        metrics = {name: torch.as_tensor(x).detach() for name, x in {**metrics, "loss": value}.items()}
        return value if scale is None else value * scale[0], metrics

    @torch.no_grad()
    def finish(
        self, gradients: list[list[Tensor]], apply: Apply, tau: float, scale: Tensor | None
    ) -> Metrics:
        """Does all that follows the backward pass. It changes each optimiser's `gradients` in place."""
        finite = None if scale is None else _unscale([x for own in gradients for x in own], scale)
        norms = []
        for index, own in enumerate(gradients):
            if self.max_grad_norm is not None and own:
                norms.append(_joint_norm(torch._foreach_norm(own)))
                torch._foreach_mul_(own, (self.max_grad_norm / (norms[-1] + 1e-6)).clamp(max=1.0))
            apply(index, finite)
        if self.after_step:
            self.after_step()
        self.move_targets(tau)
        return {"grad_norm": _joint_norm(norms)} if norms else {}

    def get_rate_factor(self, metrics: Metrics) -> Tensor | None:
        if self.rate_metric and self.rate_metric not in metrics:
            raise UsageError(f"The loss has no metric {self.rate_metric!r} to scale the learning rates by.")
        return metrics[self.rate_metric] if self.rate_metric else None

    def finish_eagerly(self, tau: float, metrics: Metrics) -> Metrics:
        """Finishes a step from each parameter's `grad`, with the optimisers' own `step`."""
        factor = self.get_rate_factor(metrics)

        def apply(index: int, finite: Tensor | None) -> None:
            if finite is None or finite:
                _step_with_scaled_rates(self.optimizers[index], factor)

        gradients = [[p.grad for p in own if p.grad is not None] for own in self.parameters()]
        return self.finish(gradients, apply, tau, self.scale)

    @torch.no_grad()
    def move_targets(self, tau: float) -> None:
        """Moves the targets' weights by `tau`. Buffers are copied, since statistics are averages already."""
        weights = [target.tensors() for target in self.targets if not target.is_buffer]
        if weights and tau:
            torch._foreach_lerp_([copy for _, copy in weights], [online for online, _ in weights], tau)
            for online, copy in (target.tensors() for target in self.targets if target.is_buffer):
                copy.copy_(online)


def batches_of(data: Batch, rows: Tensor) -> Iterator[Batch]:
    """Yields a batch for each line of `rows`. What is not a tensor is passed on whole."""
    entries = tree.leaves(data)
    for line in rows:
        yield rebuild(data, iter([rows_of(x, line) if isinstance(x, Tensor) else x for x in entries]))


def rows_of(tensor: Tensor, line: Tensor) -> Tensor:
    """Returns the rows at the indices in `line`."""
    # index_select is the faster, but does not take the wider unsigned dtypes.
    return tensor[line] if tensor.dtype in _WIDE_UNSIGNED else tensor.index_select(0, line)


def _unscale(gradients: list[Tensor], state: Tensor) -> Tensor:
    """Does what `torch.amp.GradScaler` does, in traceable operations. Returns whether all were finite."""
    scale, streak = state.clone()
    finite = torch.stack([gradient.div_(scale).isfinite().all() for gradient in gradients]).all()
    grow = finite & (streak + 1 >= _STEPS_BEFORE_SCALE_GROWS)
    scale = torch.where(grow, 2 * scale, torch.where(finite, scale, scale / 2))
    state.copy_(torch.stack([scale, (streak + 1) * (finite & ~grow)]))
    return finite


def _step_with_scaled_rates(optimizer: Optimizer, factor: Tensor | None) -> None:
    if factor is None:
        optimizer.step()
        return
    rates = [(group, group["lr"]) for group in optimizer.param_groups]
    for group, rate in rates:
        # A fused step takes a tensor, and so need not wait for the device.
        group["lr"] = rate * (factor if group.get("fused") and not factor.is_cpu else float(factor))
    try:
        optimizer.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate


def _joint_norm(norms: Sequence[Tensor]) -> Tensor:
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(list(norms)))
