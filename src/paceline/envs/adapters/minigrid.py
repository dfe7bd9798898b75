"""MiniGrid, whose `info` is empty: only reaching the goal ends an episode with a reward."""

from typing import Any

import gymnasium


def reporting_success(env: Any) -> Any:
    """Any other env is left alone. This goes innermost, where no wrapper has changed the reward yet."""
    core = getattr(env, "unwrapped", env)
    if not any(base.__name__ == "MiniGridEnv" for base in type(core).__mro__):
        return env
    if env is core:
        return ReportSuccess(env)
    innermost = env
    while innermost.env is not core:
        innermost = innermost.env
    if not isinstance(innermost, ReportSuccess):
        innermost.env = ReportSuccess(core)
    return env


class ReportSuccess(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        success = terminated and float(reward) > 0
        return obs, reward, terminated, truncated, {"is_success": success, **info}
