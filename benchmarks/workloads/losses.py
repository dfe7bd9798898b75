"""The ten losses: forward, forward and backward, and the whole update."""

import contextlib
import functools
import unittest.mock

import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import paceline
from benchmarks.harness.bench import devices, workload
from benchmarks.products import native_products_of, products_of
from paceline.nn import MLP, Critics
from paceline.nn.heads import GaussianHead
from paceline.update.optimizers import Adam

NAMES = ["DQN", "DDPG", "SAC", "REDQ", "TD3", "CQL", "IQL", "A2C", "PPO", "REINFORCE"]
ON_POLICY = ("A2C", "PPO", "REINFORCE")
PARTS = ("forward", "forward and backward", "update")
MODES = {
    "eager": {},
    "default": {"backend": "native"},  # what a run takes on a CPU, unless it is told otherwise
    "compiled": {"compile": True, "backend": "inductor"},
    "CUDA graph": {"compile": True, "backend": "inductor", "cuda_graph": True},
}


def build(name, device="cpu", size=128, observations=8, actions=4, width=128):
    """The loss, the networks in it by name, and a batch."""
    torch.manual_seed(0)
    loss, networks = _loss(name, observations, actions, (width, width))
    obs, next_obs = torch.randn(2, size, observations)
    action = torch.randint(actions, (size,)) if name == "DQN" else 2 * torch.rand(size, actions) - 1
    reward, advantage, target, log_prob = torch.randn(4, size)
    batch = {"obs": obs, "action": action}
    if name in ON_POLICY:
        batch |= {"target": target} | ({} if name == "REINFORCE" else {"advantage": advantage})
        batch |= {"log_prob": 0.3 * log_prob - 1.1 * actions} if name == "PPO" else {}
    else:
        batch |= {"reward": reward, "next_obs": next_obs, "discount": 0.99 * (torch.rand(size) > 0.1)}
    return loss.to(device), networks, {key: x.to(device) for key, x in batch.items()}


def _loss(name, inputs, actions, hidden):
    space, kind = Box(-1, 1, (actions,)), getattr(paceline, f"{name.replace('REINFORCE', 'Reinforce')}Loss")
    actor = MLP(inputs, actions * (1 + (name in ("SAC", "REDQ", "CQL"))), hidden, "relu", 0.1)
    critics = Critics(inputs + actions, 1, hidden, "relu", {"DDPG": 1, "REDQ": 10}.get(name, 2))
    value, gaussian = (
        MLP(inputs, 1, hidden, "relu", 0.1),
        nn.Sequential(actor, GaussianHead(space, 0.0, False)),
    )
    match name:
        case "DQN":
            loss = kind(actor, Discrete(actions), double=False)
        case "DDPG" | "TD3":
            loss = kind(nn.Sequential(actor, nn.Tanh()), critics, space)
        case "SAC" | "REDQ" | "CQL":
            loss = kind(actor, critics, space, alpha=0.5, **{"penalty": 1.0} if name == "CQL" else {})
        case "IQL":
            loss = kind(gaussian, critics, value, space)
        case _:
            loss = kind(gaussian, value, **{} if name == "REINFORCE" else {"entropy_coef": 0.01})
    return loss, {"actor": actor, "critics": critics, "value": value}


@contextlib.contextmanager
def fixed_noise():
    """Alike for our losses and for TorchRL's, so that their values can be compared."""
    patches = {
        "torch.randn_like": lambda x, **_: torch.full_like(x, 0.7),
        "torch.distributions.normal._standard_normal": lambda shape, **options: torch.full(
            shape, 0.7, **options
        ),
        "torch.rand": lambda *shape, **options: (
            torch.full(shape, 0.25, **options) if shape[1:] else -torch.arange(*shape, **options)
        ),
        "torch.Tensor.uniform_": lambda x, *_: x.fill_(-0.5),
        "torch.randperm": torch.arange,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(unittest.mock.patch(target, replacement))
        yield


def our_update(loss, mode):
    """For a batch: the loss, its gradient, the built-in algorithms' fused Adam, and the targets' move."""
    optimizer = Adam(([p for p in loss.parameters() if p.requires_grad], 1e-5))
    return paceline.Update(loss, optimizer, targets=getattr(loss, "targets", []), **MODES[mode])


def timed_part(total, part, mode):
    """`total` is a function that returns the loss."""
    if mode != "eager":
        torch.compiler.reset()
        total = torch.compile(total)
    return total if part == "forward" else lambda: total().backward()


def _rows(parts, modes, only_on=None):
    return {
        f"{name}, {part}, {mode}{suffix}": (name, part, mode, device)
        for suffix, device in devices().items()
        if only_on in (None, device)
        for name in NAMES
        for mode in modes
        for part in parts
    }


@workload("losses", _rows(["update"], ["compiled", "CUDA graph"], "cuda"), slow=True)
@workload("losses", _rows(["forward", "forward and backward"], ["compiled"]), slow=True)
@workload("losses", _rows(["update"], ["default"], "cpu"))
@workload("losses", _rows(PARTS, ["eager"]))
def loss_part(bench, name, part, mode, device):
    loss, networks, batch = build(name, device)
    if part == "update":
        function = functools.partial(our_update(loss, mode), batch)
    else:
        function = timed_part(lambda: loss(batch)[0], part, mode)
    terms = {}  # filled by the rival, before any weight has changed
    bench.ours(function, lambda _: terms)
    if mode == "default":
        twin, _, _ = build(name)  # so that our weights stay as they are
        eager = functools.partial(our_update(twin, "eager"), batch)
        bench.floor("its products in torch", products_of(eager), within=1.5)
        bench.floor(
            "its products in our kernels", native_products_of(our_update(twin, mode), batch), within=1.5
        )
    return {"name": name, "part": part, "mode": mode, "ours": (loss, networks, batch), "terms": terms}
