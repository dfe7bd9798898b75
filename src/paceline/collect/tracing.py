"""torch's profiler, in the learner or in a worker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


class Trace:
    def __init__(self, shapes: bool, memory: bool, stacks: bool, cuda: bool) -> None:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, *[kinds.CUDA] * (cuda and torch.cuda.is_available())]
        options: dict[str, Any] = {"record_shapes": shapes, "profile_memory": memory, "with_stack": stacks}
        self._profile = torch.profiler.profile(activities=activities, acc_events=True, **options)
        self._prepared = False

    def prepare(self) -> None:
        self._profile.prepare_trace()
        self._prepared = True

    def start(self) -> None:
        if not self._prepared:
            self.prepare()
        self._profile.start_trace()

    def stop(self) -> None:
        self._profile.acc_events = False  # which would parse every event, for seconds
        self._profile.stop_trace()
        self._prepared = False

    def save(self, path: Path) -> None:
        self._profile.export_chrome_trace(str(path))

    def discard(self) -> None:
        if self._prepared:
            self.start()
            self.stop()


def named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, as a span of that name in a trace."""

    def traced(*args: Any) -> Any:
        with torch.profiler.record_function(name):
            return function(*args)

    return traced
