"""Many runs: a sweep beside `train` commands in turn, its memory, and comparing a thousand."""

import itertools
import json
import shutil
import subprocess
import time

import psutil

from benchmarks.harness.bench import workload
from benchmarks.workloads.waiting import python, started_python

SEEDS = range(10)


def _sweep(folder, seeds, *flags):
    return [
        "-m",
        "paceline",
        "sweep",
        "ppo",
        "CartPole-v1",
        "--quiet",
        "--out",
        folder,
        "--seeds",
        seeds,
        *flags,
    ]


@workload(
    "sweeps",
    {f"ten PPO runs of {steps:,} steps": (steps, target) for steps, target in ((10_000, 3), (200_000, 1.8))},
    slow=True,
)
def ten_runs(bench, steps, target):
    def in_turn():
        for seed in SEEDS:
            flags = ["--quiet", "--out", bench.folder(), "--seed", seed, "--steps", steps]
            python("-m", "paceline", "train", "ppo", "CartPole-v1", *flags)

    python(*_sweep(bench.folder(), 0, "--steps", 4096))  # warms the caches
    bench.ours(lambda: python(*_sweep(bench.folder(), f"0..{SEEDS[-1]}", "--steps", steps)))
    bench.reference("ten train commands", in_turn, target)
    bench.rounds, bench.count_first_call = 3 if steps < 100_000 else 1, True


@workload("sweeps", "200 PPO runs of 4,096 steps, and their memory", slow=True)
def memory(bench):
    resident = {}

    def run():
        folder = bench.folder()
        with started_python(
            _sweep(folder, "1..200", "--steps", 4096), {}, stdout=subprocess.DEVNULL
        ) as process:
            sweep = psutil.Process(process.pid)
            for count in (20, 190):
                while len(list(folder.glob("*/*/result.json"))) < count and process.poll() is None:
                    time.sleep(0.2)
                resident[count] = sum(one.memory_info().rss for one in (sweep, *sweep.children()))

    bench.ours(run)
    bench.note = lambda: "resident: " + ", ".join(f"{x / 1e6:,.0f} MB after {n}" for n, x in resident.items())
    bench.rounds, bench.count_first_call = 1, True


@workload("sweeps", "comparing 1,000 runs in 100 groups", slow=True)
def comparing(bench):
    first, copies = bench.folder(), bench.folder()
    python(
        "-m",
        "paceline",
        "train",
        "ppo",
        "CartPole-v1",
        "--quiet",
        "--out",
        first,
        "--seed",
        0,
        "--lr",
        0.5e-3,
    )
    config, result = (first / "config.yaml").read_text(), json.loads((first / "result.json").read_text())
    for group, seed in itertools.product(range(100), SEEDS):
        (run := copies / f"{group}/{seed}").mkdir(parents=True)
        shutil.copy(first / "metrics.jsonl", run)
        own = config.replace("\nseed: 0", f"\nseed: {seed}").replace("\nlr: 0.0005", f"\nlr: 0.{group + 100}")
        (run / "config.yaml").write_text(own)
        (run / "result.json").write_text(json.dumps(result | {"mean_return": (group + 7) * seed % 500}))

    command = ["-m", "paceline", "compare", copies, "--json"]
    assert len(json.loads(python(*command))["groups"]) == 100
    bench.ours(lambda: python(*command))
    bench.reference("with an HTML report", lambda: python(*command, "--out", bench.folder() / "report.html"))
    bench.rounds, bench.count_first_call = 1, True
