"""Running a function once, for real, and noting what it asks of torch as a tape.

Views leave no trace: each operand is noted with the strides that torch gave it.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline import seeding
from paceline.update.compat import TorchDispatchMode, tree_leaves, tree_map_only
from paceline.update.native import noise
from paceline.update.native.decompositions import DECOMPOSITIONS
from paceline.update.native.lowerings import LOWERINGS
from paceline.update.native.tape import Tape, TorchCall
from paceline.update.native.views import Block, NotNative, View
from paceline.update.step import READS_A_VALUE, Untraceable

# These only describe the result, and the recorder sees that for itself.
_OF_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {
    "zeros",
    "ones",
    "full",
    "scalar_tensor",
    "zeros_like",
    "ones_like",
    "new_zeros",
    "new_ones",
    "new_full",
}
_CONSTANT = {"arange", "linspace", "eye", "lift_fresh"}
_WAYS_OUT = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)

_signature = functools.cache(inspect.signature)


class Recorder(TorchDispatchMode):
    """`held` are the tensors that outlive a step, and that the function may change."""

    def __init__(self, held: Sequence[Tensor]) -> None:
        super().__init__()
        self.tape, self.noise = Tape(), noise.Noise()
        self.missing: dict[str, None] = {}
        """The operations that were left to torch."""
        self.outside: list[Block] = []
        """Those of all tensors that were there before: `held`, and any others that the function reads."""
        self._blocks = weakref.WeakKeyDictionary[torch.UntypedStorage, Block]()
        self.held = [self.view(tensor).block for tensor in held]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes as long as importing torch

    def view(self, tensor: Tensor, is_new: bool = False) -> View:
        """Memory that was not made under the recorder is read where it is."""
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not (is_plain and tensor.is_cpu) or tensor.is_conj() or tensor.is_neg():
            raise Untraceable(f"The native backend takes plain tensors on the CPU, not {tensor!r:.80}.")
        storage = tensor.untyped_storage()
        if (block := self._blocks.get(storage)) is None:
            block = self._blocks[storage] = Block(0, None if is_new else storage)
            self.outside += [] if is_new else [block]
        block.size = max(block.size, storage.nbytes())
        return View(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if not name.endswith("_backward"):  # some of those have a kernel too, which autograd calls
            with self:
                result = func.decompose(*args, **kwargs)  # torch's own, of those that decompositions call
            if result is not NotImplemented:
                return result
        if name in _CONSTANT or name in _FILLED:
            return self._constant(func(*args, **kwargs), name in _FILLED)
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return func(*args, **kwargs)
        _require_fixed_shapes(func, args)

        inputs = tree_map_only(Tensor, self.view, (args, kwargs))
        written = _written(func, args, kwargs)
        for tensor in written:
            self._require_ours(self.view(tensor).block)
        in_place = name.endswith("_") and bool(written)
        own_name = name.strip("_") if func.namespace == "aten" else ""
        if in_place and self._decomposed(own_name, args, kwargs, args[0]):
            return None if isinstance(args[0], list) else args[0]

        result = func(*args, **kwargs)
        outputs = [self.view(x, is_new=True) for x in tree_leaves(result) if isinstance(x, Tensor)]
        is_alias = not written and outputs and all(x.block in _blocks_in(inputs) for x in outputs)
        is_done = (
            is_alias
            or own_name in _UNFILLED
            or (torch.Tag.nondeterministic_seeded in func.tags and self._drawn(func, args, kwargs, outputs))
            or (not written and self._decomposed(own_name, args, kwargs, result))
            or (len(outputs) == 1 and self._lowered(name, func.namespace, outputs[0], *inputs))
        )
        if not is_done:
            self.missing[func.overloadpacket.__name__] = None
            self.tape.entries.append(_torch_call(func, inputs, outputs))
        return result

    def _require_ours(self, block: Block) -> None:
        if block.storage is not None and block not in self.held:
            raise Untraceable("The loss changes a tensor that is not one of its parameters or buffers.")

    def _constant(self, tensor: Tensor, is_uniform: bool) -> Tensor:
        """It is copied at each step, since the step may go on to change it."""
        if tensor.untyped_storage() in self._blocks:
            return tensor
        target, value = self.view(tensor, is_new=True), tensor.flatten()[:1] if is_uniform else tensor
        source = self.tape.constant(value.clone().squeeze() if is_uniform else value.clone())
        if tensor.numel():
            self.tape.copy_somehow(target, source)
        return tensor

    def _drawn(self, func: Any, args: Any, kwargs: Any, outputs: list[View]) -> bool:
        return self.noise.record(self.tape, func, args, _without_result_options(kwargs), outputs)

    def _decomposed(self, name: str, args: Any, kwargs: Any, results: Any) -> bool:
        """If so, the decomposition's results go into `results`, so that all is laid out as torch has it."""
        function = DECOMPOSITIONS.get(name)
        floats = [x for x in tree_leaves((args, results)) if isinstance(x, Tensor) and x.is_floating_point()]
        if any(x.dtype != torch.float32 for x in floats) or not _takes(function, args, kwargs):
            return False
        assert function
        try:
            with self:
                pairs = zip(tree_leaves(results), tree_leaves(function(*args, **kwargs)), strict=True)
                for result, value in pairs:
                    if result is not None:
                        result.copy_(value.reshape(result.shape))
        except NotNative:
            return False
        return True

    def _lowered(self, name: str, namespace: str, out: View, args: Any, kwargs: Any) -> bool:
        function = LOWERINGS.get(name.removesuffix("_")) if namespace == "aten" else None
        args, kwargs = (self.tape, out, *args), _without_result_options(kwargs)
        if not _takes(function, args, kwargs):
            return False
        assert function
        length = len(self.tape.entries)
        try:
            function(*args, **kwargs)
        except NotNative:
            del self.tape.entries[length:]
            return False
        return True


