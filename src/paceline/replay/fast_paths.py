"""Writes a plain rollout, or reads a plain batch, in one compiled call.

An off-policy loop moves a few small rows at a time. The general path in `transitions` then spends far longer
on checking and allocating than on copying. All other cases take that path, which also reports any errors.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline import jit
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call
from paceline.replay import addresses, blocks
from paceline.replay import ring as rings
from paceline.replay import table as tables
from paceline.replay.blocks import Array
from paceline.replay.protocols import Batch
from paceline.replay.ring import DRAWS, MAX_ENVS, OPEN, UNFINISHED, WRITTEN, Ring
from paceline.replay.table import ColumnReader, Table, gather
from paceline.specs import tree

_MARKS = {
    "terminated": torch.bool,
    "truncated": torch.bool,
    "first": torch.bool,
    "valid": torch.bool,
    "env_id": torch.int64,
}
_REWARD, _TERMINATED = ("reward",), ("terminated",)
# These are the parts of a step that a column may hold, in the order of `rings.add_steps`' slots.
_FIELD, _SUCCESSOR, _OBSERVATION, _NOT_STORED = range(4)

RolloutAddresses = tuple[Array, int, int]
"""Holds the addresses of a rollout's tensors, and its numbers of steps and envs."""


class RolloutWriter:
    """Writes rollouts of contiguous CPU tensors that have the layout of the buffer's first rollout."""

    def __init__(self, ring: Ring, table: Table) -> None:
        self._ring, self._slots = ring, np.empty((3, 1), np.int64)
        self._step = (np.empty(1, np.int64), np.empty(1, bool), np.empty(1, bool))
        self._expected: dict[tree.Path, tuple[int, tuple[int, ...], torch.dtype]] = {}
        if ring.history or not all(map(table.is_plain, table.paths)):
            return
        sources = [(path, path, _OBSERVATION if path[0] == "obs" else _FIELD) for path in table.paths]
        sources += [(("next_obs", *path[1:]), path, _SUCCESSOR) for path in table.paths if path[0] == "obs"]
        plan, expected = [], {}
        for index, (source, path, part) in enumerate(sources):
            column = blocks.to_host(table.columns[path])
            plan.append((*table.address_of(path), part))
            expected[source] = (index, column.shape[1:], blocks.to_tensor(np.empty(0, column.dtype)).dtype)
        expected["valid",] = (len(plan), (), torch.bool)
        self._plan = np.array([*plan, (0, 0, 0, _NOT_STORED)], np.int64)
        if all(expected[name,][1:] == ((), dtype) for name, dtype in _MARKS.items() if (name,) in expected):
            self._marks = np.array([expected.get((name,), (-1,))[0] for name in _MARKS])
            self._expected = expected

    def locate(self, rollout: Batch) -> RolloutAddresses | None:
        """Returns the rollout's addresses, or None if it has to take the general path."""
        expected, leaves = self._expected, tree.items(rollout)
        if not expected or len(leaves) != len(expected) - ("valid" not in rollout):
            return None
        sources, leading = [0] * (len(expected) + 1), None  # the last stays 0, for marks that are absent
        for path, leaf in leaves:
            if type(leaf) is not Tensor or path not in expected or not (leaf.is_cpu and leaf.is_contiguous()):
                return None
            (index, shape, dtype), leading = expected[path], leading or tuple(leaf.shape[:2])
            if leaf.shape != leading + shape or leaf.dtype is not dtype or leaf.is_neg() or leaf.is_conj():
                return None
            sources[index] = leaf.data_ptr()
        return None if leading is None or len(leading) < 2 else (np.array(sources), leading[0], leading[1])

    def write(self, located: RolloutAddresses | None) -> bool:
        """Returns whether the rollout was written. If it was not, nothing has changed."""
        return located is not None and _write(*self._arguments(*located))

    def bind(self, located: RolloutAddresses) -> BoundKernel:
        """Returns a quicker `write(located)`."""
        return BoundKernel(_write, *self._arguments(*located))

    def _arguments(self, sources: Array, steps: int, num_envs: int) -> tuple[object, ...]:
        return self._ring, self._plan, sources, self._marks, steps, num_envs, *self._step, self._slots


