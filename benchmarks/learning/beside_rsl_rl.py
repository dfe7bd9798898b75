"""PPO's locomotion preset beside rsl_rl, step for step, on the tensor robot."""

import json
import statistics

import torch

import paceline
from benchmarks.harness.figures import fill, table
from benchmarks.learning import page
from benchmarks.learning.runs import Task
from benchmarks.tensor_robot import TensorRobot
from benchmarks.workloads.robots import STEPS, locomotion

ENVS, HIDDEN, ITERATIONS = 256, (64, 64), (10, 25, 50, 100)
ROWS = ENVS * STEPS


def _score(policy):
    with torch.random.fork_rng():
        torch.manual_seed(1000)
        return statistics.fmean(paceline.evaluate(TensorRobot(256), policy, 256))


def log_score(run):
    if run.step // ROWS in ITERATIONS:
        run.log("score", _score(run.policy))


def rsl_rl(task, seed, folder):
    from benchmarks.rivals.robots import runner_for

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    runner, lines = runner_for(ENVS, HIDDEN, "cpu"), []

    def score(runner, iteration, *_):
        if iteration + 1 in ITERATIONS:
            lines.append({"step": (iteration + 1) * ROWS, "time": 0, "score": _score(runner.alg.actor)})

    runner.iteration_callbacks.append(score)
    runner.learn(ITERATIONS[-1], init_at_random_ep_len=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "result.json").write_text(json.dumps(lines[-1]))


SETTINGS = locomotion(ENVS, HIDDEN) | {
    "log_every": ROWS,
    "device": "cpu",
    "callbacks": [f"{__name__}:log_score"],
}
ROBOT = {"env": "benchmarks.tensor_robot:TensorRobot", "steps": ITERATIONS[-1] * ROWS, "episodes": 0}
TASKS = [
    Task("ppo", **ROBOT, settings=SETTINGS | {"steps": ROBOT["steps"]}),
    Task("rsl_rl", **ROBOT, trainer=rsl_rl),
]


def write_page():
    if not all(task.is_done for task in TASKS):
        return
    rows = []
    for side, task in zip(("Paceline", "rsl_rl"), TASKS, strict=True):
        by_seed = [[line["score"] for line in lines if "score" in line] for lines in task.lines()]
        cells = [
            f"**{statistics.fmean(x):.2f}** ({min(x):.2f} to {max(x):.2f})"
            for x in zip(*by_seed, strict=True)
        ]
        rows.append([side, *cells])
    fill(page.PAGE, "rsl_rl", table(["return after", *(f"{count} iterations" for count in ITERATIONS)], rows))
