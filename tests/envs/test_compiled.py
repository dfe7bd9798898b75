"""A compiled env gives what its Python class gives, or hands the step to that class."""

import logging
import random
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import user_envs
from gymnasium import spaces, wrappers
from user_envs import Tank

import paceline
from benchmarks.learning import envs as learning_envs
from benchmarks.learning import small_tasks
from paceline.compiler import code, program, scalars
from paceline.envs import make_env, masking, outcomes
from paceline.envs.compiled import transform
from paceline.envs.random_actions import RandomActor
from paceline.errors import EnvDataError, UsageError
from runs import outcome

Courier = runpy.run_path(str(Path(__file__).parents[2] / "examples/custom_env.py"))["Courier"]
SHORT = {
    "num_envs": 4,
    "rollout_steps": 64,
    "epochs": 1,
    "batch_size": 256,
    "eval_episodes": 2,
    "quiet": True,
}


@pytest.fixture(autouse=True)
def quickly(request, monkeypatch):
    """Optimising takes most of the time, so it is left to the slow tests and to CartPole."""
    if not (request.node.get_closest_marker("slow") or "CartPole" in request.node.name):
        monkeypatch.setattr(program, "machine_code", lambda text, level: code.machine_code(text, 0))


def slow(*sources):
    return [pytest.param(source, marks=pytest.mark.slow) for source in sources]


def wrapped_pendulum():
    env = wrappers.RescaleAction(
        gymnasium.make("Pendulum-v1", disable_env_checker=True, max_episode_steps=9), -1, 1
    )
    return wrappers.NormalizeReward(wrappers.FrameStackObservation(wrappers.NormalizeObservation(env), 2))


def play(env, steps=40, between=lambda env, t: None):
    """Returns all that the env writes in these steps."""
    env = masking.with_masks(True, env.track_outcomes(outcomes.keys_by_metric(["lost.units"])))
    random.seed(1), np.random.seed(1), env.reset(seed=3)
    (actor := RandomActor(env, np.random.default_rng(0))).begin(steps)
    rows = []
    for t in range(steps):
        between(env, t)
        rows.append([array.copy() for array in env.step(actor.act(t)).arrays()])
    return rows


def assert_same_as_python(source, between=lambda env, t: None, **options):
    compiled = make_env(source, 3, compile_env=True, **options)
    np.testing.assert_equal(
        play(compiled, between=between), play(make_env(source, 3, **options), between=between)
    )
    return compiled


@pytest.mark.parametrize(
    "source",
    [
        *("CartPole-v1", Courier, user_envs.Warehouse, user_envs.HelpDesk, *slow(user_envs.Snake)),
        *slow("Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Taxi-v4"),
        *slow(user_envs.Drone, user_envs.Trader, user_envs.TicTacToe, wrapped_pendulum),
        *slow(learning_envs.Ordering, learning_envs.BitFlipping, *small_tasks.TUNING, *small_tasks.HELD_OUT),
    ],
)
def test_envs_compile_unchanged_and_give_the_same_steps(source):
    env = assert_same_as_python(source)
    assert not env.compiled.left and not env.compiled.verdict.left and env.compiled.verdict.compiles_resets


def test_a_step_that_leaves_compiled_code_is_redone_from_its_start():
    env = assert_same_as_python(Tank, env_kwargs={"note_every": 4})
    assert env.get_attr("notes")[0].getvalue() == "4\n8\n" * 4
    assert [(found.reason[:11], count) for found, count in env.compiled.left.items()] == [("calls print", 24)]


def test_changes_from_outside_take_effect_at_once(monkeypatch):
    changes = {8: ("gain", 0.5), 12: ("weights", np.arange(3)), 16: ("gain", 2**70)}
    step = Tank.step

    def change(env, t):
        monkeypatch.setattr(Tank, "outflow", 0.25 if t < 5 else 2)
        if t in changes:
            env.set_attr(*changes[t])
        if t == 0:
            monkeypatch.setattr(Tank, "step", step)
        if t == 30:
            monkeypatch.setattr(Tank, "step", lambda self, action: (self.levels, self.t, False, False, {}))
        if t == 20:
            env.set_attr("gain", np.float32(3))
            env.innermost_env.envs[1].step = lambda action: (np.zeros(2), 7, False, False, {})

    assert assert_same_as_python(Tank, change).compiled.left.total() == 4 * 3  # while `gain` is too large


def test_envs_see_what_they_share():
    shared = {"resets": 0}
    assert_same_as_python(Tank, lambda env, t: t or shared.update(resets=0), env_kwargs={"shared": shared})
    assert shared == {"resets": 12}


def test_the_trial_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(transform, "_VERDICTS", {})
    shared, desk = {"resets": 0}, user_envs.HelpDesk
    before = desk.served_everywhere, len(user_envs.CLOCKS), random.getstate()
    make_env(Tank, compile_env=True, env_kwargs={"shared": shared}), make_env(desk, compile_env=True)
    assert shared == {"resets": 0} and before == (
        desk.served_everywhere,
        len(user_envs.CLOCKS),
        random.getstate(),
    )


