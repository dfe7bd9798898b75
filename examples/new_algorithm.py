"""An algorithm that Paceline does not have: PQN (Gallici et al. 2024).

It is Q-learning on many envs at once, with layer norm in place of replay and target networks.
"""

import torch
from torch import nn

import paceline

STEPS, NUM_ENVS, EPOCHS, MINIBATCHES = 250_000, 64, 4, 4


class EpsilonGreedy(nn.Module):
    """A policy is any callable from a batch of observations to actions."""

    def __init__(self, inputs, actions, width=64):
        super().__init__()
        self.values = nn.Sequential(
            *(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()),
            *(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()),
            nn.Linear(width, actions),
        )
        self.register_buffer("epsilon", torch.tensor(1.0))  # a buffer, so it would travel to workers too

    def forward(self, obs):
        values = self.values(obs)
        explores = torch.rand(len(obs)) < self.epsilon
        return torch.where(explores, torch.randint(values.shape[1], (len(obs),)), values.argmax(1))


class QLoss(nn.Module):
    """A loss is a module from a batch to a scalar and a dict of metrics."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def forward(self, batch):
        chosen = self.values(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        return (chosen - batch["target"]).square().mean(), {"value": chosen.mean()}


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # for networks this small, a second costs more than it computes
    env = paceline.make_env("native/CartPole-v1", NUM_ENVS, seed=0)
    policy = EpsilonGreedy(env.observation_space.shape[0], int(env.action_space.n))
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    update = paceline.Update(QLoss(policy.values), optimizer, max_grad_norm=10.0, backend="native")

    collector = paceline.Collector(env, policy, steps=32, total_steps=STEPS)
    for rollout in collector:
        done = collector.steps_collected / STEPS
        policy.epsilon.fill_(max(1 - 5 * done, 0.05))
        optimizer.param_groups[0]["lr"] = 2e-3 * max(1 - done, 0)

        # next_obs is the true successor at an episode's end too, so time limits bootstrap as they should.
        with torch.no_grad():
            next_value = policy.values(rollout["next_obs"]).amax(-1)
        ends = rollout["terminated"], rollout["truncated"]
        rollout["target"] = paceline.td_lambda(
            0.1 * rollout["reward"], next_value, *ends, gamma=0.99, lam=0.95
        )

        data = {key: rollout[key][rollout["valid"]] for key in ("obs", "action", "target")}
        for _ in range(EPOCHS):
            update.over(data, torch.randperm(len(data["obs"])).view(MINIBATCHES, -1))

    policy.epsilon.zero_()
    returns = paceline.evaluate(env, policy, episodes=20)
    print("Return:", sum(returns) / len(returns))


if __name__ == "__main__":
    main()
