"""A run that checks its networks once in each stretch of rounds, against one that checks at each round."""

import contextlib
import copy
import functools
import os
import signal
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import paceline
from paceline.algorithms.dqn import DQN, DQNSettings
from paceline.algorithms.sac import SACLoss
from paceline.collect.actors.tape_actor import PolicyTape
from paceline.errors import EnvDataError, TrainingError
from paceline.runtime.stretch import Stretch, is_built_in
from paceline.store import state_file
from paceline.trace_guard.guard import Guard
from paceline.training import ReplayLoop
from paceline.training.loops.compiled_rounds import CompiledRounds
from paceline.training.trainer import Trainer
from paceline.update.guarded_graph import GuardedGraph
from runs import outcome

SMALL = {"quiet": True, "device": "cpu", "eval_episodes": 0, "hidden": [8], "batch_size": 8, "step_limit": 30}
SMALL |= {"steps": 160, "warmup_steps": 16, "log_every": 70, "rollout_steps": 1, "updates_per_step": 1}
ELSEWHERE = {"scale": 1.0}


@pytest.fixture
def checks(monkeypatch):
    """Has an entry for each time that an update's guard is checked."""
    made, holds = [], Guard.holds
    monkeypatch.setattr(Guard, "holds", lambda guard: made.append(1) or holds(guard))
    return made


@pytest.fixture
def compiled(monkeypatch):
    """Has each round that was one compiled call."""
    rounds, play = [], CompiledRounds.play

    def noting(*args):
        if done := play(*args):
            rounds.append(copy.copy(done))
        return done

    monkeypatch.setattr(CompiledRounds, "play", noting)
    monkeypatch.setattr("paceline.training.loops.compiled_rounds._ROUNDS_BEFORE_BINDING", 2)
    return rounds


def all_of(run):
    """The weights, the metrics, and all else that the last checkpoint holds, apart from timings."""
    folder = max(Path(run).glob("checkpoints/0*"))
    state = state_file.from_bytes((folder / "state.safetensors").read_bytes())
    state["trainer"]["log"]["time"] = state["trainer"]["settings"] = 0
    rows = [zipfile.ZipFile(path) for path in sorted(folder.rglob("*.zip"))]
    rows = [{name: file.read(name) for name in file.namelist()} for file in rows]
    assert rows
    return outcome(run), state_file.to_bytes(state), rows


def train_both_ways(checks, algorithm, env, **settings):
    """Requires the same results with and without stretches, and returns the number of checks with them."""
    paceline.train(algorithm, env, out="quick", **SMALL | settings)
    count = len(checks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stretch, "turned_on", lambda _: contextlib.nullcontext())
        patch.setattr(Trainer, "_plan_next_event", lambda _: None)
        paceline.train(algorithm, env, out="checked", **SMALL | settings)
    assert all_of("quick") == all_of("checked")
    return count


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("sac", "Pendulum-v1", {"normalize_reward": False, "lr_schedule": "linear", "buffer_size": 100}),
        ("td3", "Pendulum-v1", {"eval_episodes": 1, "eval_every": 90}),
        ("ddpg", "Pendulum-v1", {"num_envs": 2, "n_step": 3}),
        ("dqn", "CartPole-v1", {"prioritized": True, "target_every": 7}),
        ("redq", "Pendulum-v1", {"critics": 3, "actor_every": 3, "updates_per_step": 2}),
    ],
)
def test_stretches_change_no_result(algorithm, env, settings, checks, compiled):
    assert train_both_ways(checks, algorithm, env, **settings) < len(checks) / 3
    assert len(compiled) > 20
    assert any(done.updates for done in compiled) == (algorithm in ("sac", "td3", "ddpg"))


class Padded(paceline.SerialEnv):
    """Has two envs, and calls every fifth step of one of them padding."""

    def __init__(self):
        super().__init__([gymnasium.make("CartPole-v1") for _ in range(2)])

    def _step(self, action, mask):
        super()._step(action, mask)
        self.out.valid[1] = self.resets_and_steps % 5


def seeded(name):
    """The states of its spaces' RNGs are in its checkpoints too."""
    env = gymnasium.make(name)
    env.observation_space.seed(0), env.action_space.seed(0)
    return env


