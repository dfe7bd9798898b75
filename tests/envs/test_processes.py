"""Workers that fail, and parents that do."""

import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import paceline
from processes import all_end_within, our_workers, run_python
from toys import Count, Faulty


@pytest.fixture(autouse=True)
def no_worker_is_left():
    gc.collect()
    before = set(our_workers())
    yield
    assert set(our_workers()) <= before


def with_one_faulty(fault, **options):
    return paceline.make_env([Count, functools.partial(Faulty, fault), Count], workers=3, **options)


def test_an_error_at_construction_names_the_worker():
    with pytest.raises(
        paceline.WorkerError, match=r"(?s)Worker 1 \(env 1\) raised.*toys.py.*no simulator licence"
    ):
        with_one_faulty("construct")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)raised an exception.*toys.py.*ZeroDivisionError: the simulator blew up"),
        ("exit", "exited with code 3"),
        ("kill", "was killed by SIGKILL"),
        ("hang", "did not answer within 2 s"),
    ],
)
def test_a_failure_mid_run_is_raised_within_five_seconds(fault, message):
    env = with_one_faulty(fault, step_timeout=2 if fault == "hang" else None)
    collector = paceline.Collector(env, None, 4)
    collector.collect()
    started = time.monotonic()
    with pytest.raises(paceline.WorkerError, match=message) as caught:
        collector.collect()
    env.close()
    assert time.monotonic() - started < 5
    assert "Worker 1 (env 1)" in str(caught.value)
    assert isinstance(caught.value, TimeoutError) == (fault == "hang")


def test_a_worker_killed_while_idle_is_noticed_even_if_its_child_holds_the_connection():
    def forking():
        if not (child := os.fork()):
            time.sleep(600)
        env = Count()
        env.pids = os.getpid(), child
        return env

    with paceline.make_env(forking, workers=1) as env:
        [(worker, child)] = env.get_attr("pids")
        os.kill(worker, signal.SIGTERM)
        with pytest.raises(paceline.WorkerError, match="killed by SIGTERM"):
            env.reset()
        with pytest.raises(paceline.UsageError, match="stopped"):
            env.reset()
    assert all_end_within(5, [child])


def test_close_closes_the_envs_and_survives_those_that_will_not(tmp_path):
    def closing(action):
        env = Count()
        env.close = action
        return env

    actions = [(tmp_path / "closed").touch, lambda: 1 / 0, lambda: time.sleep(600)]
    env = paceline.make_env([functools.partial(closing, action) for action in actions], workers=3)
    started = time.monotonic()
    env.close()
    assert time.monotonic() - started < 5 and (tmp_path / "closed").exists()


def test_a_forgotten_env_is_cleaned_up_and_leaks_no_descriptor():
    paceline.make_env(Count, 2, workers=2).close()
    gc.collect()
    before = psutil.Process().num_fds()
    paceline.make_env(Count, 2, workers=2).reset()
    gc.collect()
    assert psutil.Process().num_fds() == before


def test_workers_outlive_the_thread_that_started_them():
    made = []
    thread = threading.Thread(target=lambda: made.append(paceline.make_env(Count, 2, workers=2)))
    thread.start()
    thread.join()
    with made[0] as env:
        assert paceline.evaluate(env, None, 2) == [3, 3]


def test_what_cannot_travel_is_a_clear_error():
    lock = threading.Lock()
    with pytest.raises(paceline.UsageError, match="cannot be sent to a worker"):
        paceline.make_env(lambda: lock and Count(), workers=1)
    with paceline.make_env(Count, workers=1) as env:
        env.set_attr("doubled", threading.Lock)
        with pytest.raises(TypeError, match="pickle"):
            env.call("doubled")
        assert env.reset().tolist() == [[0]]


UNGUARDED = """
import multiprocessing, sys
import gymnasium, torch, paceline
print("script ran")
torch.set_num_threads(3)
LENGTH = 2

class Mine(gymnasium.Wrapper):
    def loaded(self):
        return [name for name in ("torch", "numba") if name in sys.modules]
    def threads(self):
        import torch
        return torch.get_num_threads()

env = paceline.make_env(lambda: Mine(gymnasium.make("Pendulum-v1", max_episode_steps=LENGTH)), 4, workers=2)
print(paceline.Collector(env, None, 4).collect()["truncated"][:, 0].tolist())
print(env.call("loaded"), env.call("threads"), end=" ")
print(torch.get_num_threads(), multiprocessing.get_start_method(True))
"""


@pytest.mark.parametrize(
    "how", ["file", pytest.param("-c", marks=pytest.mark.slow), pytest.param("stdin", marks=pytest.mark.slow)]
)
def test_an_unguarded_script_works_and_its_settings_are_left_alone(how):
    Path("script.py").write_text(UNGUARDED)
    arguments = {"file": ["script.py"], "-c": ["-c", UNGUARDED], "stdin": ["-"]}[how]
    done = run_python(*arguments, input=UNGUARDED)
    assert done.stdout.splitlines() == [
        "script ran",
        "[False, True, False, True]",
        "[[], [], [], []] [1, 1, 1, 1] 3 None",
    ]
    assert (done.returncode, done.stderr) == (0, "")


VICTIM = """
import ctypes, sys, paceline, psutil, toys

class Stuck(toys.Count):
    def step(self, action):
        print("stepping", flush=True)
        ctypes.PyDLL(None).sleep(600)  # holds the GIL

env = paceline.make_env([toys.Count, Stuck], workers=2)
env.reset()
print(*[child.pid for child in psutil.Process().children()], flush=True)
if sys.argv[1] == "exception":
    raise RuntimeError("the script's own")
env.step([0, 0])
"""


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL", "exception"])
def test_nothing_outlives_the_parent(how, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(
        [sys.executable, "-c", VICTIM, how], process_group=0, env=variables, **pipes
    ) as script:
        workers = [int(pid) for pid in script.stdout.readline().split()]
        if how != "exception":
            assert script.stdout.readline() == "stepping\n"
            mapped = Path(f"/proc/{script.pid}/maps").read_text()
            assert "memfd:paceline" in mapped and "/dev/shm" not in mapped
            (os.killpg if how == "SIGINT" else os.kill)(script.pid, getattr(signal, how))
        assert len(workers) == 2 and all_end_within(5, [script.pid, *workers])
        assert script.stderr.read().count("Traceback") == (how in ("SIGINT", "exception"))
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_a_renderer_in_the_parent_does_not_upset_workers():
    options = {"env_kwargs": {"pixels": True, "size": 16}, "seed": 0}
    with paceline.make_env("dmc/cartpole-balance", 2, **options) as here:
        expected = here.reset()["pixels"]
        with paceline.make_env("dmc/cartpole-balance", 2, 2, **options) as there:
            assert (there.reset()["pixels"] == expected).all()
