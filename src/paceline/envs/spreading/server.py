"""Runs in a worker: rehearses what a share of a batch's envs has been through, and then steps that share."""

import pickle
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.envs.masks import MaskWriter
from paceline.envs.parallel import call_env_method, seed_global_rngs
from paceline.envs.serial import SerialEnv
from paceline.envs.spreading.side_effects import SideEffectGuard
from paceline.runtime import seeding
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree
from paceline.workers import SharedMemory
from paceline.workers.child import Failure
from paceline.workers.process import waking_promptly_if_it_sleeps
from paceline.workers.shared import Layout

_FEWEST_STEPS_TO_TELL = 16
_GLOBAL_RNG = "a global random number generator"
_DIFFERS = "a copy in a worker gave other results from the same seed and actions"


class Recorded(NamedTuple):
    """Holds a `reset`, a `step` or another `call` of the whole batch, and a digest of each env's results."""

    method: str
    args: tuple[Any, ...]
    digests: list[int] | None = None


class Reply(NamedTuple):
    """Holds what a worker's step or reset has made that shared memory does not take."""

    streams: list[tuple[int, Any]]
    """Has the number of each env that has begun an episode, and the RNG state that it began from."""
    objects: list[list[object]]


class Outputs:
    """Lists the arrays that a `SerialEnv` writes, and carries some of their rows from process to process."""

    def __init__(self, env: SerialEnv) -> None:
        writer, self._num_envs = env.mask_reader, env.num_envs
        masks = [writer.current, writer.following] if isinstance(writer, MaskWriter) else []
        arrays: list[np.ndarray] = [*env.out.arrays(), *masks]
        self._of_reset = {id(array) for array in (*tree.leaves(env.out.obs), *masks[:1])}
        self._numbers = [array for array in arrays if array.dtype != object]
        self._objects = [array for array in arrays if array.dtype == object]
        self.layout: Layout = [(array.shape, array.dtype) for array in self._numbers]

    def digests(self, mask: np.ndarray | None, is_step: bool) -> list[int]:
        """Returns a checksum of what a step or a reset has written for each env, or 0 outside `mask`."""
        numbers, objects = (
            [x for x in own if self._is_written(x, is_step)] for own in (self._numbers, self._objects)
        )
        columns = [np.ascontiguousarray(x).reshape(self._num_envs, -1).view(np.uint8) for x in numbers]
        rows = np.concatenate([np.empty((self._num_envs, 0), np.uint8), *columns], axis=1)
        digests = [0] * self._num_envs
        for row in _rows_in(mask, range(self._num_envs)):
            digests[row] = zlib.crc32(repr([x[row] for x in objects]).encode(), zlib.crc32(rows[row]))
        return digests

    def share(self, memory: SharedMemory, own: slice, shared: slice, layout: Layout | None = None) -> None:
        """Pairs the rows `own` with the rows `shared` of the whole batch's arrays in `memory`."""
        pairs = zip(self._numbers, memory.map(layout or self.layout), strict=True)
        self._rows, self._pairs = own, [(ours[own], theirs[shared]) for ours, theirs in pairs]

    def write_shared(self) -> list[list[object]]:
        """Copies the numbers to shared memory, and returns the other values, such as text."""
        for own, shared in self._pairs:
            shared[...] = own
        return [array.tolist() for array in self._objects]

    def read_shared(self, mask: np.ndarray | None, is_step: bool) -> None:
        rows = ... if mask is None else mask[self._rows]
        for array, (own, shared) in zip(self._numbers, self._pairs, strict=True):
            if self._is_written(array, is_step):
                own[rows] = shared[rows]

    def read_objects(
        self, objects: list[list[object]], ids: range, mask: np.ndarray | None, is_step: bool
    ) -> None:
        """Takes what `write_shared` has returned for the envs `ids`."""
        for array, values in zip(self._objects, objects, strict=True):
            for row in _rows_in(mask, ids) if self._is_written(array, is_step) else ():
                array[row] = values[row - ids.start]

    def _is_written(self, array: np.ndarray, is_step: bool) -> bool:
        return is_step or id(array) in self._of_reset


