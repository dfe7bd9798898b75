"""The categorical projection, and the losses and networks of Rainbow and FlashSAC."""

import copy
import functools
import math

import numpy as np
import pytest
import scipy.stats
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import paceline
from learners import learner_and_job, sampled_batches
from paceline.nn import (
    Atoms,
    DistributionalPolicy,
    ResidualMLP,
    ResidualPolicy,
    SquashedGaussian,
    batch_statistics,
)
from paceline.training import Batches
from toys import Reach, Steered

OBS = Box(-1, 1, (1,))


def naive_projection(values, probs, returns):
    """Each atom's share is a tent over its neighbours."""
    tents = [np.interp(returns, values, row) for row in np.eye(len(values))]
    return [float((tent * np.array(probs)).sum()) for tent in tents]


@given(
    st.integers(2, 60),
    st.booleans(),
    st.floats(-30, 30),
    st.sampled_from([0.0, 0.5, 0.99, 1.0]),
    st.booleans(),
)
def test_the_projection_keeps_all_its_mass(count, symlog, reward, discount, is_on_atoms):
    atoms = Atoms(count, -7.0, 20.0, symlog)
    probs = torch.rand(3, count).softmax(-1)
    returns = (atoms.values if is_on_atoms else reward + discount * atoms.values).expand(3, -1)
    projected = atoms.project(probs, returns)
    assert_close(projected.sum(-1), torch.ones(3))
    assert (projected >= 0).all()
    assert projected[0].tolist() == pytest.approx(
        naive_projection(atoms.values, probs[0].tolist(), returns[0]), abs=1e-4
    )
    assert_close(atoms.mean(projected), (probs * returns.clamp(-7, 20)).sum(-1), atol=1e-4, rtol=1e-4)


def test_a_return_that_is_nan_gives_nan_and_no_bad_index():
    assert Atoms(3, -1, 1).project(torch.ones(1, 1), torch.full((1, 1), math.nan)).isnan().any()


def rainbow_loss(online, target, **options):
    """Its networks give these `[actions, atoms]` outputs for any observation."""
    form = {
        "hidden": (),
        "dueling": False,
        "noise": 0,
        "atoms": len(online[0]),
        "support": options.pop("support"),
    }
    loss = paceline.RainbowLoss(
        DistributionalPolicy(OBS, Discrete(2), **form).actor[0], Discrete(2), **options
    )
    for [network], outputs in ((loss.critics, online), (loss.target_critics, target)):
        network.advantage[0].weight.data.zero_()
        network.advantage[0].bias.data = torch.tensor(outputs).flatten()
    return loss


def transition(**more):
    batch = {"obs": [[0.0]], "action": [0], "reward": [0.5], "next_obs": [[1.0]], "discount": [0.5]}
    return {key: torch.tensor(value) for key, value in (batch | more).items()}


@pytest.mark.parametrize(("double", "projected"), [(True, [0, 0.75, 0.25]), (False, [0, 0.15, 0.85])])
def test_rainbows_kl_divergence(double, projected):
    # The atoms -1, 0 and 1 move to 0, 0.5 and 1. The online network prefers action 1, and the target 0.
    online, target = np.log(
        np.float32([[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]], [[0.1, 0.1, 0.8], [0.6, 0.3, 0.1]]])
    )
    loss = rainbow_loss(online, target, support=(-1, 1, False), double=double)
    rows = {"obs": [[0.0]] * 2, "next_obs": [[1.0]] * 2, "action": [1, 0], "weight": [0.5, 0.1]}
    # The second row terminates, with a reward that is a quarter of the way from the atom -1 to 0.
    batch = transition(**rows, reward=[0.5, -0.75], discount=[0.5, 0.0])
    value, metrics = loss(batch)
    first = scipy.stats.entropy(projected, [0.1, 0.1, 0.8])
    second = scipy.stats.entropy([0.75, 0.25, 0], [0.5, 0.25, 0.25])
    assert metrics["error"].tolist() == pytest.approx([first, second], rel=1e-5)
    assert value.item() == pytest.approx((0.5 * first + 0.1 * second) / 0.6, rel=1e-5)
    assert loss.q_values(batch["obs"]).tolist() == [pytest.approx([-0.25, 0.7])] * 2


def test_the_quantile_huber_loss():
    loss = rainbow_loss([[0.0, 2.0], [-9.0, -9.0]], [[0.0, 6.0], [9.0, 9.0]], support=None)
    # The targets are 0.5 and 3.5. The quantiles 0 and 2 are at the levels 1/4 and 3/4.
    low, high = (0.25 * 0.125 + 0.25 * 3) / 2, (0.25 * 1 + 0.75 * 1) / 2
    assert loss(transition())[0].item() == pytest.approx(low + high)


