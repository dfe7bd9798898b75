"""Only the replay buffer, inside a Gymnasium loop of your own: tabular Q-learning on a cliff."""

import gymnasium
import numpy as np
import torch

import paceline

env, random = gymnasium.make("CliffWalking-v1"), np.random.default_rng(0)
values = torch.zeros(env.observation_space.n, env.action_space.n)
buffer = paceline.ReplayBuffer(5000, sampler=paceline.PrioritizedSampler(), gamma=0.99)

obs, _ = env.reset(seed=0)
for _ in range(3000):
    action = int(random.integers(4) if random.random() < 0.1 else values[obs].argmax())
    next_obs, reward, terminated, truncated, _ = env.step(action)
    row = {
        "obs": obs,
        "action": action,
        "reward": float(reward),
        "next_obs": next_obs,
        "terminated": terminated,
    }
    buffer.extend([row])
    obs = env.reset()[0] if terminated or truncated else next_obs

    batch = buffer.sample(32)  # its discount is gamma, or 0 where terminated
    target = batch["reward"] + batch["discount"] * values[batch["next_obs"]].amax(1)
    error = target - values[batch["obs"], batch["action"]]
    values[batch["obs"], batch["action"]] = target
    buffer.update_priority(batch["index"], error.abs())

returns = paceline.evaluate("CliffWalking-v1", lambda obs: values[obs].argmax(1), episodes=1, max_steps=100)
print("Return:", returns[0])
