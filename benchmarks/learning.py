"""Train what docs/results.md reports, and rewrite that page's table and curves.

Each finished run leaves a small file under runs/learning, so an interrupted call carries on where it was.
"""

import argparse
import dataclasses
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import paceline

ROOT = Path(__file__).parents[1]
KEPT, PAGE = ROOT / "runs/learning", ROOT / "docs/results.md"
sys.path.append(str(ROOT / "tests"))

LARGE = {"scale": 1e3, "offset": 5e4, "low": 200.0, "high": 900.0, "pay": 1e3}
SMALL = {"scale": 1e-5, "low": -1e-3, "high": 2e-3, "pay": 1e-4}
RAY = {"collector": "ray", "ray_address": "local"}


@dataclasses.dataclass
class Task:
    algorithm: str
    env: str
    steps: int
    mark: float | None
    published: str = ""
    seeds: range = range(3)
    settings: dict = dataclasses.field(default_factory=dict)
    variant: str = ""
    panel: str = ""

    @property
    def name(self):
        return "-".join(filter(None, [self.algorithm, self.env.rpartition(":")[2], self.variant]))


TASKS = [
    Task("ppo", "CartPole-v1", 100_000, 475, "500 at 100k (Zoo)", seeds=range(10)),
    Task("a2c", "CartPole-v1", 200_000, 475, "500 at 500k (Zoo)"),
    Task("reinforce", "CartPole-v1", 300_000, 475, seeds=range(10, 13)),
    Task("dqn", "CartPole-v1", 100_000, 475, "500 at 50k (Zoo)", seeds=range(10, 13)),
    Task("ppo", "Acrobot-v1", 100_000, -100, "-74 at 1M (Zoo)"),
    Task("dqn", "Acrobot-v1", 100_000, -100, "-77 at 100k (Zoo)", seeds=range(10, 13)),
    Task("ppo", "Pendulum-v1", 100_000, -200, "-172 at 100k (Zoo)", panel="Pendulum-v1, on-policy"),
    Task("sac", "Pendulum-v1", 20_000, -200, "-157 at 20k (Zoo)"),
    Task("td3", "Pendulum-v1", 20_000, -200, "-152 at 20k (Zoo)"),
    Task("ddpg", "Pendulum-v1", 20_000, -200, "-152 at 20k (Zoo)"),
    Task("redq", "Pendulum-v1", 6000, -200),
    Task("cql", "Pendulum-v1", 20_000, None, panel="Pendulum-v1, offline"),
    Task("iql", "Pendulum-v1", 30_000, None, panel="Pendulum-v1, offline"),
    Task("ppo", "CartPole-v1", 100_000, 475, settings=RAY, variant="ray", panel="Through Ray: CartPole-v1"),
    Task(
        "sac",
        "Pendulum-v1",
        20_000,
        -200,
        settings=RAY | {"rollout_steps": 32},
        variant="ray",
        panel="Through Ray: Pendulum-v1",
    ),
    Task("ppo", "toys:Reach", 40_000, -3, settings={"env_kwargs": LARGE}, variant="large"),
    Task("ppo", "toys:Reach", 40_000, -3, settings={"env_kwargs": SMALL}, variant="small"),
    Task("ppo", "toys:Cue", 40_000, None),
    Task("ppo", "toys:Cue", 40_000, 0.95, settings={"recurrent": "gru"}, variant="gru"),
    Task("ppo", "HalfCheetah-v5", 1_000_000, 1443, "1,443 (CleanRL)"),
    Task("ppo", "Hopper-v5", 1_000_000, 2383, "2,383 (CleanRL)"),
    Task("sac", "HalfCheetah-v5", 100_000, None, seeds=range(1), panel="HalfCheetah-v5, SAC"),
    Task(
        "stable-baselines3",
        "HalfCheetah-v5",
        100_000,
        None,
        seeds=range(1),
        variant="sac",
        panel="HalfCheetah-v5, SAC",
    ),
]


def mixed_dataset():
    """20,000 steps of Pendulum: 30% from a SAC agent that is exploring, and 70% random."""
    folder, note = KEPT / "mixed", KEPT / "mixed.json"
    if not note.exists():
        with tempfile.TemporaryDirectory() as out:
            paceline.train("sac", "Pendulum-v1", steps=8000, seed=50, out=out, quiet=True)
            returns = paceline.record(out, 20_000, folder, sample=True, random=0.7).returns
        note.write_text(json.dumps(statistics.fmean(returns)))
    return folder, json.loads(note.read_text())


