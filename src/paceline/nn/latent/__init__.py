"""Dreamer's networks. Most have two forms: `v3=False` follows Dreamer (2020), and `v3=True` DreamerV3."""

from paceline.nn.latent.layers import Dense, TwoHot
from paceline.nn.latent.policy import LatentPolicy
from paceline.nn.latent.senses import Decoder

__all__ = ["Decoder", "Dense", "LatentPolicy", "TwoHot"]
