"""What a user waits for, timed as whole processes."""

import itertools
import os
import re
import statistics
import subprocess
import sys
import time

from benchmarks.harness.bench import Seconds, workload
from benchmarks.run_counts import counts_of, lines_of

STEPS = 150_000


def started_python(arguments, variables, **options):
    """It chooses its own number of threads."""
    own = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=own | variables, text=True, **options)


def python(*arguments, **variables):
    """Its output."""
    process = started_python(arguments, variables, stdout=subprocess.PIPE)
    output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return output


def _training(algorithm, env, folder, *flags):
    return ["-m", "paceline", "train", algorithm, env, "--device", "cpu", "--quiet", "--out", folder, *flags]


@workload("whole-process", "paceline --help")
def help_text(bench):
    bench.ours(lambda: python("-m", "paceline", "--help"))
    bench.floor("python", lambda: python("-c", ""))


@workload("whole-process", "the shortest PPO run, with its checkpoints and evaluation")
def shortest_run(bench):
    bench.ours(lambda: python(*_training("ppo", "CartPole-v1", bench.folder(), "--steps", 2048)))
    bench.floor("importing torch", lambda: python("-c", "import torch"))


@workload("whole-process", "from the command to the first update, warm caches", slow=True)
def first_update(bench):
    """Of a default PPO run on CartPole, which is ended once its log shows a round of updates."""

    def wait(**variables):
        folder, started = bench.folder(), time.perf_counter()
        with started_python(_training("ppo", "CartPole-v1", folder), variables) as process:
            try:
                while not any(line["updates"] for line in lines_of(folder)):
                    if process.poll() is not None:
                        raise subprocess.CalledProcessError(process.returncode, process.args)
                    time.sleep(0.005)
                return Seconds(time.perf_counter() - started)
            finally:
                process.kill()

    wait()  # warms the caches
    bench.ours(wait)
    # Our side does not wait for Python to shut down, so the floor must not either.
    bench.floor("importing torch", lambda: python("-c", "import os, torch; os._exit(0)"), within=1.5)
    bench.reference("with a cold numba cache", lambda: wait(NUMBA_CACHE_DIR=str(bench.folder())))
    bench.rounds, bench.count_first_call = 3, True


@workload("whole-process", "3,000 steps of SAC on Pendulum, and their peak memory", slow=True)
def peak_memory(bench):
    peaks = {}

    def run(name, *flags):
        process = started_python(_training("sac", "Pendulum-v1", bench.folder(), "--steps", 3000, *flags), {})
        # Linux counts a parent's peak for its child too, but this process is small: it has no torch.
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        peaks.setdefault(name, []).append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))

    def note():
        medians = [f"{name} {statistics.median(own) / 1e6:,.0f} MB" for name, own in peaks.items()]
        return f"peak resident memory: {', '.join(medians)}"

    bench.ours(lambda: run("by default"))
    bench.reference("with Inductor", lambda: run("with Inductor", "--compile-backend", "inductor"))
    bench.rounds, bench.count_first_call, bench.note = 3, True, note


@workload(
    "whole-process",
    f"a comparison of defaults, not the same work: {STEPS:,} steps of PPO on CartPole, 3 seeds",
    slow=True,
)
def whole_run(bench):
    """Both sides end by evaluating 10 episodes. With cold caches, every kernel is compiled anew."""
    reports = {}

    def side(name, run):
        """A function to time, and its outcome. Only the steps must agree, and the note gives the rest."""
        seeds, own = itertools.count(), reports.setdefault(name, [])
        return lambda: own.append(run(next(seeds))), lambda _: {"steps": float(own[-1]["steps"])}

    def ours(seed, steps=STEPS, **variables):
        folder = bench.folder()
        output = python(
            *_training("ppo", "CartPole-v1", folder, "--steps", steps, "--seed", seed), **variables
        )
        return counts_of(folder) | {"return": float(re.search(r"return: (\d+)", output)[1])}

    def cold(seed):
        return ours(seed, **{f"{name}_CACHE_DIR": str(bench.folder()) for name in ("NUMBA", "TORCHINDUCTOR")})

    def described(name, own):
        updates, rows = own[0]["updates"], own[0]["rows"]
        returns = "/".join(f"{report['return']:.0f}" for report in own)
        return f"{name}: {updates:,} updates of {rows / updates:.0f} rows, returns {returns}"

    ours(0, 2048)  # warms the caches
    bench.ours(*side("Paceline", ours))
    bench.reference("with cold caches", side("cold", cold)[0])
    bench.rounds, bench.count_first_call = 3, True
    bench.note = lambda: "; ".join(
        described(*item) for item in reports.items() if item[0] != "cold" and item[1]
    )
    return {"side": side}
