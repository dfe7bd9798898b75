"""PPO on Gymnasium's CartPole-v1, with the RL Baselines3 Zoo's settings on every side."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import sbx
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

import loops
import paceline
from paceline.training.run import Run

STEPS = 2560
ZOO = {"batch_size": 256, "gamma": 0.98}


def zoo_model(library, seed, learning_rate, **more):
    env = make_vec_env("CartPole-v1", 8, seed=seed)
    settings = {"n_steps": 32, "n_epochs": 20, "gae_lambda": 0.8, **ZOO, **more}
    return library.PPO("MlpPolicy", env, learning_rate=learning_rate, seed=seed, device="cpu", **settings)


def peer(library):
    model = zoo_model(library, 0, 1e-3)
    return lambda: model.learn(STEPS, reset_num_timesteps=False)


@pytest.mark.parametrize("mode", ["compiled", "eager"])
def test_ppo(compare, tmp_path, mode):
    agent, task, run = loops.assemble(
        "ppo",
        "CartPole-v1",
        tmp_path,
        **ZOO,
        steps=STEPS,
        rollout_steps=32,
        epochs=20,
        lam=0.8,
        lr=1e-3,
        anneal_lr=False,
        normalize_obs=False,
        normalize_reward=False,
        log_every=STEPS,
        compile=mode == "compiled",
    )

    def ours():
        run.step = 0
        agent.train(task, run)

    others = {"Stable-Baselines3": peer(stable_baselines3), "SBX": peer(sbx)}
    targets = {"Stable-Baselines3": 5, "SBX": 3} if mode == "compiled" else {}
    compare(ours, others, targets, work=STEPS)


class Solved(Exception):
    pass


def test_time_to_475(benchmark, note, tmp_path):
    """Training seconds until 10 deterministic episodes average 475, looked at every 2,048 steps.

    Each side has its own settings: our defaults, and the Zoo's. Evaluating is left out of the time.
    """

    def seconds(train, policy_of):
        spent, resumed = [0.0], [time.perf_counter()]

        def look(step):
            if step % 2048 == 0:
                spent[0] += time.perf_counter() - resumed[0]
                if (
                    np.mean(paceline.evaluate(paceline.make_env("CartPole-v1", 10, seed=99), policy_of(), 10))
                    >= 475
                ):
                    raise Solved
                resumed[0] = time.perf_counter()
            return True

        with pytest.raises(Solved):
            train(look)
        return spent[0]

    def ours(seed):
        torch.manual_seed(seed)
        agent, task, run = loops.assemble(
            "ppo", "CartPole-v1", Path(tempfile.mkdtemp(dir=tmp_path)), seed=seed
        )

        def train(look):
            run.advance = lambda *report: (Run.advance(run, *report), look(run.step))
            agent.train(task, run)

        return seconds(train, agent.policy.deterministic)

    def theirs(seed):
        model = zoo_model(
            stable_baselines3, seed, lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left
        )
        return seconds(
            lambda look: model.learn(100_000, lambda *_: look(model.num_timesteps)),
            lambda: lambda obs: model.predict(obs.numpy(), deterministic=True)[0],
        )

    ours(0)  # loads the kernels
    times = benchmark.pedantic(lambda: np.array([(ours(seed), theirs(seed)) for seed in range(10)]), rounds=1)
    (mine, peers), low, high = np.median(times, 0), times.min(0), times.max(0)
    note(
        f"{mine:.1f} s ({low[0]:.1f} to {high[0]:.1f}); Stable-Baselines3 {peers:.1f} s ({low[1]:.1f} to "
        f"{high[1]:.1f}); {peers / mine:.1f}x, target 4x; medians of 10 seeds"
    )
