"""Runs a small `RecurrentPolicy` in compiled kernels."""

import numpy as np
import torch
from torch import nn

from paceline.collect.actors.cpu_actor import CpuActor, are_cpu_float32, build_mlp_actor
from paceline.collect.actors.memory import RecurrentState
from paceline.collect.actors.protocol import BoundActor
from paceline.collect.actors.samplers import EMPTY, numpy_view
from paceline.collect.row_copies import RowCopies
from paceline.envs import BatchedEnv
from paceline.jit import in_place_kernel
from paceline.jit.calls import BoundKernel
from paceline.nn.policy import DeterministicRecurrentPolicy, RecurrentPolicy
from paceline.nn.recurrent import Recurrent
from paceline.specs.tree import Tree
from paceline.tape.kernels import acting

_WEIGHTS = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")


def build_recurrent_actor(
    policy: object, obs: Tree, rng: np.random.Generator, memory: RecurrentState | None
) -> "RecurrentActor | None":
    """Returns an actor for a built-in GRU or LSTM policy, or None if `policy` needs torch."""
    if memory is None or not isinstance(policy, nn.Module):
        return None
    core = policy.policy if type(policy) is DeterministicRecurrentPolicy else policy
    if type(core) is not RecurrentPolicy or type(core.recurrent) is not Recurrent:
        return None
    cell = core.recurrent.cell
    if type(cell) not in (nn.GRUCell, nn.LSTMCell) or not are_cpu_float32(getattr(cell, x) for x in _WEIGHTS):
        return None
    actor = build_mlp_actor(policy, core, obs, rng, extra=cell.weight_ih.numel() + cell.weight_hh.numel())
    return RecurrentActor(core, actor, memory) if actor else None


class RecurrentActor:
    """Runs the recurrent cell between the features that `actor` reads and its MLP."""

    def __init__(self, policy: RecurrentPolicy, actor: CpuActor, memory: RecurrentState) -> None:
        self._policy, self._actor, self._memory = policy, actor, memory
        features, mean, var, clip, *layers = actor.network
        cell_outputs = np.zeros((len(features), policy.recurrent.size), np.float32)
        weights = [numpy_view(getattr(policy.recurrent.cell, name)) for name in _WEIGHTS]
        self._cell = (features, mean, var, clip, *weights, cell_outputs)
        actor.network = (cell_outputs, EMPTY, EMPTY, 0.0, *layers)

    def is_current(self) -> bool:
        return self._actor.is_current()

    def begin(self, steps: int) -> None:
        self._actor.begin(steps)
        self._memory.begin_rollout()
        self._states = np.empty((steps, *self._memory.state.shape), np.float32)
        self.columns = self._actor.columns | {"state": self._states}

    def act(self, t: int) -> Tree:
        self._states[t] = self._memory.state.numpy()
        next_state = np.zeros_like(self._states[t])
        self._actor.read_observations()
        acting.recurrent(*self._cell, self._states[t], next_state)
        action = self._actor.choose_actions(t)
        if size := self._policy.action_size:  # The state ends with the last action.
            raw = self._actor.sampler.raw[t]
            next_state[:, -size:] = raw.clip(-1, 1) if raw.dtype.kind == "f" else raw == np.arange(size)
        self._memory.next_state = torch.from_numpy(next_state)
        return action

    def bind(self, t: np.ndarray, env: BatchedEnv) -> BoundActor:
        state, next_state = np.zeros_like(self._states[0]), np.zeros_like(self._states[0])
        states, cell = RowCopies(t, [state]), BoundKernel(acting.recurrent, *self._cell, state, next_state)
        inner, raw = self._actor.bind_around(t, [*states.calls, cell])
        if size := self._policy.action_size:
            inner.calls.append(BoundKernel(_remember, next_state[:, -size:], raw, raw.dtype.kind == "f"))

        def begin() -> None:
            inner.begin()
            states.point_at([self._states])

        return inner._replace(begin=begin, states=(torch.from_numpy(state), torch.from_numpy(next_state)))


@in_place_kernel
def _remember(target: np.ndarray, raw: np.ndarray, is_continuous: bool) -> None:
    for row, i in np.ndindex(target.shape):
        value = raw[row, i if is_continuous else 0]
        target[row, i] = (-1 if value < -1 else 1 if value > 1 else value) if is_continuous else value == i