def seeded_pendulum():
    return seeded("Pendulum-v1")


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (
            "td3",
            "Pendulum-v1",
            {"rollout_steps": 3, "num_envs": 2, "updates_per_step": 0.7, "actor_every": 3},
        ),
        ("dqn", "CartPole-v1", {"rollout_steps": 4, "target_every": 7}),
        ("sac", seeded_pendulum, {"compile_env": True}),
        ("dqn", Padded, {"num_envs": 2, "step_limit": None}),
        pytest.param(
            "dqn",
            "FrozenLake-v1",
            {"updates_per_step": 0.25, "info_keys": ["prob"], "normalize_reward": False},
            marks=pytest.mark.slow,
        ),
        pytest.param("dqn", "native/CartPole-v1", {"rollout_steps": 2}, marks=pytest.mark.slow),
        pytest.param(
            "sac", "Pendulum-v1", {"updates_per_step": 20, "batch_size": 999}, marks=pytest.mark.slow
        ),
    ],
)
def test_compiled_rounds_change_no_result(algorithm, env, settings, checks, compiled):
    train_both_ways(checks, algorithm, env, steps=241, checkpoint_every=130, **settings)
    assert sum(done.updates for done in compiled) > 20


def test_a_policy_on_the_tape_takes_compiled_rounds_too(checks, compiled, monkeypatch):
    monkeypatch.setattr("paceline.collect.actors.cpu_actor._MAX_WORK", 0)
    monkeypatch.setattr("paceline.collect.collector.STEPS_TO_REPAY_TRACING", 0)
    train_both_ways(checks, "td3", "native/Pendulum-v1", steps=120, rollout_steps=2)
    assert sum(done.updates for done in compiled) > 20


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("sac", seeded_pendulum, {"buffer_size": 100, "n_step": 2}),
        pytest.param(
            "dqn",
            lambda: seeded("CartPole-v1"),
            {"rollout_steps": 3, "num_envs": 2, "target_every": 25},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_stacked_frames_take_compiled_rounds(algorithm, env, settings, checks, compiled, monkeypatch):
    settings = settings | {"frame_stack": 3, "steps": 241}
    train_both_ways(checks, algorithm, env, **settings)
    assert sum(done.updates for done in compiled) > 20
    monkeypatch.setattr(paceline.ReplayBuffer, "bind_writer", lambda *_: None)
    monkeypatch.setattr(paceline.ReplayBuffer, "_reader_for", lambda *_: None)
    paceline.train(algorithm, env, out="general", **SMALL | settings)
    assert all_of("quick") == all_of("general")


class Scaled(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        width = int(np.prod(space.shape))
        layers = torch.nn.Linear(width, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1)
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), *layers)

    def forward(self, obs):
        return self.layers(obs).tanh() * ELSEWHERE["scale"]


@pytest.fixture
def tapes_at_once(monkeypatch):
    monkeypatch.setattr("paceline.collect.collector.STEPS_TO_REPAY_TRACING", 0)
    monkeypatch.setitem(ELSEWHERE, "scale", 1.0)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("sac", seeded_pendulum, {"compile_env": True}),
        pytest.param(
            "td3",
            seeded_pendulum,
            {"rollout_steps": 3, "frame_stack": 2, "actor_every": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param("dqn", "CartPole-v1", {"target_every": 7}, marks=pytest.mark.slow),
    ],
)
def test_a_users_encoder_takes_compiled_rounds_and_is_audited(
    algorithm, env, settings, checks, compiled, tapes_at_once, monkeypatch
):
    audits = []
    for module in ("paceline.update.guarded_graph", "paceline.collect.actors.tape_actor"):
        monkeypatch.setattr(f"{module}.STEPS_BETWEEN_AUDITS", 30)

    def noting(audit):
        return lambda *args, **options: audits.append(audit.__name__) or audit(*args, **options)

    monkeypatch.setattr(GuardedGraph, "audit", noting(GuardedGraph.audit))
    monkeypatch.setattr(PolicyTape, "passes_audit", noting(PolicyTape.passes_audit))
    train_both_ways(checks, algorithm, env, encoder=Scaled, steps=120, **settings)
    assert sum(done.updates for done in compiled) > 20
    quick, checked = audits[: len(audits) // 2], audits[len(audits) // 2 :]
    assert quick == checked
    assert quick.count("audit") > 2 and quick.count("passes_audit") > 2


@pytest.mark.parametrize("changer", ["env", pytest.param("callback", marks=pytest.mark.slow)])
def test_a_users_encoder_is_followed_when_its_state_changes(changer, compiled, tapes_at_once):
    def silence(obs=None):
        ELSEWHERE["scale"] = 0.0
        return obs

    def train(out, **settings):
        ELSEWHERE["scale"] = 1.0
        settings |= {"steps": 80, "log_every": 43, "rollout_steps": 2}
        env = functools.partial(Acting, silence if changer == "env" else lambda obs: obs)
        callbacks = [lambda run: silence()] if changer == "callback" else []
        paceline.train("ddpg", env, out=out, encoder=Scaled, callbacks=callbacks, **SMALL | settings)
        return all_of(out)

    quick = train("quick")
    assert sum(done.updates for done in compiled) > 30
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stretch, "turned_on", lambda _: contextlib.nullcontext())
        assert train("checked") == quick
    changer = None
    assert train("unchanged")[0] != quick[0]


