"""A run that is stopped and resumed, against one that was not."""

import errno
import functools
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import outsiders
import paceline
from paceline.algorithms.catalogue import ALGORITHMS
from paceline.cli import main
from paceline.replay.increments import IncrementalCheckpointer
from paceline.store import checkpoints
from paceline.training.signals import StopRequests
from paceline.training.trainer import Trainer
from runs import RUNS, outcome, prepared
from toys import Count, Drift, Faulty

FIXTURES = Path(__file__).parents[1] / "stored"


class Died(BaseException):
    pass


def train(name, out, **more):
    algorithm, env, settings = prepared(name)
    return paceline.train(algorithm, env, out=out, **settings | more)


def train_until(fraction, name, out, **more):
    """As if killed: nothing is saved on the way out."""
    advance, save = Trainer.advance, Trainer.save

    def dying(run, *report):
        advance(run, *report)
        if run.step >= fraction * run._run.steps:
            raise Died

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Died):
        patch.setattr(Trainer, "advance", dying)
        patch.setattr(Trainer, "save", lambda run, whole=True: whole and save(run))
        train(name, out, **more)


# The stored runs of these are resumed in test_stored_2.py.
LIKE_OTHERS = ("dreamer", "dreamer-v3", "ddpg", "redq", "flash-sac", "cql", "td3-bc", "reinforce", "a2c")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in LIKE_OTHERS)) for x in RUNS]
)
def test_every_learner_resumes_as_if_unbroken_and_exports_its_policy(name, caplog):
    unbroken = train(name, "a")
    train_until(0.55, name, "b")
    assert paceline.resume("b", quiet=True).returns == unbroken.returns
    assert outcome("b") == outcome("a") and "fresh" not in caplog.text
    assert "No optimiser" not in caplog.text

    policy = unbroken.policy
    paceline.export("b", "p.pt2", policy=outsiders.Linear if "outsiders" in RUNS[name][0] else None)
    samples = [policy.observation_space.sample() for _ in range(9)]
    inputs = [paceline.map_leaves(lambda *rows: torch.from_numpy(np.array(rows)), *samples)]
    inputs += [policy.initial_state(9)] if hasattr(policy, "initial_state") else []
    torch.testing.assert_close(torch.export.load("p.pt2").module()(*inputs), policy(*inputs))


def test_no_built_in_algorithm_is_left_out_of_that():
    elsewhere = {
        "mappo",
        "qmix",
        "impala",
    }  # tests/training/teams resumes two, and no two runs of IMPALA are alike
    assert ALGORITHMS.keys() - elsewhere <= {algorithm for algorithm, _, _ in RUNS.values()}


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("ppo", {"action_repeat": 2, "step_limit": 30, "frame_stack": 2}),
        pytest.param(
            "ppo",
            {"workers": 2, "action_repeat": 2, "step_limit": 30, "frame_stack": 2},
            marks=pytest.mark.slow,
        ),
        ("sac", {}),
        pytest.param("dreamer", {}, marks=pytest.mark.slow),
    ],
)
def test_a_long_run_plays_only_the_last_episodes_again(name, more, monkeypatch, caplog):
    monkeypatch.setattr("paceline.collect.action_log.WHOLE_RUN_STEPS", 10)
    train(name, "a", **more)
    train_until(0.8, name, "b", **more)
    paceline.resume("b", quiet=True)
    assert outcome("b") == outcome("a") and "fresh" not in caplog.text


def test_through_sync_workers_it_is_exact_too():
    train("recurrent", "a", collector="sync")
    shutil.copytree("a", "b")
    for path in checkpoints.list_folders(Path("b"))[-2:]:
        shutil.rmtree(path)
    paceline.resume("b", quiet=True)
    assert outcome("b") == outcome("a")


class Clock(Count):
    def observe(self):
        return np.float32([time.perf_counter() % 1])


def test_where_it_cannot_be_exact_it_says_so(caplog):
    paceline.train("a2c", Clock, steps=128, out="a", quiet=True)
    assert paceline.resume("a", 256, env=Clock, quiet=True).steps == 256
    assert "fresh episodes" in caplog.text and "other observations" in caplog.text


def test_in_the_background_it_goes_on_with_fresh_episodes_at_the_same_ratio(caplog):
    train_until(0.6, "sac", "a", background=True, workers=1, publish_every=5)
    paceline.resume("a", quiet=True)
    lines = outcome("a")["lines"]
    assert (lines[-1]["step"], lines[-1]["updates"]) == (300, 100) and "asynchronous" in caplog.text
    assert [line["step"] for line in lines] == sorted({line["step"] for line in lines})


