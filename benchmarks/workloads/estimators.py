"""Value estimators, with a tenth of all steps ending an episode."""

import functools
import inspect

import torch

import paceline
from benchmarks.harness.bench import devices, workload

SHAPES = {
    "GAE, 300 x 500": ("gae", 300, 500, False),
    "GAE, 3,000 x 500": ("gae", 3000, 500, False),
    "GAE, 32 x 512": ("gae", 32, 512, False),
    "GAE, 1 x 512": ("gae", 1, 512, False),
    "GAE, 32 x 512, a gamma for each step": ("gae", 32, 512, True),
    "GAE, 1 x 512, a gamma for each step": ("gae", 1, 512, True),
    "TD(0), 300 x 500": ("td0", 300, 500, False),
    "TD(1), 300 x 500": ("td1", 300, 500, False),
    "TD(lambda), 300 x 500": ("td_lambda", 300, 500, False),
    "V-trace, 300 x 500": ("vtrace", 300, 500, False),
}


def first_result(result):
    return result[0] if isinstance(result, tuple) else result


@workload(
    "estimators",
    {
        name + suffix: (*shape, device)
        for suffix, device in devices().items()
        for name, shape in SHAPES.items()
    },
)
def estimator(bench, name, envs, steps, gamma_varies, device):
    torch.manual_seed(0)
    with torch.device(device):
        reward, value, next_value, log_ratio = torch.randn(4, steps, envs)
        done = torch.rand(steps, envs) < 0.1
        gamma = 0.99 - 0.01 * torch.rand(steps, envs) if gamma_varies else 0.99
    next_value[:-1] = torch.where(done[:-1], next_value[:-1], value[1:])
    data = {
        "reward": reward,
        "value": value,
        "next_value": next_value,
        "log_ratio": log_ratio,
        "gamma": gamma,
    }
    data |= {"terminated": done, "truncated": torch.zeros_like(done)}  # rlox knows no truncation
    function = getattr(paceline, name)
    given = {key: x for key, x in data.items() if key in inspect.signature(function).parameters}
    bench.ours(functools.partial(function, **given), first_result)
    return {"name": name, "data": data}
