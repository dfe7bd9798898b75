"""`sweep`: its runs are `train`'s, however it is stopped; and what it refuses."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import yaml

import paceline
from paceline import cli
from paceline.experiments.sweeps import folder_sync
from paceline.experiments.sweeps.grid import grid_points
from paceline.experiments.sweeps.local_executor import LocalExecutor, Resources
from paceline.experiments.sweeps.request import SweepRequest
from paceline.experiments.sweeps.runner import Needs, RunSpec
from processes import all_end_within, our_workers
from runs import outcome

SMALL = {"steps": 512, "num_envs": 2, "rollout_steps": 32, "eval_episodes": 2, "hidden": [8]}
FLAGS = ["--steps", "512", "--num-envs", "2", "--rollout-steps", "32", "--eval-episodes", "2"]
ENVS = """
import os, pathlib, toys
moods = set()
class Moody(toys.Count):
    def __init__(self, mood):
        super().__init__()
        moods.add(mood)
        assert len(moods) == 1, "another run has been here"
        self.mood = mood
    def step(self, action):
        if self.episode == 40 and not pathlib.Path("mended").exists():
            {"raises": lambda: 1 / 0, "dies": os.abort}.get(self.mood, list)()
        return super().step(action)
"""


def whole(run):
    result = json.loads(Path(run, "result.json").read_text())
    return (
        outcome(run),
        yaml.safe_load(Path(run, "config.yaml").read_text()),
        result | {"seconds": None, "seconds_in": None},
    )


def test_each_run_is_what_train_makes_and_more_can_be_added(capsys):
    command = ["sweep", "ppo", "CartPole-v1", "--out", "s", *FLAGS, "--vary", "hidden=8x8,256x256", "--vary"]
    cli.main([*command, "lr=1e-3", "--seeds", "1", "2"])
    assert "ppo hidden=8x8" in capsys.readouterr().out and not our_workers()
    for hidden, seed in (("8x8", 2), ("256x256", 1)):
        flags = ["--hidden", hidden, "--lr", "1e-3", "--seed", str(seed), "--out", hidden, *FLAGS]
        cli.main(["train", "ppo", "CartPole-v1", *flags])
        assert whole(f"s/ppo-CartPole-v1,hidden={hidden},lr=0.001/seed-{seed}") == whole(hidden)

    before = {path: path.stat().st_mtime_ns for path in Path("s").glob("*/*/result.json")}
    cli.main([*command, "lr=0.001", "--seeds", "1..3"])
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in before.items()) and len(before) == 4
    assert [group.runs for group in paceline.compare("s").groups] == [3, 3]
    with pytest.raises(paceline.UsageError, match="holds a sweep with another gamma"):
        SweepRequest.of({}, {"gamma": 0.5}, Path("s/sweep.yaml")).save_in(Path("s"))
    with pytest.raises(paceline.UsageError, match=r"also has seeds \[1, 3\]"):
        SweepRequest.of({"seeds": [2, 4]}, {}, Path("s/sweep.yaml")).save_in(Path("s"))


@pytest.mark.slow
def test_runs_that_fail_are_reported_while_the_rest_finish_and_then_go_on(capsys):
    Path("envs.py").write_text(ENVS)
    config = SMALL | {"algorithm": ["a2c"], "env": "envs.py:Moody", "seeds": [0], "checkpoint_every": 64}
    Path("c.yaml").write_text(yaml.dump(config | {"vary": {"env_kwargs.mood": ["raises", "dies", "calm"]}}))
    result = paceline.sweep(config="c.yaml", out="s", jobs=1)
    assert result.runs == [Path("s/a2c-Moody,env_kwargs.mood=calm/seed-0")]
    assert [*result.failed.values()] == [
        "ZeroDivisionError: division by zero",
        "Its process was killed by SIGABRT.",
    ]
    assert "envs.py" in Path("s/a2c-Moody,env_kwargs.mood=raises/seed-0.log").read_text()

    Path("mended").touch()
    resumed = paceline.resume("s")
    assert yaml.safe_load(Path("s/sweep.yaml").read_text())["started_with"]["jobs"] == 1
    assert not resumed.failed and len(resumed.runs) == 3
    assert all(outcome(run) == outcome(result.runs[0]) for run in resumed.runs)
    assert "1 of the runs had finished before" in capsys.readouterr().err


@pytest.mark.parametrize("kills", [2, 12])
@pytest.mark.slow
def test_a_sweep_that_is_killed_at_random_moments_ends_as_an_unbroken_one(kills):
    line = f"ppo,dqn CartPole-v1 --steps 3000 --hidden 8 --warmup-steps 2500 --seeds 1..{kills} --quiet"
    flags = line.split()
    moments = random.Random(kills)

    def progress():
        return sum(file.stat().st_size for file in Path("b").glob("*/*/metrics.jsonl"))

    for kill in range(kills):
        command = ["resume", "b"] if kill % 2 else ["sweep", *flags, "--out", "b"]
        before, process = (
            progress(),
            psutil.Popen([sys.executable, "-m", "paceline", *command], stderr=subprocess.DEVNULL),
        )
        while progress() == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(moments.uniform(0, 0.5))
        if process.poll() is None:
            workers = [child.pid for child in process.children(recursive=True)]
            process.send_signal(signal.SIGTERM if kill % 3 == 1 else signal.SIGKILL)
            assert process.wait(60) and all_end_within(5, workers)
        assert kill or len(list(Path("b").glob("*/*/result.json"))) < 2 * kills

    runs = paceline.resume("b", quiet=True).runs
    assert len(runs) == 2 * kills
    for run in runs:
        unbroken = paceline.train(config=run / "config.yaml", quiet=True)
        assert whole(run) == whole(unbroken.path)


@pytest.mark.slow
def test_a_search_prunes_and_ends_with_the_best_on_fresh_seeds():
    settings = SMALL | {"steps": 2048, "epochs": 2, "batch_size": 32, "gamma": 0.5, "eval_episodes": 5}
    vary = {"lr": "1e-6..3e-2", "activation": ["tanh", "relu"]}
    result = paceline.sweep("ppo", "toys:Masked", search=12, seeds=[1, 2], vary=vary, out="s", **settings)
    trials = {run: json.loads((run / "result.json").read_text()) for run in Path("s/trials").glob("0??")}
    configs = {run: yaml.safe_load((run / "config.yaml").read_text()) for run in [*trials, *result.runs]}
    assert len({config["seed"] for config in configs.values()}) == 12 + 2
    complete = [run for run, own in trials.items() if own["steps"] == 2048]
    assert 4 <= len(complete) == 12 - len(list(Path("s/trials").glob("*/pruned"))) < 12
    assert [group.runs for group in paceline.compare("s").groups] == [2]

    best = yaml.safe_load(result.best.read_text())
    [winner] = [run for run in complete if configs[run]["lr"] == best["lr"]]
    assert trials[winner]["mean_return"] == max(trials[run]["mean_return"] for run in complete) > 9
    assert whole(paceline.train(config=result.best, seed=2, quiet=True).path) == whole(result.runs[1])


def request_of(**given):
    own = {name: given.pop(name) for name in ("algorithm", "env", "seeds", "vary", "search") if name in given}
    return SweepRequest.of({"algorithm": "ppo", "env": "CartPole-v1"} | own, given, None)


def test_each_algorithm_gets_the_settings_that_it_has():
    points = grid_points(request_of(algorithm="ppo,dqn", vary={"clip": "0.1,0.2"}, epsilon=0.5, lr="1e-4"))
    assert [(point.name, point.settings) for point in points] == [
        ("ppo-CartPole-v1,clip=0.1", {"lr": 1e-4, "clip": 0.1}),
        ("ppo-CartPole-v1,clip=0.2", {"lr": 1e-4, "clip": 0.2}),
        ("dqn-CartPole-v1", {"lr": 1e-4, "epsilon": 0.5}),
    ]


def test_values_stay_text_in_the_names_of_folders():
    values = ["../../x", "a/b", "a_b", "A_b", "x" * 500, "x" * 501, "1", 1, "é\n*"]
    names = [point.name for point in grid_points(request_of(vary={"env_kwargs.name": values}))]
    assert len({name.lower() for name in names}) == len(values)
    assert all(
        Path(name).name == name and len(name) < 150 and name.isascii() and name.isprintable()
        for name in names
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary lr=1e-3,fast", "lr must be a number of at least 0, not 'fast'"),
        ("--vary lr=1e-3,0.001", "lr has 0.001 twice"),
        ("--vary lr=0,001", "is ambiguous"),
        ("--vary lr=1e-3,", "has an empty value"),
        ("--vary learning_rate=1", "Did you mean lr"),
        ("--vary lr", "--vary takes a name and its values"),
        ("--vary lr=1,2 --lr 3", "lr is both given and varied"),
        ("--vary seed=1,2", "--seeds 1 2 3"),
        ("--seeds 1 1", "seeds has 1 twice"),
        ("--seeds 1 5..3", "write 3..5"),
        ("--seeds 1..999999999999", "That is 999,999,999,999 runs"),
        ("--seeds 1..5000 --vary lr=1,2,3 epochs=1,2", "That is 30,000 runs"),
        ("--vary lr=1e-5..1e-2", "which only --search takes"),
        ("--search 3 --vary hidden=1..9", "hidden is not a number"),
        ("--search 3", "settings to vary"),
        (
            "--jobs 1 --recurrent gru --vary sequence_length=4,7",
            "sequence_length=7: sequence_length, 7, must divide",
        ),
    ],
)
def test_bad_input_is_refused_before_any_run(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["sweep", "ppo", "CartPole-v1", "--out", "s", *flags.split()])
    assert message in capsys.readouterr().err and not Path("s").exists() and not our_workers()


def test_runs_take_no_more_cores_and_gpus_than_there_are():
    resources, small, wide, on_gpu = Resources(4, ("3", "5"), None), Needs(), Needs(cores=3), Needs(gpu=True)
    assert (
        resources.placements_for(wide, [(small, None)]) == [None]
        and resources.placements_for(wide, [(small, None)] * 2) == []
    )
    assert resources.placements_for(Needs(cores=9), []) == [None]
    assert resources.placements_for(on_gpu, [(on_gpu, "3"), (small, "5")]) == ["5"]
    assert resources.placements_for(on_gpu, [(on_gpu, "3"), (on_gpu, "5")]) == []
    shared = Resources(1, ("0", "1"), jobs=4)
    assert shared.placements_for(on_gpu, [(on_gpu, "0"), (on_gpu, "1"), (on_gpu, "0")]) == ["1"]
    assert shared.placements_for(small, [(small, None)] * 4) == []


def test_runs_leave_room_in_memory_and_share_the_cores_that_are_left():
    resources, small, large = Resources(16, (), None, memory=100), Needs(memory=5), Needs(memory=40)
    assert (resources.at_once(small), resources.at_once(large), resources.at_once(Needs(cores=5))) == (
        16,
        2,
        3,
    )
    assert resources.placements_for(large, [(large, None)]) == [None]
    assert resources.placements_for(large, [(large, None)] * 2) == []
    assert [resources.with_spare_cores(small, runs).cores for runs in (1, 3, 50)] == [16, 5, 1]
    assert resources.with_spare_cores(large, 50).cores == 8
    assert Resources(16, (), jobs=4).with_spare_cores(small, 50).cores == 4


def test_a_run_with_several_learners_has_a_gpu_for_each():
    resources, one, two = Resources(8, ("3", "5", "6"), None), Needs(gpu=True), Needs(gpu=True, learners=2)
    assert resources.placements_for(two, []) == ["3,5"] and resources.placements_for(two, [(one, "5")]) == [
        "3,6"
    ]
    assert (
        resources.placements_for(one, [(two, "3,6")]) == ["5"]
        and resources.placements_for(two, [(two, "3,6")]) == []
    )
    assert Resources(8, ("0", "1", "2"), jobs=2).placements_for(two, [(two, "0,1")]) == ["0,2"]

    with contextlib.closing(LocalExecutor(resources, threads=1, runs=0)) as local:
        with pytest.raises(paceline.UsageError, match="4 learners need a GPU each, but there are 3"):
            local.require_gpus(Needs(gpu=True, learners=4))

        def env():
            raise paceline.UsageError(f"It sees {os.environ['CUDA_VISIBLE_DEVICES']}.")

        local.submit(RunSpec("run", Path("run").absolute(), "ppo", env, {"device": "cpu"}, Path.cwd(), two))
        while not (ended := local.wait(1)):
            pass
    assert ended[0][1].error == "It sees 3,5."


@pytest.mark.parametrize(
    "line",
    [
        "vary: {lr: [0,001]}",
        "vary: {lr: [0, 001]}",
        "vary: {lr: 0,001}",
        "vary: {lr: 1e-3,3e-4}",
        "vary: {gamma: [0,5, 0,9]}",
        "vary: {steps: [12,500, 25,500]}",
        "vary: {env_kwargs.size: [1,000]}",
        "vary:\n  gamma: 0,5, 0,9",
        "seeds: 1,000",
        "seeds: [1,000]",
        "env_kwargs: {g: 9,81}",
    ],
)
def test_a_comma_within_a_number_in_a_file_is_refused(line):
    Path("c.yaml").write_text(f"algorithm: ppo\nenv: CartPole-v1\n{line}")
    with pytest.raises(paceline.UsageError, match="ambiguous"):
        SweepRequest.of({}, {}, Path("c.yaml"))


def test_commas_between_numbers_in_a_file_separate_them():
    vary = "{lr: [1e-3,3e-4], epochs: [1,2,10], hidden: [[8,8], [4]], env_kwargs.level: [001,002]}"
    Path("c.yaml").write_text(f"algorithm: ppo\nenv: CartPole-v1\nseeds: [0,1]\nvary: {vary}")
    request = SweepRequest.of({}, {}, Path("c.yaml"))
    assert [request.seeds, *request.vary.values()] == [
        [0, 1],
        [1e-3, 3e-4],
        [1, 2, 10],
        [(8, 8), (4,)],
        ["001", "002"],
    ]


@pytest.mark.slow
def test_a_search_follows_best_by():
    Path("far.py").write_text(
        "import gymnasium\n"
        "class Far(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(2)\n"
        "    def __init__(self, gap): self.gap = gap\n"
        "    def reset(self, seed=None, options=None): return 0, {}\n"
        "    def step(self, action): return 0, self.gap, True, False, {'gap': self.gap}\n"
    )
    settings = SMALL | {"steps": 64, "compile": False, "info_keys": ["gap"], "best_by": "min:info/gap"}
    vary = {"env_kwargs.gap": "1.0..9.0"}
    result = paceline.sweep("a2c", "far.py:Far", search=3, seeds=[0], vary=vary, jobs=1, **settings)
    gaps = [own["env_kwargs.gap"] for own in json.loads((result.path / "trials.json").read_text())["chosen"]]
    assert yaml.safe_load(result.best.read_text())["env_kwargs"]["gap"] == min(gaps) < max(gaps)


def test_a_folder_that_is_copied_in_parts_can_be_resumed_after_any_of_them():
    settings = {
        "steps": 400,
        "warmup_steps": 100,
        "hidden": [4],
        "eval_episodes": 1,
        "keep_checkpoints": 1,
        "quiet": True,
    }
    sender, messages = folder_sync.FolderSender(Path("a")), []
    paceline.train(
        "dqn", "CartPole-v1", out="a", callback=lambda _: messages.extend(sender.changes()), **settings
    )
    messages += sender.changes()
    for name, count in (("half", len(messages) // 2), ("all", len(messages))):
        receiver = folder_sync.FolderReceiver(Path(name))
        for message in messages[:count]:
            receiver.receive(message)
    assert list(folder_sync.FolderSender(Path("all")).changes()) == list(
        folder_sync.FolderSender(Path("a")).changes()
    )
    paceline.resume("half", quiet=True)
    assert whole("half") == whole("a")


def test_a_stored_grid_over_a_renamed_setting_keeps_its_folders():
    names = [f"s/ppo-CartPole-v1,anneal_lr={value}/seed-0" for value in ("false", "true")]
    keys = ("returns", "mean_return", "success_rate", "steps", "seconds")
    for name in names:
        Path(name).mkdir(parents=True)
        Path(name, "result.json").write_text(json.dumps(dict.fromkeys(keys, 1)))
    grid = "algorithm: [ppo]\nenv: [CartPole-v1]\nseeds: [0]\nvary: {anneal_lr: [true, false]}"
    Path("s/sweep.yaml").write_text(f"sweep_version: 1\n{grid}")
    with mock.patch("paceline.experiments.sweeps.sweep.check_runs", lambda _, specs: [Needs()] * len(specs)):
        resumed = paceline.resume("s", quiet=True, jobs=1)
        again = paceline.sweep(
            "ppo", "CartPole-v1", seeds=[0], vary={"lr_schedule": "linear,constant"}, out="s", jobs=1
        )
    assert [run.relative_to(Path.cwd()) for run in resumed.runs] == again.runs == list(map(Path, names))
