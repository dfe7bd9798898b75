import gymnasium
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import collectors, data, envs, modules

from benchmarks.outcomes import of_tensordicts
from benchmarks.workloads.acting import STEPS
from paceline.nn import MLP


def built_in_policy(bench, num_envs):
    def make():
        return envs.GymEnv("CartPole-v1", categorical_action_encoding=True)

    def vector_env():
        batch = gymnasium.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": "SameStep"})
        return envs.GymWrapper(batch, categorical_action_encoding=True)

    policy = modules.ProbabilisticActor(
        TensorDictModule(MLP(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    batched = {"TorchRL SerialEnv": lambda: envs.SerialEnv(num_envs, make), "TorchRL vector env": vector_env}
    for name, build in ({"TorchRL": make} if num_envs == 1 else batched).items():
        collector = collectors.Collector(build(), policy, frames_per_batch=STEPS * num_envs, total_frames=-1)
        bench.peer(name, iter(collector).__next__, of_tensordicts, target=12)


def bounded_action(bench, network, obs):
    safe = modules.SafeModule(network, ["observation"], ["action"], spec=data.Bounded(-1, 1, (4,)), safe=True)
    packed = TensorDict({"observation": obs}, [1])
    bench.peer("TorchRL", lambda: safe(packed), lambda result: result["action"])
