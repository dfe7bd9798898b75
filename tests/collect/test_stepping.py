"""A rollout in one compiled loop is, bit for bit, the rollout that is taken step by step."""

import collections
import math
import os
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import paceline
import toys
from paceline.collect.actors.tape_actor import TapeActor
from paceline.collect.stepping import Stepper
from paceline.envs.native import CartPole, Pendulum
from paceline.envs.transforms import for_networks
from paceline.nn import RecurrentPolicy, StochasticPolicy
from paceline.specs import tree
from paceline.transforms import (
    ActionRepeat,
    CatFrames,
    ClipAction,
    FrameStack,
    MapObservation,
    RescaleAction,
    ScaleReward,
    StepLimit,
)

CARTPOLE, PENDULUM = "native/CartPole-v1", "native/Pendulum-v1"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr("paceline.collect.collector.STEPS_TO_REPAY_TRACING", 0)
    monkeypatch.setattr("paceline.collect.stepping.STEPS_TO_REPAY_BINDING", 0)


class Encoder(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Flatten(), nn.Linear(math.prod(space.shape), 4))


def policy_of(kind=StochasticPolicy, color=None, **options):
    def make(env):
        policy = kind(env.observation_space, env.action_space, hidden=[8], **options)
        if color is not None:
            policy.head.noise_color = torch.tensor(color)
        return policy

    return make


def collector_of(source, make_policy=policy_of(), steps=25, **options):  # noqa: B008
    torch.manual_seed(0)
    env = paceline.make_env(source, 3, seed=0, **options)
    return paceline.Collector(env, make_policy(env), steps)


def assert_same_both_ways(*arguments, between=lambda collector, number: None, **options):
    def collected():
        collector, results = collector_of(*arguments, **options), []
        for number, steps in enumerate((25, 25, 40, 7)):
            rollout = collector.collect(steps, stop_at_episode_end=number == 2)
            results.append((rollout, collector.episodes.returns, collector.env.resets_and_steps))
            between(collector, number)
        return [(path, np.asarray(leaf).tolist()) for path, leaf in tree.items((*results, torch.rand(1)))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "_take_singly", None)
        in_one_call = collected()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("paceline.collect.stepping.STEPS_TO_REPAY_BINDING", math.inf)
        assert in_one_call == collected()


def python_calls_in(function):
    calls = collections.Counter()
    sys.setprofile(lambda frame, event, _: calls.update([frame.f_code.co_name] * (event == "call")))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("source", "policy"),
    [
        (CARTPOLE, policy_of()),
        (CARTPOLE, policy_of(head="epsilon_greedy")),
        pytest.param(CARTPOLE, lambda env: policy_of()(env).deterministic(), marks=slow),
        (PENDULUM, policy_of(head="squashed")),
        (PENDULUM, policy_of(color=1.0)),
        (CARTPOLE, policy_of(RecurrentPolicy, memory_size=4, remembers_action=True)),
        pytest.param(PENDULUM, policy_of(RecurrentPolicy, cell="lstm", remembers_action=True), marks=slow),
        (CARTPOLE, policy_of(encoder=Encoder)),
        (PENDULUM, policy_of(encoder=Encoder, color=1.0)),
        (CARTPOLE, policy_of(RecurrentPolicy, encoder=Encoder, memory_size=4)),
        (toys.Masked, policy_of()),
        (toys.Assorted, policy_of()),
        pytest.param(toys.Assorted, lambda env: policy_of()(env).deterministic(), marks=slow),
        pytest.param("FrozenLake-v1", policy_of(), marks=slow),
        (toys.Reach, policy_of(encoder=Encoder)),
    ],
)
def test_each_actor_gives_the_same(source, policy, monkeypatch):
    def train(collector, _):
        for weight in collector.policy.parameters():
            weight.data.add_(0.05)

    monkeypatch.setattr("paceline.collect.actors.tape_actor.STEPS_BETWEEN_AUDITS", 30)
    assert_same_both_ways(source, policy, between=train)


def with_info(env):
    return for_networks.with_info(["t"], env.track_outcomes({"info/t": ("t",)}))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (CARTPOLE, {"transforms": [StepLimit(15), FrameStack(3)]}),
        (PENDULUM, {"transforms": [ClipAction(), ScaleReward(0.1), StepLimit(9), MapObservation(np.sin)]}),
        (PENDULUM, {"transforms": [RescaleAction(0.1, 0.4), CatFrames(2)]}),
        (PENDULUM, {"transforms": [lambda env: for_networks.with_action_bounds([0.5], env)]}),
        pytest.param(CARTPOLE, {"transforms": [ActionRepeat(2), FrameStack(1)]}, marks=slow),
        ("CartPole-v1", {"compile_env": True, "transforms": [StepLimit(15)]}),
        (toys.Count, {"transforms": [with_info]}),
        (toys.Count, {"info_keys": ["t"]}),
    ],
)
def test_transforms_and_info_give_the_same(source, options):
    assert_same_both_ways(source, **options)


