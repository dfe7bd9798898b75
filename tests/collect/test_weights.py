"""Whichever collector, transport or device: every action is that of its row's `policy_version`."""

import functools
import itertools
import logging
import os
import signal
import threading

import pytest
import torch
from torch import nn

import paceline
from actors import Constant, Unpicklable
from backends import TorchCount
from toys import Drift

COLLECTORS = {"sync": paceline.MultiSyncCollector, "async": paceline.MultiAsyncCollector}


def actions(rollout):
    return set(rollout["action"].flatten().tolist())


COMBINATIONS = [
    pytest.param(*choices, marks=[pytest.mark.slow] * (number > 0))
    for number, choices in enumerate(itertools.product(COLLECTORS, ["shared", "pipe"], ["policy", "factory"]))
]


@pytest.mark.parametrize(("kind", "transport", "given"), COMBINATIONS)
@pytest.mark.parametrize("devices", [None, pytest.param(["cpu", "cuda"], marks=pytest.mark.gpu)])
def test_every_action_matches_its_rows_version(kind, transport, given, devices):
    learner = Constant(1)
    options = {"policy": learner} if given == "policy" else {"policy_factory": Unpicklable}
    options |= {
        "policy_dtype": [torch.float64, torch.bfloat16],
        "policy_device": devices,
        "transport": transport,
    }
    with COLLECTORS[kind](
        Drift, workers=2, envs_per_worker=2, steps=3, max_restarts=1, **options
    ) as collector:
        value_of = {0: 1, 1: 1}

        def check_until_every_env_has(version):
            current = set()
            while len(current) < 4:
                rollout = collector.collect()
                versions = rollout["policy_version"].flatten().tolist()
                assert rollout["action"].flatten().tolist() == [value_of[one] for one in versions]
                assert min(versions) >= version - getattr(collector, "max_lag", 0)
                assert rollout["seen"].dtype == torch.float32
                current |= set(rollout["env_id"][rollout["policy_version"] == version].tolist())

        for value in (2, 3, 0, 5):
            weights = None if given == "policy" else learner if value % 2 else learner.state_dict()
            learner.set(value)
            value_of[version := collector.update_policy_weights(weights)] = value
            if value == 5:
                os.kill(collector.worker_status()[1]["pid"], signal.SIGKILL)
            check_until_every_env_has(version)
        check_until_every_env_has(version)
        expected = [paceline.weights_checksum(Constant(5).to(dtype)) for dtype in options["policy_dtype"]]
        assert [(s["version"], s["checksum"]) for s in collector.worker_status()] == [
            (version, c) for c in expected
        ]
        assert collector.restarts == 1


@pytest.fixture(scope="module")
def three_workers():
    learner = Constant(1)
    with paceline.MultiSyncCollector(
        Drift, learner, workers=3, steps=2, policy_factory=lambda: Constant(-7)
    ) as collector:
        yield learner, collector


def test_collect_publishes_the_policy_whenever_it_has_changed(three_workers):
    learner, collector = three_workers
    rollouts = []
    for value in (1, 1, 2):
        learner.set(value)
        rollouts.append(collector.collect())
    assert [actions(rollout) for rollout in rollouts] == [{1}, {1}, {2}]
    one, same, later = (rollout["policy_version"].unique().item() for rollout in rollouts)
    assert one == same == later - 1


def test_other_weights_hold_until_the_policy_changes(three_workers):
    learner, collector = three_workers
    learner.set(1)
    collector.update_policy_weights(Constant(4))
    assert actions(collector.collect()) == actions(collector.collect()) == {4} and learner.first[0] == 1
    learner.set(2)
    assert actions(collector.collect()) == {2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"third": None}, "lacks 'third'"),
        ({"fourth": torch.zeros(1)}, "has 'fourth', which the collector's policy lacks"),
        (
            {"third": torch.zeros(1)},
            r"'third' as torch.float32 \[1\], but the policy's is torch.float32 \[4\]",
        ),
        ({"third": torch.zeros(4).half()}, "'third' as torch.float16"),
        ({"third": [0, 0, 0, 0]}, "'third' as a list"),
    ],
)
def test_weights_that_do_not_fit_are_refused_whole(three_workers, change, message):
    learner, collector = three_workers
    learner.set(3)
    version = collector.update_policy_weights()
    weights = {
        name: value for name, value in (Constant(9).state_dict() | change).items() if value is not None
    }
    with pytest.raises(paceline.UsageError, match=message):
        collector.update_policy_weights(weights)
    rollout = collector.collect()
    assert actions(rollout) == {3} and rollout["policy_version"].unique() == version


