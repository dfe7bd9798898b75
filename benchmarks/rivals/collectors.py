import copy
import functools

import gymnasium
import numpy as np
from tensordict.nn import TensorDictModule
from torchrl import collectors, data, envs
from torchrl.weight_update import SharedMemWeightSyncScheme as Shared

from benchmarks import simulators
from benchmarks.outcomes import of_tensordicts, repeated
from benchmarks.rivals.envs import wrapped
from benchmarks.workloads.collectors import BATCHES, STEPS, actions_after_a_change


class Pong(gymnasium.Env):
    """The same emulator and preprocessing as ours: ale-py's vector env, with one env in it."""

    def __init__(self):
        self.batch = gymnasium.make_vec("ale_py:ALE/Pong-v5", 1, num_threads=1, autoreset_mode="SameStep")
        self.observation_space = self.batch.single_observation_space
        self.action_space = self.batch.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.batch.reset()[0][0], {}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.batch.step(np.array([action]))
        return obs[0], reward[0], terminated[0], truncated[0], {}


FACTORIES = {
    "cheetah-run": functools.partial(envs.DMControlEnv, "cheetah", "run"),
    "Pong": functools.partial(wrapped, Pong),
}


def collector(bench, simulator, kind):
    make, options = FACTORIES[simulator], {"frames_per_batch": STEPS, "total_frames": -1}
    if kind == "single":
        theirs = collectors.Collector(make, None, **options)
    else:
        multi = collectors.MultiAsyncCollector if "async" in kind else collectors.MultiSyncCollector
        theirs = multi([make] * 2, None, **options)
    bench.callback(theirs.shutdown)
    target = 3 if simulator == "cheetah-run" else None
    bench.peer("TorchRL", repeated(iter(theirs).__next__, BATCHES), of_tensordicts, target)


def ray_collector(bench, simulator, steps):
    from torchrl.collectors.distributed import RayCollector

    options = {"total_frames": 10**9, "sync": True, "remote_configs": {"num_cpus": 1}}
    theirs = RayCollector([FACTORIES[simulator]] * 2, None, frames_per_batch=steps, **options)
    bench.callback(theirs.shutdown)
    bench.peer("TorchRL", repeated(iter(theirs).__next__, 2000 // steps), of_tensordicts)


def into_replay(bench, steps, straight, device):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(2000, device=device))
    options = {"replay_buffer": buffer, "extend_buffer": True} if straight else {}
    env = wrapped(simulators.images)
    stream = iter(collectors.Collector(env, None, frames_per_batch=steps, total_frames=-1, **options))
    fill = stream.__next__ if straight else lambda: buffer.extend(next(stream))
    bench.peer("TorchRL", fill, lambda _: (len(buffer), buffer.sample(2)["next", "observation"].shape))


def weight_sync(bench, policy):
    """With `atomic`, its workers load a whole version, as ours do. Without, they act with the learner's own
    tensors while it changes them, and nothing is copied."""

    def build(atomic):
        module = TensorDictModule(copy.deepcopy(policy), ["observation"], ["action"])
        make, schemes = functools.partial(wrapped, simulators.steered), {"policy": Shared(atomic=atomic)}
        theirs = collectors.MultiSyncCollector(
            [make] * 2, module, frames_per_batch=2, total_frames=-1, weight_sync_schemes=schemes
        )
        bench.callback(theirs.shutdown)
        return module.module[-1], theirs.update_policy_weights_, iter(theirs).__next__

    last_layer, sync, collect = build(True)
    bench.peer("TorchRL", sync, lambda _: actions_after_a_change(last_layer, sync, collect))
    bench.reference("TorchRL without copies", build(False)[1])
