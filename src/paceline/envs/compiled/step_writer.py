"""Writes the function that steps or resets one env of a batch, and stores the results.

Whatever `SerialEnv` would refuse, the code gives up on, so that `SerialEnv` words the error.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium.spaces import Box

from paceline.compiler import arrays, containers, objects, scalars
from paceline.compiler.code import Ref
from paceline.compiler.flow import Place
from paceline.compiler.interpreter import Interpreter
from paceline.compiler.objects import Keywords
from paceline.compiler.profiles import DTYPES, Knowledge
from paceline.compiler.values import NONE, Array, Const, Number, Record, Value, is_none
from paceline.envs import masks
from paceline.envs.outcomes import SUCCESS
from paceline.envs.serial import SerialEnv
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree

_MISFIT = "returns something that does not fit its space"


def observe(knowledge: Knowledge, env: object) -> None:
    """Notes the types of all that an env and its wrappers now hold."""
    knowledge.profile(StepWriter, "envs").observe(env)


class StepWriter:
    """Is the body of a `Program`. With `resets`, the row `~i` stands for an unseeded reset of env `i`.

    `arguments` lists the arrays and objects whose addresses the code loads.
    """

    def __init__(self, env: SerialEnv, action: Tree, taps: Sequence[object], resets: bool) -> None:
        self._env, self._action, self._taps, self._resets = env, action, taps, resets
        self.arguments: list[tuple[object, int]] = []

    def __call__(self, c: Interpreter, row: Ref, argument: Callable[[int], Ref]) -> Ref:
        self._c, self._argument, self.arguments = c, argument, []
        is_step = not self._resets or c.compare("sle", 0, row)
        ended = c.if_else(is_step, lambda: self._step(row), lambda: self._reset(c.subtract(-1, row)))
        return c.choose(c.truth(ended), -1, 0)

    def _invoke(
        self, name: str, arguments: Sequence[Value], keywords: Keywords, count: int
    ) -> Sequence[Value]:
        """Calls a method of this row's env, and unpacks its results."""
        c, code = self._c, getattr(getattr(self._env.envs[0].unwrapped, name), "__code__", None)
        c.where = Place(code.co_filename, code.co_firstlineno) if code else c.where
        c.site = (objects.literal(name),)
        method = c.present(c.attribute(self._own(self._env.envs), name), name)
        results = c.invoke(method, arguments, keywords)
        c.require(
            c.truth(self._call(isinstance, results, Const(tuple))), "returns something other than a tuple"
        )
        return c.unpack(results, count)

    def _reset(self, row: Ref) -> Value:
        self._row, writer = row, self._env.mask_reader
        obs, info = self._invoke("reset", [], {"seed": NONE}, 2)
        if self._taps:
            self._call(_score, self._own(self._taps), Number(float, 0.0))
        self._write([self._env.out.obs], obs)
        self._write_mask(info, [writer.current] if isinstance(writer, masks.MaskWriter) else [])
        return Number(bool, False)

    def _step(self, row: Ref) -> Value:
        self._row, c, out, writer = row, self._c, self._env.out, self._env.mask_reader
        action = self._read_action(self._action, spaces.unpack(self._env.action_space))
        obs, reward, terminated, truncated, info = self._invoke("step", [action], {}, 5)
        self._write((out.next_obs, out.obs), obs)
        for array, value in ((out.reward, reward), (out.terminated, terminated), (out.truncated, truncated)):
            self._write([array], self._call(_single, value))
        if self._taps:
            self._write([out.score], self._call(_score, self._own(self._taps), reward))
        self._write_mask(
            info, [writer.current, writer.following] if isinstance(writer, masks.MaskWriter) else []
        )
        self._write_info(info)
        flags = [scalars.load(c, self._row_of(x).data, x.dtype).ref for x in (out.terminated, out.truncated)]
        return Number(bool, c.either(*flags))

    def _call(self, function: Callable[..., object], *arguments: Value) -> Value:
        self._c.site = (self._c.site[0], len(self.arguments))  # Whatever it allocates has a site of its own.
        return self._c.invoke(Const(function), arguments)

    def _load(self, owner: object, address: int) -> Ref:
        self.arguments.append((owner, address))
        return self._argument(len(self.arguments) - 1)

    def _object(self, value: object) -> Value:
        (profile := self._c.knowledge.profile(StepWriter, type(value))).observe(value)
        return objects.read(self._c, self._load(value, id(value)), profile)

    def _own(self, for_each_env: Sequence[object]) -> Value:
        """Returns this env's entry of a list."""
        profile = self._c.knowledge.profile(StepWriter, "envs" if for_each_env is self._env.envs else "taps")
        profile.observe(for_each_env[0])
        pointer = self._c.call(
            "i64", "@PyList_GetItem", self._load(for_each_env, id(for_each_env)), self._row
        )
        return objects.read(self._c, pointer, profile)

    def _row_of(self, array: np.ndarray) -> Array:
        self._c.require(array.dtype.type in DTYPES, "has a space that does not hold numbers")
        start = self._c.add(
            self._load(array, array.ctypes.data), self._c.multiply(self._row, array.strides[0])
        )
        return Array(array.dtype, start, array.shape[1:], array.strides[1:])

    def _read_action(self, action: Tree, space: Tree) -> Value:
        c, c.site = self._c, (len(self.arguments),)
        if isinstance(action, tuple):
            return Record(tuple, tuple(map(self._read_action, action, space)))
        if isinstance(action, dict):
            c.site = (len(self.arguments), len(action), id(dict))
            table = containers.new_dict(c)
            for key, part in action.items():
                c.set_item(table, Const(key), self._read_action(part, space[key]))
            return table
        row = self._row_of(action)
        if row.shape or type(space) is Box:
            return arrays.copied(c, row)
        return Number(int, scalars.as_dtype(c, scalars.load(c, row.data, row.dtype), scalars.INT))

    def _write(self, targets: Sequence[Tree], value: Value) -> None:
        """Writes a value into this env's row of some trees of arrays that are alike."""
        c, first = self._c, targets[0]
        if isinstance(first, dict | tuple):
            c.require(c.compare("eq", scalars.as_number(self._call(len, value)).ref, len(first)), _MISFIT)
            for key in first if isinstance(first, dict) else range(len(first)):
                self._write([target[key] for target in targets], c.get_item(value, objects.constant(c, key)))
        elif first.dtype == object:
            kept, index = objects.box(c, self._call(_kept, value)), objects.box(c, Number(int, self._row))
            for array in targets:
                c.call("i32", "@PyObject_SetItem", self._load(array, id(array)), index, kept)
        elif not c.attempt(arrays.as_operands, c, functools.partial(self._write_numbers, targets), value):
            c.leave(_MISFIT)

    def _write_numbers(self, targets: Sequence[np.ndarray], value: Number | Array) -> None:
        c, dtype = self._c, targets[0].dtype

        def convert(number: Number) -> Ref:
            """Only floats may be rounded, to other floats."""
            ref = scalars.convert(c, number.ref, number.dtype, dtype, checked=True)
            if not number.dtype.kind == dtype.kind == "f":
                back = scalars.convert(c, ref, dtype, number.dtype)
                c.require(scalars.compare(c, "eq", number.dtype, back, number.ref), _MISFIT)
            return ref

        first, *others = map(self._row_of, targets)
        arrays.require_shape(c, arrays.shape_of(value), first.shape, _MISFIT)
        arrays.fill(c, first, [value], convert)
        for other in others:
            arrays.cast_into(c, other, first)

    def _write_info(self, info: Value) -> None:
        c, env = self._c, self._env
        for key, part in env.out.info.items():
            c.select(
                functools.partial(self._write_entry, part),
                self._call(_entry, info, objects.constant(c, ((key,),))),
            )
        for metric, keys in env.outcome_writer.keys.items() if env.outcome_writer else ():
            paths = objects.constant(
                c, tuple(tuple(key.split(".", n)) for key in keys for n in range(key.count(".") + 1))
            )
            number = self._call(_outcome, self._call(_entry, info, paths), Number(bool, metric == SUCCESS))
            self._write([env.out.outcomes[metric]], number)

    def _write_mask(self, info: Value, targets: Sequence[np.ndarray]) -> None:
        c = self._c
        c.require(c.truth(self._call(isinstance, info, Const(dict))), "returns an info that is not a dict")
        if isinstance(writer := self._env.mask_reader, masks.MaskWriter):
            asked = c.invoke(self._object(writer.ask), [Number(int, self._row)]) if writer.ask else None
            mask = self._call(
                _flat_mask,
                asked or self._call(masks.mask_in, info),
                objects.constant(c, writer.current.shape[1]),
            )
            self._write(targets, mask)
        elif writer:
            has_none = c.select(lambda mask: Number(bool, is_none(mask)), self._call(masks.mask_in, info))
            c.require(c.truth(has_none), "has an action mask that the run did not expect")

    def _write_entry(self, part: Tree, value: Value) -> None:
        if not is_none(value):
            self._write([part], value)
            return
        for array in tree.leaves(part):
            if array.dtype == object:
                self._write([array], NONE)
            else:
                arrays.cast_into(self._c, self._row_of(array), Number(int, 0))


