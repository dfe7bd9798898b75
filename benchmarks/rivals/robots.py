"""rsl_rl's own runner, with the settings of the locomotion preset. It writes no logs."""

import contextlib
import io

from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.outcomes import parameter_count
from benchmarks.tensor_robot import TensorRobot
from benchmarks.workloads.robots import EPOCHS, MINIBATCHES, STEPS


class _Robot(TensorRobot):
    def get_observations(self):
        return TensorDict(super().get_observations(), [self.num_envs])


def runner_for(count, hidden, device, compile_mode=None):
    network = {
        "class_name": "MLPModel",
        "hidden_dims": hidden,
        "activation": "elu",
        "obs_normalization": True,
    }
    config = {
        "num_steps_per_env": STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": dict(network),
        "algorithm": {"class_name": "PPO", "num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES},
        "torch_compile_mode": compile_mode,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return OnPolicyRunner(_Robot(count, device), config, device=device)


def ppo_iteration(bench, count, hidden, device):
    for name, mode in (("rsl_rl", None), ("rsl_rl, compiled", "default")):
        runner = runner_for(count, hidden, device, mode)
        runner.learn(2, init_at_random_ep_len=True)
        work = {"steps": runner.alg.storage.rewards.numel(), "updates": EPOCHS * MINIBATCHES}
        work["rows"] = runner.alg.num_learning_epochs * work["steps"]
        work["parameters"] = parameter_count(runner.alg.actor) + parameter_count(runner.alg.critic)
        target = 1.5 if device == "cpu" else 2
        bench.peer(name, lambda runner=runner: runner.learn(1), lambda _, work=work: work, target)
