"""Draws random numbers with NumPy's own C functions, from the user's own generator, which can be rewound."""

import functools
import inspect
import random
from collections.abc import Mapping, Sequence

import numpy as np

from paceline.compiler import arrays, capi, containers, indexing, journal, objects, scalars
from paceline.compiler.arrays import Operand
from paceline.compiler.code import Ref
from paceline.compiler.flow import Cached, Flow
from paceline.compiler.journal import Change
from paceline.compiler.objects import Keywords
from paceline.compiler.scalars import FLOAT, INT
from paceline.compiler.values import NONE, NotNative, Number, Object, Value, is_none

KINDS = (np.random.Generator, np.random.RandomState, random.Random)

_BIT_GENERATORS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
_NOT_DRAWS = ("seed", "set_state", "setstate", "spawn", "permuted")
_HUGE, _TINY = 1e300, 5e-324
_ANY, _NOT_NEGATIVE, _POSITIVE = (-_HUGE, _HUGE), (0.0, _HUGE), (_TINY, _HUGE)
_PLACE_AND_SCALE = {"loc": (0.0, _ANY), "scale": (1.0, _NOT_NEGATIVE)}
# Each parameter has its default, and the range outside which the step is left to NumPy and its checks.
_DISTRIBUTIONS: dict[str, Mapping[str, tuple[float | None, tuple[float, float]]]] = {
    **{name: {} for name in ("random", "standard_normal", "standard_exponential")},
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _PLACE_AND_SCALE),
    "uniform": {"low": (0.0, _ANY), "high": (1.0, _ANY)},
    "exponential": {"scale": (1.0, _NOT_NEGATIVE)},
    "lognormal": {"mean": (0.0, _ANY), "sigma": (1.0, _NOT_NEGATIVE)},
    "gamma": {"shape": (None, _NOT_NEGATIVE), "scale": (1.0, _NOT_NEGATIVE)},
    "beta": {"a": (None, _POSITIVE), "b": (None, _POSITIVE)},
    "poisson": {"lam": (1.0, (0.0, 1e18))},
    "geometric": {"p": (None, (_TINY, 1.0))},
    "binomial": {"n": (None, (0.0, 2.0**53)), "p": (None, (0.0, 1.0))},
    "integers": {"low": (None, (-(2.0**62), 2.0**62)), "high": (None, (-(2.0**62), 2.0**62))},
}
_COUNTS = ("poisson", "geometric", "binomial", "integers")
_BINOMIAL_WORDS = 20  # NumPy keeps its set-up for `binomial` in this much room.


def draw(c: Flow, generator: Object, name: str, arguments: Sequence[Value], keywords: Keywords) -> Value:
    """Calls a method of a generator, for the common distributions without Python."""
    if generator.option.kind is not np.random.Generator or name not in _DISTRIBUTIONS:
        raise NotNative
    parameters = _DISTRIBUTIONS[name]
    names = [*parameters, "size"]
    signature = inspect.Signature(
        [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in names]
    )
    try:
        given = signature.bind_partial(*arguments, **keywords).arguments
    except TypeError:
        raise NotNative from None
    if name == "integers" and is_none(given.get("high", NONE)):
        given |= {"low": Number(int, 0), "high": given.get("low", NONE)}
    defaults = {key: NONE if x is None else Number(float, x) for key, (x, _) in parameters.items()}
    state, size = _save_bit_generator(c, generator), given.get("size", NONE)
    dtype = INT if name in _COUNTS else FLOAT

    def write(*operands: Operand) -> Value:
        compute = functools.partial(_draw_one, c, state, name)
        if is_none(size) and not any(map(arrays.shape_of, operands)):
            kind = np.int64 if name == "integers" else int if name in _COUNTS else float
            return Number(kind, compute(*(arrays.entry(c, x, ()) for x in operands)))
        shape = arrays.common_shape(c, operands) if is_none(size) else shape_from(c, size)
        c.require(all(len(arrays.shape_of(x)) <= len(shape) for x in operands))
        return arrays.fill(c, arrays.allocate(c, dtype, shape), operands, compute)

    return arrays.as_operands(c, write, *(given.get(key, defaults[key]) for key in parameters))


