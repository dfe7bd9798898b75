"""A recurrence over time that compiles once, however long the sequence is.

Eagerly it is a plain loop. In a traced `Update` it is one opaque operation, which loops over a compiled step.
Its backward pass loops too, but only to carry the state's gradient back. The weights' gradients then come
from running the step once more on all of time at once, as a few large products instead of many small ones.
"""

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from paceline.nn.stand_ins import slots_of, standing_in

Step = Callable[[Tensor, Tensor], Tensor]
Builder = Callable[[Callable[..., Any], list[Tensor]], Callable[..., Any]]

_tracing: contextvars.ContextVar[tuple[Builder, list["_Loop"]] | None] = contextvars.ContextVar(
    "tracing", default=None
)
_loops: "weakref.WeakValueDictionary[int, _Loop]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def scan(step: Step, module: nn.Module, state: Tensor, inputs: Tensor, known: Tensor | None = None) -> Tensor:
    """`states[t] = step(states[t - 1], inputs[t])`, from `state`, to which no gradient flows.

    `step` maps `[B, S]` and `[B, X]` to `[B, S]`, row by row, draws no noise, and has all its weights in
    `module`. `known` is the result, if that has been computed already and only gradients are wanted.
    """
    if (tracing := _tracing.get()) is None:
        state = state.detach()
        return torch.stack([state := step(state, row) for row in inputs])

    loop = _Loop(step, module, tracing[0], state.device.type)
    tracing[1].append(loop)
    weights = [registry[name] for registry, name in slots_of(module)]
    fixed = [weight.detach() for weight in weights]
    states = (
        _forwards(loop.number, fixed, state.detach(), inputs.detach()) if known is None else known.detach()
    )
    trains = any(weight.requires_grad for weight in weights)
    if not (torch.is_grad_enabled() and (trains or inputs.requires_grad)):
        return states
    before = torch.cat([state[None].detach(), states[:-1]])
    again = step(before.flatten(0, 1), inputs.detach().flatten(0, 1)).view_as(states) if trains else None
    return _ThroughTime.apply(loop.number, fixed, before, states, inputs, again)


@contextlib.contextmanager
def traced_with(build: Builder, loops: list[Any]) -> Iterator[None]:
    """Within this, `scan` is being traced. The graph works for as long as `loops` is kept."""
    token = _tracing.set((build, loops))
    try:
        yield
    finally:
        _tracing.reset(token)


class _Loop:
    def __init__(self, step: Step, module: nn.Module, build: Builder, device: str) -> None:
        self._step, self._module, self._build, self._graphs = step, module, build, dict[str, Any]()
        self._autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False)
        _loops[number := next(_numbers)] = self
        self.number = number

    def run(self, direction: str, *tensors: Tensor) -> Any:
        if direction not in self._graphs:
            # In a thread, since inside an operation this one has autograd switched off.
            with ThreadPoolExecutor(1) as thread:
                self._graphs[direction] = thread.submit(
                    self._build, getattr(self, direction), list(tensors)
                ).result()
        return self._graphs[direction](*tensors)

    def forward(self, state: Tensor, inputs: Tensor, *weights: Tensor) -> list[Tensor]:
        given = iter(weights)
        with standing_in(self._module, lambda _: next(given)), torch.autocast(*self._autocast):
            return [self._step(state, inputs).to(state.dtype).contiguous()]

    def backward(
        self, direct: Tensor, carried: Tensor, state: Tensor, inputs: Tensor, *weights: Tensor
    ) -> list[Tensor]:
        with torch.enable_grad():
            leaves = [state.detach().requires_grad_(), inputs.detach().requires_grad_()]
            total = direct + carried
            gradients = torch.autograd.grad(self.forward(*leaves, *weights), leaves, total)
        return [total, *(gradient.contiguous() for gradient in gradients)]


@torch.library.custom_op("paceline::scan_forwards", mutates_args=())
def _forwards(number: int, weights: list[Tensor], state: Tensor, inputs: Tensor) -> Tensor:
    run, state, weights = _loops[number].run, state.contiguous(), [weight.contiguous() for weight in weights]
    return torch.stack([state := run("forward", state, row, *weights)[0] for row in inputs.contiguous()])


@torch.library.custom_op("paceline::scan_backwards", mutates_args=())
def _backwards(
    number: int, weights: list[Tensor], before: Tensor, inputs: Tensor, direct: Tensor
) -> tuple[Tensor, Tensor]:
    """Each state's whole gradient, from that which reaches it directly; and the inputs'."""
    run, weights = _loops[number].run, [weight.contiguous() for weight in weights]
    carried, totals, of_inputs = direct.new_zeros(direct.shape[1:]), [], []
    for rows in reversed(
        list(zip(direct.contiguous(), before.contiguous(), inputs.contiguous(), strict=True))
    ):
        total, carried, of_input = run("backward", rows[0], carried, *rows[1:], *weights)
        totals.append(total)
        of_inputs.append(of_input)
    return torch.stack(totals[::-1]), torch.stack(of_inputs[::-1])


_forwards.register_fake(lambda number, weights, state, inputs: state.new_empty(len(inputs), *state.shape))
_backwards.register_fake(
    lambda number, weights, before, inputs, direct: (
        before.new_empty(before.shape),
        inputs.new_empty(inputs.shape),
    )
)


class _ThroughTime(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        number: int,
        weights: list[Tensor],
        before: Tensor,
        states: Tensor,
        inputs: Tensor,
        again: Any,
    ) -> Tensor:
        context.arguments = (number, weights, before, inputs.detach())
        return states.clone()

    @staticmethod
    def backward(context: Any, direct: Tensor) -> tuple[Any, ...]:
        total, of_inputs = _backwards(*context.arguments, direct)
        return None, None, None, None, of_inputs, total if context.needs_input_grad[5] else None
