"""DQN and PPO on Pong with the Atari preset, eagerly and on one thread."""

import loops
from paceline.algorithms.dqn import DQNSettings
from paceline.algorithms.ppo import PPOSettings


def test_dqn_on_pong(compare, tmp_path):
    settings = DQNSettings.PRESETS["atari"] | {"warmup_steps": 200, "preset": "atari"}
    compare(
        loops.stepping_off_policy(*loops.assemble("dqn", "ALE/Pong-v5", tmp_path, **settings), 80),
        {},
        work=80,
        rounds=3,
    )


def test_ppo_on_pong(compare, tmp_path):
    agent, task, run = loops.assemble(
        "ppo", "ALE/Pong-v5", tmp_path, **PPOSettings.PRESETS["atari"] | {"steps": 1024}
    )

    def one_round():
        run.step = 0
        agent.train(task, run)

    compare(one_round, {}, work=1024, rounds=1)
