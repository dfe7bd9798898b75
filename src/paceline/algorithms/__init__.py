"""The algorithms, one to a file, and the functions that run them."""

from paceline.algorithms.launch import TrainResult, evaluate_run, train
from paceline.algorithms.ppo import PPOLoss

__all__ = ["PPOLoss", "TrainResult", "evaluate_run", "train"]