class ScaledLoss(SACLoss):
    def forward(self, batch):
        loss, metrics = super().forward(batch)
        return loss * ELSEWHERE["scale"], metrics | {"scale": torch.ones(()) * ELSEWHERE["scale"]}


class Acting(gymnasium.Wrapper):
    """Passes the result of its 43rd step, which is in the middle of a stretch, through `effect`."""

    def __init__(self, effect):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.effect, self.steps = effect, 0

    def step(self, action):
        self.steps += 1
        obs, *rest = super().step(action)
        return self.effect(obs) if self.steps == 43 else obs, *rest


def test_a_users_loss_sees_at_once_what_the_env_changes(monkeypatch):
    def double(obs):
        monkeypatch.setitem(ELSEWHERE, "scale", 2.0)
        return obs

    paceline.train(
        "sac", lambda: Acting(double), out="run", loss=ScaledLoss, **SMALL | {"steps": 60, "log_every": 43}
    )
    assert outcome("run")["lines"][0]["scale"] == 2


class Clipping(DQN):
    def learn(self, batches):
        self.update.max_grad_norm = 1e-9 if batches.first > 27 else 10.0
        return super().learn(batches)


def test_a_users_learner_is_checked_at_each_update(checks):
    algorithm = paceline.Algorithm(DQNSettings, Clipping, ReplayLoop, ("Discrete",))
    assert train_both_ways(checks, algorithm, "CartPole-v1", steps=100) == len(checks) / 2


def test_a_built_in_learner_with_a_replaced_part_is_a_users():
    learner = DQN.__new__(DQN)
    assert is_built_in(learner)
    for replacement in (lambda batches: {}, functools.partial(DQN.learn, learner), Acting(None)):
        learner.learn = replacement
        assert not is_built_in(learner)


def test_a_callback_may_replace_a_weight(checks):
    def halve(run):
        weight = next(run.policy.parameters())
        weight.data = weight.data / 2

    train_both_ways(checks, "dqn", "CartPole-v1", callbacks=[halve])


def test_a_signal_stops_the_run_in_the_same_round(caplog, compiled):
    def interrupt(obs):
        os.kill(os.getpid(), signal.SIGINT)
        return obs

    with pytest.raises(KeyboardInterrupt):
        paceline.train("ddpg", lambda: Acting(interrupt), **SMALL)
    assert "Stopped at step 43." in caplog.text
    assert compiled


def test_bad_data_and_divergence_are_found_in_the_same_round(monkeypatch, compiled):
    with pytest.raises(EnvDataError, match="holds nan"):
        paceline.train("ddpg", lambda: Acting(lambda obs: obs * np.nan), **SMALL)

    def poison(obs):
        next(trainers[0]._learner.update.loss.critics.parameters()).data.fill_(torch.nan)
        return obs

    trainers, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda *args, **kw: trainers.append(args[0]) or train(*args, **kw))
    with pytest.raises(TrainingError, match=r"The loss is nan.* at step 43,"):
        paceline.train("ddpg", lambda: Acting(poison), **SMALL)
