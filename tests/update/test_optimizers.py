"""The built-in algorithms' optimisers against torch's."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from paceline.update.optimizers import Adam, RMSprop

PAIRS = {
    "adam": (
        lambda net: Adam(([net[0]], 0.01), ([net[1].weight, net[1].bias], 0.1), eps=1e-5),
        lambda net: torch.optim.Adam(
            [{"params": net[0].parameters(), "lr": 0.01}, {"params": net[1].parameters(), "lr": 0.1}],
            eps=1e-5,
        ),
    ),
    "rmsprop": (lambda net: RMSprop(net.parameters()), lambda net: torch.optim.RMSprop(net.parameters())),
}


@pytest.mark.parametrize("name", PAIRS)
def test_it_steps_as_torch_does(name):
    torch.manual_seed(0)
    start, inputs, results = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), torch.randn(6, 8, 3), []
    for make in PAIRS[name]:
        optimizer = make(network := copy.deepcopy(start))
        for index, x in enumerate(inputs):
            network.zero_grad()
            (network if index % 2 else network[0])(x).square().mean().backward()
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        results.append((network.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results)


def test_a_default_run_never_imports_torchs_compiler():
    script = """if True:
        import sys, paceline
        paceline.resume(paceline.train("ppo", "CartPole-v1", steps=2048, quiet=True).path, 3072, quiet=True)
        print("torch._dynamo" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
