"""Provides the loop of algorithms that learn from each rollout once and then drop it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from paceline.collect import Episodes
from paceline.collect.columns import Rollout
from paceline.errors import ContractError
from paceline.nn.normalizer import Normalizer, Ranges
from paceline.runtime import devices
from paceline.settings import CollectSettings, Settings
from paceline.specs import tree
from paceline.training.batches import Batches, flatten_steps, valid_rows
from paceline.training.job import Job
from paceline.training.protocols import RolloutLearner, Round, Stateful, require_members


class OnPolicyLoop:
    """Collects a rollout each round, and updates on the learner's `batches`. It needs `CollectSettings`.

    If the policy has a `Normalizer`, the first rollout only calibrates it, unless the run has `init_from`.
    """

    def __init__(self, settings: Settings, job: Job, learner: RolloutLearner) -> None:
        require_members(learner, RolloutLearner, "The learner")
        self._run, self._job, self._learner = settings.run, job, learner
        # Async workers' rollouts are joined, so that batches have the same size as with sync workers.
        self._rollouts_per_round = (
            (settings.run.workers or 1) if settings.require(CollectSettings).lags else 1
        )
        self._device = torch.empty(0, device=settings.run.device).device  # this includes the device's index
        self.collector = job.collector(learner.policy)
        self.buffer = None
        self.parts: dict[str, Stateful] = {}

    def rounds(self, step: int, updates: int) -> Iterator[Round]:
        learner = self._learner
        normalizes = any(isinstance(module, Normalizer | Ranges) for module in learner.policy.modules())
        is_calibrated = not normalizes or self._run.start.init_from is not None
        while step < self._run.steps:
            before = self.collector.steps_collected
            with self._job.phase("collect"):
                rollout, episodes = self._collect()
            rows = valid_rows(rollout["valid"])
            done = Round(self.collector.steps_collected - before, episodes)

            with self._job.phase("update"):
                if self._job.ranks.all_true(len(rows)) and (step or is_calibrated):
                    self._learn(rollout, done, updates)
                # This comes last, so that the loss sees the same features as the policy that acted.
                learner.calibrate(_select_rows(flatten_steps(rollout["obs"]), rows, rollout["valid"].numel()))

            step += done.steps
            updates += done.updates
            yield done

    def _collect(self) -> tuple[Rollout, Episodes]:
        collector = self.collector
        if self._rollouts_per_round == 1:
            rollout, episodes = collector.collect(), collector.episodes
        else:
            pairs = [(collector.collect(), collector.episodes) for _ in range(self._rollouts_per_round)]
            rollout = tree.map_leaves(lambda *parts: torch.cat(parts, 1), *(one for one, _ in pairs))
            episodes = Episodes.join([ended for _, ended in pairs])
        valid = rollout["valid"]
        if valid.device != self._device:
            # On a device, returns are carried on by column, which needs each env to have only one.
            is_whole = valid.is_cpu and self._rollouts_per_round == 1 and bool(valid.all())
            is_whole = self._job.ranks.all_true(is_whole)
            rollout = devices.upload(rollout, self._device)
            rollout["valid"] = devices.all_true(rollout["valid"]) if is_whole else rollout["valid"]
        return rollout, episodes

    def _learn(self, rollout: Rollout, done: Round, updates_before: int) -> None:
        """Learns from the rollout. If padding leaves one rank fewer batches, all ranks take that many."""
        ranks = self._job.ranks
        for batches in self._learner.batches(rollout) or ():
            if not isinstance(batches, Batches):
                kind = type(batches).__name__
                raise ContractError(f"The learner's batches must yield Batches(data), not {kind}.")
            if not (count := ranks.all_min(len(batches))):
                return
            if batches.rows is not None and count < len(batches):
                batches = Batches(batches.data, batches.rows[:count], batches.size)
            batches.first = updates_before + done.updates + 1
            done.learn(self._learner, batches)
        ranks.all_min(0)  # this tells any rank with batches left that this rank has none


def _select_rows(data: tree.Tree, rows: Tensor, total: int) -> tree.Tree:
    return data if len(rows) == total else tree.map_leaves(lambda leaf: leaf[rows], data)
