"""PPO on Gymnasium's CartPole-v1, with the RL Baselines3 Zoo's settings on every side."""

import pytest
import sbx
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

import paceline
from paceline.algorithms.ppo import PPO, PPOSettings
from paceline.training.run import Run

STEPS = 2560
ZOO = {"batch_size": 256, "gamma": 0.98}


def peer(library):
    env = make_vec_env("CartPole-v1", 8, seed=0)
    model = library.PPO(
        "MlpPolicy",
        env,
        n_steps=32,
        n_epochs=20,
        gae_lambda=0.8,
        learning_rate=1e-3,
        seed=0,
        device="cpu",
        **ZOO,
    )
    return lambda: model.learn(STEPS, reset_num_timesteps=False)


@pytest.mark.parametrize("mode", ["compiled", "eager"])
def test_ppo(compare, tmp_path, mode):
    settings = PPOSettings(
        **ZOO,
        steps=STEPS,
        rollout_steps=32,
        epochs=20,
        lam=0.8,
        lr=1e-3,
        anneal_lr=False,
        normalize_obs=False,
        normalize_reward=False,
        device="cpu",
        compile=mode == "compiled",
    )
    agent = PPO(paceline.make_env("CartPole-v1", 8, seed=0), settings)
    run = Run(tmp_path, "ppo", "CartPole-v1", settings, quiet=True)

    def ours():
        run.step = 0
        agent.train(run)

    others = {"Stable-Baselines3": peer(stable_baselines3), "SBX": peer(sbx)}
    targets = {"Stable-Baselines3": 5, "SBX": 3} if mode == "compiled" else {}
    compare(ours, others, targets, work=STEPS)
