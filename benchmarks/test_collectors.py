"""Collectors with a random policy; collecting into replay; and moving weights."""

import copy
import functools
import io
import os
import pickle
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
from tensordict.nn import TensorDictModule
from torchrl import collectors, data, envs
from torchrl.collectors.distributed import RayCollector

import paceline
import simulators
from paceline.collect.weights import Snapshot
from paceline.workers.ray_cluster import connected

STEPS = 100


def torchrl_cheetah():
    return envs.DMControlEnv("cheetah", "run")


def torchrl_pong():
    """The same emulator and preprocessing as ours: ale-py's vector env, with one env in it."""
    import ale_py  # noqa: F401

    pong = gymnasium.make_vec("ALE/Pong-v5", 1, num_threads=1, autoreset_mode="SameStep")

    class Single(gymnasium.Env):
        observation_space, action_space = pong.single_observation_space, pong.single_action_space

        def reset(self, *, seed=None, options=None):
            return pong.reset()[0][0], {}

        def step(self, action):
            obs, reward, terminated, truncated, _ = pong.step(np.array([action]))
            return obs[0], reward[0], terminated[0], truncated[0], {}

    return envs.GymWrapper(Single(), categorical_action_encoding=True)


SIMULATORS = {"cheetah": ("dmc/cheetah-run", torchrl_cheetah), "pong": ("ALE/Pong-v5", torchrl_pong)}


def ten(function):
    """Ten batches to a call, so that each holds one cheetah reset, and async workers cannot work ahead."""
    return lambda: [function() for _ in range(10)]


@pytest.mark.parametrize("kind", ["single", "sync", "async"])
@pytest.mark.parametrize("simulator", SIMULATORS)
def test_collector(compare, closing, simulator, kind):
    source, make = SIMULATORS[simulator]
    options = {"frames_per_batch": STEPS, "total_frames": -1}
    if kind == "single":
        ours, theirs = paceline.Collector(source, None, STEPS), collectors.Collector(make, None, **options)
    elif kind == "sync":
        ours = paceline.MultiSyncCollector(source, None, steps=STEPS // 2)
        theirs = collectors.MultiSyncCollector([make] * 2, None, **options)
    else:
        ours = paceline.MultiAsyncCollector(source, None, steps=STEPS)
        theirs = collectors.MultiAsyncCollector([make] * 2, None, **options)
    targets = {"TorchRL": 3 if simulator == "cheetah" else 1}
    try:
        sides = ten(closing(ours).collect), {"TorchRL": ten(iter(theirs).__next__)}
        compare(*sides, targets, 10 * STEPS, rounds=7, rest=0.3 * (kind == "async"))
    finally:
        theirs.shutdown()


@pytest.mark.parametrize("kind", [paceline.MultiSyncCollector, paceline.MultiAsyncCollector])
def test_one_worker_to_two(compare, closing, kind):
    """Each worker takes 100 steps a batch, and each side 2,000 steps a call."""
    one, two = (closing(kind("dmc/cheetah-run", None, workers, steps=STEPS)) for workers in (1, 2))

    def taking(collector):
        def run():
            goal = collector.steps_collected + 20 * STEPS
            while collector.steps_collected < goal:
                collector.collect()

        return run

    compare(taking(two), {"one worker": taking(one)}, {"one worker": 1.7}, 20 * STEPS, rounds=15, rest=0.02)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("how", ["collect_then_add", "straight"])
@pytest.mark.parametrize("steps", [100, 200])
def test_into_replay(compare, steps, how, device):
    ours = paceline.ReplayBuffer(2000, paceline.TensorStorage(device))
    collector = paceline.Collector(simulators.images, None, steps)
    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(2000, device=device))
    options = {"replay_buffer": theirs, "extend_buffer": True} if how == "straight" else {}
    env = envs.GymWrapper(simulators.images())
    stream = iter(collectors.Collector(env, None, frames_per_batch=steps, total_frames=-1, **options))
    if how == "straight":
        sides = functools.partial(collector.collect_into, ours), stream.__next__
    else:
        sides = lambda: ours.add_rollout(collector.collect()), lambda: theirs.extend(next(stream))
    compare(sides[0], {"TorchRL": sides[1]}, {"TorchRL": 1}, steps)


