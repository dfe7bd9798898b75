"""A batch that has spread its envs over a worker does all that it would have done by itself."""

import functools
import os
import sys
import types

import numpy as np
import pytest
from gymnasium.spaces import Dict, Text

import paceline
from paceline.envs.make import env_builder
from paceline.envs.spreading import spreader
from paceline.workers import group
from toys import Count


def play(env):
    """Uses every part of the interface, before and after the handover, and returns all that came of it."""
    rng, seen = np.random.default_rng(0), []
    env.episode_streams("keep")
    env.reset(seed=1)
    for t in range(24):
        mask = rng.random(4) < 0.6 if t % 3 == 2 else None
        env.step(np.zeros(4, int), mask)
        if t % 4 == 1:
            env.reset(mask=rng.random(4) < 0.5)
            env.set_attr("goal", float(t))
        seen += [[x.tolist() for x in env.out.arrays()], env.episode_streams("get")]
        seen += [env.get_attr("episode"), env.call("doubled", t, plus=1)]
    return seen


def test_masks_text_and_calls_reach_every_env(monkeypatch):
    monkeypatch.setattr(spreader, "_PROBE_STEPS", 5)
    monkeypatch.setattr(spreader, "_SECONDS_TO_WAIT_FOR_A_REPLY", 60.0)

    class Worded(Count):
        observation_space = Dict(count=Count.observation_space, words=Text(9))

        def observe(self):
            return {"count": super().observe(), "words": f"w{self.np_random.integers(999)}"}

    terms = types.SimpleNamespace(count_workers=lambda _: 1, find_obstacle=lambda _: None)
    build = env_builder(functools.partial(Worded, 5), (), (), {}, in_worker=True)[0]
    with paceline.make_env(Worded, 4, env_kwargs={"length": 5}) as alone, build(range(4)) as spread:
        with spreader.Spreader(spread, lambda: build, terms).training(print):
            assert play(spread) == play(alone)
        assert (spread.spreader.workers, len(spread.layers())) == (1, 2)


def test_workers_that_do_not_catch_up_are_stopped(monkeypatch):
    for name, value in {
        "_PROBE_STEPS": 5,
        "_SECONDS_TO_WAIT_FOR_A_REPLY": 60.0,
        "_MOST_REHEARSALS": 0,
    }.items():
        monkeypatch.setattr(spreader, name, value)
    monkeypatch.setattr(spreader, "_SECONDS_LEFT_TO_REHEARSE", 0.0)
    terms, said = types.SimpleNamespace(count_workers=lambda _: 1, find_obstacle=lambda _: None), []
    build = env_builder(Count, (), (), {}, in_worker=True)[0]
    with build(range(4)) as alone, build(range(4)) as env:
        with spreader.Spreader(env, lambda: build, terms).training(said.append):
            assert play(env) == play(alone)
        assert env.spreader is None
    assert said == ["Workers: none, since they could not catch up, as when other work keeps the cores busy."]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity")
@pytest.mark.parametrize(("cores", "expected"), [({0, 1, 5}, [{0, 5}, {0, 1, 5}]), ({1}, [])])
def test_a_worker_is_moved_off_its_parents_core_and_not_pinned(monkeypatch, cores, expected):
    given = []
    monkeypatch.setattr(group.WorkerGroup, "pids", [7])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, own: given.append(own))
    monkeypatch.setattr(group, "_libc", lambda: types.SimpleNamespace(sched_getcpu=lambda: 1))
    group.WorkerGroup([], []).move_off_this_core()
    assert given == expected
