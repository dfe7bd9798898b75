"""Dreamer (Hafner et al. 2020) and DreamerV3 (2025): learn a model of the env, and a policy inside it."""

from paceline.algorithms.dreamer.v1 import Dreamer
from paceline.algorithms.dreamer.v3 import DreamerV3

__all__ = ["Dreamer", "DreamerV3"]
