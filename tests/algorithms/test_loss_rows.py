"""Each loss treats every row by its own weight, discount and mask.

Other tests work single rows out by hand. These carry that over to batches whose rows all differ.
"""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.testing import assert_close

import paceline
from paceline.algorithms.distill import DistillLoss
from paceline.nn import (
    MLP,
    Atoms,
    Critics,
    DistributionalPolicy,
    Gaussian,
    SquashedGaussian,
    StochasticPolicy,
)

ROWS, FEATURES = 6, 2
OBS, BOX, CHOICES = Box(-9, 9, (FEATURES,)), Box(-1, 1, (1,)), Discrete(3)
WEIGHTS = torch.tensor([0.1, 1, 0.3, 0, 0.7, 0.2])
VALID = torch.tensor([True, False, True, True, False, True])


class Features(nn.Module):
    def forward(self, obs):
        return obs["x"]


class Actor(nn.Linear):
    def __init__(self, distribution):
        super().__init__(FEATURES, 1)
        self.distribution = distribution

    def forward(self, features):
        return self.distribution(super().forward(features), torch.zeros(1))


class AtomCritic(nn.Linear):
    def forward(self, features, action):
        return super().forward(torch.cat([features, action], -1))


def network(outputs):
    return MLP(FEATURES, outputs, (5,), "tanh")


def critics(discrete):
    return Critics(FEATURES, 3, (5,), "tanh", 2) if discrete else Critics(FEATURES + 1, 1, (5,), "tanh", 2)


def rainbow(support, **options):
    policy = DistributionalPolicy(OBS, CHOICES, hidden=(5,), atoms=5, noise=0, support=support)
    return paceline.RainbowLoss(policy.actor[0], CHOICES, Features(), **options)


def flash_sac():
    atom_critics = [AtomCritic(FEATURES + 1, 5) for _ in range(2)]
    return paceline.FlashSACLoss(Actor(SquashedGaussian), atom_critics, Atoms(5, -4, 4), BOX, Features())


DISCRETE = {
    "dqn": lambda: paceline.DQNLoss(network(3), CHOICES, Features(), value=network(1)),
    "dqn, not double": lambda: paceline.DQNLoss(network(3), CHOICES, Features(), double=False),
    "rainbow": lambda: rainbow((-4, 4, False)),
    "rainbow, not double": lambda: rainbow((-4, 4, False), double=False),
    "quantiles": lambda: rainbow(None),
    "discrete sac": lambda: paceline.SACLoss(network(3), critics(True), CHOICES, Features()),
    "discrete redq": lambda: paceline.REDQLoss(network(3), critics(True), CHOICES, Features()),
    "discrete cql": lambda: paceline.CQLLoss(network(3), critics(True), CHOICES, Features()),
    "discrete iql": lambda: paceline.IQLLoss(network(3), critics(True), network(1), CHOICES, Features()),
}
CONTINUOUS = {
    "ddpg": lambda: paceline.DDPGLoss(network(1), critics(False), BOX, Features()),
    "td3": lambda: paceline.TD3Loss(network(1), critics(False), BOX, Features()),
    "sac": lambda: paceline.SACLoss(network(2), critics(False), BOX, Features()),
    "redq": lambda: paceline.REDQLoss(network(2), critics(False), BOX, Features()),
    "cql": lambda: paceline.CQLLoss(network(2), critics(False), BOX, Features(), samples=2),
    "iql": lambda: paceline.IQLLoss(Actor(Gaussian), critics(False), network(1), BOX, Features()),
    "flash-sac": flash_sac,
}
OFF_POLICY = DISCRETE | CONTINUOUS
ON_POLICY = {
    "a2c": lambda: paceline.A2CLoss(network(3), network(1), Features(), entropy_coef=0.1),
    "reinforce": lambda: paceline.ReinforceLoss(network(3), network(1), Features()),
    "ppo": lambda: paceline.PPOLoss(network(3), network(1), Features(), value_clip=0.1),
}


@pytest.fixture(autouse=True)
def same_noise_for_every_row(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.7))
    monkeypatch.setattr(torch, "rand", lambda *shape, device: torch.full(shape, 0.25))


def built(build):
    """Return the loss with random weights, so that the targets differ from the networks too."""
    loss = build()
    for weight in loss.parameters():
        nn.init.normal_(weight, std=0.7)
    return loss


def transitions(discrete):
    """Return rows that each forbid an action other than the one taken. The third row terminates."""
    rows = torch.arange(ROWS)
    obs, next_obs = {"x": torch.randn(ROWS, FEATURES)}, {"x": torch.randn(ROWS, FEATURES)}
    if discrete:
        obs["action_mask"] = torch.arange(3) != (rows[:, None] + 1) % 3
        next_obs["action_mask"] = torch.arange(3) != rows[:, None] // 2
    return {
        "obs": obs,
        "action": rows % 3 if discrete else torch.randn(ROWS, 1).tanh(),
        "reward": torch.randn(ROWS),
        "next_obs": next_obs,
        "discount": torch.tensor([0.9, 0.81, 0, 0.5, 0.99, 0.73]),
    }


