"""Goals, memory, demonstrations and the newer off-policy algorithms, each beside the run without it."""

from benchmarks.learning import envs, page
from benchmarks.learning.runs import KEPT, Task


def demonstrations(task, _):
    KEPT.mkdir(parents=True, exist_ok=True)
    envs.write_swings(task.env, path := KEPT / f"{task.env}.npz")
    return {"dataset": str(path)}


OURS, MAZE = "benchmarks.learning.envs:", "gymnasium_robotics:PointMaze_{}-v3"
HER = {"settings": {"hindsight": True}, "variant": "hindsight", "metric": "success_rate"}
GRU = {"settings": {"recurrent": "gru"}, "variant": "gru"}
SHOWN = {"prepare": demonstrations, "variant": "demonstrations"}
TIMED = {"mark": -150, "settings": {"eval_every": 2000}, "episodes": 10}
ONCE = {"seeds": range(1)}
TUNED = [
    Task("sac", "HalfCheetah-v5", 100_000, episodes=10),
    Task("flash-sac", "HalfCheetah-v5", 100_000, episodes=10),
    Task("dqn", OURS + "MinAtar", 500_000),
    Task("rainbow", OURS + "MinAtar", 500_000, seeds=range(10, 13)),
    Task("dqn", OURS + "BitFlipping", 50_000, metric="success_rate"),
    Task("dqn", OURS + "BitFlipping", 50_000, **HER),
    Task("sac", MAZE.format("UMaze"), 50_000, seeds=range(10, 13), **HER),
    Task("dqn", OURS + "CartPoleNoVel", 100_000),
    Task("dqn", OURS + "CartPoleNoVel", 100_000, **GRU),
    Task("sac", OURS + "PendulumNoVel", 20_000),
    Task("sac", OURS + "PendulumNoVel", 20_000, **GRU),
    Task("dqn", "MountainCar-v0", 100_000, **TIMED),
    Task("dqn", "MountainCar-v0", 100_000, seeds=range(10, 13), **TIMED, **SHOWN),
]
HELD_OUT = [
    Task("rainbow", "Acrobot-v1", 100_000, **ONCE),
    Task("dqn", OURS + "AcrobotNoVel", 100_000, **GRU, **ONCE),
    Task("flash-sac", "Hopper-v5", 50_000, episodes=10, **ONCE),
    Task("sac", MAZE.format("Medium"), 50_000, episodes=50, **HER, **ONCE),
    Task("sac", "MountainCarContinuous-v0", 20_000, episodes=10, **SHOWN, **ONCE),
]
TASKS = TUNED + HELD_OUT


def write_page():
    for section, tasks in (("off-policy", TUNED), ("held-out", HELD_OUT)):
        page.write_table(section, ["steps", "evaluation", "each seed"], tasks, _rows)


def _rows(task):
    form = "{:.0%} success".format if task.metric == "success_rate" else page.shown
    mean, each = page.mean_and_each(task.scores(), form)
    if task.mark is not None:
        steps = map(page.steps_or_never, task.steps_to_mark("eval_return"))
        each += f". Steps to {task.mark}: {'; '.join(steps)}"
    return [[*page.names(task), f"{task.steps:,}", mean, each.replace(" success", "")]]
