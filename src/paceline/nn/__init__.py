"""Networks, distributions and the built-in policies."""

from paceline.nn.distributions import Categorical, Gaussian, MultiCategorical, SquashedGaussian
from paceline.nn.encoder import ObservationEncoder
from paceline.nn.networks import CNN, MLP
from paceline.nn.normalizer import Normalizer, RewardNormalizer
from paceline.nn.policy import DeterministicPolicy, StochasticPolicy

__all__ = [
    "CNN",
    "MLP",
    "Categorical",
    "DeterministicPolicy",
    "Gaussian",
    "MultiCategorical",
    "Normalizer",
    "ObservationEncoder",
    "RewardNormalizer",
    "SquashedGaussian",
    "StochasticPolicy",
]