def test_debug_logging_shows_versions_and_checksums(three_workers, caplog):
    learner, collector = three_workers
    with caplog.at_level(logging.DEBUG, "paceline"):
        version = collector.collect()["policy_version"][0, 0]
    assert (
        f"Worker 2 (env 2) acted with version {version}, checksum {paceline.weights_checksum(learner)}"
        in caplog.text
    )
    assert {status["threads"] for status in collector.worker_status()} == {1}


@pytest.mark.parametrize("transport", ["shared", "pipe"])
@pytest.mark.slow
def test_ten_thousand_publishes_against_running_workers_tear_no_snapshot(transport):
    learner, buffer = Constant(1, size=20_000), paceline.ReplayBuffer(10**6, paceline.SharedStorage())
    with paceline.MultiAsyncCollector(Drift, learner, steps=1, transport=transport) as collector:
        collector.start(buffer)
        next(collector.updates())
        for value in range(2, 10_002):
            learner.set(value)
            assert collector.update_policy_weights() == value
        collector.stop()
    rows = buffer.get(buffer.indices())
    assert torch.equal(rows["action"].flatten(), rows["policy_version"].float())
    assert len(rows["policy_version"].unique()) > 20


@pytest.mark.slow
def test_a_closure_a_compiled_policy_and_a_factory_for_each_worker():
    network = Constant(1)
    with paceline.MultiSyncCollector(Drift, lambda obs: network(obs)["action"] + 10, 1, steps=1) as collector:
        network.set(2)
        assert actions(collector.collect()) == {12}

    factories = [lambda: torch.compile(Constant(1), backend="aot_eager", fullgraph=True), lambda: Constant(2)]
    with paceline.MultiSyncCollector(Drift, policy_factory=factories, steps=1) as collector:
        assert collector.collect()["action"].flatten().tolist() == [1, 2]
        with pytest.raises(paceline.UsageError, match="no policy to read weights from"):
            collector.update_policy_weights()
        collector.update_policy_weights(torch.compile(Constant(3), backend="eager").state_dict())
        assert collector.collect()["action"].flatten().tolist() == [3, 3]


@pytest.mark.slow
def test_the_learners_statistics_reach_every_worker_and_the_evaluator():
    def observing(value):
        env = Drift()
        env.observe = lambda: torch.tensor([value]).numpy()
        return env

    learner = paceline.nn.StochasticPolicy(Drift.observation_space, Drift.action_space)
    sources = [functools.partial(observing, value) for value in (0.0, 10.0)]
    with paceline.MultiSyncCollector(sources, learner, steps=2) as collector:
        learner.encoder.update(collector.collect()["obs"])
        collector.update_policy_weights(), collector.update_policy_weights()
        rollout = collector.collect()
        paceline.evaluate(sources[0], learner.deterministic(), 1)
        assert {status["checksum"] for status in collector.worker_status()} == {
            paceline.weights_checksum(learner)
        }
    normalizer = learner.encoder.normalizer
    assert (normalizer.count, normalizer.mean, normalizer.var) == (4, 5, 25)
    torch.testing.assert_close(
        rollout["log_prob"], learner.distribution(rollout["obs"]).log_prob(rollout["raw_action"])
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"policy": Unpicklable()}, paceline.UsageError, "cannot be copied.*policy_factory"),
        pytest.param(
            {"policy_factory": lambda: 1 / 0},
            paceline.WorkerError,
            "(?s)Worker 0.*ZeroDivisionError",
            marks=pytest.mark.slow,
        ),
        ({"policy_factory": Constant()}, paceline.UsageError, "must be a function that returns a policy"),
        ({"policy_factory": [Constant] * 2}, paceline.UsageError, "one for each of the 1 workers"),
        (
            {"policy_factory": functools.partial(print, threading.Lock())},
            paceline.UsageError,
            "cannot be sent",
        ),
        (
            {"policy": Constant(), "policy_factory": nn.Identity},
            paceline.UsageError,
            "Worker 0.*lacks 'first'",
        ),
        ({"policy_device": "cuda:99"}, paceline.UsageError, "torch sees"),
        ({"transport": "post"}, paceline.UsageError, "transport must be"),
    ],
)
def test_bad_policies_are_clear_errors_in_the_parent(options, error, message):
    with pytest.raises(error, match=message):
        paceline.MultiSyncCollector(Drift, workers=1, **options)