@in_place_kernel
def _write(
    ring: Ring,
    plan: Array,
    sources: Array,
    marks: Array,
    steps: int,
    num_envs: int,
    env: Array,
    follows: Array,
    ended: Array,
    slots: Array,
) -> bool:
    terminated, truncated, first = sources[marks[0]], sources[marks[1]], sources[marks[2]]
    valid, env_ids, capacity = sources[marks[3]], sources[marks[4]], len(ring.kinds)
    for row in range(steps * num_envs):
        if not 0 <= (addresses.int64_at(env_ids + 8 * row) if env_ids else row % num_envs) < MAX_ENVS:
            return False
    ring.counters[UNFINISHED] = ring.counters[WRITTEN] + 1
    for row in range(steps * num_envs):
        if valid and not addresses.flag_at(valid + row):
            continue
        env[0] = addresses.int64_at(env_ids + 8 * row) if env_ids else row % num_envs
        ended[0] = addresses.flag_at(terminated + row) or addresses.flag_at(truncated + row)
        tail = ring.tails[env[0]] - 1
        same = tail >= rings.oldest(ring) and ring.kinds[tail % capacity] == OPEN
        same = same and not (first != 0 and addresses.flag_at(first + row))
        for column in range(len(plan)):
            base, stride, size, part = plan[column, 0], plan[column, 1], plan[column, 2], plan[column, 3]
            if same and part == _OBSERVATION:
                same = addresses.equal(base + tail % capacity * stride, sources[column] + row * size, size)
        follows[0] = same
        rings.add_steps(ring, env, follows, ended, slots)
        for column in range(len(plan)):
            base, stride, size, part = plan[column, 0], plan[column, 1], plan[column, 2], plan[column, 3]
            if part != _NOT_STORED and slots[part, 0] >= 0:
                addresses.copy(base + slots[part, 0] * stride, sources[column] + row * size, size)
    ring.counters[UNFINISHED] = 0
    return True


