"""Rows from several groups that are run together, by a name that goes where a group's does."""

SUITES = {
    "one-core": (
        "whole-training: PPO on CartPole, the Zoo's settings, 100k steps",
        "whole-training: SAC on Pendulum, RLtools' settings, 10k steps",
        "whole-training: PPO with a user's set encoder, 100k steps",
        "whole-training: PPO with a user's transformer, 100k steps",
        "whole-training: PPO with a user's small CNN, 100k steps",
        "whole-training: PPO on Pong, the atari preset, 1,024 steady steps",
        "whole-training: DQN on Pong, the atari preset, 128 steady steps",
        "acting: a user's MLP, 8 envs that cost nothing",
        "networks: 16 PPO updates of a transformer",
        "networks: 16 PPO updates of a small CNN",
        "networks: PPO on Taxi (500 one-hot inputs), 100k steps",
        "dreamer: DreamerV3 from pixels, the small preset, an update",
    ),
    "compiled": (
        "whole-training: PPO on Pendulum (ours with --compile-env), RLtools' settings, 300k steps",
        "compiled-envs: PPO on Gymnasium's Pendulum, RLtools' settings, 300k steps",
        "compiled-envs: PPO on an ordering task in NumPy, the defaults with 2 epochs, 300k steps",
        "compiled-envs: PPO on Gymnasium's CartPole, the Zoo's settings, 100k steps",
    ),
}
