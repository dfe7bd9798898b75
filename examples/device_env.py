"""A simulator of tensors, on the GPU if there is one. A run reads from it only to log and to save.

paceline train ppo examples/device_env.py:PointMasses --num-envs 256 --rollout-steps 16 --batch-size 1024
"""

import torch
from gymnasium.spaces import Box


class PointMasses:
    """Push each point to the origin, and keep it there. Standing still scores about -25."""

    single_observation_space = Box(-torch.inf, torch.inf, (4,))
    single_action_space = Box(-1, 1, (2,))
    cuda_graph_safe = True  # its step changes its tensors in place, and reads no value

    def __init__(self, num_envs, device=None):  # with a num_envs argument, it is built once for the batch
        self.num_envs = num_envs
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.random = torch.Generator(self.device)
        self.state = torch.zeros(num_envs, 4, device=self.device)
        self.age = torch.zeros(num_envs, device=self.device)

    def reset(self, *, seed=None):
        if seed is not None:
            self.random.manual_seed(seed)
        self.state.copy_(self.starts())
        self.age.zero_()
        return self.state, {}

    def step(self, action):
        velocity = 0.7 * self.state[:, 2:] + 0.1 * action
        position = self.state[:, :2] + velocity
        final, truncated = torch.cat([position, velocity], 1), self.age.add_(1) >= 32
        # Ended envs start again by `where`, since an `if` would wait for the device.
        self.state.copy_(torch.where(truncated[:, None], self.starts(), final))
        self.age *= ~truncated
        return self.state, -position.norm(dim=1), torch.zeros_like(truncated), truncated, {"final_obs": final}

    def starts(self):
        position = 2 * torch.rand(self.num_envs, 2, generator=self.random, device=self.device) - 1
        return torch.cat([position, torch.zeros_like(position)], 1)


if __name__ == "__main__":
    import paceline

    settings = {"num_envs": 256, "rollout_steps": 16, "batch_size": 1024, "steps": 80_000}
    print("Return:", paceline.train("ppo", PointMasses, **settings).mean_return)