def shape_from(c: Flow, value: Value) -> list[Ref]:
    """Returns the sizes in an argument that is a shape, or a single size."""
    items = objects.fixed_items(c, value)
    sizes = [
        c.select(lambda x: Number(int, indexing.whole_number(c, x)), x)
        for x in ([value] if items is None else items)
    ]
    return [scalars.as_number(size).ref for size in sizes]


def _draw_one(c: Flow, state: Ref, name: str, *numbers: Number) -> Ref:
    refs = [scalars.as_dtype(c, number, FLOAT) for number in numbers]
    for ref, (_, (low, high)) in zip(refs, _DISTRIBUTIONS[name].values(), strict=True):
        c.require(
            c.both(scalars.compare(c, "ge", FLOAT, ref, low), scalars.compare(c, "le", FLOAT, ref, high))
        )
    if name in ("integers", "binomial") and "f" in (
        numbers[0].dtype.kind,
        name == "integers" and numbers[1].dtype.kind,
    ):
        raise NotNative
    if name == "integers":
        start, stop = (scalars.as_dtype(c, number, INT) for number in numbers)
        c.require(c.compare("slt", start, stop))
        span = c.subtract(c.subtract(stop, start), 1)
        return c.call("i64", capi.random_function("bounded_uint64"), state, start, span, 0, ("i8", 0))
    if name == "binomial":
        count, room = scalars.as_dtype(c, numbers[0], INT), c.words(*[0] * _BINOMIAL_WORDS)
        return c.call("i64", capi.random_function(name), state, ("double", refs[1]), count, room)
    if name == "uniform":
        refs[1] = c.binary("fsub", "double", refs[1], refs[0])
        c.require(scalars.compare(c, "ge", FLOAT, refs[1], 0.0))
    function = capi.random_function("standard_uniform" if name == "random" else name)
    return c.call("i64" if name in _COUNTS else "double", function, state, *(("double", ref) for ref in refs))


def draw_in_python(
    c: Flow, generator: Object, name: str, arguments: Sequence[Value], keywords: Keywords
) -> Value:
    """Has Python call any other method that draws, after noting all that it may change."""
    c.require(
        name not in _NOT_DRAWS and "out" not in keywords,
        f"calls a generator's {name}, which cannot be undone",
    )
    kind = generator.option.kind
    if kind is not random.Random:
        _save_bit_generator(c, generator)
    if kind is not np.random.Generator:  # These keep a spare normal number, and Python's its whole state.
        size = (kind.__base__ if kind is random.Random else kind).__basicsize__  # type: ignore[union-attr]
        journal.save_bytes(c, c.add(generator.pointer, capi.HEAD), size - capi.HEAD)
    if kind is random.Random:
        spare = _attribute(c, generator.pointer, "gauss_next")
        journal.make_room(c)
        journal.note(c, Change.ATTRIBUTE, generator.pointer, objects.literal("gauss_next"), spare)
    if name == "shuffle":
        containers.save_content(c, [*arguments, *keywords.values()][0])
    return objects.call_and_read(c, name, [generator, *arguments], keywords)


def _save_bit_generator(c: Flow, generator: Object) -> Ref:
    """Notes the generator's state, and returns the address that NumPy's C functions take."""
    if isinstance(saved := c.variables.get(key := Cached(generator.pointer, "_bit_generator")), Number):
        return saved.ref

    def save(bits: Value) -> Number:
        if not (isinstance(bits, Object) and bits.option.kind in _BIT_GENERATORS):
            c.leave("draws from a bit generator that is not NumPy's own")
        capsule = _attribute(c, bits.pointer, "capsule")
        state = c.call("i64", "@PyCapsule_GetPointer", capsule, c.call("i64", "@PyCapsule_GetName", capsule))
        start = c.load(state)  # The state is the last part of the object.
        journal.save_bytes(c, start, c.subtract(c.add(bits.pointer, bits.option.kind.__basicsize__), start))
        return Number(int, state)

    (profile := c.knowledge.profile(generator.option.kind, key.name)).observe(
        getattr(generator.option.example, key.name)
    )
    bits = objects.read(c, _attribute(c, generator.pointer, key.name), profile)
    c.variables[key] = state = scalars.as_number(c.select(save, bits))
    return state.ref


def _attribute(c: Flow, pointer: Ref, name: str) -> Ref:
    return journal.keep(c, c.call("i64", "@PyObject_GetAttr", pointer, objects.literal(name)))
