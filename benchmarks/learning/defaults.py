"""Scores the defaults on many tasks: 0 is random play, and 1 a tuned run, an optimum or a scripted expert."""

import dataclasses
import functools
import pkgutil
import statistics
from collections.abc import Callable

import gymnasium
import numpy as np

from benchmarks.learning import envs, page, small_tasks
from benchmarks.learning.runs import Task
from paceline.experiments.comparing.estimates import iqm_with_interval

SEEDS = range(200, 203)  # The defaults were tuned on seeds below 110.
GOOD = 0.9


def at_random(env, obs, info):
    mask = obs.get("action_mask") if isinstance(obs, dict) else info.get("action_mask")
    return env.action_space.sample() if mask is None else env.action_space.sample(mask)


def scripted_expert(env, obs, info):
    return env.unwrapped.expert()


@dataclasses.dataclass
class ScoredTask(Task):
    seeds: range = SEEDS
    expert: Callable | None = None
    """Is a policy whose return scores 1, in place of `mark`."""
    floor: Callable = at_random
    """Is the policy whose return scores 0."""

    @property
    def folder(self):
        return super().folder.parent / "defaults" / super().folder.name

    def scale(self):
        """Returns the returns that score 0 and 1."""
        played = self.env, self.settings.get("step_limit"), 3 * self.episodes
        high = _mean_return(self.expert, *played) if self.expert else self.mark
        return _mean_return(self.floor, *played), high

    def normalized(self):
        low, high = self.scale()
        return [(score - low) / (high - low) for score in self.scores()]

    def without(self, variant, **settings):
        return dataclasses.replace(self, variant=variant, settings=self.settings | settings)


@functools.cache
def _mean_return(policy, name, step_limit, episodes):
    is_ours = name.startswith("benchmarks.")
    env, total = pkgutil.resolve_name(name)() if is_ours else gymnasium.make(name, step_limit), 0.0
    env.reset(seed=0), env.action_space.seed(0)
    for _ in range(episodes):
        (obs, info), is_over = env.reset(), False
        while not is_over:
            obs, reward, *ends, info = env.step(policy(env, obs, info))
            total, is_over = total + reward, any(ends)
    return total / episodes


def small(algorithm, kind, steps):
    env = f"{small_tasks.__name__}:{kind.__name__}"
    return ScoredTask(algorithm, env, steps, None, "a scripted expert", episodes=1000, expert=scripted_expert)


SHORT, LONG, MILLION = 100_000, 500_000, 1_000_000
MOUNTAIN_CAR = ScoredTask("ppo", "MountainCarContinuous-v0", 200_000, 88, "Zoo", episodes=20)
LAKE = ScoredTask("ppo", "FrozenLake8x8-v1", LONG, 0.913, "the optimum", episodes=1000)
SWIMMER = ScoredTask("ppo", "Swimmer-v5", MILLION, 282, "Zoo", episodes=5)
ORDERING = ScoredTask(
    "ppo",
    f"{envs.__name__}:Ordering",
    MILLION,
    published="a base-stock rule; 0 is the best constant",
    expert=lambda env, obs, info: envs.best_base_stock(obs),
    floor=lambda env, obs, info: envs.best_constant_order(obs),
    episodes=300,
)
SAC_MOUNTAIN_CAR = ScoredTask("sac", "MountainCarContinuous-v0", 50_000, 94.7, "Zoo", episodes=20)
DQN_MOUNTAIN_CAR = ScoredTask("dqn", "MountainCar-v0", SHORT, -101, "Zoo")
DQN_LANDER = ScoredTask("dqn", "LunarLander-v3", 150_000, 154, "Zoo at 100k", episodes=50)
DQN_OFFERS, PPO_OFFERS = small("dqn", small_tasks.Offers, 30_000), small("ppo", small_tasks.Offers, SHORT)
GRID = {"settings": {"actor_keys": ["image", "direction"]}}