def test_tensor_to_bytes_and_back(compare):
    tensor, result = torch.randn(1_000_000), torch.nn.Module()
    result.register_buffer("x", torch.empty_like(tensor))
    snapshot = Snapshot({"x": (tuple(tensor.shape), tensor.dtype, True)}, shared=True)

    def through_file(save, load):
        save(file := io.BytesIO())
        file.seek(0)
        return load(file)

    others = {
        "pickle": lambda: pickle.loads(pickle.dumps(tensor)),
        "torch.save": lambda: through_file(functools.partial(torch.save, tensor), torch.load),
        "NumPy": lambda: through_file(lambda file: np.save(file, tensor.numpy()), np.load),
        "safetensors": lambda: safetensors.torch.load(safetensors.torch.save({"x": tensor})),
    }
    compare(lambda: (snapshot.write(1, {"x": tensor}), snapshot.load_into(result, 0)), others)


@pytest.mark.parametrize("transport", ["shared", "pipe"])
@pytest.mark.parametrize("width", [316, 3162], ids=["0.1M", "10M"])
def test_weight_sync(compare, closing, width, transport):
    """Until both workers have loaded the weights. That takes three copies: one out, and one in for each."""
    policy = torch.nn.Sequential(
        torch.nn.Linear(8, width), torch.nn.Linear(width, width), torch.nn.Linear(width, 2)
    )
    ours = closing(paceline.MultiSyncCollector(simulators.flat, policy, transport=transport))
    source, *targets = np.ones((4, sum(p.numel() for p in policy.parameters())), np.float32)
    others = {"three copies": lambda: [np.copyto(target, source) for target in targets]}
    others["a round trip with nothing to load"] = ours._fleet.load
    # TorchRL's workers share one copy, which it overwrites while they may be reading it.
    module = TensorDictModule(copy.deepcopy(policy), ["observation"], ["action"])
    make = functools.partial(envs.GymWrapper, simulators.flat())
    theirs = collectors.MultiSyncCollector([make] * 2, module, frames_per_batch=2, total_frames=-1)
    others["TorchRL"] = theirs.update_policy_weights_
    try:
        targets_by_name = {"three copies": 0.5} if transport == "shared" else {}
        compare(lambda: (ours.update_policy_weights(), ours._fleet.load()), others, targets_by_name)
    finally:
        theirs.shutdown()


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)  # for the actors
        with connected("local", 8):
            yield


@pytest.mark.parametrize("steps", [STEPS, 1000])
@pytest.mark.parametrize("simulator", SIMULATORS)
def test_ray(compare, closing, cluster, simulator, steps):
    """`steps` a rollout, over two workers."""
    if (simulator, steps) == ("pong", 1000):
        pytest.skip("not a workload of the suite")
    source, make = SIMULATORS[simulator]
    ours, local = (
        closing(kind(source, None, steps=steps // 2))
        for kind in (paceline.RayCollector, paceline.MultiSyncCollector)
    )
    theirs = RayCollector(
        [make] * 2,
        None,
        frames_per_batch=steps,
        total_frames=10**9,
        sync=True,
        remote_configs={"num_cpus": 1},
    )

    def two_thousand(collect):
        return lambda: [collect() for _ in range(2000 // steps)]

    others = {
        "MultiSyncCollector": two_thousand(local.collect),
        "TorchRL": two_thousand(iter(theirs).__next__),
    }
    try:
        compare(
            two_thousand(ours.collect),
            others,
            {"MultiSyncCollector": 0.8 * (steps == 1000), "TorchRL": 1},
            2000,
            rounds=7,
        )
    finally:
        theirs.shutdown()


def test_ray_costs(note, closing, cluster):
    """The learner's CPU time, in all its threads, for a rollout and for a version of the weights."""

    def learner_milliseconds(function, calls=200):
        function()
        began = time.process_time()
        for _ in range(calls):
            function()
        return 1e3 * (time.process_time() - began) / calls

    for make in (simulators.flat, simulators.images):
        with paceline.RayCollector(make, None, steps=STEPS) as collector:
            note(f"{learner_milliseconds(collector.collect) / 2:.2f} ms a rollout of {make.__name__}")
    for width in (316, 3162):
        policy = torch.nn.Linear(width, width)
        with paceline.RayCollector(simulators.flat, policy) as collector:
            spent = learner_milliseconds(lambda c=collector: (c.update_policy_weights(), c._fleet.load()), 20)
            note(f"{spent:.2f} ms a version of {width**2:,} parameters")
