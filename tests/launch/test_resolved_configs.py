"""New runs resolve to the settings in `resolved_configs.txt`. It lists those that are not as declared.

After an intended change of a default, run this file with `--rewrite`.
"""

import itertools
from pathlib import Path

import gymnasium
import pytest

import paceline
from paceline.algorithms.catalogue import ALGORITHMS
from plans import planned

SNAPSHOT = Path(__file__).with_name("resolved_configs.txt")
NEEDED = {"distill": {"teacher": "teacher"}} | {
    name: {"dataset": "data"} for name in ("bc", "td3-bc", "cql", "iql")
}
BUILT = {
    "a list": lambda: ["Pendulum-v1"] * 6,
    "a vector env": lambda: gymnasium.make_vec("Pendulum-v1", 3),
    "a function of Hopper": lambda: lambda: gymnasium.make("Hopper-v5"),
}
MAIN = ("ppo", "sac", "flash-sac", "dreamer-v3")
OPTIONS = [
    {"num_envs": 5},
    {"collector": "sync"},
    {"collector": "async", "workers": 0, "steps": 1234},
    {"recurrent": "gru"},
    {"hidden": [256, 256]},
    {"hidden": [1024], "steps": 2000},
    {"compile": False, "frame_stack": 2},
    {"preset": "mujoco"},
    {"preset": "locomotion"},
]
CASES = [
    *itertools.product(ALGORITHMS, ["CartPole-v1", "Pendulum-v1", "games:AtOnce"], [1], [{}]),
    *itertools.product(ALGORITHMS, ["Pendulum-v1"], [3], [{}]),
    *itertools.product(
        MAIN, ["a list", "a function of Hopper", "robots:Mjlab", "robots:ManiSkill"], [1, 2], [{}]
    ),
    *itertools.product(MAIN, ["a vector env"], [1], [{}]),
    *itertools.product(["ppo", "sac"], ["Pendulum-v1"], [1, 3], OPTIONS),
    *itertools.product(["ppo", "dqn"], ["ALE/Pong-v5"], [1], [{"num_envs": 1}]),
    *itertools.product(["sac", "dreamer"], ["dmc/cartpole-balance"], [1], [{}]),
    ("ppo", "games:Duel", 1, {"self_play": True}),
    ("dqn", "toys:Walk", 1, {"hindsight": True}),
    ("sac", "Pendulum-v1", 1, {"dataset": "data", "background": True}),
]


def outcome(algorithm, env, learners, given):
    given = NEEDED.get(algorithm, {}) | given | {"learners": learners, "device": "cpu"}
    try:
        values = planned(algorithm, BUILT[env]() if env in BUILT else env, **given).flat()
    except paceline.UsageError:
        return "refused"
    declared = ALGORITHMS[algorithm].settings.described()
    changed = [f"{name}={value}" for name, value in sorted(values.items()) if value != declared[name].default]
    return " ".join(changed).replace(str(Path.cwd()), ".")


def test_new_runs_resolve_as_recorded(request, monkeypatch):
    for extra in ("ale_py", "dm_control", "mujoco", "pettingzoo"):
        pytest.importorskip(extra)
    monkeypatch.setattr("paceline.runtime.machine.cores_for_a_run", lambda: 8)
    monkeypatch.setenv("CXX", "true")
    Path("data/data").mkdir(parents=True)  # the dataset is looked for, but not read
    Path("data/data/metadata.json").touch()

    lines = [f"{case[0]} on {case[1]}, {case[2]} learners, {case[3]}: {outcome(*case)}" for case in CASES]

    if request.config.getoption("--rewrite"):
        SNAPSHOT.write_text("\n".join(lines) + "\n")
    assert lines == SNAPSHOT.read_text().splitlines()
