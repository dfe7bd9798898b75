"""The losses beside TorchRL's: first their values, then their speed. And a policy beside its bare network."""

import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torchrl import data, modules

import loss_pairs
import paceline
from paceline.nn.cpu_actor import cpu_actor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("name", loss_pairs.NAMES)
def test_agrees_with_torchrl(name, monkeypatch):
    """All noise is fixed, and alike on both sides."""
    pair = loss_pairs.build(name)
    patches = {
        "torch.randn_like": lambda x, **_: torch.full_like(x, 0.7),
        "torch.distributions.normal._standard_normal": lambda shape, **options: torch.full(
            shape, 0.7, **options
        ),
        "torch.rand": lambda *shape, **_: torch.full(shape, 0.25) if shape[1:] else -torch.arange(*shape),
        "torch.Tensor.uniform_": lambda x, *_: x.fill_(-0.5),
        "torch.randperm": torch.arange,
    }
    for target, replacement in patches.items():
        monkeypatch.setattr(target, replacement)
    ours, theirs = pair.ours(pair.batch)[1], pair.theirs(pair.packed)
    # TorchRL's REDQ tunes the temperature on the next observations too.
    for term, (their_term, factor) in pair.terms.items():
        if (name, term) != ("REDQ", "alpha_loss"):
            assert factor * ours[term].item() == pytest.approx(
                theirs[their_term].item(), rel=2e-4, abs=1e-6
            ), term


@pytest.mark.parametrize("part", ["forward", "backward"])
@pytest.mark.parametrize("name", loss_pairs.NAMES)
def test_loss(compare, name, part):
    pair = loss_pairs.build(name)

    def run(loss):
        return loss if part == "forward" else lambda: loss().backward()

    theirs = run(lambda: loss_pairs.their_total(pair, pair.packed.copy()))
    compare(run(lambda: pair.ours(pair.batch)[0]), {"TorchRL": theirs}, {"TorchRL": 1}, rounds=7)


@pytest.mark.parametrize("mode", ["eager", "compiled", "cuda_graph"])
@pytest.mark.parametrize("name", loss_pairs.NAMES)
def test_update(compare, name, mode):
    if mode == "cuda_graph" and DEVICE == "cpu":
        pytest.skip("no CUDA device")
    ours, theirs = loss_pairs.updates(loss_pairs.build(name, device=DEVICE), mode)
    compare(ours, {"TorchRL": theirs}, {"TorchRL": 1}, rounds=7)


@torch.no_grad()
def test_policy_with_actions_kept_in_their_space(compare):
    """As the collector runs it, and as a plain module."""
    policy = paceline.nn.StochasticPolicy(
        Box(-9, 9, (8,)), Box(10, 20, (4,)), hidden=(128, 128), normalize=False
    )
    acting, network, obs = policy.deterministic(), policy.actor[0], torch.randn(1, 8)
    (actor := cpu_actor(acting, obs.numpy(), None)).begin(1)
    safe = modules.SafeModule(
        network, ["observation"], ["action"], spec=data.Bounded(10, 20, (4,)), safe=True
    )
    packed = TensorDict({"observation": obs}, [1])
    others = {
        "TorchRL": lambda: safe(packed),
        "bare network": lambda: network(obs),
        "ours as a module": lambda: acting(obs),
    }
    compare(lambda: actor.act(0), others, {"TorchRL": 1})
