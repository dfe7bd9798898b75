"""A whole rollout as one CUDA graph, for a simulator that says that this is safe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline import cuda_graphs, tree
from paceline.collect.columns import Rollout
from paceline.collect.policy_actor import Memory
from paceline.collect.weights import weights_of
from paceline.envs import BatchedEnv

_REHEARSALS = 2


class RolloutGraph:
    """A simulator cannot be copied, so the rehearsals are real rollouts."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env, self.capturing = env, cuda_graphs.Capturing("A rollout")
        self._made_for: object = None
        self._replay: Callable[[], None] | None = None
        self._rehearsals = 0

    def __call__(self, fill: Callable[[], Rollout], policy: Any, memory: Memory | None) -> Rollout | None:
        """What `fill()` would give. None if the attempt has failed part-way, so the envs need a reset."""
        # A graph holds the simulator's Python values as they were, so setting one calls for another graph.
        changes = self._env.innermost_env.calls_and_sets
        made_for = (memory, changes, [x.data_ptr() for x in weights_of(policy).values()])
        if made_for != self._made_for:
            self._made_for, self._replay, self._rehearsals = made_for, None, 0
        try:
            if self._rehearsals < _REHEARSALS:
                return self._rehearse(fill)
            if self._replay is None:
                self._record(fill, memory)
        except RuntimeError as error:
            if self._rehearsals == 1 or isinstance(error, torch.OutOfMemoryError):
                raise  # the first rehearsal is a rollout like any other
            self.capturing.give_up(error)
            return None
        assert self._replay
        self._replay()
        return tree.map_leaves(Tensor.clone, self._columns)

    def _rehearse(self, fill: Callable[[], Rollout]) -> Rollout:
        self._rehearsals += 1
        is_last, before = self._rehearsals == _REHEARSALS, self._attributes(Tensor)
        with cuda_graphs.rehearsing(self._env.device, refuse_waits=is_last):
            columns = fill()
        # A replay would read the old tensor for ever, and so start each rollout from the same state.
        after = self._attributes(Tensor)
        replaced = [
            name for name in before if name in after and after[name].data_ptr() != before[name].data_ptr()
        ]
        if is_last and replaced:
            self.capturing.give_up(f"the simulator replaces its tensor {replaced[0]}. Change it in place.")
        return columns

    def _record(self, fill: Callable[[], Rollout], memory: Memory | None) -> None:
        kept = memory and tree.map_leaves(Tensor.clone, memory.state)

        def rollout() -> Rollout:
            if memory is None:
                return fill()
            memory.state = kept
            columns = fill()
            memory.state = tree.map_leaves(Tensor.copy_, kept, memory.state)
            return columns

        generators = [x for x in self._attributes(torch.Generator).values() if x.device.type == "cuda"]
        self._replay, self._columns = cuda_graphs.record(rollout, self._env.device, generators)

    def _attributes(self, kind: type) -> dict[str, Any]:
        owned = (getattr(layer, "__dict__", {}).items() for layer in self._env.layers())
        return {name: value for own in owned for name, value in own if isinstance(value, kind)}