def train_ours(task, seed):
    settings = {"eval_episodes": 10 if task.env.endswith("v5") else 100, "threads": 1, **task.settings}
    settings |= (
        {"dataset": mixed_dataset()[0], "eval_episodes": 50} if task.algorithm in ("cql", "iql") else {}
    )
    with tempfile.TemporaryDirectory() as out:
        result = paceline.train(
            task.algorithm, task.env, steps=task.steps, seed=seed, out=out, quiet=True, **settings
        )
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    curve = [(line["step"], line.get("episode_return", line.get("eval_return"))) for line in lines]
    unit = task.settings.get("env_kwargs", {}).get("pay", 1)
    return [value / unit for value in result.returns], [
        (s, value / unit) for s, value in curve if value is not None
    ]


def train_peer(task, seed):
    """Stable-Baselines3's SAC, with the Zoo's settings."""
    import gymnasium
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    torch.set_num_threads(1)
    env = Monitor(gymnasium.make(task.env))
    model = SAC("MlpPolicy", env, learning_starts=10_000, seed=seed, device="cpu").learn(task.steps)
    returns, _ = evaluate_policy(model, Monitor(gymnasium.make(task.env)), 10, return_episode_rewards=True)
    curve = zip(np.cumsum(env.get_episode_lengths()).tolist(), env.get_episode_rewards(), strict=True)
    return list(map(float, returns)), list(curve)


def kept(task, seed):
    return KEPT / f"{task.name}-{seed}.json"


def run(job):
    task, seed = job
    returns, curve = (train_peer if task.algorithm == "stable-baselines3" else train_ours)(task, seed)
    kept(task, seed).write_text(json.dumps({"returns": returns, "curve": curve}))
    print(f"{task.name}, seed {seed}: {statistics.fmean(returns):.5g}", flush=True)


def shown(value):
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2f}"


def table_row(task, results):
    scores = [statistics.fmean(result["returns"]) for result in results]
    late = [value for result in results for step, value in result["curve"] if step > 0.9 * task.steps]
    offline = task.algorithm in ("cql", "iql")
    cells = [
        task.algorithm + f" ({task.variant})" * bool(task.variant),
        task.env.rpartition(":")[2],
        f"{task.steps:,}",
        f"**{shown(statistics.fmean(scores))}**",
        ", ".join(map(shown, scores)),
        "" if offline else shown(statistics.fmean(late)),
        ""
        if task.mark is None
        else f"{task.mark:,}: {sum(score >= task.mark for score in scores)} of {len(scores)}",
        f"the data: {shown(mixed_dataset()[1])}" if offline else task.published,
    ]
    return f"| {' | '.join(cells)} |"


def draw(results):
    import matplotlib.figure
    import matplotlib.ticker

    panels = list(dict.fromkeys(task.panel or task.env for task in TASKS))
    figure = matplotlib.figure.Figure((14, 2.7 * -(-len(panels) // 4)), layout="constrained")
    axes = {panel: figure.add_subplot(-(-len(panels) // 4), 4, 1 + i) for i, panel in enumerate(panels)}
    for task in TASKS:
        plot = axes[panel := task.panel or task.env]
        grid = np.linspace(0, task.steps, 26)[1:]
        curves = np.array([_binned(np.array(result["curve"]), grid) for result in results[task.name]])
        [line] = plot.plot(grid, curves.mean(0), label=f"{task.algorithm} {task.variant}")
        plot.fill_between(grid, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
        if task.mark is not None:
            plot.axhline(task.mark, color="grey", linestyle=":")
        plot.set_title(panel.removeprefix("toys:"), fontsize=10), plot.legend(fontsize=8, frameon=False)
        plot.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    figure.savefig(PAGE.with_suffix(".png"), dpi=80)


def _binned(curve, grid):
    """The mean return in each stretch of steps; where there is none, that of its neighbours."""
    stretch = np.searchsorted(grid, curve[:, 0]).clip(max=len(grid) - 1)
    filled = np.unique(stretch)
    return np.interp(grid, grid[filled], [curve[stretch == index, 1].mean() for index in filled])


def write_page():
    results = {task.name: [json.loads(kept(task, seed).read_text()) for seed in task.seeds] for task in TASKS}
    head = (
        "| algorithm | env | steps | evaluation | each seed | late training | mark: seeds past | to compare |"
    )
    table = "\n".join([head, "|---" * 8 + "|", *(table_row(task, results[task.name]) for task in TASKS)])
    PAGE.write_text(
        re.sub(r"(?m)^\| algorithm \| env \| steps .*\n(\|.*\n)*", table + "\n", PAGE.read_text(), count=1)
    )
    draw(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of task names, such as sac or Hopper; by default all")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    KEPT.mkdir(parents=True, exist_ok=True)
    missing = [(task, seed) for task in TASKS for seed in task.seeds if not kept(task, seed).exists()]
    jobs = [job for job in missing if any(name in job[0].name for name in arguments.names or [""])]
    if any(task.algorithm in ("cql", "iql") for task, _ in jobs):
        mixed_dataset()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run, jobs))
    if len(jobs) == len(missing):
        write_page()
    else:
        print(f"{len(missing) - len(jobs)} more runs are needed before the page can be written.")


if __name__ == "__main__":
    main()
