"""Finding the modules in a policy, copying it, and building one from a factory."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
from torch import Tensor, nn

from paceline.errors import UsageError


def module_in(policy: Any) -> nn.Module | None:
    """The module that holds a policy's weights.

    A function or method holds them through what it refers to, which is also what a copy of it would take
    along. So pickling finds them: left unfound, they would go stale in the copy.
    """
    if policy is None or isinstance(policy, nn.Module):
        return policy
    found: dict[int, nn.Module] = {}

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, nn.Module):
                found[id(value)] = value
                return int, ()  # there is no need to look inside
            return super().reducer_override(value)

    try:
        Finder(io.BytesIO()).dump(policy)
    except (pickle.PicklingError, TypeError, RuntimeError):
        owner = getattr(policy, "__self__", None)
        found |= {id(owner): owner} if isinstance(owner, nn.Module) else {}
    modules = list(found.values())
    return nn.ModuleList(modules) if len(modules) > 1 else next(iter(modules), None)


def copier(policy: Any, to_host: bool = False) -> Callable[[], Any]:
    """A factory of copies of `policy` as it is now. `to_host`: it is to be read where there may be no GPU."""
    try:
        (_ToHost if to_host else cloudpickle.Pickler)(file := io.BytesIO()).dump(policy)
        pickled = file.getvalue()
    except (pickle.PicklingError, TypeError, RuntimeError, AttributeError) as error:
        raise UsageError(
            f"The policy cannot be copied: {error}. "
            "Pass policy_factory, a function that builds it where it acts."
        ) from None
    return lambda: pickle.loads(pickled)


class _ToHost(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_cpu or value.is_meta:
            return super().reducer_override(value)
        if isinstance(value, nn.Parameter):
            return nn.Parameter, (value.detach().cpu(), value.requires_grad)
        return Tensor.detach, (value.detach().cpu(),)


def build(factory: Callable[[], Any]) -> Any:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise UsageError(f"policy_factory must be a function that returns a policy, not {factory!r:.60}.")
    if not callable(policy := factory()):
        raise UsageError(f"policy_factory must return a policy, but returned {policy!r:.60}.")
    return policy
