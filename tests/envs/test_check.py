import functools
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import paceline
from backends import TorchCount
from toys import Assorted, Echo, Faulty, Masked, Reach


@pytest.mark.parametrize(
    "source", ["CartPole-v1", "native/Pendulum-v1", "dmc/cartpole-balance", Masked, Assorted]
)
def test_a_sound_env_passes(source):
    report = paceline.check_env(source, steps=50)
    assert report.problems == [] and report.steps_per_second > 0
    assert "No problems found" in str(report)


def test_an_observation_outside_its_space():
    env = Reach(offset=5)
    env.observation_space = Box(np.float32([-9, -1]), np.float32([9, 1]))
    [problem] = paceline.check_env(env, 10).problems
    assert problem.startswith("obs[1] is ") and problem.endswith(
        "outside its space's -1.0 to 1.0, at step 0."
    )


def test_seeding_that_does_not_reproduce():
    env = Reach()
    env.observe = lambda: np.float32([random.random(), 0])
    assert "obs differs after the reset" in paceline.check_env(env, 10).problems[0]
    assert "Seeding does not reproduce" in paceline.check_env(TorchCount(2), 10).problems[0]


def test_bad_data_is_a_problem_and_oddities_are_notes():
    assert paceline.check_env(functools.partial(Faulty, "nan obs")).problems == [
        "obs holds nan; it must be finite."
    ]
    notes = " ".join(paceline.check_env(Echo, 10).notes)
    assert (
        "different seeds gave the same" in notes
        and "No episode ended" in notes
        and "Every reward was 0" in notes
    )


def test_habits_from_old_gym_are_named():
    class Unseeded(Reach):
        def reset(self):
            return super().reset()

    class Unpaid(Reach):
        def step(self, action):
            return self.observe(), None, False, False, {}

    for env in (Unseeded(), gymnasium.wrappers.TimeLimit(Unseeded(), 5)):
        assert "Define it as reset(self, *, seed=None, options=None)" in paceline.check_env(env).problems[0]
    assert paceline.check_env(Unpaid).problems == ["reward is None, but its space holds float32 numbers."]


def test_a_file_with_a_relative_import_is_taken_as_part_of_its_package():
    Path("own_package").mkdir()
    Path("own_package/base.py").write_text("from toys import Reach")
    Path("own_package/world.py").write_text("from .base import Reach")
    assert paceline.check_env("own_package/world.py:Reach", 10).problems == []
    assert paceline.check_env("own_package.world:Reach", 10).problems == []


def test_the_second_pass_takes_the_same_masked_actions():
    report = paceline.check_env(Masked, steps=300)
    assert report.problems == [] and "action mask: in use" in report.summary


def test_an_entry_that_may_be_a_mask_is_pointed_out(caplog):
    class Misnamed(Masked):
        observation_space = Dict(mask=Masked.observation_space["action_mask"])

        def observe(self):
            mask, self.legal = super().observe()["action_mask"], np.arange(5)
            return {"mask": mask}

    assert "'mask' is only observed" in paceline.check_env(Misnamed, 10).notes[0]
    paceline.train("a2c", Misnamed, steps=8, eval_episodes=0, quiet=True)
    assert "make it the top-level key action_mask" in caplog.text
