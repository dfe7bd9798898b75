import copy

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import collectors, data, envs, modules

from benchmarks.outcomes import of_tensordicts
from benchmarks.rivals.torchrl_loops import vector_env
from benchmarks.workloads.acting import STEPS
from paceline.nn import MLP


def _collecting(bench, policy, num_envs, target=None):
    """A side for each way that TorchRL has to batch the envs and to run the policy."""

    def single():
        return envs.GymEnv("CartPole-v1", categorical_action_encoding=True, disable_env_checker=True)

    batched = {
        "TorchRL, SerialEnv": lambda: envs.SerialEnv(num_envs, single),
        "TorchRL, vector env": lambda: vector_env("CartPole-v1", num_envs),
    }
    torch.compiler.reset()
    for name, build in ({"TorchRL": single} if num_envs == 1 else batched).items():
        for compiled in (False, True):
            options = {"compile_policy": compiled, "track_traj_ids": False}
            collector = collectors.Collector(
                build(), copy.deepcopy(policy), frames_per_batch=STEPS * num_envs, **options
            )
            bench.peer(
                name + ", policy compiled" * compiled, iter(collector).__next__, of_tensordicts, target
            )


def built_in_policy(bench, num_envs):
    policy = modules.ProbabilisticActor(
        TensorDictModule(MLP(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    _collecting(bench, policy, num_envs, target=12)


def any_module(bench, policy, num_envs):
    _collecting(bench, TensorDictModule(policy, ["observation"], ["action", "log_prob"]), num_envs)


def bounded_action(bench, network, obs):
    safe = modules.SafeModule(network, ["observation"], ["action"], spec=data.Bounded(-1, 1, (4,)), safe=True)
    packed = TensorDict({"observation": obs}, [1])
    bench.peer("TorchRL", lambda: safe(packed), lambda result: result["action"])
