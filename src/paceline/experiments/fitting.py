"""Whether an algorithm can be trained on an env, and which others can."""

from gymnasium import Space

from paceline import spaces
from paceline.algorithms.catalogue import ALGORITHMS
from paceline.envs import BatchedEnv
from paceline.envs.teams.roster import Roster, roster_of
from paceline.errors import UsageError
from paceline.experiments.lookup import Found
from paceline.settings import ReplaySettings, Settings
from paceline.training.algorithm import Algorithm


def require_fit(found: Found, settings: Settings, env: BatchedEnv) -> None:
    roster = roster_of(env.observation_space)
    action_spaces = [group.action_space for group in roster.groups] if roster else [env.action_space]

    def misfit(algorithm: Algorithm) -> str | None:
        return _agents_misfit(algorithm, roster) or _actions_misfit(algorithm, action_spaces, roster)

    if problem := misfit(found.algorithm):
        others = ", ".join(name for name, other in ALGORITHMS.items() if not misfit(other))
        raise UsageError(f"{found.name} {problem} These take them: {others}.")
    if roster and (replay := settings.find(ReplaySettings)) and replay.device_replay:
        raise UsageError("device_replay is for envs of one agent. Leave it out.")
    if roster and (unfit := set(settings.replay_options) - {"recurrent"}):
        raise UsageError(f"{min(unfit)} is for envs of one agent. Leave it out.")


def _agents_misfit(algorithm: Algorithm, roster: Roster | None) -> str | None:
    way = algorithm.settings.AGENTS
    if roster is None:
        return (
            "is for several agents, but the env's steps are one agent's."
            if way in ("central", "joint")
            else None
        )
    if way == "one" or "collector" not in algorithm.settings.described():
        return "is for one agent, but the env has several."
    if way == "joint" and roster.sides:
        return "trains one team on a common reward, but self_play has two sides."
    if way == "joint" and roster.is_turn_based:
        return "needs agents that act at once, as in a parallel_env, but these take turns."
    return None


def _actions_misfit(algorithm: Algorithm, action_spaces: list[Space], roster: Roster | None) -> str | None:
    """A space that no algorithm takes is left for the policy to explain."""
    taken = algorithm.actions
    for space in action_spaces:
        if (kind := spaces.action_kind(space)) and kind not in taken:
            can_be_bounded = kind == "unbounded Box" and "bounded Box" in taken and not roster
            mend = " Give them bounds, as in --action-bounds -3 3." * can_be_bounded
            return f"needs {' or '.join(taken)} actions, but the env's are {space}.{mend}"
    return None
