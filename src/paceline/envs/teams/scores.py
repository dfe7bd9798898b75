"""Each game's returns so far: of the team, of each group, and against a rival."""

import numpy as np

from paceline.envs.base import Step
from paceline.envs.convert import Mismatch
from paceline.envs.outcomes import OutcomeWriter
from paceline.envs.teams.board import Board, Broken, Rows
from paceline.envs.teams.roster import Roster

WIN, DRAW, LOSS, RIVAL = "win_rate", "draw_rate", "loss_rate", "_rival"


class Scores:
    """A return is the mean over the agents that have taken part, less those that a rival plays.

    They are brought up to date at every step, since a transform can make any step the last.
    """

    def __init__(self, roster: Roster, board: Board) -> None:
        self._roster, self._board = roster, board
        self._totals, self._took_part = np.zeros(board.acts.shape), np.zeros(board.acts.shape, bool)
        self._reported = np.zeros(len(board.acts))
        self._starts = [group.start for group in roster.groups]
        self._of_groups = [f"return/{group.name}" for group in roster.groups]
        self._of_sides = {f"{WIN}/{x}": roster.by_column.index(own[0]) for x, own in roster.sides.items()}
        self._infos: dict[str, np.ndarray] = {}
        self.metrics = self._of_groups + [WIN, DRAW, LOSS, *self._of_sides, RIVAL] * bool(roster.sides)

    def begin_episode(self, games: list[int]) -> None:
        self._totals[games] = self._reported[games] = 0
        self._took_part[games] = self._board.acts[games]
        for values in self._infos.values():
            values[games] = np.nan

    def add_step(self, out: Step, rows: Rows) -> None:
        board = self._board
        self._totals[rows] += board.reward[rows]
        self._took_part |= board.acts | board.terminated | board.truncated
        counted = self._took_part & (board.obs["rival"] < 0) if self._roster.sides else self._took_part

        sums, counts = (np.add.reduceat(x, self._starts, 1, float) for x in (self._totals * counted, counted))
        means = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
        for place, metric in enumerate(self._of_groups):
            out.outcomes[metric][rows] = means[rows, place]
        team = sums.sum(1) / np.maximum(counts.sum(1), 1)
        out.reward[rows] = board.reward[rows].mean(1)
        out.score[rows] = (team - self._reported)[rows]
        self._reported[rows] = team[rows]
        if self._roster.sides:
            self._compare(out, rows, team)

    def add_infos(self, out: Step, rows: Rows, reader: OutcomeWriter, metrics: list[str]) -> None:
        """Of each, the mean over the agents of what they last reported."""
        board = self._board
        if board.infos and not self._infos:
            self._infos = {metric: np.full(board.acts.shape, np.nan) for metric in metrics}
        for game, column, info in board.infos:
            try:
                reader.write(self._infos, (game, column), info)
            except Mismatch as mismatch:
                raise Broken(game, self._roster.by_column[column], mismatch) from None
        for metric, values in self._infos.items() if reader.has_written else ():
            counts = np.count_nonzero(~np.isnan(values), 1)
            means = np.where(counts > 0, np.nansum(values, 1) / np.maximum(counts, 1), np.nan)
            out.outcomes[metric][rows] = means[rows]

    def _compare(self, out: Step, rows: Rows, team: np.ndarray) -> None:
        rival = self._board.obs["rival"]
        away = self._took_part & (rival >= 0)
        lead = team - (self._totals * away).sum(1) / np.maximum(away.sum(1), 1)
        found = {WIN: lead > 0, DRAW: lead == 0, LOSS: lead < 0, RIVAL: rival.max(1)}
        found |= {metric: np.where(rival[:, x] < 0, lead > 0, np.nan) for metric, x in self._of_sides.items()}
        for metric, values in found.items():
            out.outcomes[metric][rows] = values[rows]