def test_without_replay_no_updates_are_owed_for_the_refill():
    settings = {"warmup_steps": 100, "updates_per_step": 0.5, "save_replay": False, "rollout_steps": 10}
    train("sac", "a", steps=200, **settings)
    paceline.resume("a", 310, quiet=True)
    assert outcome("a")["lines"][-1]["updates"] == 50 + 5


def test_extending_and_resuming_a_finished_run(capsys):
    finished = train("ppo", "a")
    before = outcome("a")
    assert paceline.resume("a", quiet=True).returns == finished.returns and outcome("a") == before
    with pytest.raises(paceline.UsageError, match="at step 640 already"):
        paceline.resume("a", 100)
    main(["resume", "a", "--steps", "1e3", "--quiet"])
    assert (
        "Evaluation return" in capsys.readouterr().out and "steps: 1000" in Path("a/config.yaml").read_text()
    )
    assert (
        outcome("a")["lines"][: len(before["lines"])] == before["lines"]
        and outcome("a")["lines"][-1]["step"] == 1024
    )


@pytest.mark.parametrize(
    "name", ["state.safetensors", "policy.safetensors", "manifest.json", "replay/index.zip"]
)
@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(name, damage, caplog):
    train("dqn", "a")
    before, path = outcome("a"), checkpoints.list_folders(Path("a"))[-1] / name
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content) if damage == "flip" else path.unlink()
    assert paceline.load_policy("a")([[0, 0, 0, 0]]).shape == (1,)
    paceline.resume("a", quiet=True)
    assert outcome("a") == before and "is damaged" in caplog.text


def test_what_cannot_be_resumed_is_left_as_it_is():
    train("ppo", "a")
    manifests = {path: path.read_text() for path in Path("a").glob("checkpoints/*/manifest.json")}
    for path, text in manifests.items():
        path.write_text(text.replace('"format_version": 2', '"format_version": 3'))
    for function in (paceline.resume, paceline.load_policy):
        with pytest.raises(paceline.UsageError, match="format version 3"):
            function("a")
    for path, text in manifests.items():
        path.write_text(text)
    for path in Path("a").glob("checkpoints/*/*.safetensors"):
        path.write_bytes(b"")
    before = {path: path.read_bytes() for path in Path("a").rglob("*") if path.is_file()}
    for function in (paceline.resume, paceline.load_policy):
        with pytest.raises(paceline.UsageError, match="is damaged"):
            function("a")
    assert before == {path: path.read_bytes() for path in Path("a").rglob("*") if path.is_file()}


