"""A 64-64 MLP acting in Gymnasium's CartPole, and the native envs."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl import collectors, envs, modules

import paceline
from paceline.nn import MLP, StochasticPolicy

STEPS = 256


def torchrl_collector(num_envs):
    def make():
        return envs.GymEnv("CartPole-v1", categorical_action_encoding=True)

    # TorchRL has two ways to batch in one process, and the target holds against both.
    batched = {
        "SerialEnv": lambda: envs.SerialEnv(num_envs, make),
        "vector env": lambda: envs.GymWrapper(
            gymnasium.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": "SameStep"}),
            categorical_action_encoding=True,
        ),
    }
    policy = modules.ProbabilisticActor(
        TensorDictModule(MLP(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    sides = {}
    for name, build in ({"": make} if num_envs == 1 else batched).items():
        stream = iter(
            collectors.Collector(build(), policy, frames_per_batch=STEPS * num_envs, total_frames=-1)
        )
        sides[f"TorchRL {name}".strip()] = stream.__next__
    return sides


class Sampler(torch.nn.Module):
    """A user's own module, which has to go through torch."""

    def __init__(self):
        super().__init__()
        self.network = MLP(4, 2)

    def forward(self, obs):
        log_probs = self.network(obs).log_softmax(-1)
        action = torch.multinomial(log_probs.exp(), 1)
        return {"action": action[:, 0], "log_prob": log_probs.gather(1, action)[:, 0]}


def bare_envs(num_envs):
    singles = [gymnasium.make("CartPole-v1", disable_env_checker=True) for _ in range(num_envs)]
    return singles, np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(singles)])


def plain_loop(policy, num_envs):
    """The loop that one would write by hand: it records the same, and checks nothing."""
    singles, obs = bare_envs(num_envs)

    @torch.no_grad()
    def run():
        observations, successors = np.empty((2, STEPS, num_envs, 4), np.float32)
        rewards, flags = np.empty((STEPS, num_envs), np.float32), np.empty((2, STEPS, num_envs), bool)
        actions, log_probs = torch.empty(STEPS, num_envs, dtype=torch.int64), torch.empty(STEPS, num_envs)
        for t in range(STEPS):
            observations[t] = obs
            output = policy(torch.from_numpy(obs))
            actions[t], log_probs[t] = output["action"], output["log_prob"]
            for i, action in enumerate(output["action"].tolist()):
                successor, rewards[t, i], terminated, truncated, _ = singles[i].step(action)
                successors[t, i], flags[0, t, i], flags[1, t, i] = successor, terminated, truncated
                obs[i] = singles[i].reset()[0] if terminated or truncated else successor

    return run


def bare_loop(num_envs):
    singles, _ = bare_envs(num_envs)
    actions = np.random.default_rng(0).integers(2, size=(STEPS, num_envs)).tolist()

    def run():
        for row in actions:
            for env, action in zip(singles, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

    return run


@pytest.mark.parametrize("num_envs", [1, 8])
def test_collect_built_in_policy(compare, num_envs):
    env = paceline.make_env("CartPole-v1", num_envs, seed=0)
    collector = paceline.Collector(env, StochasticPolicy(env.observation_space, env.action_space), STEPS)
    peers = torchrl_collector(num_envs)
    others = {**peers, "bare env": bare_loop(num_envs)}
    compare(collector.collect, others, dict.fromkeys(peers, 12), work=STEPS * num_envs)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_collect_any_module(compare, num_envs):
    policy = Sampler()
    collector = paceline.Collector(paceline.make_env("CartPole-v1", num_envs, seed=0), policy, STEPS)
    others = {"plain loop": plain_loop(policy, num_envs)}
    compare(collector.collect, others, {"plain loop": 0.85}, work=STEPS * num_envs, rounds=25)


def test_native_cartpole(compare):
    import envpool

    num_envs = 1024
    actions = np.random.default_rng(0).integers(2, size=(50, num_envs))

    def stepping(env):
        env.reset()
        return lambda: [env.step(action) for action in actions]

    others = {
        "Gymnasium NumPy": stepping(gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point")),
        "EnvPool": stepping(envpool.make("CartPole-v1", "gymnasium", num_envs=num_envs, num_threads=1)),
    }
    ours = stepping(paceline.make_env("native/CartPole-v1", num_envs, seed=0))
    compare(ours, others, {"Gymnasium NumPy": 3}, work=actions.size)
