"""The algorithms, one to a file, and the functions that run them."""

from paceline.algorithms.a2c import A2CLoss
from paceline.algorithms.cql import CQLLoss
from paceline.algorithms.ddpg import DDPGLoss
from paceline.algorithms.dqn import DQNLoss
from paceline.algorithms.finished import evaluate_run, record
from paceline.algorithms.iql import IQLLoss
from paceline.algorithms.launch import TrainResult, resume, train
from paceline.algorithms.ppo import PPOLoss
from paceline.algorithms.redq import REDQLoss
from paceline.algorithms.reinforce import ReinforceLoss
from paceline.algorithms.sac import SACLoss
from paceline.algorithms.td3 import TD3Loss

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "DDPGLoss",
    "DQNLoss",
    "IQLLoss",
    "PPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "TD3Loss",
    "TrainResult",
    "evaluate_run",
    "record",
    "resume",
    "train",
]