def test_a_full_disk_stops_the_run_with_the_checkpoint_before_intact(monkeypatch):
    def write(path, content, real=checkpoints.write_synced):
        real(path, content[: len(content) // 2] if (full := path.match(".192.partial/state*")) else content)
        if full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(paceline.TrainingError, match="No space left"):
        patch.setattr(checkpoints, "write_synced", write)
        train("ppo", "b", checkpoint_every=64)
    assert max(path.name for path in Path("b/checkpoints").iterdir()) == "000000000128"
    paceline.resume("b", quiet=True)
    assert outcome("b") == outcome(train("ppo", "a", checkpoint_every=64).path)


def test_after_an_envs_exception_the_newest_policy_is_kept_and_so_is_a_whole_checkpoint():
    with pytest.raises(ZeroDivisionError):
        paceline.train(
            "a2c",
            functools.partial(Faulty, "raise"),
            out="a",
            rollout_steps=1,
            checkpoint_every=24,
            compile=False,
            keep_checkpoints=1,
        )
    assert [(int(path.name), checkpoints.is_full(path)) for path in checkpoints.list_folders(Path("a"))] == [
        (24, True),
        (32, False),
    ]


def test_the_best_checkpoint_outlives_the_others(monkeypatch):
    scores = iter([1.0, 9, 2, 3, 4])
    played = (
        paceline.Episodes(np.array([score]), np.ones(1), np.zeros(1))
        for score in itertools.chain(scores, [0])
    )
    monkeypatch.setattr("paceline.training.run_envs.RunEnvs.evaluate", lambda *_, **__: next(played))
    train("ppo", "a", eval_every=128, checkpoint_every=128, keep_checkpoints=2)
    assert [int(path.name) for path in checkpoints.list_folders(Path("a"))] == [256, 512, 640]
    best, named, latest = (
        paceline.weights_checksum(paceline.load_policy("a", checkpoint=x)) for x in ("best", 256, "latest")
    )
    assert best == named != latest
    with pytest.raises(paceline.UsageError, match="only 256, 512, 640, latest, best"):
        paceline.evaluate_run("a", checkpoint=128)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_writes_a_checkpoint_and_only_one_process_has_a_run(number, code):
    flags = ["--steps", "1e9", "--no-compile", "--log-every", "1", "--checkpoint-every", "1e9", "--out", "a"]
    with subprocess.Popen(
        [sys.executable, "-m", "paceline", "train", "a2c", "CartPole-v1", *flags],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            while not (Path("a/metrics.jsonl").exists() and Path("a/metrics.jsonl").stat().st_size):
                assert process.poll() is None
                time.sleep(0.05)
            with pytest.raises(paceline.UsageError, match="Another process is writing"):
                paceline.resume("a")
        finally:
            process.send_signal(number)
        shown = process.stderr.read()
    assert process.returncode == code and "paceline resume a" in shown and "Traceback" not in shown
    last = json.loads(Path("a/metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert checkpoints.is_full(checkpoints.folder_of(Path("a"), last))


def test_a_signal_that_is_echoed_counts_once(monkeypatch):
    now = [10.0]
    monkeypatch.setattr("paceline.training.signals.time", types.SimpleNamespace(monotonic=lambda: now[0]))
    with StopRequests(60, lambda: True) as requests:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert requests.received == signal.SIGINT
        now[0] += 1
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_signal_does_not_wait_for_ever_on_an_env_that_hangs():
    class Stuck(Count):
        def step(self, action):
            if self.episode > 0:
                signal.raise_signal(signal.SIGINT)
                time.sleep(3600)
            return super().step(action)

    with pytest.raises(KeyboardInterrupt):
        paceline.train("ppo", Stuck, stop_timeout=0.1, rollout_steps=2, compile=False)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_saving_replay_again_writes_only_what_is_new():
    buffer, collector = (
        paceline.ReplayBuffer(1000),
        paceline.Collector(paceline.make_env(Drift, 3, seed=0), None, 20),
    )
    increments, previous = IncrementalCheckpointer(buffer), None
    for number in range(30):  # more than twice round the ring
        collector.collect_into(buffer)
        increments.save(folder := Path(str(number)), previous)
        new = [path for path in folder.glob("rows*") if path.stat().st_nlink == 1]
        assert (
            sum(int(path.stem.split("-")[2]) - int(path.stem.split("-")[1]) for path in new) < 100
            or number == 21
        )
        if previous:
            shutil.rmtree(previous)
        IncrementalCheckpointer(loaded := paceline.ReplayBuffer(1000)).load(previous := folder)
        torch.testing.assert_close(loaded.get(loaded.indices()), buffer.get(buffer.indices()), atol=0, rtol=0)
        if number == 20:
            shutil.rmtree(previous), previous.mkdir()  # so the next has to write it all


@pytest.mark.slow
def test_the_short_soak():
    script = Path(__file__).parents[1] / "scripts" / "soak.py"
    sizes = ["--kills", "6", "--worker-kills", "2", "--learner-kills", "6", "--minutes", "0"]
    done = subprocess.run([sys.executable, script, *sizes], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_what_format_1_stored_still_opens():
    shutil.copytree(FIXTURES / "run-1", "run")
    expected = json.loads((FIXTURES / "expected-1.json").read_text())
    assert paceline.load_policy("run")(expected["obs"]).flatten().tolist() == pytest.approx(
        expected["actions"], abs=1e-5
    )
    assert (
        paceline.resume("run", 120, quiet=True).steps == 120 and outcome("run")["lines"][-1]["updates"] == 80
    )
    batch = paceline.ReplayBuffer.from_file(FIXTURES / "buffer-1.zip").sample(8)
    assert {key: batch[key].flatten().tolist() for key in expected["batch"]} == expected["batch"]


def test_with_no_schedule_an_extended_run_equals_a_longer_one():
    train("sac", "a", steps=400, log_every=80)
    train("sac", "b", steps=240, log_every=80)
    paceline.resume("b", 400, quiet=True)
    assert outcome("b") == outcome("a")
