"""Running a module on other tensors than its own.

`torch.func.functional_call` does this too, but takes longer than a small network, and does not put back the
tensors of a module that is reached by two names.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

Slot = tuple[dict[str, Any], str]


def slots_of(module: nn.Module) -> list[Slot]:
    """Where each parameter and buffer is kept. Looked up there, none can be out of date."""
    return [
        (registry, name)
        for part in module.modules()
        for registry in (part._parameters, part._buffers)
        for name, tensor in registry.items()
        if tensor is not None
    ]


def distinct_slots(module: nn.Module) -> list[Slot]:
    """As `slots_of`, but one for each tensor, however many places it is tied into."""
    return list({id(registry[name]): (registry, name) for registry, name in slots_of(module)}.values())


@contextlib.contextmanager
def standing_in(module: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within this, `module` computes with `stand_in(tensor)` for each of its parameters and buffers."""
    originals = [(registry, name, registry[name]) for registry, name in slots_of(module)]
    try:
        for registry, name, tensor in originals:
            registry[name] = stand_in(tensor)
        yield
    finally:
        for registry, name, tensor in originals:
            registry[name] = tensor


def frozen(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Within this, gradients pass through `module` to its inputs, but do not reach its parameters."""
    return standing_in(module, Tensor.detach)
