"""Networks, distributions and the built-in policies."""

from paceline.nn.critics import Critics
from paceline.nn.distributions import Categorical, EpsilonGreedy, Gaussian, MultiCategorical, SquashedGaussian
from paceline.nn.encoder import ObservationEncoder
from paceline.nn.networks import CNN, MLP
from paceline.nn.normalizer import Normalizer, RewardNormalizer
from paceline.nn.policy import DeterministicPolicy, RecurrentPolicy, StochasticPolicy
from paceline.nn.recurrent import Recurrent

__all__ = [
    "CNN",
    "MLP",
    "Categorical",
    "Critics",
    "DeterministicPolicy",
    "EpsilonGreedy",
    "Gaussian",
    "MultiCategorical",
    "Normalizer",
    "ObservationEncoder",
    "Recurrent",
    "RecurrentPolicy",
    "RewardNormalizer",
    "SquashedGaussian",
    "StochasticPolicy",
]
