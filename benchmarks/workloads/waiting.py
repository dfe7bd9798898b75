"""What a user waits for, timed as whole processes."""

import itertools
import os
import re
import subprocess
import sys

from benchmarks.harness.bench import workload

STEPS = 150_000


def python(*arguments, **variables):
    """Its output. It chooses its own number of threads."""
    own = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=own | variables, check=True, stdout=subprocess.PIPE, text=True).stdout


@workload("whole-process", "paceline --help")
def help_text(bench):
    bench.ours(lambda: python("-m", "paceline", "--help"))
    bench.floor("python", lambda: python("-c", ""))


@workload("whole-process", "the shortest PPO run, with its checkpoints and evaluation")
def shortest_run(bench):
    command = ["-m", "paceline", "train", "ppo", "CartPole-v1", "--steps", 2048, "--device", "cpu", "--quiet"]
    bench.ours(lambda: python(*command, "--out", bench.folder()))
    bench.floor("importing torch", lambda: python("-c", "import torch"))


@workload("whole-process", f"{STEPS:,} steps of PPO on CartPole, each side's defaults, 3 seeds", slow=True)
def whole_run(bench):
    """Both sides end by evaluating 10 episodes. With cold caches, every kernel is compiled anew."""
    returns = {}

    def side(name, run):
        seeds = itertools.count()
        return lambda: returns.setdefault(name, []).append(re.search(r"return: (\d+)", run(next(seeds)))[1])

    def ours(seed, steps=STEPS, **variables):
        flags = ["--steps", steps, "--seed", seed, "--device", "cpu", "--out", bench.folder(), "--quiet"]
        return python("-m", "paceline", "train", "ppo", "CartPole-v1", *flags, **variables)

    def cold(seed):
        return ours(seed, **{f"{name}_CACHE_DIR": str(bench.folder()) for name in ("NUMBA", "TORCHINDUCTOR")})

    ours(0, 2048)  # warms the caches
    bench.ours(side("Paceline", ours), lambda _: STEPS)
    bench.reference("with cold caches", side("cold", cold))
    bench.rounds, bench.count_first_call = 3, True
    bench.note = lambda: (
        "returns: " + ", ".join(f"{x} {'/'.join(own)}" for x, own in returns.items() if x != "cold")
    )
    return {"side": side}
