"""Divides a run's training time among the env, acting, updates and the rest, for its closing line."""

import time

from paceline.collect import Collector
from paceline.collect.base import BaseCollector
from paceline.envs import BatchedEnv
from paceline.jit.clock import compile_clock
from paceline.training.reporting.profiling import Phases

COMPILE_HINT = (
    "The env took most of that. --compile-env may make it many times as fast: see whether it does with "
    "`paceline check ENV --compile-env`."
)

_COLLECTING = ("collect", "wait", "warm_up", "publish")
_BESIDE_TRAINING = ("evaluate", "checkpoint")
_LONG_RUN_SECONDS = 20.0
_SHOWN_IF_ANY = ("evaluation", "compiling")


class TimeSpent:
    """Measures from when it is built. Parts that cannot be timed apart are reported as one."""

    def __init__(self, phases: Phases, collector: BaseCollector | None) -> None:
        self._phases, self._collects = phases, collector is not None
        self._env = collector.env if isinstance(collector, Collector) else None
        self._began, self._compiled = time.perf_counter(), compile_clock.seconds
        self._stepped = _step_seconds(self._env) if self._env else []

    def seconds(self) -> dict[str, float]:
        """Returns each part's seconds so far. They add up to the whole."""
        total, own = time.perf_counter() - self._began, self._phases.seconds_without_compiling()
        parts = self._collecting(sum(own.pop(name, 0.0) for name in _COLLECTING))
        evaluation, _ = (own.pop(name, 0.0) for name in _BESIDE_TRAINING)
        parts["updates"] = sum(own.values())  # A learner may name phases of its own within an update.
        parts |= {"evaluation": evaluation, "compiling": compile_clock.seconds - self._compiled}
        parts["rest"] = max(total - sum(parts.values()), 0.0)
        return {name: round(seconds, 4) for name, seconds in parts.items()}

    def _collecting(self, seconds: float) -> dict[str, float]:
        if (env := self._env) is None:
            return {"waiting_for_workers": seconds} if self._collects else {}
        is_queued = env.device is not None and env.device.type != "cpu"
        if is_queued or env.innermost_env.has_taken_bound_steps:
            return {"env_and_acting": seconds}
        # A transform's time includes that of the envs within it, unless it has run as a kernel.
        stepping = max(now - before for now, before in zip(_step_seconds(env), self._stepped, strict=True))
        stepping = min(stepping, seconds or stepping)  # A user's loop need not name its phases.
        return {"env": stepping, "acting": max(seconds - stepping, 0.0)}


def closing_line(parts: dict[str, float], device: str) -> str:
    """Returns the line that says where the time of `TimeSpent.seconds` went."""
    total = max(sum(parts.values()), 1e-9)
    shares = {name: f"{seconds / total:.0%}" for name, seconds in parts.items()}
    shown = [
        f"{name.replace('_', ' ')} {x}"
        for name, x in shares.items()
        if x != "0%" or name not in _SHOWN_IF_ANY
    ]
    caveat = "" if device == "cpu" else " The GPU's work counts where it was waited for."
    return f"Training took {total:,.1f} s: {', '.join(shown[:-1])}, the {shown[-1]}.{caveat}"


def is_held_up_by_env(parts: dict[str, float]) -> bool:
    """Returns whether the env has taken over half of a run that was long enough to be worth speeding up."""
    return parts.get("env", 0.0) > max(sum(parts.values()), _LONG_RUN_SECONDS) / 2


def _step_seconds(env: BatchedEnv) -> list[float]:
    return [layer.step_seconds for layer in (*env.transform_chain(), env.innermost_env)]
