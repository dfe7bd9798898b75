"""Both Dreamers, beside their authors' curves."""

import statistics

import imageio.v3
import numpy as np

import paceline
from benchmarks.learning import model_free, page
from benchmarks.learning.runs import Task
from paceline.store.run_folder import RunConfig

BALANCE, CHEETAH = "dmc/cartpole-balance", "dmc/cheetah-run"
PIXELS = {"seeds": range(30, 31), "variant": "pixels", "settings": {"pixels": True}, "episodes": 10}
FILMED = Task("dreamer-v3", CHEETAH, 16_000, **PIXELS)
_LATENTS = {"stored latents": True, "no stored latents": False}
TASKS = [
    *(
        Task(
            "dreamer-v3",
            BALANCE,
            20_000,
            800,
            "",
            range(200, 203),
            {"stored_latents": stored},
            variant,
            episodes=10,
        )
        for variant, stored in _LATENTS.items()
    ),
    Task("dreamer-v3", BALANCE, 20_000, 800, seeds=range(30, 34), episodes=10),
    Task("dreamer-v3", "CartPole-v1", 20_000, 475, seeds=range(40, 45), episodes=10),
    Task("dreamer", BALANCE, 20_000, 600, seeds=range(30, 32), episodes=10),
    FILMED,
    Task("dreamer", CHEETAH, 16_000, **PIXELS),
]
# The mean return at each number of the simulator's steps, from the score files of
# github.com/danijar/dreamerv3 and github.com/danijar/dreamer.
PUBLISHED = {
    ("dreamer-v3", BALANCE): {10_000: 316, 20_000: 227, 30_000: 371, 50_000: 490, 100_000: 840},
    ("dreamer", BALANCE): {5000: 136, 105_000: 472},
    ("dreamer-v3", CHEETAH): {8000: 16, 16_000: 97, 24_000: 160, 32_000: 210, 48_000: 236, 96_000: 308},
    ("dreamer", CHEETAH): {5000: 2, 105_000: 128},
}
# That run's steps before its first update, and from one update to the next.
PUBLISHED_PACE = {("dreamer-v3", CHEETAH): (2048, 4)}


def write_page():
    more = ["random", "published", "published at equal updates", "minutes"]
    page.write_table("dreamer", [*model_free.HEAD, *more], TASKS, _rows)
    if FILMED.is_done:
        imageio.v3.imwrite(page.PAGE.with_name("results-dreams.png"), _dream(FILMED))


def _rows(task):
    repeat, curve = _repeat_of(task), PUBLISHED.get((task.algorithm, task.env))

    def published_after(steps):
        return page.shown(np.interp(steps, list(curve), list(curve.values()))) if curve else ""

    at_equal_updates = ""
    if pace := PUBLISHED_PACE.get((task.algorithm, task.env)):
        updates = task.lines()[0][-1]["updates"]
        at_equal_updates = f"{published_after(pace[0] + pace[1] * updates)} after {updates:,}"
    env = paceline.make_env(task.env, 10, seed=0, transforms=[paceline.transforms.ActionRepeat(repeat)])
    random = page.shown(statistics.fmean(paceline.evaluate(env, None, 30)))
    minutes = ", ".join(f"{seconds / 60:.0f}" for seconds in task.scores("seconds"))
    published = published_after(repeat * task.steps)
    return [[*model_free.cells(task, repeat), random, published, at_equal_updates, minutes]]


def _repeat_of(task):
    return int(RunConfig.of_run(task.runs[0]).values["action_repeat"])


def _dream(task):
    """Of the six sequences in the run's video, the one that moves most, with time from left to right."""
    frames = imageio.v3.imread(task.runs[0] / "dreams.gif")
    sequences = np.split(frames[..., :3], 6, 2)
    return np.concatenate(max(sequences, key=lambda x: x[:, : x.shape[1] // 3].std(0).sum()), 1)
