"""Running policies in envs."""

from paceline.collect.collector import Collector
from paceline.collect.episodes import Episodes
from paceline.collect.evaluation import evaluate

__all__ = ["Collector", "Episodes", "evaluate"]