def test_the_trial_rewinds_the_generators_that_envs_share():
    class Noisy(Tank):
        legacy, python, space = np.random.RandomState(0), random.Random(0), spaces.Discrete(999, seed=0)
        unseeded = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.gain = (
                self.legacy.rand() + self.python.random() + self.space.sample() + self.unseeded.sample()
            )
            return super().reset(seed=seed)

    make_env(Noisy, compile_env=True)
    assert Noisy.legacy.rand() == np.random.RandomState(0).rand()
    assert Noisy.python.random() == random.Random(0).random()
    assert Noisy.space.sample() == spaces.Discrete(999, seed=0).sample() and Noisy.unseeded._np_random is None


def test_info_keys_and_partial_steps():
    compiled, plain = (
        make_env(
            Tank,
            3,
            seed=0,
            compile_env=flag,
            info_keys={"t": None, "level": spaces.Box(-99, 99, ()), "no": None},
        )
        for flag in (True, False)
    )
    for env in (compiled, plain):
        env.reset()
        for t in range(25):
            env.step(np.array([0, 1, 2]), np.array([True, t % 2 == 0, False]))
    np.testing.assert_equal(compiled.out.arrays(), plain.out.arrays())
    assert compiled.out.info["t"].tolist() == [5, 3, None] and not compiled.compiled.left


def test_errors_are_the_python_classs_own():
    with pytest.raises(RuntimeError, match="The tank has burst at step 7") as caught:
        play(make_env(Tank, 2, compile_env=True, env_kwargs={"fails_at": 7}))
    assert caught.traceback[-1].name == "step" and caught.value.__notes__ == ["Env 0 raised this in step()."]

    env = make_env(Tank, 2, compile_env=True)
    env.reset()
    env.set_attr("levels", np.zeros((1, 2)))
    with pytest.raises(EnvDataError, match=r"obs has shape \(1, 2\), but its space has shape \(2,\)"):
        env.step(np.array([0, 0]))


def test_an_env_outside_the_subset_is_refused_at_its_line():
    report = paceline.check_env(Tank, 20, env_kwargs={"note_every": 1}, compile_env=True)
    line = (
        Path(user_envs.__file__).read_text().splitlines().index("            print(self.t, file=self.notes)")
        + 1
    )
    [problem] = report.problems
    assert problem.endswith(
        f"user_envs.py:{line} calls print, which is outside the compiled subset. Remove it, or put it "
        "behind a flag that is off in training.\n    print(self.t, file=self.notes)"
    )
    with pytest.raises(UsageError, match="compiles a Gymnasium env of one agent"):
        make_env(gymnasium.make_vec("CartPole-v1", 2), compile_env=True)


def test_a_table_is_refused_with_advice():
    class Priced(Tank):
        prices = pytest.importorskip("pandas").Series(range(99))

        def step(self, action):
            self.gain = self.prices.iloc[self.t]
            return super().step(action)

    with pytest.raises(UsageError, match=r"test_compiled.py:\d+ uses pandas\. Make NumPy arrays of the data"):
        make_env(Priced, compile_env=True)


def test_check_gives_the_verdict_and_the_gain():
    text = str(paceline.check_env(Tank, 20, env_kwargs={"note_every": 4}, compile_env=True))
    assert "compiled: it agrees with the Python class in 300 steps, bit for bit" in text
    assert "times as fast" in text and "of 300 steps were left to Python, since" in text


def test_wrong_code_is_never_trusted(monkeypatch):
    monkeypatch.setattr(transform, "_VERDICTS", {})
    monkeypatch.setitem(scalars._ARITHMETIC, "subtract", "add")
    with pytest.raises(UsageError, match="does not agree with its Python class: after the same step, obs is"):
        make_env(Tank, compile_env=True)


@pytest.mark.slow
def test_a_class_that_is_pickled_whole_compiles_in_a_worker():
    class Local(Tank):
        def step(self, action):
            return super().step(2 - action)

    with (
        make_env(Local, 2, workers=1, seed=0, compile_env=True) as ours,
        make_env(Local, 2, seed=0) as theirs,
    ):
        for env in (ours, theirs):
            env.reset()
            env.step(np.array([0, 2]))
        np.testing.assert_equal(ours.out.arrays(), theirs.out.arrays())


def test_a_run_warns_once_if_python_takes_over(monkeypatch, caplog):
    monkeypatch.setattr("paceline.envs.compiled.batch._STEPS_BEFORE_WARNING", 10)
    with caplog.at_level(logging.WARNING, "paceline"):
        play(make_env(Tank, 2, compile_env=True), between=lambda env, t: env.set_attr("note_every", 1))
    assert caplog.text.count("Many of the env's steps are left to Python, since") == 1


@pytest.mark.parametrize("workers", [0, *slow(2)])
def test_a_compiled_run_is_the_python_run_and_resumes_exactly(workers):
    given = {**SHORT, "steps": 1536, "workers": workers, "info_keys": ["level"], "compile": False}

    def stop_halfway(run):
        return run.step >= 1024 and run.stop()

    plain = paceline.train("ppo", Tank, **given)
    half = paceline.train("ppo", Tank, compile_env=True, callback=stop_halfway, **given)
    resumed = paceline.resume(half, quiet=True)

    assert half.steps == 1024 and outcome(resumed.path)["weights"] == outcome(plain.path)["weights"]
    assert outcome(resumed.path)["lines"][-1] == outcome(plain.path)["lines"][-1]
    assert resumed.mean_return == plain.mean_return
