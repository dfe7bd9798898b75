"""SAC at HalfCheetah's sizes: the update alone, and a whole training step."""

import pytest
import sbx
import stable_baselines3
import torch

import loops
import loss_pairs

SIZES = {"64-64": (64, 128), "256-256": (256, 256)}
STEPS = 20


def warmed_peer(library, width, size):
    options = {"batch_size": size, "learning_starts": 500, "policy_kwargs": {"net_arch": [width] * 2}}
    return library.SAC("MlpPolicy", "HalfCheetah-v5", buffer_size=100_000, device="cpu", **options).learn(502)


def products_alone(width, size):
    """The sixteen products through hidden layers that an update cannot do without."""
    x, weight, out = torch.randn(size, width), torch.randn(width, width), torch.empty(size, width)
    return lambda: [torch.mm(x, weight, out=out) for _ in range(16)]


@pytest.mark.parametrize("sizes", SIZES)
def test_sac_update(compare, sizes):
    width, size = SIZES[sizes]
    (eager, their_eager), (ours, their_compiled) = (
        loss_pairs.updates(loss_pairs.build("SAC", size, 17, 6, width), mode)
        for mode in ("eager", "compiled")
    )
    models = {
        "Stable-Baselines3": warmed_peer(stable_baselines3, width, size),
        "SBX": warmed_peer(sbx, width, size),
    }
    others = {"TorchRL compiled": their_compiled, "TorchRL eager": their_eager, "ours eager": eager}
    others |= {name: lambda model=model: model.train(1, size) for name, model in models.items()}
    others["hidden products alone"] = products_alone(width, size)
    compare(ours, others, {"TorchRL compiled": 5 if width == 64 else 2, "SBX": 1}, rounds=15)


@pytest.mark.parametrize("sizes", SIZES)
def test_sac_training_step(compare, tmp_path, sizes):
    """One env step, one write, one sample and one update."""
    width, size = SIZES[sizes]
    settings = {
        "hidden": (width, width),
        "batch_size": size,
        "rollout_steps": 1,
        "warmup_steps": 500,
        "lr": 3e-4,
    }
    settings |= {"normalize_obs": False, "normalize_reward": False, "compile": True}
    ours = loops.stepping_off_policy(*loops.assemble("sac", "HalfCheetah-v5", tmp_path, **settings), STEPS)
    models = {
        "Stable-Baselines3": warmed_peer(stable_baselines3, width, size),
        "SBX": warmed_peer(sbx, width, size),
    }
    others = {
        name: lambda model=model: model.learn(STEPS, reset_num_timesteps=False)
        for name, model in models.items()
    }
    compare(ours, others, {"SBX": 2 if width == 64 else 1.5}, work=STEPS, rounds=11)
