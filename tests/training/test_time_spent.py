"""The closing line, on a clock that only the env and the learner move."""

import json
import time

import gymnasium
import pytest

import paceline
from paceline.algorithms.ppo import PPOLoss
from paceline.training.reporting.time_spent import closing_line, is_held_up_by_env

SHORT = {"steps": 64, "num_envs": 2, "rollout_steps": 16, "epochs": 1, "batch_size": 32, "compile": False}


def seconds_in(run):
    return json.loads((run.path / "result.json").read_text())["seconds_in"]


def test_each_part_gets_its_own_time(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(gymnasium.Wrapper):
        def step(self, action):
            now[0] += 1000
            return super().step(action)

    class SlowLoss(PPOLoss):
        def forward(self, *args, **kwargs):
            now[0] += 16_000
            return super().forward(*args, **kwargs)

    run = paceline.train("ppo", "CartPole-v1", wrappers=[Slow], loss=SlowLoss, eval_episodes=1, **SHORT)

    parts = seconds_in(run)  # The first rollout makes no update. The last evaluation is not training.
    assert (parts["env"], parts["acting"], parts["updates"]) == pytest.approx((64_000, 0, 16_000))
    ending = " s: env 80%, acting 0%, updates 20%, the rest 0%.\nThe env took most of that. --compile-env may"
    assert ending in capsys.readouterr().err
    assert seconds_in(paceline.resume(run, quiet=True, wrappers=[Slow], loss=SlowLoss)) == parts


def test_a_rollout_in_one_compiled_call_is_one_part():
    long = SHORT | {"steps": 4096, "rollout_steps": 1024, "batch_size": 2048}
    run = paceline.train("ppo", "native/CartPole-v1", eval_episodes=0, quiet=True, **long)
    assert list(seconds_in(run)) == ["env_and_acting", "updates", "evaluation", "compiling", "rest"]


def test_compiling_is_suggested_only_after_a_long_run_that_was_mostly_the_env():
    shares = [{"env": 30, "updates": 20}, {"env": 3, "updates": 2}, {"env": 30, "updates": 40}]
    assert [*map(is_held_up_by_env, shares)] == [True, False, False]


def test_the_line_names_what_took_time():
    parts = {"waiting_for_workers": 6, "updates": 12, "evaluation": 0.01, "compiling": 2, "rest": 0}
    assert closing_line(parts, "cuda") == (
        "Training took 20.0 s: waiting for workers 30%, updates 60%, compiling 10%, the rest 0%. "
        "The GPU's work counts where it was waited for."
    )
