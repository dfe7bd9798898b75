"""Evaluating during training: in turn with it, or in a worker while it goes on."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.collect import policies
from paceline.settings import Settings
from paceline.training.task import Task, settings_to_play
from paceline.workers import WorkerGroup


class Evaluations:
    """`request` is called when one is due. `take` returns what is ready to be logged, if anything."""

    def __init__(self, task: Task, policy: nn.Module) -> None:
        self._task, self._policy = task, policy
        self._episodes = task.settings.run.report.eval_episodes
        self._ready: dict[str, float] = {}

    def request(self, step: int) -> None:
        returns = self._task.evaluate(self._policy, self._episodes, apart=True)
        self._ready = {"eval_return": statistics.fmean(returns)}

    def take(self, wait: bool) -> dict[str, float]:
        ready, self._ready = self._ready, {}
        return ready

    def close(self) -> None:
        pass


class WorkerEvaluations(Evaluations):
    """One that falls due while the last is still running is left out. A result says which step it is of."""

    def __init__(self, task: Task, policy: nn.Module) -> None:
        super().__init__(task, policy)
        settings = settings_to_play(task.settings.flat(), self._episodes)
        factory = functools.partial(_Evaluator, task.source, settings, policies.copier(policy))
        self._worker, self._busy = WorkerGroup([factory], ["The evaluation worker"]), False

    def request(self, step: int) -> None:
        if not self._busy:
            self._worker.send(
                0, "evaluate", {name: x.cpu() for name, x in self._policy.state_dict().items()}, step
            )
            self._busy = True

    def take(self, wait: bool) -> dict[str, float]:
        reply = self._worker.receive(patience=None if wait else 0.0) if self._busy else None
        self._busy = self._busy and reply is None
        return reply[1] if reply else {}

    def close(self) -> None:
        self._worker.close()


class _Evaluator:
    def __init__(self, source: Any, settings: Settings, build_policy: Callable[[], nn.Module]) -> None:
        self._episodes = settings.run.report.eval_episodes
        self._task, self._policy = Task(source, settings), build_policy().to(torch.device("cpu"))

    def evaluate(self, weights: dict[str, Tensor], step: int) -> dict[str, float]:
        self._policy.load_state_dict(weights)
        returns = self._task.evaluate(self._policy, self._episodes)
        return {"eval_return": statistics.fmean(returns), "eval_step": step}

    def close(self) -> None:
        self._task.close()
