"""The bounds that a refusal of one-sided actions suggests cut off nothing that the env has bounded."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import paceline


@pytest.mark.parametrize(
    ("low", "high", "suggested"),
    [([0], [np.inf], "0 1000"), ([-np.inf], [0], "-1000 0"), ([0, -1], [np.inf, 5000], "-1 6000")],
)
def test_the_suggested_bounds_cover_the_envs_own(low, high, suggested):
    class Amounts(gymnasium.Env):
        observation_space, action_space = Box(0, 1), Box(np.float32(low), np.float32(high))

    with pytest.raises(paceline.UsageError, match=f"--action-bounds {suggested}\\.$"):
        paceline.train("ppo", Amounts, quiet=True)