# The functions below are compiled, never called.


def _single(value: np.ndarray | float) -> float:
    return value.item() if isinstance(value, np.ndarray) else value


def _score(tap: Tree, reward: float) -> object:
    return np.float32(_single(reward)) if tap is None else tap.take()


def _kept(value: object) -> object:
    return (
        value if value is None or isinstance(value, str | int | float | np.generic) else copy.deepcopy(value)
    )


def _entry(info: Mapping[str, object], paths: Sequence[Sequence[str]]) -> object:
    for path in paths:
        inner: object = info
        for key in path:
            inner = inner.get(key) if isinstance(inner, dict) else None
        if inner is not None:
            return inner
    return None


def _outcome(value: object, may_be_anything: bool) -> float:
    if isinstance(value, int | float | np.number | np.bool_):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1:
        return float(value.item())
    assert value is None or may_be_anything
    return np.nan


def _flat_mask(mask: Tree, size: int) -> np.ndarray:
    if mask is None:
        return np.ones(size, bool)
    is_nested = isinstance(mask, tuple | list) and np.ndim(mask[0]) > 0
    flat = np.concatenate(mask) if is_nested else np.asarray(mask).flatten()
    assert flat.dtype.kind != "f" or ((flat >= 0) & np.isfinite(flat)).all()
    return flat != 0
