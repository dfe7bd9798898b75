"""Batched simulators whose tensors stay on a device and that reset themselves."""

from typing import Any

import torch

from paceline import tree
from paceline.envs.arrays import put
from paceline.envs.base import BatchedEnv, InfoKeys, log
from paceline.envs.convert import Mismatch
from paceline.errors import EnvDataError, UsageError
from paceline.tree import Path, Tree

_FINAL_OBS_KEYS = ("final_obs", "final_observation")


class DeviceAdapter(BatchedEnv):
    """A simulator in the manner of Isaac Lab or ManiSkill as a `BatchedEnv`. Nothing visits the host.

    It has `num_envs`, `device`, `single_observation_space` and `single_action_space`. Its `step` takes and
    returns tensors, and where an episode ends returns the first observation of the next. The last one is
    taken from `info["final_obs"]` or `info["final_observation"]`. If it reports neither, as Isaac Lab does
    not, the observation before stands in for it: close to the truth, and never from another episode.
    """

    partial_reset = partial_step = False
    reads_info = True

    def __init__(self, simulator: Any, info_keys: InfoKeys = ()) -> None:
        self.simulator = simulator
        core = getattr(simulator, "unwrapped", simulator)
        size, obs_space, action_space, device = (
            getattr(simulator if hasattr(simulator, name) else core, name)
            for name in ("num_envs", "single_observation_space", "single_action_space", "device")
        )
        super().__init__(size, obs_space, action_space, info_keys=info_keys, device=device)
        if not all(isinstance(array, torch.Tensor) for array in tree.leaves(self.out.info)):
            raise UsageError("For an env on a device, give each info key its space: info_keys={name: space}.")
        self._warned = self.device.type != "cpu"  # elsewhere, looking would wait for the device

    def _reset(self, seeds: list[int] | None, mask: None) -> None:
        obs, _ = self.simulator.reset(seed=seeds[0] if seeds else None)
        _copy(self.out.obs, obs, ("obs",))

    def _step(self, action: Tree, mask: None) -> None:
        out = self.out
        obs, reward, terminated, truncated, info = self.simulator.step(action)
        for name, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            _copy(getattr(out, name), value, (name,))
        final = next((info[key] for key in _FINAL_OBS_KEYS if key in info), None)
        if final is None and not self._warned and out.truncated.any():
            self._warned = True
            log.warning("The simulator reports no info['final_obs']; the observation before stands in.")
        _copy(out.next_obs, out.obs if final is None else final, ("final_obs",))
        _copy(out.obs, obs, ("obs",))
        going_on = ~(out.terminated | out.truncated)
        tree.map_leaves(lambda next_obs, obs: put(next_obs, obs, going_on), out.next_obs, out.obs)
        if self.outcome_writer:
            try:
                self.outcome_writer.write_tensors(out.outcomes, info.get("final_info", info))
            except Mismatch as mismatch:
                raise EnvDataError(f"The simulator's {mismatch}.") from None
        for key, arrays in out.info.items():
            _copy(
                arrays, info[key] if key in info else tree.map_leaves(torch.zeros_like, arrays), ("info", key)
            )

    def _simulators(self) -> list[Any]:
        return [self.simulator]

    def _close(self) -> None:
        getattr(self.simulator, "close", lambda: None)()


def _copy(targets: Tree, values: Tree, root: Path) -> None:
    for path, target in tree.items(targets):
        try:
            value = tree.get(values, path)
        except (KeyError, IndexError, TypeError):
            raise EnvDataError(f"The simulator returned no {tree.name(root + path)}.") from None
        if not isinstance(value, torch.Tensor):
            problem = f"is a {type(value).__name__}, not a tensor"
        elif value.shape != target.shape:
            problem = f"has shape {tuple(value.shape)}, but should have {tuple(target.shape)}"
        elif value.is_floating_point() and not target.is_floating_point():
            problem = f"is {value.dtype}, but should be {target.dtype}"
        else:
            target.copy_(value.detach())
            continue
        raise EnvDataError(f"The simulator's {tree.name(root + path)} {problem}.")
