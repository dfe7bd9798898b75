"""PPO's locomotion preset beside rsl_rl, step for step, on the tensor robot."""

import json
import statistics
import tempfile

import torch

import paceline
from benchmarks.harness.figures import fill, table
from benchmarks.learning import page, runs
from benchmarks.tensor_robot import TensorRobot
from benchmarks.workloads.robots import STEPS, locomotion

ENVS, HIDDEN, ITERATIONS, SEEDS = 256, (64, 64), (10, 25, 50, 100), range(3)
SIDES = ("Paceline", "rsl_rl")


def kept(side, seed):
    return runs.KEPT / f"beside-rsl_rl-{side}-{seed}.json"


def missing():
    return [(side, seed) for side in SIDES for seed in SEEDS if not kept(side, seed).exists()]


def run(job):
    torch.set_num_threads(1)
    scores = (_ours if job[0] == "Paceline" else _theirs)(job[1])
    kept(*job).write_text(json.dumps(scores))
    print(f"{job[0]}, seed {job[1]}: {scores}", flush=True)


def write_page():
    rows = []
    for side in SIDES:
        by_iteration = zip(*(json.loads(kept(side, seed).read_text()) for seed in SEEDS), strict=True)
        cells = [f"**{statistics.fmean(x):.2f}** ({min(x):.2f} to {max(x):.2f})" for x in by_iteration]
        rows.append([side, *cells])
    fill(page.PAGE, "rsl_rl", table(["return after", *(f"{count} iterations" for count in ITERATIONS)], rows))


def _score(policy):
    with torch.random.fork_rng():
        torch.manual_seed(1000)
        return statistics.fmean(paceline.evaluate(TensorRobot(256), policy, 256))


def _ours(seed):
    scores, rows = [], ENVS * STEPS

    def score(run):
        if run.step // rows in ITERATIONS:
            scores.append(_score(run.policy))

    settings = locomotion(ENVS, HIDDEN) | {
        "steps": ITERATIONS[-1] * rows,
        "log_every": rows,
        "eval_episodes": 0,
    }
    with tempfile.TemporaryDirectory() as out:
        paceline.train(
            "ppo", TensorRobot, out=out, seed=seed, callback=score, quiet=True, device="cpu", **settings
        )
    return scores


def _theirs(seed):
    from benchmarks.rivals.robots import runner_for

    torch.manual_seed(seed)
    runner, scores = runner_for(ENVS, HIDDEN, "cpu"), []

    def score(runner, iteration, *_):
        if iteration + 1 in ITERATIONS:
            scores.append(_score(runner.alg.actor))

    runner.iteration_callbacks.append(score)
    runner.learn(ITERATIONS[-1], init_at_random_ep_len=True)
    return scores