class _ValueGuard(TorchFunctionMode):
    """These calls pass the recorder by, and today's values would be taken for constants."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WAYS_OUT:
            raise Untraceable(READS_A_VALUE)
        kwargs = kwargs or {}
        return _one_hot(*args, **kwargs) if func is torch.nn.functional.one_hot else func(*args, **kwargs)


@contextlib.contextmanager
def recording(recorder: Recorder, held: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards, `held` and the random streams are as they were."""
    saved = [(storage, storage.clone()) for storage in {tensor.untyped_storage() for tensor in held}]
    validates = torch.distributions.Distribution._validate_args  # which reads values
    torch.distributions.Distribution.set_default_validate_args(False)
    streams = seeding.global_streams()
    try:
        with torch.random.fork_rng([]), _ValueGuard(), recorder:
            yield
        if seeding.global_streams() != streams:
            raise Untraceable("The loss draws random numbers from Python or NumPy. Draw them from torch.")
    finally:
        seeding.set_global_streams(streams)
        torch.distributions.Distribution.set_default_validate_args(validates)
        for storage, copy in saved:
            storage.copy_(copy)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the values, to check them."""
    if num_classes < 0:
        raise Untraceable(READS_A_VALUE)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _require_fixed_shapes(func: Any, args: Any) -> None:
    if func is torch.ops.aten.index.Tensor:  # which is tagged whatever its indices are
        depends = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    else:
        depends = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    if depends:
        raise Untraceable(READS_A_VALUE)


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    changed = [given.get(x.name) for x in declared if x.alias_info is not None and x.alias_info.is_write]
    return [x for x in tree_leaves(changed) if isinstance(x, Tensor)]


def _blocks_in(inputs: Any) -> list[Block]:
    return [x.block for x in tree_leaves(inputs) if isinstance(x, View)]


def _without_result_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _OF_THE_RESULT}


def _takes(function: Callable[..., Any] | None, args: Any, kwargs: Any) -> bool:
    try:
        return bool(function and _signature(function).bind(*args, **kwargs))
    except TypeError:
        return False


def _torch_call(func: Any, inputs: Any, outputs: list[View]) -> TorchCall:
    operands = [x for x in tree_leaves(inputs) if isinstance(x, View)]
    is_new = [output not in operands for output in outputs]

    def call(*tensors: Tensor) -> None:
        given = iter(tensors)
        args, kwargs = tree_map_only(View, lambda _: next(given), inputs)
        results = [x for x in tree_leaves(func(*args, **kwargs)) if isinstance(x, Tensor)]
        for target, result, wanted in zip(given, results, is_new, strict=True):
            if wanted:
                target.copy_(result)

    return TorchCall(call, operands + outputs)
