"""`workers=auto` moves envs to workers only where that changes nothing. No test here depends on a timing."""

import json
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

import paceline
from paceline.envs.spreading import spreader
from paceline.launch import budget
from paceline.runtime import machine
from paceline.store import checkpoints

slow = pytest.mark.slow

ENV = """
import os, random, socket
import gymnasium, numpy as np
from gymnasium.spaces import Box, Discrete
{top}

class Walk(gymnasium.Env):
    observation_space = Box(-99, 99, (2,))
    action_space = {actions}
    {member}

    def __init__(self, stage=None):
        self.episodes = 0
        {init}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t, self.episodes = self.np_random.normal(size=2), 0, self.episodes + 1
        return self.x.astype("f"), self.info()

    def step(self, action):
        self.x, self.t = self.x + 0.1 * (np.sum(action) + self.np_random.normal(size=2)), self.t + 1
        reward = self.episodes - abs(self.x[0])
        {step}
        return self.x.astype("f"), reward, self.np_random.random() < 0.1, self.t == 12, self.info()

    def info(self):
        return {{"is_success": self.x[0] > 0}} | {info}

    def render(self):
        "A body may be only a docstring."

    def close(self):
        {close}
"""
PARTS = {"top": "", "actions": "Box(-1, 1, (1,))", "member": "", "init": "", "step": "", "info": "{}"}
COMMON = {"num_envs": 5, "hidden": (8,), "compile": False, "eval_episodes": 5, "device": "cpu"}
SHORT = {
    "ppo": {"steps": 400, "rollout_steps": 20, "epochs": 1, "batch_size": 100},
    "sac": {"steps": 200, "warmup_steps": 100, "batch_size": 8, "updates_per_step": 0.05, "buffer_size": 999},
}


def walk(**parts):
    Path("walk.py").write_text(ENV.format(**PARTS | {"close": "pass"} | parts))
    return "walk.py:Walk"


@pytest.fixture
def cores(monkeypatch):
    """Gives a function that sets the cores. Workers then always seem to pay, and are waited for."""
    monkeypatch.setattr(spreader, "_PROBE_STEPS", 5)
    monkeypatch.setattr(spreader, "_SECONDS_TO_WAIT_FOR_A_REPLY", 60.0)
    monkeypatch.setattr(machine, "available_memory", lambda: 2**50)
    monkeypatch.setattr(budget, "workers_for", lambda *arguments: arguments[-1])
    return lambda count: monkeypatch.setattr(machine, "cores_for_a_run", lambda: count)


def train(algorithm, env, **settings):
    return paceline.train(algorithm, env, **COMMON | SHORT[algorithm] | settings)


def outcome(run):
    """All that a run has found, and the number of its workers."""
    result = json.loads(Path(run, "result.json").read_text())
    weights = safetensors.torch.load_file(max(Path(run).glob("checkpoints/*/policy.safetensors")))
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    episodes = [(line.get("episode_return"), line.get("success_rate")) for line in lines]
    return ({name: x.tolist() for name, x in weights.items()}, result["returns"], episodes), result["workers"]


MASKED = {"actions": "Discrete(3)", "info": "{'action_mask': np.arange(3) != self.t % 3}"}
NORMALIZED = {"wrappers": ["NormalizeObservation", "NormalizeReward"], "frame_stack": 2, "action_repeat": 2}


@pytest.mark.parametrize(
    ("algorithm", "count", "parts", "settings"),
    [
        ("ppo", 3, {}, NORMALIZED),
        ("sac", 2, {}, {}),
        pytest.param("ppo", 2, MASKED, {"action_masks": True}, marks=slow),
        pytest.param("ppo", 2, {}, {"eval_every": 100, "recurrent": "gru"}, marks=slow),
    ],
)
def test_workers_change_nothing(cores, capsys, algorithm, count, parts, settings):
    cores(count)
    alone, spread = (train(algorithm, walk(**parts), **settings, **x) for x in ({"workers": 0}, {}))

    assert outcome(spread) == (outcome(alone)[0], count - 1)
    assert yaml.safe_load((spread.path / "config.yaml").read_text())["workers"] is None
    said = "2 workers step 4" if count == 3 else "1 worker steps 3"
    assert f"Workers: {said} of the 5 envs from now on." in capsys.readouterr().err


@slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_any_threads_with_and_without_workers_give_the_same_weights(cores, algorithm):
    cores(2)
    wide = {"hidden": (256, 256), "compile": True, "compile_backend": "native", "batch_size": 100}
    runs = [
        outcome(train(algorithm, walk(), **wide, threads=threads, workers=workers))
        for threads in (1, 2, 3, 8)
        for workers in (0, "auto")
    ]
    assert runs == [(runs[0][0], 0), (runs[0][0], 1)] * 4


@pytest.mark.parametrize(
    ("algorithm", "env", "before", "after", "settings"),
    [
        ("ppo", None, 2, 1, {"frame_stack": 2}),
        ("sac", None, 1, 2, {}),
        pytest.param("ppo", None, 3, 2, NORMALIZED, marks=slow),
        pytest.param("sac", None, 1, 3, {"hidden": (256, 256), "compile": True}, marks=slow),
        pytest.param("ppo", "Hopper-v5", 2, 3, {}, marks=slow),
    ],
)
def test_a_resume_on_other_cores_chooses_again(cores, monkeypatch, algorithm, env, before, after, settings):
    monkeypatch.setattr("paceline.collect.action_log.WHOLE_RUN_STEPS", 0)  # so that the envs' state is needed
    if env:
        pytest.importorskip("mujoco")
        monkeypatch.delitem(sys.modules, "gymnasium.envs.mujoco.hopper_v5", raising=False)
    cores(before)
    steps = SHORT[algorithm]["steps"]
    run = train(algorithm, env or walk(), **settings, checkpoint_every=steps // 4).path
    expected, workers = outcome(run)
    assert workers == before - 1
    for checkpoint in run.glob("checkpoints/*"):
        if int(checkpoint.name) > steps // 2:
            checkpoints.remove(checkpoint)

    cores(after)
    assert outcome(paceline.resume(run)) == (expected, after - 1)
    threads = yaml.safe_load((run / "config.yaml").read_text())["threads"]
    assert threads == (after if "hidden" in settings else 1)


IN_WORKER = "os.getpid() != int(os.environ['PARENT'])"


@pytest.mark.parametrize(
    ("parts", "settings", "reason"),
    [
        ({"step": "reward += random.random() if self.t > 99 else 0"}, {}, "global random number generator"),
        ({"member": "seen = []", "step": "[self.seen][0].append(1)"}, {}, "the envs share Walk"),
        (
            {"init": "self.stage = stage", "step": "self.stage['n'] += self.episodes > 99"},
            {"env_kwargs": {"stage": {"n": 0}}},
            "walk.py changes self.stage, which all envs share",
        ),
        ({"init": "self.port = socket.socket()", "close": "self.port.close()"}, {}, "holds a socket"),
        ({}, {"callback": lambda run: None}, "your callback could reach"),
        (
            {"top": "from paceline.algorithms.ppo import PPOLoss\nclass L(PPOLoss): ..."},
            {"loss": "walk.py:L"},
            "--loss",
        ),
        (
            {"top": "GOALS = np.random.rand(3)", "step": "reward += GOALS[0] * (self.episodes > 99)"},
            {},
            "GOALS has another value",
        ),
        pytest.param({"member": "goals = np.random.rand(3)"}, {}, "Walk.goals has another", marks=slow),
        ({"step": f"reward += {IN_WORKER}"}, {}, "gave other results"),
        ({"init": f"assert not {IN_WORKER}, 'no licence'"}, {}, "no licence"),
        pytest.param({"init": f"{IN_WORKER} and os._exit(3)"}, {}, "exited with code 3", marks=slow),
        pytest.param({"step": "getattr(np, 'random').rand()"}, {}, "draws from a global", marks=slow),
    ],
)
def test_the_envs_stay_where_workers_could_do_harm(cores, capsys, monkeypatch, parts, settings, reason):
    monkeypatch.setenv("PARENT", str(os.getpid()))
    cores(2)
    run = train("ppo", walk(**parts), **settings, steps=100, eval_episodes=0)

    [line] = [x for x in capsys.readouterr().err.splitlines() if x.startswith("Workers: none, since")]
    assert reason in line
    assert (outcome(run)[1], run.steps) == (0, 100)


def test_a_copy_cannot_write_print_or_close_again(cores, capfd):
    cores(2)
    init = "print('built'); os.close(os.open('lock' + str(os.getpid()), os.O_CREAT))"
    train("ppo", walk(init=init, close="print('closed')"), steps=100, eval_episodes=0)

    printed = capfd.readouterr()
    assert "since the env writes files" in printed.err
    assert printed.out.split() == ["built"] * 5 + ["closed"] * 5
    assert len(list(Path().glob("lock*"))) == 1


def test_an_error_in_a_worker_is_the_envs_own(cores, monkeypatch):
    monkeypatch.setenv("PARENT", str(os.getpid()))
    cores(2)
    with pytest.raises(ZeroDivisionError) as caught:
        train("ppo", walk(step=f"1 / (self.episodes < 4 or not {IN_WORKER})"))
    assert "Worker 0 (envs 2 to 4) raised it" in "".join(caught.value.__notes__)


@pytest.mark.parametrize(("where", "first_check"), [(IN_WORKER, 1000), (f"not {IN_WORKER}", 50)])
def test_late_sharing_that_the_source_hides_gets_one_warning(cores, caplog, monkeypatch, where, first_check):
    monkeypatch.setenv("PARENT", str(os.getpid()))
    monkeypatch.setattr(spreader, "_STEPS_TO_THE_FIRST_CHECK", first_check)
    cores(2)
    step = f"[SEEN][0].extend([1] * (self.episodes > 5 and {where}))"
    train("ppo", walk(top="SEEN = []", step=step), eval_episodes=0)
    assert caplog.text.count("The envs have changed SEEN") == 1


def test_a_module_that_the_script_has_imported_stays(cores, capsys, monkeypatch):
    cores(2)
    Path("walk_options.py").write_text("BONUS = 0")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "walk_options", raising=False)
    __import__("walk_options").BONUS = 5
    env = walk(top="import walk_options", step="reward += walk_options.BONUS * (self.episodes > 99)")

    assert outcome(train("ppo", env, steps=100, eval_episodes=0))[1] == 0
    assert "your script has imported walk_options" in capsys.readouterr().err
    del sys.modules["walk_options"]


@pytest.mark.parametrize(
    ("step", "learning", "steps", "num_envs", "most", "workers"),
    [
        (2e-3, 2e-4, 10_000, 8, 1, 1),  # like PPO on Ant
        (2e-3, 2e-4, 10_000, 8, 63, 7),
        (2e-3, 2e-4, 10_000, 8, 6, 3),  # With 4 to 6, some process would still have two envs.
        (2e-3, 2e-4, 1000, 8, 1, 0),  # The run is too short.
        (1e-4, 1e-5, 10**7, 8, 7, 0),  # The env is too cheap.
        (2e-3, 3e-2, 10**6, 8, 7, 0),  # The updates take nearly all the time.
        (1.0, 0.0, 100, 1, 7, 0),
        (1.0, 0.0, 100, 8, 0, 0),
    ],
)
def test_workers_must_repay_their_cost(step, learning, steps, num_envs, most, workers):
    assert budget.workers_for(step, learning, steps, num_envs, most) == workers


def test_the_suite_has_one_core_so_no_test_starts_workers_by_accident():
    assert (torch.get_num_threads(), machine.cores_for_a_run()) == (1, 1)
