"""Runs in a worker: rehearses what a share of a batch's envs has been through, and then steps that share."""

import pickle
import sys
import zlib
from collections.abc import Callable, Sequence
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
from paceline.workers.shared import Layout

_GLOBAL_RNG = "a global random number generator"
_DIFFERS = "a copy in a worker gave other results from the same seed and actions"


class Recorded(NamedTuple):
    """Holds a `reset`, a `step` or another `call` of the whole batch, and a digest of each env's results."""

    method: str
    args: tuple[Any, ...]
    digests: list[int] | None = None


class Outputs:
    """Lists the arrays that a `SerialEnv` writes, and copies some of their rows to or from shared memory."""

    def __init__(self, env: SerialEnv) -> None:
        writer = env.mask_reader
        masks = [writer.current, writer.following] if isinstance(writer, MaskWriter) else []
        self._arrays: list[np.ndarray] = [*env.out.arrays(), *masks]
        of_reset = {id(array) for array in (*tree.leaves(env.out.obs), *masks[:1])}
        self._is_of_reset = [id(array) in of_reset for array in self._arrays]
        self._num_envs = env.num_envs
        self.layout: Layout = [(array.shape, array.dtype) for array in self._arrays]

    def digests(self, mask: np.ndarray | None, is_step: bool) -> list[int]:
        """Returns a checksum of what a step or a reset has written for each env, or 0 outside `mask`."""
        arrays = [
            x for x, of_reset in zip(self._arrays, self._is_of_reset, strict=True) if is_step or of_reset
        ]
        rows = np.hstack([np.ascontiguousarray(x).reshape(self._num_envs, -1).view(np.uint8) for x in arrays])
        return [zlib.crc32(row) if mask is None or mask[index] else 0 for index, row in enumerate(rows)]

    def share(self, memory: SharedMemory, own: slice, shared: slice, layout: Layout | None = None) -> None:
        """Pairs the rows `own` with the rows `shared` of the whole batch's arrays in `memory`."""
        mapped = memory.map(layout or self.layout)
        self._rows = own
        self._pairs = [(ours[own], theirs[shared]) for ours, theirs in zip(self._arrays, mapped, strict=True)]

    def write_shared(self) -> None:
        for own, shared in self._pairs:
            shared[...] = own

    def read_shared(self, mask: np.ndarray | None, is_step: bool) -> None:
        if mask is None and is_step:
            for own, shared in self._pairs:
                own[...] = shared
            return
        rows = ... if mask is None else mask[self._rows]
        for (own, shared), of_reset in zip(self._pairs, self._is_of_reset, strict=True):
            if is_step or of_reset:
                own[rows] = shared[rows]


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
            is_alike = all(map(self._repeat, recorded))
        except Exception as error:
            return self._guard.blocked or f"a copy in a worker raised {error!r:.200}"
        if _global_rngs() != self._rngs:
            return f"the env draws from {_GLOBAL_RNG}"
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            return "each copy of the env would take memory on the GPU"
        return self._guard.blocked or (None if is_alike else _DIFFERS)

    def take_over(self, actions: SharedMemory, action_layout: Layout, results: SharedMemory) -> None:
        leaves = [array[self._rows] for array in actions.map(action_layout)]
        self._action: Tree = tree.unflatten(spaces.zeros(self._env.action_space, 0), leaves)
        self._outputs.share(results, slice(None), self._rows, self._layout)
        self._guard.lift()

    def reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> list[object] | None:
        return self._serve(self._reset, seeds, mask)

    def step(self, mask: np.ndarray | None = None) -> list[object] | None:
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

    def _serve(self, method: Callable[..., None], *args: object) -> list[object] | None:
        """Returns the number and the RNG state of each env that has begun an episode, or else the error."""
        before = self._env.episode_streams("get")
        try:
            method(*args)
        except Exception as error:
            return [Failure.of(error)]
        self._outputs.write_shared()
        pairs = enumerate(zip(before, self._env.episode_streams("get"), strict=True), self._rows.start)
        return [(index, new) for index, (old, new) in pairs if new is not old] or None

    def _own(self, mask: np.ndarray | None) -> np.ndarray | None:
        return None if mask is None else mask[self._rows]

    def _own_arguments(self, method: str, args: Sequence[Any]) -> Sequence[object]:
        return (args[0], args[1] and args[1][self._rows]) if method == "episode_streams" else args


def _global_rngs() -> object:
    torch = sys.modules.get("torch")
    return seeding.global_rng_state(), torch and bytes(torch.get_rng_state().numpy())
