"""The Arcade Learning Environment, with the standard Atari preprocessing."""

from typing import Any

import gymnasium

from paceline.envs.adapters.vector import VectorAdapter
from paceline.envs.base import BatchedEnv, InfoKeys
from paceline.envs.transforms import ClipReward
from paceline.errors import import_extra


def register() -> None:
    ale_py = import_extra("ale_py", "atari")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner from every emulator


def make_atari(
    env_id: str, num_envs: int, info_keys: InfoKeys, reward_clipping: bool = True, **options: Any
) -> BatchedEnv:
    """ale-py's own vector env, which skips, pools, greys, resizes and stacks frames in C++.

    It cannot report a reward that it has clipped, so the clipping is done here and `score` stays whole.
    """
    register()
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP, **options}
    env = VectorAdapter(gymnasium.make_vec(env_id, num_envs, reward_clipping=False, **options), info_keys)
    return ClipReward()(env) if reward_clipping else env


def standard_id(spec: Any) -> str | None:
    """The `ALE/` id of the game that a Gymnasium spec is for, if it is for one."""
    if not str(spec.entry_point).startswith("ale_py."):
        return None
    alike = (other for other in gymnasium.registry.values() if other.namespace == "ALE")
    return next((other.id for other in alike if other.kwargs["game"] == spec.kwargs["game"]), None)
