"""A simulator of tensors with a quadruped's sizes, in the form of rsl_rl's `VecEnv`."""

import torch

JOINTS, OBSERVED, EPISODE = 12, 48, 200


class TensorRobot:
    """Twelve coupled joints are to follow a commanded pose. An episode ends early if they stray too far."""

    num_actions, max_episode_length, cfg, cuda_graph_safe = JOINTS, EPISODE, {}, True

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        fixed = torch.Generator().manual_seed(0)
        self.coupling = (torch.eye(JOINTS) + 0.15 * torch.randn(JOINTS, JOINTS, generator=fixed)).to(device)
        self.angle, self.speed, self.last = torch.zeros(3, num_envs, JOINTS, device=device)
        self.command = 2 * torch.rand_like(self.angle) - 1
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def get_observations(self):
        return {"policy": torch.cat([self.angle, self.speed, self.last, self.command], 1)}

    def step(self, action):
        self.speed.mul_(0.8).add_(0.5 * action @ self.coupling - self.angle, alpha=0.3)
        self.angle.add_(self.speed, alpha=0.2)
        self.last.copy_(action)
        error = (self.angle - self.command).square().mean(1)
        reward = 0.02 * ((-4 * error).exp() - 0.01 * action.square().mean(1))
        self.episode_length_buf += 1
        time_outs = self.episode_length_buf >= EPISODE
        dones = time_outs | (error > 2)

        kept = ~dones[:, None]
        for part in (self.angle, self.speed, self.last):
            part.mul_(kept)
        self.command.copy_(torch.where(kept, self.command, 2 * torch.rand_like(self.command) - 1))
        self.episode_length_buf *= ~dones
        return self.get_observations(), reward, dones, {"time_outs": time_outs}
