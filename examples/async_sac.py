"""SAC from parts, with a worker that fills replay while this process learns.

`paceline train sac Pendulum-v1 --background` is the same loop, with checkpoints and metrics.
"""

import sys

import torch

import paceline
from paceline.nn import Critics, StochasticPolicy

ENV, WARMUP = "Pendulum-v1", 1000
steps = int(sys.argv[1]) if sys.argv[1:] else 10_000
torch.manual_seed(0)
torch.set_num_threads(1)  # the worker needs a core too

env = paceline.make_env(ENV, seed=0)
spaces = env.observation_space, env.action_space
policy = StochasticPolicy(*spaces, activation="relu", normalize=False, head="squashed")
critics = Critics(policy.encoder.size + env.action_space.shape[0], hidden=(64, 64))
loss = paceline.SACLoss(policy.actor[0], critics, env.action_space, policy.encoder, alpha=0.2)
optimizer = torch.optim.Adam([p for p in loss.parameters() if p.requires_grad], 2e-3, fused=True)
update = paceline.Update(loss, optimizer, targets=loss.targets, tau=0.01, backend="native")

buffer = paceline.ReplayBuffer(100_000, paceline.SharedStorage())
with paceline.MultiAsyncCollector(
    ENV, policy, workers=1, steps=32, seed=0, warmup_steps=WARMUP, total_steps=steps
) as collector:
    collector.start(buffer, updates_per_step=1)
    for count in collector.updates():  # either side waits for the other, to hold that ratio
        metrics = update(buffer.sample(128))
        if count % 20 == 0:
            collector.update_policy_weights()
        if count % 1000 == 0 and (episodes := collector.episodes):
            print(f"{collector.steps_collected:,} steps: return {episodes.returns.mean():.0f}")

returns = paceline.evaluate(env, policy.deterministic())
print("Return:", sum(returns) / len(returns))