def test_noise_explores_is_learned_and_is_left_out_of_evaluation():
    policy = DistributionalPolicy(OBS, Discrete(4), hidden=(8, 8), atoms=5)
    obs, network = torch.ones(1, 1), policy.actor[0]
    assert len({policy(obs)["action"].item() for _ in range(50)}) > 1
    assert len({policy.deterministic()(obs).item() for _ in range(50)}) == 1

    layer = network.advantage[-1]
    draws = torch.stack([layer(torch.zeros(8), True) - layer.bias for _ in range(2000)])
    assert draws.square().mean().item() == pytest.approx(0.25 / 8 * math.sqrt(2 / math.pi), rel=0.05)
    assert_close(network.outputs(obs, False).mean(1), network.value(network.shared(obs), False))
    network.outputs(obs).square().sum().backward()
    assert all(weight.grad.any() for weight in network.parameters())


class Constant(nn.Module):
    """A critic whose last logit also rises with the action."""

    def __init__(self, *probs):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(probs).log())

    def forward(self, features, raw):
        return self.logits + raw * torch.tensor([0.0, 0.0, 1.0])


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(1))

    def forward(self, features):
        return SquashedGaussian(self.mean.expand(len(features), 1), torch.zeros(1))


def test_flash_sacs_three_terms(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # so every action is 0
    critics, alpha = [Constant(0.1, 0.1, 0.8), Constant(0.5, 0.25, 0.25)], 0.2
    loss = paceline.FlashSACLoss(Centred(), critics, Atoms(3, -1, 1), OBS, alpha=alpha)
    value, metrics = loss(transition(action=[[0.0]]))

    log_prob = -0.5 * math.log(2 * math.pi)
    returns = 0.5 + 0.5 * (np.array([-1, 0, 1]) - alpha * log_prob)
    target = naive_projection([-1, 0, 1], [0.5, 0.25, 0.25], returns)
    critic = -np.dot(target, np.log([0.1, 0.1, 0.8]) + np.log([0.5, 0.25, 0.25])) / 2
    actor, temperature = alpha * log_prob + 0.25, alpha * (-log_prob + 0.4782)
    terms = [metrics[f"{name}_loss"].item() for name in ("critic", "actor", "alpha")]
    assert terms == pytest.approx([critic, actor, temperature], abs=1e-4)
    assert value.item() == pytest.approx(sum(terms))
    metrics["actor_loss"].backward()
    assert [name for name, x in loss.named_parameters() if x.grad is not None] == ["actor.mean"]


def test_batch_norm_is_torchs_but_only_when_asked():
    network, x = ResidualMLP(3, 2, (4,)), 5 + 2 * torch.randn(500, 3)
    reference, before = nn.BatchNorm1d(3, momentum=0.01), copy.deepcopy(network.state_dict())
    network.train()(x)
    assert_close(network.state_dict(), before)
    with batch_statistics(network):
        assert_close(network[0](x), reference(x))
    assert_close(network[0](x), reference.eval()(x), atol=1e-3, rtol=1e-3)


def test_flash_sacs_weights_keep_their_size():
    agent, _ = learner_and_job(
        "flash-sac", Steered, hidden=(6, 6), lr=0.1, compile=True, compile_backend="native"
    )
    batch = {key: torch.randn(8, 1) for key in ("obs", "next_obs")} | {
        "action": torch.zeros(8, *Steered.action_space.shape)
    }
    for number in (1, 2):
        agent.learn(Batches(batch | {"reward": torch.randn(8), "discount": torch.ones(8)}, first=number))
    for network in agent.networks:
        for layer in (x for x in network.modules() if isinstance(x, nn.Linear)):
            assert_close(layer.weight.norm(dim=1), torch.ones(layer.out_features))
        norm = network[2][1]
        assert norm.bias.any() and torch.cat([norm.weight, norm.bias]).norm().item() == pytest.approx(24**0.5)


def test_exploration_holds_its_noise_for_spans_whose_odds_fall_as_their_square():
    policy = ResidualPolicy(Reach().observation_space, Reach().action_space, hidden=(4,), longest_hold=4)
    state, spans, obs = policy.initial_state(4000), torch.ones(4000), torch.zeros(4000, 2)
    state = policy(obs, state)["state"]
    noise = state[:, 0]
    for _ in range(5):
        state = policy(obs, state)["state"]
        spans += state[:, 0] == noise
    odds = np.array([1, 1 / 4, 1 / 9, 1 / 16])
    assert (spans.long().bincount()[1:] / 4000).tolist() == pytest.approx(odds / odds.sum(), abs=0.02)


def test_flash_sac_scales_rewards_so_that_returns_fit_its_atoms():
    settings = {"steps": 120, "warmup_steps": 100, "gamma": 0.5, "normalize_reward": True, "hidden": [4]}
    [*_, last] = sampled_batches("flash-sac", functools.partial(Steered, 40), **settings)
    assert last["reward"].tolist() == pytest.approx([5 / 2] * 128)  # a reward of 1 makes returns of 2

    shown = {
        "observations": np.zeros((30, 1)),
        "actions": np.full((30, 1), 15),
        "rewards": np.full(30, 100.0),
    }
    np.savez("rich.npz", **shown, terminals=np.arange(30) == 29)
    [*_, last] = sampled_batches("flash-sac", functools.partial(Steered, 40), dataset="rich.npz", **settings)
    assert last["reward"].tolist() == pytest.approx([5 / 200] * 64 + [5 / 2] * 64)
