import math

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import paceline
from paceline.nn import Categorical
from paceline.training import minibatches
from toys import Masked, Picture, Reach


class Coin(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(4, 2))

    def forward(self, _):
        return Categorical(self.logits)


def test_the_loss_equals_numbers_worked_by_hand():
    critic = nn.Linear(1, 1)
    nn.init.ones_(critic.weight), nn.init.zeros_(critic.bias)
    loss = paceline.PPOLoss(actor := Coin(), critic, entropy_coef=0.1, normalize_advantage=False)
    ratio = torch.tensor([2, 2, 0.5, 0.5])
    batch = {
        "obs": torch.tensor([[1.0], [2], [3], [4]]),
        "action": torch.zeros(4, dtype=torch.int64),
        "log_prob": (0.5 / ratio).log(),
        "advantage": torch.tensor([1.0, -1, 2, -2]),
        "target": torch.tensor([1.0, 2, 3, 8]),
    }
    value, metrics = loss(batch)
    policy_loss = -(1.2 - 2 + 1 - 1.6) / 4
    assert value.item() == pytest.approx(policy_loss + 0.5 * 4 - 0.1 * math.log(2))
    assert (metrics["clip_fraction"], metrics["value_loss"]) == (0.5, 4)
    value.backward()
    assert actor.logits.grad[:, 0].tolist() == pytest.approx(
        [0, 0.25, -0.125, 0], abs=1e-6
    )  # clipped rows: none
    with pytest.raises(paceline.UsageError, match="need one shape"):
        loss(batch | {"advantage": batch["advantage"][:, None]})


def test_minibatches_have_one_shape_and_cover_only_the_valid_rows():
    rows = torch.tensor([0, 1, 2, 4, 5, 7, 8])
    x = torch.arange(10).view(5, 2)
    [batches] = minibatches({"x": x}, torch.isin(x, rows), 3, epochs=2)
    drawn = [batch["x"] for batch in batches]
    assert [len(batch) for batch in drawn] == [3] * 6
    assert torch.equal(torch.cat(drawn[:3]).unique(), rows) and torch.equal(
        torch.cat(drawn[3:]).unique(), rows
    )


def train(env, **settings):
    return paceline.train("ppo", env, quiet=True, device="cpu", **settings)


def test_it_learns_cartpole():
    # About one seed in eight needs more steps than these.
    returns = [train("CartPole-v1", steps=30_000, seed=seed).mean_return for seed in range(3)]
    assert sorted(returns)[1] > 400


@pytest.mark.parametrize(
    "scales",
    [
        {"scale": 1e3, "offset": 5e4, "low": 200.0, "high": 900.0, "pay": 1e3},
        {"scale": 1e-5, "low": -1e-3, "high": 2e-3, "pay": 1e-4},
    ],
)
@pytest.mark.slow
def test_it_learns_far_from_unit_scale(scales):
    assert train(Reach, steps=15_000, env_kwargs=scales).mean_return / scales["pay"] > -4


@pytest.mark.slow
def test_it_learns_under_an_action_mask_when_compiled():
    assert train(Masked, steps=10_000, compile_backend="inductor").mean_return >= 9.5


def test_it_learns_from_a_vector_env_that_gives_filler():
    assert train(gymnasium.make_vec("CartPole-v1", 8, "vector_entry_point"), steps=20_000).mean_return > 200


def test_it_runs_on_images():
    result = train(Picture, steps=64, num_envs=2, rollout_steps=16, epochs=1, frame_stack=2)
    assert result.policy(np.zeros((3, 2, 12, 16, 3), np.uint8)).shape == (3,)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_it_learns_on_a_gpu(compile):
    assert (
        paceline.train("ppo", "CartPole-v1", steps=30_000, device="cuda", compile=compile).mean_return > 400
    )