TUNED_ON = [
    ScoredTask("ppo", "CartPole-v1", SHORT, 500, "Zoo", episodes=30),
    ScoredTask("ppo", "Acrobot-v1", SHORT, -74, "Zoo at 1M"),
    ScoredTask("ppo", "Pendulum-v1", SHORT, -172, "Zoo"),
    ScoredTask("ppo", "MountainCar-v0", LONG, -110, "Zoo at 1M"),
    MOUNTAIN_CAR,
    ScoredTask("ppo", "LunarLander-v3", MILLION, 242, "Zoo"),
    ScoredTask("ppo", "BipedalWalker-v3", 2 * MILLION, 288, "Zoo at 5M", episodes=20),
    ScoredTask("ppo", "Hopper-v5", MILLION, 2410, "Zoo", episodes=10),
    ScoredTask("ppo", "HalfCheetah-v5", MILLION, 5819, "Zoo", episodes=10),
    SWIMMER,
    LAKE,
    ScoredTask("ppo", "Taxi-v4", LONG, 7.93, "the optimum", episodes=300),
    ScoredTask("ppo", "minigrid:MiniGrid-DoorKey-5x5-v0", SHORT, 0.964, "Zoo", episodes=30, **GRID),
    ORDERING,
    SAC_MOUNTAIN_CAR,
    ScoredTask("sac", "HalfCheetah-v5", SHORT, 6156, "published SAC", episodes=10),
    DQN_MOUNTAIN_CAR,
    DQN_LANDER,
    ScoredTask("dqn", "Taxi-v4", 150_000, 7.93, "the optimum", episodes=300),
    DQN_OFFERS,
]
HELD_OUT = [
    ScoredTask("ppo", "LunarLanderContinuous-v3", MILLION, 271, "Zoo"),
    ScoredTask("ppo", "Walker2d-v5", MILLION, 2288, "CleanRL, in training", episodes=10),
    ScoredTask("ppo", "InvertedPendulum-v5", SHORT, 1000, "the optimum", episodes=10),
    ScoredTask("ppo", "CliffWalking-v1", SHORT, -13, "the optimum", settings={"step_limit": 100}),
    ScoredTask("ppo", "FrozenLake-v1", 200_000, 0.744, "the optimum", episodes=2000),
    ScoredTask("ppo", "Blackjack-v1", 200_000, -0.043, "the optimum", episodes=30_000),
    *(small("ppo", kind, SHORT) for kind in small_tasks.HELD_OUT),
    small("dqn", small_tasks.Router, 30_000),
    small("sac", small_tasks.Drift, 4000),
]
_FIXED_HORIZON = {"gamma": 0.99, "center_rewards": True, "damp_advantages": True, "critic_init": "uniform"}
ABLATIONS = [
    *((task, task.without("gamma 0.99", **_FIXED_HORIZON)) for task in (LAKE, SWIMMER)),
    (ORDERING, ORDERING.without("no centring", center_rewards=False)),
    *((task, task.without("orthogonal critic", critic_init="orthogonal")) for task in (LAKE, ORDERING)),
    *((task, task.without("constant lam", lam=0.95)) for task in (ORDERING, PPO_OFFERS)),
    (ORDERING, ORDERING.without("a short run's lr and rollouts", lr=1.5e-3, rollout_steps=128)),
    (LAKE, LAKE.without("no damping", damp_advantages=False)),
    (LAKE, LAKE.without("no entropy bonus", entropy_coef=0)),
    (MOUNTAIN_CAR, MOUNTAIN_CAR.without("white noise", noise_color=0, log_std=0)),
    (SAC_MOUNTAIN_CAR, SAC_MOUNTAIN_CAR.without("warmup_hold 1", warmup_hold=1)),
    (DQN_MOUNTAIN_CAR, DQN_MOUNTAIN_CAR.without("warmup_hold 5", warmup_hold=5)),
    *((task, task.without("no layer norm", layer_norm=False)) for task in (SAC_MOUNTAIN_CAR, DQN_LANDER)),
    (DQN_OFFERS, DQN_OFFERS.without("lr 1e-3", lr=1e-3)),
    *((x, x.without(f"n_step {n}", n_step=n)) for x in (DQN_MOUNTAIN_CAR, DQN_OFFERS) for n in (1, 3)),
]
TASKS = [*TUNED_ON, *HELD_OUT, PPO_OFFERS, *(variant for _, variant in ABLATIONS)]


def write_page():
    head = ["steps", "score", "each seed", "mean return", "0 is", "1 is"]
    for section, tasks in {"defaults": TUNED_ON, "defaults-held-out": HELD_OUT}.items():
        page.write_table(section, head, tasks, _rows)
        page.fill(page.PAGE, f"{section}-summary", _summary(page.read_table(section)))
    defaults = {variant.folder: task for task, variant in ABLATIONS}
    page.write_table(
        "ablations",
        ["score", "each seed", "with the defaults"],
        [variant for _, variant in ABLATIONS],
        lambda task: [[*page.names(task), *_scores(task), _scores(defaults[task.folder])[0]]],
    )


def _scores(task):
    return page.mean_and_each(task.normalized(), "{:.2f}".format) if task.is_done else ["", ""]


def _rows(task):
    low, high = task.scale()
    returns = [page.shown(statistics.fmean(task.scores())), page.shown(low)]
    return [
        [
            *page.names(task),
            f"{task.steps:,}",
            *_scores(task),
            *returns,
            f"{page.shown(high)}, {task.published}",
        ]
    ]


def _summary(rows):
    """Sums up a table's rows, which may be from several calls."""
    if not (scores := [np.array(row[4].split(", "), float) for row in rows]):
        return ""
    mean, (low, high) = iqm_with_interval(scores)
    means = np.array([own.mean() for own in scores])
    return (
        f"{(means >= GOOD).sum()} of these {len(means)} tasks score {GOOD} or more, and the lowest scores "
        f"{means.min():.2f}. The interquartile mean is {mean:.2f} ({low:.2f} to {high:.2f})."
    )
