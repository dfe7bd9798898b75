"""Kill runs and workers at random moments, and watch a long run for leaks. Exits with 1 if anything fails."""

import argparse
import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch

import paceline
from ranks import Learners, on_two_nodes, paceline_command
from runs import outcome, prepared

THREADED = {"hidden": [256, 256], "batch_size": 256, "threads": 3}
KINDS = ["sac on threads", "ppo on threads", "ppo", "sac", "iql", "dreamer-v3", "dqn", "recurrent"]
FORK = multiprocessing.get_context("fork")  # so that each start does not import torch again


def run_or_resume(name, out):
    if Path(out, "config.yaml").exists():
        paceline.resume(out, quiet=True)
    else:
        algorithm, env, settings = prepared(name.removesuffix(" on threads"))
        paceline.train(algorithm, env, out=out, **settings | (THREADED if "threads" in name else {}))


def kill_runs(wanted, chance):
    """Every other kill waits for a checkpoint that is half written."""
    kills = mid_checkpoint = 0
    unbroken = {}
    for number, name in enumerate(itertools.cycle(KINDS), 1):
        if name not in unbroken:
            run_or_resume(name, f"{name} warm")
            began = time.monotonic()
            run_or_resume(name, name)
            unbroken[name] = outcome(name), time.monotonic() - began
        out, (expected, seconds) = f"{name} {number}", unbroken[name]
        for attempt in itertools.count():
            (process := FORK.Process(target=run_or_resume, args=(name, out))).start()
            process.join(chance.uniform(0.05, 0.6) * seconds if attempt < 2 else 120)
            while attempt == 1 and process.is_alive() and not any(Path(out).glob("checkpoints/.*.partial")):
                time.sleep(0.0002)
            if not process.is_alive():
                break
            process.kill(), process.join()
            assert attempt < 2, f"{out} hung"
            kills, mid_checkpoint = kills + 1, mid_checkpoint + any(Path(out).glob("checkpoints/.*.partial"))
        assert process.exitcode == 0 and outcome(out) == expected, f"{out} differs from the unbroken run"
        if kills >= wanted:
            break
    return f"{kills} kills of {number} runs, {mid_checkpoint} in mid-checkpoint: all ended as if unbroken"


@contextlib.contextmanager
def async_run(out, **settings):
    options = {
        "steps": 10**9,
        "background": True,
        "hidden": [32],
        "log_every": 500,
        "checkpoint_every": 20_000,
    }
    options |= {
        "buffer_size": 5000,
        "updates_per_step": 0.05,
        "rollout_steps": 50,
        "quiet": True,
    }
    (
        process := FORK.Process(
            target=paceline.train, args=("sac", "toys:Paced"), kwargs=options | settings | {"out": out}
        )
    ).start()
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate(), process.join()
    assert process.exitcode == 128 + signal.SIGTERM, f"{out} ended with {process.exitcode}"


def wait_for_line(out, learner, holds):
    deadline, path = time.monotonic() + 180, Path(out, "metrics.jsonl")
    while time.monotonic() < deadline and learner.status() != psutil.STATUS_ZOMBIE:
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        if lines and holds(line := json.loads(lines[-1])):
            return line
        time.sleep(0.05)
    raise AssertionError(f"{out} has stopped making progress")


def kill_workers(wanted, chance):
    """At any moment: a replacement may be killed before it has started."""
    logging.getLogger("paceline").setLevel(logging.ERROR)
    with async_run("workers", max_restarts=wanted) as learner:
        line = wait_for_line("workers", learner, lambda line: True)
        for _ in range(wanted):
            while not (alive := [w for w in learner.children() if w.status() != psutil.STATUS_ZOMBIE]):
                time.sleep(0.01)
            (victim := chance.choice(alive)).kill()
            while victim.is_running():  # until the learner has noticed
                time.sleep(0.01)
            time.sleep(chance.expovariate(1 / 1.5))
        line = wait_for_line(
            "workers", learner, lambda new: new["restarts"] == wanted and new["step"] > line["step"]
        )
        line = wait_for_line("workers", learner, lambda new: new["step"] > line["step"] + 1000)
    return (
        f"{line['restarts']} workers killed and replaced; the run was at step {line['step']:,} and going on"
    )


def kill_learners(wanted, chance):
    """In turn where Paceline has started them, under torchrun on two nodes, and on Ray."""
    flags = ["--steps", "12000", "--checkpoint-every", "400", "--log-every", "200"]
    with Learners("learners", *flags) as learners:
        assert learners.ending(within=600)[0] == 0
    starts = [([], paceline_command), ([], on_two_nodes), (["--ray-address", "local"], paceline_command)]
    kills = 0
    for number, (more, commands) in enumerate(itertools.cycle(starts), 1):
        out = f"learners {number}"
        for _ in range(2):
            with Learners(out, *flags, *more, commands=commands) as learners:
                learners.wait_for_checkpoint(after=max(learners.checkpoints, default=0))
                time.sleep(chance.uniform(0, 0.2))
                kept, victim = learners.checkpoints[-1], chance.choice(learners.pids)
                is_replica = victim == learners.replica.pid
                os.kill(victim, signal.SIGKILL)
                code, printed = learners.ending(within=60)
                assert code and learners.checkpoints[-1] >= kept, printed
                assert not is_replica or "error: Learner 1 " in printed, printed
            kills += 1
        with Learners(out, commands=commands) as learners:
            code, printed = learners.ending(within=600)
        assert code == 0 and outcome(out) == outcome("learners"), f"{out} differs: {printed}"
        if kills >= wanted:
            break
    return f"{kills} learners killed in {number} runs: none was left, and all ended as if unbroken"


def usage(learner):
    processes = [learner, *learner.children()]
    maps = [m for m in learner.memory_maps(grouped=False) if "memfd:paceline" in m.path]
    memory = sum(process.memory_info().rss for process in processes)
    return {
        "memory MB": memory / 1e6,
        "descriptors": sum(p.num_fds() for p in processes),
        "shared MB": sum(m.size for m in maps) / 1e6,
    }


def watch(minutes):
    with async_run("long") as learner:
        wait_for_line(
            "long", learner, lambda line: line["step"] > 25_000
        )  # replay is full, and has been saved
        samples = [(usage(learner), time.sleep(5))[0] for _ in range(round(12 * minutes))]
        line = wait_for_line("long", learner, lambda line: True)
    tenth = max(len(samples) // 10, 1)
    first, last = (
        {key: min(sample[key] for sample in part) for key in samples[0]}
        for part in (samples[:tenth], samples[-tenth:])
    )
    shown = ", ".join(f"{key} {first[key]:.1f} to {last[key]:.1f}" for key in first)
    assert all(last[key] <= 1.02 * first[key] for key in first), shown
    return f"over {minutes:g} minutes and {line['step']:,} steps: {shown}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--worker-kills", type=int, default=100)
    parser.add_argument("--learner-kills", type=int, default=24)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).resolve().parents[1] / "support"), os.environ.get("PYTHONPATH")])
    )
    torch.set_num_threads(1)
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.kills:
            print(kill_runs(arguments.kills, chance), flush=True)
        if arguments.worker_kills:
            print(kill_workers(arguments.worker_kills, chance), flush=True)
        if arguments.learner_kills:
            print(kill_learners(arguments.learner_kills, chance), flush=True)
        if arguments.minutes:
            print(watch(arguments.minutes), flush=True)


if __name__ == "__main__":
    main()
