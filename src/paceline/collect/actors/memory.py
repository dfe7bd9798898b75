"""Carries a recurrent policy's state from one step to the next."""

import numpy as np
import torch
from torch import Tensor

from paceline.envs import BatchedEnv, Step, arrays
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel, Call
from paceline.jit.copies import bytes_of
from paceline.nn.protocols import StatefulPolicy
from paceline.specs import tree
from paceline.specs.tree import Tree


class RecurrentState:
    """Is shared by a collector and its actor, which reads `state` and sets `next_state`."""

    def __init__(self, env: BatchedEnv, policy: StatefulPolicy) -> None:
        self._env, self.policy = env, policy
        self.state: Tree = None
        self.next_state: Tree = None

    def begin_rollout(self) -> None:
        self.initial = self.policy.initial_state(self._env.num_envs)  # It may be learned, so it is reread.
        if self.state is None:
            self.state = tree.map_leaves(torch.clone, self.initial)

    def advance(self) -> None:
        """Moves to `next_state` after an env step, or to the initial state where a new episode starts."""
        out, state = self._env.out, self.next_state
        starts = out.terminated | out.truncated | ~out.valid
        if arrays.may_be_set(starts):
            mask = torch.from_numpy(starts) if isinstance(starts, np.ndarray) else starts

            def reset(value: Tensor, initial: Tensor) -> Tensor:
                return torch.where(mask.to(value.device).view(-1, *[1] * (value.ndim - 1)), initial, value)

            state = tree.map_leaves(reset, state, self.initial)
        self.state = state

    def bind(self, state: Tree, next_state: Tree) -> "BoundState":
        return BoundState(self, self._env.out, state, next_state)


class BoundState:
    """Keeps the state in fixed, contiguous tensors from `begin` to `end`. Its `calls` do `advance` there."""

    def __init__(self, memory: RecurrentState, out: Step, state: Tree, next_state: Tree) -> None:
        self._memory, self._state, self._initial = memory, state, tree.map_leaves(torch.clone, state)
        flags = out.terminated, out.truncated, out.valid
        self.calls: list[Call] = [
            BoundKernel(_advance, *(bytes_of(part.numpy()) for part in parts), *flags)
            for parts in zip(*map(tree.leaves, (state, next_state, self._initial)), strict=True)
        ]

    def begin(self) -> None:
        tree.map_leaves(Tensor.copy_, self._initial, self._memory.initial)
        self._memory.state = tree.map_leaves(Tensor.copy_, self._state, self._memory.state)

    def end(self) -> None:
        self._memory.state = tree.map_leaves(torch.clone, self._state)


@in_place_kernel
def _advance(
    state: np.ndarray,
    next_state: np.ndarray,
    initial: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    valid: np.ndarray,
) -> None:
    for env in range(len(state)):
        source = initial if terminated[env] or truncated[env] or not valid[env] else next_state
        for i in range(state.shape[1]):
            state[env, i] = source[env, i]
