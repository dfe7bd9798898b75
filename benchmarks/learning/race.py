"""Times how soon the defaults reach a good score, beside Stable-Baselines3 with the Zoo's tuned settings."""

import concurrent.futures
import dataclasses
import json
import multiprocessing
import statistics
import tempfile
import time

import gymnasium
import numpy as np

import paceline
from benchmarks.harness.figures import fill, table
from benchmarks.learning import defaults, page
from benchmarks.learning.runs import KEPT

EPISODES = 20
EVALUATION_SEED = 10_000


def _linear(start):
    return lambda remaining: remaining * start


# These are the entries of RL Baselines3 Zoo 2.9.2.
_NORMALIZED = {"normalize": True, "n_envs": 16, "n_timesteps": 10**6, "n_epochs": 4}
ZOO = {
    ("ppo", "CartPole-v1"): {"n_envs": 8, "n_timesteps": 100_000, "n_steps": 32, "batch_size": 256}
    | {"gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
    | {"learning_rate": _linear(1e-3), "clip_range": _linear(0.2)},
    ("ppo", "Acrobot-v1"): _NORMALIZED | {"n_steps": 256, "gae_lambda": 0.94},
    ("ppo", "Pendulum-v1"): {"n_envs": 4, "n_timesteps": 100_000, "n_steps": 1024, "gamma": 0.9}
    | {"learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ("ppo", "MountainCar-v0"): _NORMALIZED | {"n_steps": 16, "gae_lambda": 0.98},
    ("ppo", "MountainCarContinuous-v0"): {"normalize": True, "n_timesteps": 20_000, "n_steps": 8}
    | {"batch_size": 256, "gamma": 0.9999, "learning_rate": 7.77e-5, "ent_coef": 0.00429, "clip_range": 0.1}
    | {"gae_lambda": 0.9, "max_grad_norm": 5, "vf_coef": 0.19, "use_sde": True}
    | {"policy_kwargs": {"log_std_init": -3.29, "ortho_init": False}},
    ("sac", "MountainCarContinuous-v0"): {"n_timesteps": 50_000, "buffer_size": 50_000, "batch_size": 512}
    | {"ent_coef": 0.1, "train_freq": 32, "gradient_steps": 32, "gamma": 0.9999, "tau": 0.01}
    | {"learning_starts": 0, "use_sde": True}
    | {"policy_kwargs": {"log_std_init": -3.67, "net_arch": [64, 64], "use_expln": True}},
}


class Referee:
    """Evaluates a run whenever its time has grown by a tenth, and stops the clock meanwhile."""

    def __init__(self, env, goal):
        self._envs, self._goal = [gymnasium.make(env) for _ in range(EPISODES)], goal
        self._started, self._due = time.perf_counter(), 0.2
        self.seconds, self.steps, self.reached = 0.0, 0, False

    def judge(self, predict, steps, is_last=False):
        """Returns whether the run has reached the goal."""
        if self.reached:
            return True
        self.seconds, self.steps = time.perf_counter() - self._started, steps
        if is_last or self.seconds >= self._due:
            self.reached, self._due = self._reaches_goal(predict), 1.1 * self.seconds
            self._started = time.perf_counter() - self.seconds
        return self.reached

    def _reaches_goal(self, predict):
        first = self._returns(predict, range(5))  # Most evaluations are hopeless.
        if max(first) < self._goal:
            return False
        return statistics.fmean(first + self._returns(predict, range(5, EPISODES))) >= self._goal

    def _returns(self, predict, episodes):
        going = {i: self._envs[i].reset(seed=EVALUATION_SEED + i)[0] for i in episodes}
        returns = dict.fromkeys(episodes, 0.0)
        while going:
            for i, action in zip(list(going), predict(np.stack(list(going.values()))), strict=True):
                going[i], reward, *ends, _ = self._envs[i].step(action)
                returns[i] += float(reward)
                if any(ends):
                    del going[i]
        return list(returns.values())


def ours(task, seed, goal):
    def judge(run):
        if referee.judge(run.policy.predict, run.step, run.step >= task.steps):
            run.stop()

    settings = {"seed": seed, "eval_episodes": 0, "threads": 1, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        # A short run imports what the timed one needs, as the other side's imports are not timed either.
        paceline.train(task.algorithm, task.env, steps=2048, out=f"{folder}/first", **settings)
        referee = Referee(task.env, goal)
        paceline.train(
            task.algorithm, task.env, steps=task.steps, out=f"{folder}/run", callback=judge, **settings
        )
    return referee


def theirs(task, seed, goal):
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # This imports torch's compiler.
    settings, referee = dict(ZOO[task.algorithm, task.env]), Referee(task.env, goal)
    steps, normalize = settings.pop("n_timesteps"), settings.pop("normalize", False)
    env = make_vec_env(task.env, settings.pop("n_envs", 1), seed)
    if normalize:
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
    kind = getattr(stable_baselines3, task.algorithm.upper())
    model = kind("MlpPolicy", env, seed=seed, device="cpu", **settings)

    def predict(obs):
        return model.predict(env.normalize_obs(obs) if normalize else obs, deterministic=True)[0]

    model.learn(steps, callback=lambda *_: not referee.judge(predict, model.num_timesteps))
    referee.judge(predict, model.num_timesteps, is_last=True)
    return referee


def _both_sides(task, seed, goal):
    sides = [side(task, seed, goal) for side in (ours, theirs)]
    return [{"seconds": x.seconds, "steps": x.steps, "reached": x.reached} for x in sides]


@dataclasses.dataclass
class Race:
    task: defaults.ScoredTask
    variant = "race"

    @property
    def algorithm(self):
        return self.task.algorithm

    @property
    def folder(self):
        return KEPT / "race" / f"race-{self.task.folder.name}"

    @property
    def is_done(self):
        return (self.folder / "times.json").exists()

    def train(self, jobs=None):
        low, high = self.task.scale()
        goal = low + defaults.GOOD * (high - low)
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(jobs or 1, context) as pool:
            races = [pool.submit(_both_sides, self.task, seed, goal) for seed in self.task.seeds]
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "times.json").write_text(json.dumps([race.result() for race in races]))

    def sides(self):
        """Returns our runs, and then theirs."""
        return list(zip(*json.loads((self.folder / "times.json").read_text()), strict=True))


TASKS = [Race(task) for task in defaults.TUNED_ON if (task.algorithm, task.env) in ZOO]


def write_page():
    if not all(race.is_done for race in TASKS):
        return
    rows, ratios = [], []
    for race in TASKS:
        cells, (own, other) = [], [statistics.median(x["seconds"] for x in side) for side in race.sides()]
        for side in race.sides():
            cells.append(", ".join(("" if x["reached"] else "over ") + f"{x['seconds']:.1f}" for x in side))
        ratios.append(other / own)
        rows.append([*page.names(race.task), *cells, f"**{ratios[-1]:.1f}x**"])
    rows.append(["geometric mean", "", "", "", f"**{statistics.geometric_mean(ratios):.1f}x**"])
    fill(page.PAGE, "race", table(["algorithm", "env", "our seconds", "SB3's seconds", "sooner"], rows))