def only(batch, rows):
    return paceline.map_leaves(lambda leaf: leaf[rows], batch)


def row_by_row(loss, batch):
    """Return the total and each metric, as `[rows]`, from one call for each row."""
    results = [loss(only(batch, [row])) for row in range(len(batch["action"]))]
    metrics = {name: torch.stack([own[name].squeeze() for _, own in results]) for name in results[0][1]}
    return torch.stack([total for total, _ in results]), metrics


def critic_losses(loss, batch):
    return row_by_row(loss, batch)[1]["critic_loss"]


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_loss_is_the_mean_of_its_rows_and_each_keeps_its_own_error(name):
    loss, batch = built(OFF_POLICY[name]), transitions(name in DISCRETE)
    totals, rows = row_by_row(loss, batch)

    total, metrics = loss(batch)

    assert_close(total, totals.mean())
    assert_close(metrics["error"], rows["error"])


@pytest.mark.parametrize("name", OFF_POLICY)
def test_importance_weights_scale_each_rows_critic_loss_but_not_its_priority(name):
    loss, batch = built(OFF_POLICY[name]), transitions(name in DISCRETE)
    _, rows = row_by_row(loss, batch)

    _, metrics = loss(batch | {"weight": WEIGHTS})

    divisor = WEIGHTS.sum() if isinstance(loss, paceline.RainbowLoss) else ROWS
    assert_close(metrics["critic_loss"], (WEIGHTS * rows["critic_loss"]).sum() / divisor)
    assert_close(metrics["error"], rows["error"])


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_next_observation_matters_to_every_row_but_the_one_that_terminates(name):
    loss, batch = built(OFF_POLICY[name]), transitions(name in DISCRETE)
    elsewhere = batch["next_obs"] | {"x": torch.randn(ROWS, FEATURES)}

    before, after = critic_losses(loss, batch), critic_losses(loss, batch | {"next_obs": elsewhere})

    assert before.isclose(after).tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize("name", [name for name in DISCRETE if name != "discrete iql"])
def test_the_target_follows_the_next_observations_mask(name):
    """With one legal action in `next_obs`, each of the three gives another target."""
    loss, batch = built(DISCRETE[name]), only(transitions(True), [0, 0, 0])
    batch["next_obs"]["action_mask"] = torch.eye(3, dtype=torch.bool)

    assert len(critic_losses(loss, batch).round(decimals=5).unique()) == 3


@pytest.mark.parametrize("name", ["discrete iql", *ON_POLICY])
def test_the_only_legal_action_teaches_the_actor_nothing(name):
    loss, batch = built((DISCRETE | ON_POLICY)[name]), rollout_rows()
    batch["obs"]["action_mask"] = nn.functional.one_hot(batch["action"]).bool()

    gradients = torch.autograd.grad(loss(batch)[0], list(loss.actor.parameters()))

    assert all(gradient.abs().max() < 1e-6 for gradient in gradients)


def rollout_rows():
    numbers = {key: torch.randn(ROWS) for key in ("advantage", "target", "value")}
    return transitions(True) | numbers | {"log_prob": -torch.randn(ROWS).abs()}


@pytest.mark.parametrize("name", ON_POLICY)
def test_rows_that_are_not_valid_count_for_nothing(name):
    loss, batch = built(ON_POLICY[name]), rollout_rows()
    if name == "ppo":  # the next test has its normalisation
        loss.normalize_advantage = False

    assert_close(loss(batch | {"valid": VALID}), loss(only(batch, VALID)))


def test_ppo_normalises_advantages_over_the_valid_rows():
    loss, batch = built(ON_POLICY["ppo"]), rollout_rows() | {"valid": VALID}
    padded_otherwise = batch | {"advantage": torch.where(VALID, 3 + 10 * batch["advantage"], 1000)}

    assert_close(loss(batch), loss(padded_otherwise))


@pytest.mark.parametrize("space", [BOX, CHOICES], ids=str)
def test_cloning_and_distilling_weigh_each_row(space):
    policy = built(lambda: StochasticPolicy(OBS, space, hidden=(5,)))
    action = transitions(space is CHOICES)["action"]
    batch = {"obs": torch.randn(ROWS, FEATURES), "action": action, "label": action}
    cloning, distilling = paceline.BCLoss(policy), DistillLoss(policy, space is CHOICES)

    cloned, _ = row_by_row(cloning, batch)
    distilled, _ = row_by_row(distilling, batch | {"valid": torch.ones(ROWS, dtype=torch.bool)})

    assert_close(cloning(batch | {"weight": WEIGHTS})[0], (WEIGHTS * cloned).mean())
    assert_close(distilling(batch | {"valid": VALID})[0], distilled[VALID].mean())
