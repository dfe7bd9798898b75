"""The algorithms by name."""

from typing import Any

from gymnasium import Space

from paceline import spaces
from paceline.algorithms.a2c import A2C
from paceline.algorithms.cql import CQL
from paceline.algorithms.ddpg import DDPG
from paceline.algorithms.dqn import DQN
from paceline.algorithms.dreamer import Dreamer, DreamerV3
from paceline.algorithms.iql import IQL
from paceline.algorithms.ppo import PPO
from paceline.algorithms.redq import REDQ
from paceline.algorithms.reinforce import Reinforce
from paceline.algorithms.sac import SAC
from paceline.algorithms.td3 import TD3
from paceline.errors import UsageError, nearest
from paceline.training.agent import Agent

ALGORITHMS: dict[str, type[Agent]] = {
    "ppo": PPO,
    "a2c": A2C,
    "reinforce": Reinforce,
    "dqn": DQN,
    "ddpg": DDPG,
    "td3": TD3,
    "sac": SAC,
    "redq": REDQ,
    "cql": CQL,
    "iql": IQL,
    "dreamer": Dreamer,
    "dreamer-v3": DreamerV3,
}


def find_algorithm(name: Any) -> type[Agent]:
    if not isinstance(name, str) or name.lower() not in ALGORITHMS:
        known = ", ".join(ALGORITHMS)
        raise UsageError(f"Unknown algorithm {name!r}.{nearest(str(name), ALGORITHMS)} Available: {known}.")
    return ALGORITHMS[name.lower()]


def require_fit(name: str, action_space: Space) -> None:
    """A space that no algorithm takes is left for the policy to explain."""
    kind, taken = spaces.action_kind(action_space), find_algorithm(name).ACTIONS
    if kind and kind not in taken:
        others = ", ".join(other for other, agent in ALGORITHMS.items() if kind in agent.ACTIONS)
        raise UsageError(
            f"{name} needs {' or '.join(taken)} actions, but the env's are {action_space}. "
            f"These take them: {others}."
        )
