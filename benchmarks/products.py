"""The matrix products that a function makes, as a floor for its time."""

import functools
import timeit

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness.bench import Seconds
from paceline.tape.kernels import interpreter
from paceline.tape.linking import LinkedTape
from paceline.update import rewrites

_LARGE = 512

_PRODUCTS = {
    torch.ops.aten.mm.default: torch.mm,
    torch.ops.aten.addmm.default: torch.addmm,
    torch.ops.aten.bmm.default: torch.bmm,
    torch.ops.aten.baddbmm.default: torch.baddbmm,
}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation in _PRODUCTS:
            # The very operands, since their strides decide which kernel runs.
            operands = [x.detach() for x in args]
            self.calls.append(
                functools.partial(
                    _PRODUCTS[operation], *operands, **kwargs or {}, out=torch.empty_like(result)
                )
            )
        return result


def products_of(function):
    """Call `function` once. Returns a function that repeats its products alone, and allocates nothing."""
    with _Recorder() as recorder:
        function()

    def replay():
        for call in recorder.calls:
            call()
        return len(recorder.calls)

    return replay


def multiplications_of(function):
    """Call `function` once, and count the multiplications in its products, convolutions and attention."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function()  # the counter does not know the CPU's fused attention
    return counter.get_total_flops() // 2


def at_peak_speed(function, calls):
    """A side that times a large product, and scales that to the multiplications in `calls` of `function`."""
    scale = calls * multiplications_of(function) / _LARGE**3
    x, weight, out = torch.randn(3, _LARGE, _LARGE)
    ways = [lambda: torch.mm(x, weight, out=out)]
    if rewrites.is_faster(x, weight):
        ways.append(lambda: rewrites.product(x, weight))
    return lambda: Seconds(scale * min(timeit.timeit(way, number=2) / 2 for way in ways))


def native_products_of(update, batch):
    """As `products_of`, for a native update's own instructions, with the activations that they end in."""
    update(batch)
    [guarded] = update._chain.backend.cache.graphs
    program, codes = guarded.graph.program, (interpreter.Opcode.MATMUL, interpreter.Opcode.DOT)
    tape = LinkedTape([x for x in program.entries if x.code in codes], program.address_of, 1)
    kernel, arguments = tape.call(0, 0, 0, 1)
    return lambda owners=(program, tape): kernel(*arguments)