class ShareServer:
    """Holds copies of the envs `ids`, without the batch's transforms. `layout` is that of its `Outputs`.

    `build` comes pickled, since loading it may import the user's code, which the guard has to see.
    """

    def __init__(self, build: bytes, ids: range, layout: Layout) -> None:
        self._guard, self._layout, self._rows = SideEffectGuard(), layout, slice(ids.start, ids.stop)
        self._error: Exception | None = None
        try:
            whole = pickle.loads(build)(ids)
        except Exception as error:
            self._error = error
            return
        self._env: SerialEnv = whole.innermost_env
        self._env.built_from, self._outputs = whole.built_from, Outputs(self._env)
        seed_global_rngs(ids.start)
        self._rngs = _global_rngs()

    def rehearse(self, recorded: Sequence[Recorded]) -> str | None:
        """Repeats these calls. Returns why the copies cannot stand in for the envs, if they cannot."""
        try:
            if self._error:
                raise self._error
            with waking_promptly_if_it_sleeps(max(len(recorded), _FEWEST_STEPS_TO_TELL)):
                is_alike = all(map(self._repeat, recorded))
        except Exception as error:
            return self._guard.blocked or f"a copy in a worker raised {error!r:.200}"
        if _global_rngs() != self._rngs:
            return f"the env draws from {_GLOBAL_RNG}"
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            return "each copy of the env would take memory on the GPU"
        return self._guard.blocked or (None if is_alike else _DIFFERS)

    def compare(self, constants: Mapping[str, object]) -> str | None:
        """Returns which of the batch's `constants` is another here. It may be used only late in the run."""
        own = tracker.constants() if (tracker := self._env.state_tracker) else {}
        name = next((name for name, digest in constants.items() if own.get(name, digest) != digest), None)
        return name and f"{name} has another value each time that the env's module is imported"

    def take_over(self, actions: SharedMemory, action_layout: Layout, results: SharedMemory) -> None:
        leaves = [array[self._rows] for array in actions.map(action_layout)]
        self._action: Tree = tree.unflatten(spaces.zeros(self._env.action_space, 0), leaves)
        self._outputs.share(results, slice(None), self._rows, self._layout)
        self._guard.lift()

    def reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> Reply | list[Failure] | None:
        return self._serve(self._reset, seeds, mask)

    def step(self, mask: np.ndarray | None = None) -> Reply | list[Failure] | None:
        return self._serve(self._env.step_here, self._action, self._own(mask))

    def call(self, method: str, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
        return call_env_method(self._env, method, self._own_arguments(method, args), kwargs)

    def shared_changes(self) -> list[str]:
        """Names the state of the whole process that the envs have changed."""
        changes = tracker.shared_changes() if (tracker := self._env.state_tracker) else []
        return changes + [_GLOBAL_RNG] * (_global_rngs() != self._rngs)

    def close(self) -> None:
        if not self._guard.is_on:  # Until then the batch has the real envs, and closes those.
            self._env.close()

    def _repeat(self, entry: Recorded) -> bool:
        if entry.digests is None:
            method, args, kwargs = entry.args
            getattr(self._env, method)(*self._own_arguments(method, args), **kwargs)
            return True
        argument, mask = entry.args
        if entry.method == "step":
            self._env.step_here(tree.map_leaves(lambda leaf: leaf[self._rows], argument), self._own(mask))
        else:
            self._reset(argument, mask)
        return self._outputs.digests(self._own(mask), entry.method == "step") == entry.digests[self._rows]

    def _reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> None:
        self._env.reset_here(seeds and seeds[self._rows], self._own(mask))
        self._env.awaits_seeded_reset = False

    def _serve(self, method: Callable[..., None], *args: object) -> Reply | list[Failure] | None:
        """Returns None, which needs no pickle, if there is nothing to tell. It returns an error too."""
        before = self._env.episode_streams("get")
        try:
            method(*args)
        except Exception as error:
            return [Failure.of(error)]
        objects = self._outputs.write_shared()
        pairs = enumerate(zip(before, self._env.episode_streams("get"), strict=True), self._rows.start)
        streams = [(index, new) for index, (old, new) in pairs if new is not old]
        return Reply(streams, objects) if streams or objects else None

    def _own(self, mask: np.ndarray | None) -> np.ndarray | None:
        return None if mask is None else mask[self._rows]

    def _own_arguments(self, method: str, args: Sequence[Any]) -> Sequence[object]:
        return (args[0], args[1] and args[1][self._rows]) if method == "episode_streams" else args


def _rows_in(mask: np.ndarray | None, rows: range) -> Sequence[int]:
    return rows if mask is None else [row for row in rows if mask[row]]


def _global_rngs() -> object:
    torch = sys.modules.get("torch")
    return seeding.global_rng_state(), torch and bytes(torch.get_rng_state().numpy())
