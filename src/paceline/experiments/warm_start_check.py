"""Trying a warm start and its source on the same observations, before the run begins."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from torch import nn

from paceline import spaces, text, tree
from paceline.errors import UsageError
from paceline.experiments.critic import Critic, load_critic
from paceline.nn import RewardNormalizer
from paceline.store import policy_file
from paceline.training.job import Job
from paceline.training.loops.statistics import ReplayStatistics
from paceline.training.protocols import Stateful
from paceline.training.runtime import isolated
from paceline.tree import Tree

_ROWS = 32
_ROWS_THAT_MAY_DIFFER = 1  # rounding can turn a near tie between two choices
_STEPS = 3  # so that a recurrent policy's memory counts


class Trial:
    """Compares a new run's `policy` and critics with those of the `checkpoint` that they were loaded from.

    Each comparison returns the first difference in words, or None. It also returns None if the source cannot
    be rebuilt without code of its own, such as a user's policy class.
    """

    def __init__(self, job: Job, policy: nn.Module, checkpoint: Path) -> None:
        self._job, self._policy = job, policy
        self._run, self._step = checkpoint.parents[1], int(checkpoint.name)
        self._encoder = job.settings.flat().get("encoder")

    @property
    def has_own_loss(self) -> bool:
        """Whether the user has replaced the new run's loss, which may then define its values in any way."""
        described = self._job.settings.described().get("loss")
        return described is not None and self._job.settings.flat()["loss"] is not described.default

    def difference_in_actions(self) -> str | None:
        job = self._job
        with isolated(0):
            try:
                _, theirs = policy_file.read(self._run, self._step, lambda: self._encoder, None)
            except UsageError:
                return None
            on_cpu = copy.deepcopy(self._policy).cpu().eval()
            ours = policy_file.deterministic(on_cpu, job.observation_space, job.action_space)
            for _ in range(_STEPS):
                obs = self._sample_by_agent() if job.roster else _sample(job.observation_space)
                if difference := _difference("action", theirs.predict(obs), ours.predict(obs), 1e-4):
                    return difference
        return None

    def difference_in_values(self, parts: Mapping[str, Stateful]) -> str | None:
        job = self._job
        with isolated(0):
            try:
                theirs = load_critic(self._run, checkpoint=self._step, encoder=self._encoder)
            except UsageError:
                return None
            ours, obs = Critic(job, self._policy, self._reward_unit(parts)), _sample(job.env_space)
            action = None if job.discrete else _sample(job.action_space)
            # Q-values come first, since one algorithm may have a state value that the other lacks.
            questions: list[Callable[[Critic], np.ndarray]] = [
                lambda critic: critic.q_values(obs, action),
                lambda critic: critic.value(obs),
            ]
            for ask in questions:
                try:
                    values = ask(theirs), ask(ours)
                except UsageError:
                    continue
                return _difference("value", *values, 1e-4 if job.settings.run.device == "cpu" else 5e-2)
        return None

    def _sample_by_agent(self) -> dict[str, Tree]:
        assert self._job.roster
        groups = self._job.roster.for_acting().groups
        return {agent: _sample(group.observation_space) for group in groups for agent in group.agents}

    def _reward_unit(self, parts: Mapping[str, Stateful]) -> float:
        """Return the env's reward that the new run's networks take for 1."""
        for part in parts.values() if self._job.settings.flat().get("normalize_reward") else ():
            if isinstance(part, RewardNormalizer):
                return part.scale
            if isinstance(part, ReplayStatistics):
                return 1 / float(part.factor)
        return 1.0


def _sample(space: Space) -> Tree:
    """Return a batch of values, drawn from NumPy's global stream. Every action is legal in them."""

    def drawn(path: tree.Path, leaf: Space) -> np.ndarray:
        shape = (_ROWS, *(leaf.shape or ()))
        if text.is_text(leaf):
            return np.full(_ROWS, text.example(leaf), object)
        if path[:1] == (spaces.ACTION_MASK,):
            return np.ones(shape, leaf.dtype)
        if choices := spaces.choices(leaf):
            sizes, starts = (part.reshape(shape[1:]) for part in choices)
            return (starts + np.random.randint(0, sizes, shape)).astype(leaf.dtype)
        assert isinstance(leaf, Box)
        is_bounded = spaces.bounded_entries(leaf)
        low, high = np.where(is_bounded, leaf.low, -1), np.where(is_bounded, leaf.high, 1)
        values = np.random.uniform(low, high, shape).clip(leaf.low, leaf.high)
        return (values if leaf.dtype.kind == "f" else values.round()).astype(leaf.dtype)

    parts = spaces.unpack(space)
    return tree.unflatten(parts, [drawn(path, leaf) for path, leaf in tree.items(parts)])


def _difference(what: str, theirs: Tree, ours: Tree, tolerance: float) -> str | None:
    for path, wanted in tree.items(theirs):
        wanted, found = (np.asarray(x, np.float64).reshape(_ROWS, -1) for x in (wanted, tree.get(ours, path)))
        slack = tolerance * np.nanmax(np.abs(wanted), initial=0) + 1e-6
        differs = ~np.isclose(found, wanted, rtol=0, atol=slack, equal_nan=True)
        if differs.any(1).sum() > _ROWS_THAT_MAY_DIFFER:
            name = f"{what} of {tree.name(path)}" if path else what
            return (
                f"for a sample observation its {name} is {wanted[differs][0]:.4g}, "
                f"but with its weights this run's is {found[differs][0]:.4g}"
            )
    return None
