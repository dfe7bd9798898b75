"""Self-play: a pool of the team's past snapshots, and their Elo ratings."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from paceline.collect import Episodes
from paceline.envs.teams import scores
from paceline.nn.match import Match
from paceline.nn.team import TeamPolicy
from paceline.settings.running import TeamSettings

_FIRST_RATING, _ELO_STEP = 1200.0, 4.0


class Pool:
    """A game keeps its rival to the end, which the env draws. All snapshots start as the first policy.

    One of them stays so. It anchors the ratings, and keeps the team able to answer poor moves.
    """

    def __init__(self, team: TeamPolicy, settings: TeamSettings) -> None:
        self._team, self._every = team, settings.self_play_every or 1
        copies = [copy.deepcopy(team).requires_grad_(False) for _ in range(settings.self_play_pool)]
        self._snapshots = nn.ModuleList(copies)
        self.match = Match(team, copies)
        self._ratings = [_FIRST_RATING] * (1 + len(copies))  # the team's first
        self._taken = 0

    def fill(self) -> None:
        """At a run's start, when a warm start has had its say."""
        for snapshot in self._snapshots:
            snapshot.load_state_dict(self._team.state_dict())

    def rate(self, episodes: Episodes) -> Episodes:
        """Returns them with win rates that leave out the team's games against itself."""
        if not episodes:
            return episodes
        outcomes, ratings = dict(episodes.outcomes), self._ratings
        rivals = outcomes[scores.RIVAL].astype(int)
        points = outcomes[scores.WIN] + outcomes[scores.DRAW] / 2
        for rival, earned in zip(rivals[rivals > 0].tolist(), points[rivals > 0].tolist(), strict=True):
            change = _ELO_STEP * (earned - 1 / (1 + 10 ** ((ratings[rival] - ratings[0]) / 400)))
            ratings[0] += change
            ratings[rival] -= change * (rival > 1)

        for metric in (
            name for name in episodes.outcomes if name.startswith((scores.WIN, scores.DRAW, scores.LOSS))
        ):
            outcomes[metric] = np.where(rivals > 0, outcomes[metric], np.nan)
        outcomes[f"{scores.WIN}_vs_first"] = np.where(rivals == 1, outcomes[scores.WIN], np.nan)
        return dataclasses.replace(episodes, outcomes=outcomes)

    def advance(self, before: int, step: int) -> dict[str, Any]:
        """Replace the oldest snapshot if that has fallen due. Returns metrics."""
        if step // self._every > before // self._every:
            place = 1 + self._taken % (len(self._snapshots) - 1)
            self._snapshots[place].load_state_dict(self._team.state_dict())
            self._ratings[1 + place] = self._ratings[0]
            self._taken += 1
        own, *others = self._ratings
        return {"rating": own, "pool_rating": sum(others) / len(others), "snapshots": self._taken}

    def state_dict(self) -> dict[str, Any]:
        return {
            "snapshots": self._snapshots.state_dict(),
            "ratings": list(self._ratings),
            "taken": self._taken,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._snapshots.load_state_dict(state["snapshots"])
        self._ratings, self._taken = list(state["ratings"]), state["taken"]