class BatchReader:
    """Reads one batch after another into the same tensors.

    A batch has the `obs`, `next_obs`, `reward`, `discount`, `index` and `extra_keys` of `size` transitions.
    """

    def __init__(
        self, ring: Ring, table: Table, extra_keys: Sequence[str], size: int, n_step: int, gamma: float
    ) -> None:
        kept = {key: table.schema.nesting[key] for key in ("obs", *extra_keys)}
        paths = [path for path, _ in tree.items(kept)]
        # In `look_ahead`'s window, row 0 is the step, and -1 the successor of the last step that it spans.
        wanted = [(path, 0) for path in paths] + [(path, -1) for path in paths if path[0] == "obs"]
        stacked = table.schema.stacked
        self._reader = ColumnReader(table, [entry for entry in wanted if entry[0] not in stacked])
        block, columns = self._reader.allocate((size,))
        serials, reward, discount = np.empty((1, size), np.int64), *np.empty((2, size), np.float32)
        window, factors = np.empty((n_step + 1, size), np.int64), np.empty((n_step + 1, size), np.float32)
        successors, reader = np.empty(size, np.int64), self._reader
        reading = (serials, window, factors, successors, reader.plan, reader.spans, block)
        sources = np.array([table.address_of(path) for path in (_REWARD, _TERMINATED)])
        self._uniform, self._slots = np.empty(size), np.empty(size, np.int64)
        arguments = (self._slots, gamma, *reading, sources, reward, discount)
        stacking: list[BoundKernel] = []
        if stacked:
            stacking, stacks = _bind_stacking(ring, table, serials[0], successors)
            whole, unstacked = iter(stacks), iter(columns)
            columns = [next(whole if path in stacked else unstacked) for path, _ in wanted]
        self._read = [BoundKernel(_read, ring, self._uniform[:0], *arguments), *stacking]
        self._draw_and_read = [BoundKernel(_read, ring, self._uniform, *arguments), *stacking]
        batch = tree.unflatten(kept | {"next_obs": kept["obs"]}, columns)
        self._batch = tree.map_leaves(
            blocks.to_tensor, batch | {"reward": reward, "discount": discount, "index": serials[0]}
        )

    @staticmethod
    def supports(table: Table, extra_keys: Sequence[str]) -> bool:
        """Returns whether the table holds transitions whose columns are all small."""
        wanted = [path for path in table.paths if path[0] in ("obs", "reward", "terminated", *extra_keys)]
        if not table.schema.chained or not set(wanted) <= set(table.small):
            return False
        kinds = [(table.shapes[path], table.dtypes[path]) for path in (_REWARD, _TERMINATED)]
        return kinds == [((), np.dtype(np.float32)), ((), np.dtype(bool))]

    def sample_uniformly(self, rng: np.random.Generator) -> Batch:
        """Returns the batch that a `UniformSampler` would draw."""
        rng.random(out=self._uniform)
        for call in self._draw_and_read:
            call()
        return self._batch

    def bind_uniform_sampling(self, rng: np.random.Generator) -> tuple[list[Call], Batch]:
        """Returns the calls that `sample_uniformly` makes, and the batch that they fill."""
        return [functools.partial(rng.random, out=self._uniform), *self._draw_and_read], self._batch

    def read(self, slots: Array, weights: Array | None) -> Batch:
        """Returns the batch that starts at these slots."""
        self._slots[:] = slots
        for call in self._read:
            call()
        return self._batch if weights is None else self._batch | {"weight": torch.from_numpy(weights)}


def _bind_stacking(
    ring: Ring, table: Table, serials: Array, successors: Array
) -> tuple[list[BoundKernel], list[Array | None]]:
    """Returns calls that read the frame stacks at `serials` and at `successors`, and those stacks in turn."""
    reader = ColumnReader(table, [(path, k) for k in (0, 1) for path in table.schema.stacked])
    slots = np.empty((2, len(serials), ring.history + 1), np.int64)
    block, stacks = reader.allocate(slots.shape[1:])
    calls = [BoundKernel(rings.frame_slots, ring, x, slots[k]) for k, x in enumerate((serials, successors))]
    return [*calls, BoundKernel(gather, reader.plan, reader.spans, slots.reshape(2, -1), block)], stacks


def _read_transitions(
    ring: Ring,
    uniform: Array,
    slots: Array,
    gamma: float,
    serials: Array,
    window: Array,
    factors: Array,
    successors: Array,
    plan: Array,
    spans: Array,
    block: Array,
    sources: Array,
    reward: Array,
    discount: Array,
) -> None:
    """Fills `block`, `reward` and `discount`. `sources` locates the reward and `terminated` columns.

    Unless `uniform` is empty, it first draws the `slots` with those numbers.
    """
    if len(uniform):
        rings.draw_uniformly(ring, uniform, slots)
        ring.counters[DRAWS] += 1
    rings.follow_spans(ring, slots, serials)
    rings.look_ahead(ring, serials[0], gamma, window, factors, successors)
    gather(plan, spans, window, block)
    for i in range(len(slots)):
        reward[i] = 0
        for k in range(len(window) - 1):
            reward[i] += factors[k, i] * addresses.float32_at(sources[0, 0] + window[k, i] * sources[0, 1])
        terminated = addresses.flag_at(sources[1, 0] + window[-2, i] * sources[1, 1])
        discount[i] = 0 if terminated else factors[-1, i]


_read = jit.outer_kernel(_read_transitions, [addresses, rings, tables], _nrt=False)
