"""Runs any callable as a policy, on tensors."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from paceline.collect.actors.memory import RecurrentState
from paceline.collect.columns import Rollout, as_tensor, empty_column
from paceline.collect.placement import Placement
from paceline.envs import BatchedEnv, arrays
from paceline.envs.arrays import Array
from paceline.envs.convert import Mismatch, writer
from paceline.errors import UsageError
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree

_ENV_KEYS = {"obs", "next_obs", "reward", "terminated", "truncated", "valid", "info"}
_RESERVED_KEYS = _ENV_KEYS | {"first", "env_id", "policy_version"}


class TorchActor:
    """Calls the policy at each step, and records its actions and any extra outputs."""

    def __init__(
        self,
        policy: Callable[..., Tree],
        env: BatchedEnv,
        memory: RecurrentState | None,
        placement: Placement,
    ) -> None:
        self._policy, self._env, self._memory, self._placement = policy, env, memory, placement
        self._device, self._dtype = placement.transfer_device(policy, env.device), placement.policy_dtype
        self._obs, self._is_obs_nested = env.out.obs, isinstance(env.out.obs, dict | tuple)
        row = spaces.zeros(env.action_space, env.num_envs)
        self._action_row = tree.map_leaves(lambda array: arrays.place(array, env.device), row)
        self._is_action_nested = isinstance(row, dict | tuple)
        self._space_has_action_key = isinstance(row, dict) and "action" in row

    def is_current(self) -> bool:
        """Returns False once the policy has moved to another device."""
        return self._placement.transfer_device(self._policy, self._env.device) == self._device

    def begin(self, steps: int) -> None:
        self._steps, is_on_host = steps, self._env.device is None
        self._actions = tree.map_leaves(lambda row: empty_column(row, steps), self._action_row)
        self._write_action = writer(self._actions, ("action",)) if is_on_host else self._copy_action
        self.columns: Rollout = {"action": self._actions}
        self._extras: list[tuple[tree.Path, Tree, torch.Size]] = []
        self._output_count = 0
        if self._memory:
            self._memory.begin_rollout()

    def act(self, t: int) -> Tree:
        obs = tree.map_leaves(self._to_input, self._obs) if self._is_obs_nested else self._to_input(self._obs)
        if self._memory:
            output, self._memory.next_state = self._call_recurrent(obs, self._memory.state)
        else:
            output = self._policy(obs)
        if self._dtype is not None:
            output = tree.map_leaves(self._to_float32, output)
        action = output
        if type(output) is not Tensor and self._has_action_entry(output):
            action = output["action"]
            self._record_extras(output, t)
        elif self._extras:
            raise UsageError("The policy returned a dict at one step and a bare action at another.")
        if type(action) is Tensor and self._env.device is None:
            action = (action.float() if action.dtype is torch.bfloat16 else action).numpy(force=True)
        try:
            self._write_action(t, action)
        except Mismatch as mismatch:
            raise UsageError(
                f"The policy's {mismatch} for {self._env.num_envs} envs. A policy returns a batch of actions "
                f'in {self._env.action_space}, or a dict with them under "action".'
            ) from None
        return self._action_at(t)

    def _action_at(self, t: int) -> Tree:
        if self._is_action_nested:
            return tree.map_leaves(lambda array: array[t], self._actions)
        return self._actions[t]

    def _to_input(self, array: Array) -> Array:
        """Returns a copy that the policy may keep or change, without touching the env or the rollout."""
        value = as_tensor(array.copy()) if isinstance(array, np.ndarray) else array.clone()
        if self._device is not None and isinstance(value, Tensor):
            value = value.to(self._device, non_blocking=self._device.type == "cuda")
        if self._dtype is not None and isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self._dtype)
        return value

    def _to_float32(self, value: object) -> object:
        """Widens an output in `policy_dtype`, so that all workers' rollouts have the same dtypes."""
        return value.float() if isinstance(value, Tensor) and value.dtype is self._dtype else value

    def _call_recurrent(self, obs: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Returns the output with the state that went in, as a row records it, and the next state."""
        output = self._policy(obs, tree.map_leaves(torch.clone, state))
        if not tree.is_mapping(output) or "state" not in output or "action" not in output:
            raise UsageError('A policy with initial_state() must return a dict with "action" and "state".')
        return {**output, "state": state}, output["state"]

    def _has_action_entry(self, output: Tree) -> bool:
        """Returns whether `output` holds the action under `"action"`, rather than being a Dict action."""
        if not tree.is_mapping(output) or "action" not in output:
            return False
        return not self._space_has_action_key or tree.is_mapping(output["action"])

    def _record_extras(self, output: Mapping[str, Tree], t: int) -> None:
        if t == 0 and not self._output_count:
            self._allocate_extras(output)
        try:
            if len(output) != self._output_count:
                raise KeyError
            for path, column, shape in self._extras:
                value = tree.get(output, path)
                if type(value) is not Tensor:
                    value = _as_row(value)
                if value.shape != shape:
                    raise KeyError
                needs_numpy = type(column) is not Tensor and type(value) is Tensor
                column[t] = value.numpy(force=True) if needs_numpy else value
        except KeyError:
            problem = "The keys or shapes of the policy's output changed from one step to the next."
            raise UsageError(problem) from None

    def _allocate_extras(self, output: Mapping[str, Tree]) -> None:
        extras = {key: tree.map_leaves(_as_row, value) for key, value in output.items() if key != "action"}
        if taken := _RESERVED_KEYS.intersection(extras):
            raise UsageError(f"The policy's output has {sorted(taken)}, which the rollout uses. Rename them.")
        for path, value in tree.items(extras):
            if value.shape[:1] != (self._env.num_envs,):
                raise UsageError(
                    f"The policy's {tree.name(path)} has shape {tuple(value.shape)}, but everything that it "
                    f"returns must have one row for each of the {self._env.num_envs} envs."
                )
        columns = tree.map_leaves(lambda value: empty_column(_prefer_numpy(value), self._steps), extras)
        self.columns |= columns
        self._extras = [(path, column, column.shape[1:]) for path, column in tree.items(columns)]
        self._output_count = len(output)

    def _copy_action(self, t: int, action: Tree) -> None:
        """Checks an action for an env that works on tensors, and writes it into row `t`."""
        for path, column in tree.items(self._actions):
            name, wanted = tree.name(("action", *path)), column.shape[1:]
            try:
                value = torch.as_tensor(tree.get(action, path))
            except (KeyError, IndexError, TypeError, RuntimeError):
                raise Mismatch(f"output has no tensor for {name}") from None
            if value.shape != wanted:
                raise Mismatch(f"{name} has shape {tuple(value.shape)}, but should have {tuple(wanted)}")
            if value.is_floating_point() and not column.is_floating_point():
                raise Mismatch(f"{name} is {value.dtype}, but should be {column.dtype}")
            column[t] = value


def _prefer_numpy(row: Array) -> Array:
    """Returns a CPU tensor as a NumPy array, which stores a row in a tenth of torch's time."""
    if type(row) is Tensor and row.is_cpu and row.dtype != torch.bfloat16:
        return row.numpy(force=True)
    return row


def _as_row(value: Tree) -> Array:
    """Returns a tensor if `value` holds numbers, and otherwise an array of Python objects."""
    value = value.tolist() if tree.wraps_objects(type(value)) else value
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        is_batch = isinstance(value, list | np.ndarray)
        return np.fromiter(value, object) if is_batch else np.array(value, object)
