"""Refusing a step that a tape would get wrong, because it depends on more than torch's operations show."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from paceline import seeding
from paceline.update.compat import tree_leaves
from paceline.update.step import READS_A_VALUE, Untraceable

_WAYS_OUT = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEXERS = (Tensor.__getitem__, Tensor.__setitem__)
_SPLITTERS = (torch.tensor_split, Tensor.tensor_split)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class CallGuard(TorchFunctionMode):
    """Some calls pass the recorder by, and the values that they read would be taken for constants."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_values(func, args):
            raise Untraceable(READS_A_VALUE)
        if func == _SET_DATA:
            raise Untraceable("The loss assigns to a tensor's `data`. Change the tensor in place.")
        if func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        if func is torch.autograd.grad and not kwargs.get("materialize_grads"):
            outputs, inputs = ([get_gradient_edge(x) for x in tree_leaves(own)] for own in args)
            with self:  # given edges for its tensors, torch lets this guard the backward pass too
                return func(outputs, inputs, **kwargs)
        return func(*args, **kwargs)


@contextlib.contextmanager
def undone(held: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards, `held` and the random streams are as they were."""
    saved = [(storage, storage.clone()) for storage in {tensor.untyped_storage() for tensor in held}]
    streams = seeding.global_streams()
    validates = torch.distributions.Distribution._validate_args  # which reads values
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with torch.random.fork_rng([]):
            yield
        if seeding.global_streams() != streams:
            raise Untraceable("The loss draws random numbers from Python or NumPy. Draw them from torch.")
    finally:
        seeding.set_global_streams(streams)
        torch.distributions.Distribution.set_default_validate_args(validates)
        for storage, copy in saved:
            storage.copy_(copy)


def require_repeatable(run: Callable[[], Sequence[Tensor]]) -> None:
    """`run` must give the same twice. If not, it has state in Python, such as a generator of its own."""
    for first, second in zip(run(), run(), strict=True):
        if first.shape != second.shape or not torch.allclose(first, second, 1e-5, 0, equal_nan=True):
            raise Untraceable(
                "The loss gives different results for one batch, so it keeps a counter or draws random "
                "numbers outside torch. Keep such state in buffers, and draw from torch."
            )


def require_fixed_shapes(operation: Any, args: Any) -> None:
    if operation is torch.ops.aten.index.Tensor:  # which is tagged whatever its indices are
        depends = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    else:
        depends = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        )
    if depends:
        raise Untraceable(READS_A_VALUE)


def _reads_values(func: Any, args: Any) -> bool:
    if func in _CONSTRUCTORS:
        return any(isinstance(x, list | tuple) and _has_tensors(x) for x in args)
    if func in _INDEXERS:
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return any(isinstance(x, list | tuple) and _has_tensors(x) for x in indices)
    return _has_tensors(args[1:]) if func in _SPLITTERS else func in _WAYS_OUT


def _has_tensors(values: Any) -> bool:
    return any(isinstance(x, Tensor) for x in tree_leaves(values))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the values, to check them."""
    if num_classes < 0:
        raise Untraceable(READS_A_VALUE)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)
