"""Defines the transforms of actions and rewards."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from paceline.envs.arrays import Array, constant
from paceline.envs.transforms.base import Transform
from paceline.errors import UsageError
from paceline.specs.tree import Tree

if TYPE_CHECKING:
    from paceline.envs.bound import BoundStep


def same_action(action: Tree) -> Tree:
    """Is the function of a `MapAction` that changes only the space."""
    return action


class MapAction(Transform):
    """Lets the policy act in `space`. `function` turns a batch of the policy's actions into the env's."""

    def __init__(self, function: Callable[[Tree], Tree], space: Space) -> None:
        self.function, self.space = function, space

    def _spaces(self) -> tuple[Space, Space]:
        return self.env.observation_space, self.space

    def _step(self, action: Tree, mask: Array | None) -> None:
        self.env.step(self.function(action), mask)

    def _bind_step(self, action: Tree) -> "BoundStep | None":
        return self._bind_around([], action, [], "function") if self.function is same_action else None


class ClipAction(Transform):
    """Takes any real action, and clips it to the env's Box."""

    def _spaces(self) -> tuple[Space, Space]:
        inner = _continuous_actions(self)
        return self.env.observation_space, Box(-np.inf, np.inf, inner.shape, inner.dtype.type)

    def _attach(self) -> None:
        inner = _continuous_actions(self)
        self._low, self._high = (constant(bound, self.out.reward) for bound in (inner.low, inner.high))

    def _step(self, action: Array, mask: Array | None) -> None:
        self.env.step(action.clip(self._low, self._high), mask)

    def _bind_step(self, action: np.ndarray) -> "BoundStep | None":
        return self._bind_clipping(action, None)

    def _bind_clipping(self, action: np.ndarray, span: tuple[float, float] | None) -> "BoundStep | None":
        """Binds the clipping of actions. Given their start and their width, it first rescales them."""
        from paceline.envs.transforms import kernels
        from paceline.jit.calls import BoundKernel, Call

        if action.dtype not in (np.float32, np.float64):
            return None
        clipped, bounds = np.zeros_like(action), (self._low.reshape(-1), self._high.reshape(-1))
        target, source = (array.reshape(self.num_envs, -1) for array in (clipped, action))
        calls: list[Call] = [BoundKernel(kernels.clip, target, target if span else source, *bounds)]
        if span:
            calls.insert(
                0, BoundKernel(kernels.rescale, target, source, *map(action.dtype.type, span), *bounds)
            )
        return self._bind_around(calls, clipped, [], "low", "high", "_low", "_high")


class RescaleAction(ClipAction):
    """Takes actions from `low` to `high`, and maps them linearly onto the env's Box."""

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not low < high:
            raise UsageError(f"RescaleAction needs low < high, not {low} and {high}.")
        self.low, self.high = low, high

    def _spaces(self) -> tuple[Space, Space]:
        inner = _continuous_actions(self)
        if not inner.is_bounded():
            raise UsageError(f"RescaleAction needs bounded actions, but the env's are {inner}.")
        return self.env.observation_space, Box(self.low, self.high, inner.shape, inner.dtype.type)

    def _step(self, action: Array, mask: Array | None) -> None:
        fraction = (action - self.low) / (self.high - self.low)
        super()._step(self._low + fraction * (self._high - self._low), mask)

    def _bind_step(self, action: np.ndarray) -> "BoundStep | None":
        keeps_dtype = np.result_type(action, self.low, self.high) == action.dtype
        return self._bind_clipping(action, (self.low, self.high - self.low)) if keeps_dtype else None


class MapReward(Transform):
    """Applies `function` to each batch of rewards. Episode returns still add up the env's own rewards."""

    owns = ("reward",)

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self.function = function

    def _step(self, action: Tree, mask: Array | None) -> None:
        self.env.step(action, mask)
        self._map_reward()

    def _bind_step(self, action: Tree) -> "BoundStep":
        return self._bind_around([], action, [self._map_reward])

    def _map_reward(self) -> None:
        self.out.reward[...] = self.function(1 * self.env.out.reward)  # 1 * copies the array


class ScaleReward(MapReward):
    """Multiplies rewards by `factor`."""

    def __init__(self, factor: float) -> None:
        super().__init__(lambda reward: reward * factor)


class ClipReward(MapReward):
    """Clips rewards to the range from `low` to `high`."""

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        if not low <= high:
            raise UsageError(f"ClipReward needs low <= high, not {low} and {high}.")
        super().__init__(lambda reward: reward.clip(low, high))


def _continuous_actions(transform: Transform) -> Box:
    space = transform.env.action_space
    if not isinstance(space, Box) or space.dtype.kind != "f":
        raise UsageError(f"{type(transform).__name__} needs continuous actions, but the env's are {space}.")
    return space
