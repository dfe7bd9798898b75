"""One run of a task. What the page needs of it is kept in a small file, beside its run folder."""

import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import paceline

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "runs/learning"
sys.path.append(str(ROOT / "tests"))


def is_done(task):
    return all(kept(task, seed).exists() for seed in task.seeds)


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
    costly = task.env.endswith("v5") or task.algorithm.startswith("dreamer")
    settings = {"eval_episodes": 10 if costly else 100, "threads": 1, **task.settings}
    if task.is_offline:
        settings |= {"dataset": mixed_dataset()[0], "eval_episodes": 50}
    out = kept(task, seed).with_suffix("")
    shutil.rmtree(out, ignore_errors=True)  # of a run that was interrupted
    result = paceline.train(
        task.algorithm, task.env, steps=task.steps, seed=seed, out=out, quiet=True, **settings
    )
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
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
    start = time.monotonic()
    returns, curve = (train_peer if task.algorithm == "stable-baselines3" else train_ours)(task, seed)
    minutes = (time.monotonic() - start) / 60
    result = {"returns": returns, "curve": curve, "minutes": minutes}
    if (metrics := kept(task, seed).with_suffix("") / "metrics.jsonl").exists():
        result["updates"] = json.loads(metrics.read_text().splitlines()[-1])["updates"]
    kept(task, seed).write_text(json.dumps(result))
    print(f"{task.name}, seed {seed}: {statistics.fmean(returns):.5g}", flush=True)
