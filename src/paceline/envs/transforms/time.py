"""Defines the transforms that count, repeat or stack steps."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from paceline.envs.arrays import Array, constant, may_be_set, put
from paceline.envs.transforms.base import Transform, replace_leaves, select_paths
from paceline.errors import UsageError, require_count
from paceline.specs import spaces, tree
from paceline.specs.tree import Path, Tree

if TYPE_CHECKING:
    from paceline.envs.bound import BoundStep
    from paceline.jit.calls import Call


class StepLimit(Transform):
    """Truncates episodes after `steps` steps."""

    owns = ("truncated",)

    def __init__(self, steps: int) -> None:
        self.steps = require_count("steps", steps)

    def _attach(self) -> None:
        if not self.env.partial_reset:
            raise UsageError(
                "StepLimit must reset single envs, which this simulator cannot. Use its own time limit."
            )
        self._elapsed = constant(np.zeros(self.num_envs, np.int64), self.out.reward)

    def _reset(self, seeds: list[int] | None, mask: Array | None) -> None:
        self.env.reset(seed=seeds, mask=mask)
        put(self._elapsed, 0, mask)

    def _step(self, action: Tree, mask: Array | None) -> None:
        inner = self.env.step(action, mask)
        self._elapsed += 1 if mask is None else mask
        due, ended = self._elapsed >= self.steps, inner.terminated | inner.truncated
        put(self.out.truncated, inner.truncated | due, mask)
        if may_be_set(due | ended):
            if may_be_set(cut := due & ~ended):
                self.env.reset(mask=cut)
            put(self._elapsed, 0, due | ended)

    def _bind_step(self, action: Tree) -> "BoundStep":
        from paceline.envs.transforms import kernels
        from paceline.jit.calls import BoundKernel, When

        inner, cut = self.env.out, np.zeros(self.num_envs, bool)
        flags = inner.terminated, inner.truncated, self.out.truncated, cut
        count = BoundKernel(kernels.limit_steps, self._elapsed, self.steps, *flags)
        reset = When(count.result, [lambda: self.env.reset(mask=cut.copy())])
        return self._bind_around([], action, [count, reset], "steps", "_elapsed")


class ActionRepeat(Transform):
    """Repeats each action for `times` steps, or until the episode ends, and adds up the rewards."""

    owns = ("reward", "score")

    def __init__(self, times: int) -> None:
        self.times = require_count("times", times)

    def _attach(self) -> None:
        if not self.env.partial_step:
            raise UsageError(
                "ActionRepeat must pause an env whose episode has ended, which this simulator cannot. "
                "Use its own frame skip, or give make_env the single envs instead of a vector env."
            )
        if self.times > 1 and spaces.uses_action_mask(self.observation_space, self.action_space):
            fix = " To ignore the env's masks, add --no-action-masks."
            raise UsageError(
                "ActionRepeat cannot go with an action_mask: a held action may become illegal."
                + (fix if spaces.added_mask(self.observation_space) else "")
            )
        self.out.score = 1 * self.out.reward

    def _step(self, action: Tree, mask: Array | None) -> None:
        out, inner = self.out, self.env.step(action, mask)
        put(out.reward, inner.reward, mask)
        put(out.score, inner.score, mask)
        for _ in range(self.times - 1):
            if may_be_set(ended := inner.terminated | inner.truncated):
                mask = ~ended if mask is None else mask & ~ended
                if not may_be_set(mask):
                    return
            self.env.step(action, mask)
            put(out.reward, out.reward + inner.reward, mask)
            put(out.score, out.score + inner.score, mask)


class FrameStack(Transform):
    """Stacks the last `frames` observations, oldest first, along a new first axis.

    An episode's first stack is filled with its first observation. `keys` picks entries of a dict
    observation. By default, every numeric entry but the action mask is stacked.
    """

    owns = ("obs", "next_obs")

    def __init__(self, frames: int, keys: Sequence[str] | str | None = None) -> None:
        self.frames, self.keys = require_count("frames", frames), keys

    def _spaces(self) -> tuple[Space, Space]:
        space = self.env.observation_space
        self._stacked = select_paths(self, space, self.keys, spaces.is_numeric)
        parts = replace_leaves(spaces.unpack(space), self._stacked, self._stacked_space)
        return spaces.pack(parts), self.env.action_space

    def _stacked_space(self, path: Path, frame: Space) -> Space:
        return batch_space(frame, self.frames)

    def _attach(self) -> None:
        inner, out = self.env.out, self.out
        self._leaves = [
            [tree.get(obs, path) for obs in (out.obs, out.next_obs, inner.obs, inner.next_obs)]
            for path in self._stacked
        ]
        out.obs = replace_leaves(inner.obs, self._stacked, lambda path, _: tree.get(out.obs, path))
        out.next_obs = replace_leaves(inner.next_obs, self._stacked, lambda p, _: tree.get(out.next_obs, p))
        self._watch()  # the wrapped env has checked every frame for NaN

    def _reset(self, seeds: list[int] | None, mask: Array | None) -> None:
        self.env.reset(seed=seeds, mask=mask)
        for stack, _, frame, _ in self._leaves:
            put(stack, frame[:, None], mask)

    def _step(self, action: Tree, mask: Array | None) -> None:
        inner = self.env.step(action, mask)
        starts = inner.terminated | inner.truncated | ~inner.valid
        for stack, next_stack, frame, next_frame in self._leaves:
            put(next_stack[:, :-1], stack[:, 1:], mask)
            put(next_stack[:, -1], next_frame, mask)
            put(stack, next_stack, mask)
            if may_be_set(starts):
                put(stack, frame[:, None], starts if mask is None else starts & mask)

    def _bind_step(self, action: Tree) -> "BoundStep | None":
        from paceline.envs.transforms import kernels
        from paceline.jit.calls import BoundKernel
        from paceline.jit.copies import bytes_of

        flags, calls = (self.env.out.terminated, self.env.out.truncated, self.env.out.valid), list["Call"]()
        for arrays in self._leaves:
            if not all(x.size and x.flags.c_contiguous and x.dtype == arrays[0].dtype for x in arrays):
                return None
            calls.append(BoundKernel(kernels.stack_frames, *map(bytes_of, arrays), *flags))
        return self._bind_around([], action, calls, "_leaves")


class CatFrames(FrameStack):
    """Joins the last `frames` observations, oldest first, along an `axis` that they have already.

    The frames from before an episode's start hold `fill`, which is a number or one frame. That is what
    Stable-Baselines3's `VecFrameStack` does. For a dict observation, `axis` and `fill` may be dicts too.
    """

    def __init__(
        self,
        frames: int,
        axis: int | Mapping[str, int] = -1,
        fill: ArrayLike | Mapping[str, ArrayLike] = 0,
    ) -> None:
        super().__init__(frames)
        self.axis, self.fill = axis, fill

    def _stacked_space(self, path: Path, frame: Space) -> Space:
        axis, fill = self._plan(path, frame)
        assert isinstance(frame, Box)
        ends = np.minimum(frame.low, fill), np.maximum(frame.high, fill)
        low, high = (np.concatenate([end] * self.frames, axis) for end in ends)
        return Box(low, high, dtype=frame.dtype.type)

    def _plan(self, path: Path, frame: Space) -> tuple[int, np.ndarray]:
        """Returns the axis of this leaf, counted from the end, and the frame that it is filled with."""
        name = tree.name(path)
        axis = self.axis.get(name, -1) if isinstance(self.axis, Mapping) else self.axis
        fill = self.fill.get(name, 0) if isinstance(self.fill, Mapping) else self.fill
        if not (isinstance(frame, Box) and -len(frame.shape) <= axis < len(frame.shape)):
            raise UsageError(f"CatFrames needs Boxes that have an axis {axis}, not {frame}. Use FrameStack.")
        if np.shape(fill) not in ((), frame.shape):
            raise UsageError(f"CatFrames' fill must be one number, or have the shape {list(frame.shape)}.")
        return axis % len(frame.shape) - len(frame.shape), np.full(frame.shape, fill, frame.dtype)

    def _attach(self) -> None:
        super()._attach()
        frames = spaces.leaves_of(self.env.observation_space)
        self._plans: list[tuple[int, int, Array]] = []
        for path in self._stacked:
            axis, fill = self._plan(path, frames[path])
            padding = np.concatenate([fill] * self.frames, axis)[None]
            self._plans.append((axis, fill.shape[axis], constant(padding, self.out.reward)))

    def _reset(self, seeds: list[int] | None, mask: Array | None) -> None:
        self.env.reset(seed=seeds, mask=mask)
        self._start_episodes(mask)

    def _step(self, action: Tree, mask: Array | None) -> None:
        inner = self.env.step(action, mask)
        for arrays, (axis, width, _) in zip(self._leaves, self._plans, strict=True):
            stack, next_stack, _, next_frame = (array.swapaxes(1, axis) for array in arrays)
            put(next_stack[:, :-width], stack[:, width:], mask)
            put(next_stack[:, -width:], next_frame, mask)
            put(stack, next_stack, mask)
        if may_be_set(starts := inner.terminated | inner.truncated | ~inner.valid):
            self._start_episodes(starts if mask is None else starts & mask)

    def _start_episodes(self, mask: Array | None) -> None:
        for (stack, _, frame, _), (axis, width, padding) in zip(self._leaves, self._plans, strict=True):
            put(stack, padding, mask)
            put(stack.swapaxes(1, axis)[:, -width:], frame.swapaxes(1, axis), mask)