@pytest.mark.parametrize("options", [{}, {"policy_dtype": torch.float64}, {"policy_factory": Unpicklable}])
def test_in_this_process_too(options):
    learner = Constant(1)
    collector = paceline.Collector(Drift, learner, 2, **options)
    assert (collector.policy is learner) == (not options)
    seen = [collector.collect()]
    learner.set(2)
    seen.append(collector.collect())
    version = collector.update_policy_weights(Constant(3).state_dict())
    seen.append(collector.collect())
    assert (learner.first[0], learner.first.dtype) == (2, torch.float32)
    learner.set(4)
    seen.append(collector.collect())
    assert [actions(rollout) for rollout in seen] == [{1}, {2}, {3}, {4}]
    versions = [rollout["policy_version"].unique().item() for rollout in seen]
    assert (
        versions == sorted(set(versions))
        and versions[2] == version
        and seen[0]["seen"].dtype == torch.float32
    )


@pytest.mark.parametrize(
    ("devices", "what"),
    [
        ({"policy_device": "cuda"}, "actions"),
        ({"policy_device": "cpu", "env_device": "cuda"}, "observations"),
        ({"policy_device": "cuda", "env_device": "cuda", "storing_device": "cpu"}, "rollouts"),
    ],
)
@pytest.mark.parametrize("kind", [paceline.Collector, paceline.MultiSyncCollector])
def test_no_cuda_sync_refuses_a_placement_that_would_read_unfinished_data(kind, devices, what):
    with pytest.raises(paceline.UsageError, match=f"With no_cuda_sync, {what} copied from cuda"):
        kind(Drift, Constant(), no_cuda_sync=True, **devices)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_device_resident_env_under_no_cuda_sync(device, monkeypatch):
    def refuse(*_):
        raise AssertionError("synchronised")

    for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event):
        monkeypatch.setattr(owner, "synchronize", refuse)
    policy = paceline.nn.StochasticPolicy(TorchCount.single_observation_space, TorchCount.single_action_space)
    devices = dict.fromkeys(("policy_device", "env_device", "storing_device"), device)
    collector = paceline.Collector(TorchCount, policy, 4, no_cuda_sync=True, **devices)
    for _ in range(2):
        assert {leaf.device.type for leaf in collector.collect().values()} == {device}
    assert policy.encoder.anchor.is_cpu


def test_an_env_that_cannot_move_says_so():
    with pytest.raises(paceline.UsageError, match="the env is on cpu"):
        paceline.Collector(Drift, env_device="meta")


@pytest.mark.parametrize(
    ("gpus", "learner", "workers"),
    [(0, "cpu", ["cpu"] * 3), (1, "cuda:0", ["cuda:0"] * 3), (3, "cuda:0", ["cuda:1", "cuda:2", "cuda:1"])],
)
def test_sharing_gpus_out(gpus, learner, workers):
    assert paceline.share_gpus(3, gpus) == (torch.device(learner), [torch.device(name) for name in workers])