@pytest.mark.parametrize(
    ("source", "policy"),
    [
        (PENDULUM, policy_of(color=1.0)),
        (PENDULUM, policy_of(encoder=Encoder, color=1.0)),
        ("Pendulum-v1", policy_of(encoder=Encoder)),
    ],
)
def test_no_python_runs_between_the_steps(source, policy):
    transforms = [RescaleAction(), StepLimit(1000), FrameStack(2)]
    collector = collector_of(source, policy, 50, transforms=transforms, compile_env=source != PENDULUM)
    collector.collect()
    short, long = (python_calls_in(lambda steps=steps: collector.collect(steps)) for steps in (10, 130))
    assert long.total() - short.total() < 100  # A new largest value makes the env look for outliers.


def test_replaced_arrays_methods_and_limits_are_followed():
    def change(collector, number):
        inner = collector.env.innermost_env
        if number == 0:
            collector.set_attr("state", inner.state / 2)
        elif number == 1:
            collector.env.steps = 5
        else:
            inner._step = lambda action, mask, step=inner._step: step(-action, mask)

    assert_same_both_ways(PENDULUM, transforms=[StepLimit(30)], between=change)


def test_a_subclass_keeps_its_own_step():
    class Doubled(Pendulum):
        def _step(self, action, mask):
            super()._step(action, mask)
            self.out.reward[:] = 2

    assert (collector_of(Doubled).collect()["reward"] == 2).all()


def test_the_guard_sees_what_a_reset_changes():
    level = {"scale": 1.0}

    class Levelling(Pendulum):
        def _reset(self, seeds, mask):
            level["scale"] = 1.0 if mask is None else level["scale"] / 2
            super()._reset(seeds, mask)

    def policy(_):
        return lambda obs: obs[:, :1] * 0 + level["scale"]

    actions = collector_of(Levelling, policy, 6, transforms=[StepLimit(2)]).collect()["action"]
    assert actions[:, 0, 0].tolist() == [1, 1, 0.5, 0.5, 0.25, 0.25]


def test_the_guard_sees_what_a_compiled_env_changes():
    def policy(env):
        single = env.envs[0].unwrapped
        return lambda obs: obs[:, :1] * 0 + single.t / 4

    collector = collector_of(toys.Reach, policy, 4, compile_env=True)
    assert collector.collect()["action"][:, 0, 0].tolist() == [0, 0.25, 0.5, 0.75]


def test_the_guard_sees_what_a_kernel_changes():
    def policy(env):
        return lambda obs: obs[:, :1] * 0 + int(env.elapsed[0]) / 4

    collector = collector_of(PENDULUM, policy, 4)
    assert collector.collect()["action"][:, 0, 0].tolist() == [0, 0.25, 0.5, 0.75]
    assert isinstance(collector._actor, TapeActor)


def test_a_tape_that_fails_in_the_loop_goes_on_through_torch():
    table = torch.linspace(-1, 1, 5)[:, None]

    class Walking(nn.Module):
        def __init__(self, env):
            super().__init__()
            self.register_buffer("index", torch.zeros(3, dtype=torch.int64))

        def forward(self, obs):
            try:
                return table[self.index.add_(1)]
            except IndexError:
                return torch.full((3, 1), 2.0)

    actions = collector_of(PENDULUM, Walking, 7).collect()["action"]
    assert actions[:, 0, 0].tolist() == [-0.5, 0, 0.5, 1, 2, 2, 2]


def test_errors_are_those_of_single_steps():
    collector = collector_of(PENDULUM)
    collector.collect(50)
    nn.init.constant_(collector.policy.actor[0][-1].bias, math.nan)
    with pytest.raises(paceline.UsageError, match="chose an action that is not finite"):
        collector.collect()
    with pytest.raises(ValueError, match="CartPole's actions are 0 and 1"):
        collector_of(CARTPOLE, lambda env: StochasticPolicy(env.observation_space, Discrete(3))).collect()
    with pytest.raises(paceline.UsageError, match="shape"):
        collector_of(PENDULUM, lambda env: StochasticPolicy(env.observation_space, Box(0, 1, (2,)))).collect()


def test_an_outlier_is_reported_with_its_step(caplog):
    collector = collector_of(CARTPOLE, steps=50)
    collector.collect()
    collector.env.state[1, 1] = 1e6
    collector.collect()
    assert "Env 1, step 51: obs holds 1e+06" in caplog.text


def test_ctrl_c_interrupts_a_rollout():
    env = CartPole(1)
    collector = paceline.Collector(env, policy_of()(env), 3_000_000)
    collector.collect(50)

    def interrupt():
        while env.resets_and_steps < 1000:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        collector.collect()
    assert env.resets_and_steps < 3_000_000
    assert collector.collect(5)["first"][0].all()
