"""Value estimators, beside TorchRL's looped and vectorised forms. Each pair must first agree."""

import functools

import pytest
import torch
from torchrl.objectives.value import functional

import paceline


def make_data(envs, steps):
    """Ours, time first; and TorchRL's, in the layout that it prefers."""
    torch.manual_seed(0)
    reward, value, next_value = torch.randn(3, steps, envs)
    done = torch.rand(steps, envs) < 0.1
    next_value[:-1] = torch.where(done[:-1], next_value[:-1], value[1:])
    terminated = done & (torch.rand(steps, envs) < 0.5)
    ours = {"reward": reward, "value": value, "next_value": next_value, "terminated": terminated}
    theirs = {
        "reward": reward,
        "state_value": value,
        "next_state_value": next_value,
        "terminated": terminated,
    }
    theirs = {name: batch_first(x) for name, x in {**theirs, "done": done}.items()}
    return {**ours, "truncated": done & ~terminated}, theirs


def batch_first(x):
    return x.T.unsqueeze(-1).contiguous()


def against_torchrl(compare, ours, name, arguments, target):
    peers = {}
    for form in (name, f"vec_{name}"):
        if hasattr(functional, form):
            peers[f"TorchRL {form}"] = peer = functools.partial(getattr(functional, form), **arguments)
            mine, theirs = (result[0] if isinstance(result, tuple) else result for result in (ours(), peer()))
            torch.testing.assert_close(batch_first(mine), theirs, atol=1e-3, rtol=1e-3)
    compare(ours, peers, dict.fromkeys(peers, target), rounds=7)


@pytest.mark.parametrize(
    ("envs", "steps", "discount"),
    [(300, 500, "scalar"), (3000, 500, "scalar")]
    + [(envs, 512, discount) for envs in (32, 1) for discount in ("scalar", "per_step")],
)
def test_gae(compare, envs, steps, discount):
    ours, theirs = make_data(envs, steps)
    gamma = 0.99 if discount == "scalar" else 0.99 - 0.01 * torch.rand(steps, envs)
    theirs |= {"gamma": gamma if discount == "scalar" else batch_first(gamma), "lmbda": 0.95}
    run = functools.partial(paceline.gae, **ours, gamma=gamma, lam=0.95)
    against_torchrl(compare, run, "generalized_advantage_estimate", theirs, 20)


def test_vtrace_agrees_with_torchrl():
    ours, theirs = make_data(8, 50)
    log_ratio = torch.randn(50, 8)
    theirs |= {"gamma": 0.9, "log_pi": batch_first(log_ratio), "log_mu": torch.zeros(8, 50, 1)}
    advantage, target = map(batch_first, paceline.vtrace(**ours, log_ratio=log_ratio, gamma=0.9))
    expected_advantage, expected_target = functional.vtrace_advantage_estimate(**theirs)
    torch.testing.assert_close(target, expected_target, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(advantage, expected_advantage, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "target"), [("td0", 1), ("td1", 20), ("td_lambda", 20)])
def test_returns(compare, name, target):
    ours, theirs = make_data(300, 500)
    del ours["value"], theirs["state_value"]
    if name == "td0":
        del ours["truncated"]
    theirs |= {"gamma": 0.99} | ({"lmbda": 0.95} if name == "td_lambda" else {})
    run = functools.partial(getattr(paceline, name), **ours, gamma=0.99)
    against_torchrl(compare, run, f"{name}_return_estimate", theirs, target)
