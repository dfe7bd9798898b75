"""Train PPO with its defaults and only `steps` set, and print the table of docs/results.md."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import paceline

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from toys import Reach

LARGE = {"scale": 1e3, "offset": 5e4, "low": 200.0, "high": 900.0, "pay": 1e3}
SMALL = {"scale": 1e-5, "low": -1e-3, "high": 2e-3, "pay": 1e-4}

# name: env, its arguments, steps, seeds, pass mark
TASKS = {
    "CartPole-v1": ("CartPole-v1", {}, 100_000, 10, 475),
    "Acrobot-v1": ("Acrobot-v1", {}, 100_000, 5, -100),
    "Pendulum-v1": ("Pendulum-v1", {}, 100_000, 5, -200),
    "Reach-large": (Reach, LARGE, 40_000, 3, -3),
    "Reach-small": (Reach, SMALL, 40_000, 3, -3),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    print("| env | steps | pass mark | passed | mean | each seed |\n|---|---|---|---|---|---|")
    for name in parser.parse_args().tasks:
        env, arguments, steps, seeds, mark = TASKS[name]
        scores = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as out:
                options = {"env_kwargs": arguments, "eval_episodes": 100, "quiet": True}
                result = paceline.train("ppo", env, steps=steps, seed=seed, out=out, **options)
            scores.append(result.mean_return / arguments.get("pay", 1))
        passed, each = sum(score >= mark for score in scores), ", ".join(f"{score:.1f}" for score in scores)
        mean = statistics.fmean(scores)
        print(f"| {name} | {steps:,} | {mark} | {passed} of {seeds} | {mean:.1f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
