"""Score off-policy settings on the small tasks, from 0 for random play to 1 for the scripted expert."""

import argparse
import functools
import itertools
import statistics
import tempfile

import numpy as np
from gymnasium.spaces import Discrete

import paceline
from benchmarks.harness.figures import table
from benchmarks.learning import small_tasks

STEPS, EPISODES = {"dqn": 30_000}, 100
OTHERS_STEPS = 4000


@functools.cache
def scripted(task, is_expert):
    env, total = task(), 0.0
    env.action_space.seed(0)
    for episode in range(1000):
        _, over = env.reset(seed=episode), False
        while not over:
            mask = {"mask": env.legal.astype(np.int8)} if hasattr(env, "legal") else {}
            _, reward, *ends, _ = env.step(env.expert() if is_expert else env.action_space.sample(**mask))
            total, over = total + reward, any(ends)
    return total / 1000


def returns_by_task(algorithm, variant, tasks, seeds):
    settings = dict(pair.split("=") for pair in variant.split(",") if "=" in pair)
    settings = {"steps": STEPS.get(algorithm, OTHERS_STEPS), "eval_episodes": EPISODES} | settings
    with tempfile.TemporaryDirectory() as out:
        groups = paceline.compare(
            paceline.sweep(algorithm, tasks, seeds=seeds, out=out, **settings).runs
        ).by_env
    return {group.env.rpartition(":")[2]: group.scores for group in groups}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "algorithm", help="dqn gets the tasks with choices, and any other the continuous ones"
    )
    parser.add_argument("variants", nargs="*", default=["defaults"], help="each as name=value,name=value")
    parser.add_argument("--held-out", action="store_true", help="the tasks and seeds that chose nothing")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    tasks = small_tasks.HELD_OUT if given.held_out else small_tasks.TUNING
    tasks = [task for task in tasks if isinstance(task.action_space, Discrete) == (given.algorithm == "dqn")]
    seeds = range(100 * given.held_out, 100 * given.held_out + given.seeds)

    rows = []
    for variant in given.variants:
        returns, scores = returns_by_task(given.algorithm, variant, tasks, seeds), []
        for task in tasks:
            low, high = scripted(task, False), scripted(task, True)
            scores.append([(score - low) / (high - low) for score in returns[task.__name__]])
        cells = [", ".join(f"{score:.2f}" for score in own) for own in scores]
        rows.append([variant, *cells, f"{statistics.fmean(itertools.chain(*scores)):.2f}"])
    print(table([given.algorithm, *(task.__name__ for task in tasks), "mean"], rows))


if __name__ == "__main__":
    main()
