"""Whole runs of `paceline.train`: building, collecting, sampling, updating, logging and saving.

Nothing is said about compiling the networks, so they take what a user gets.
"""

import dataclasses
import math
import time

import paceline
from benchmarks import encoders, free_envs, loops
from benchmarks.harness.bench import workload
from benchmarks.harness.figures import duration
from benchmarks.outcomes import parameter_count
from benchmarks.run_counts import counts_of


@dataclasses.dataclass(frozen=True)
class Job:
    algorithm: str
    env: str | type
    settings: dict
    """By our names. The peers read theirs from these too."""
    targets: dict = dataclasses.field(default_factory=dict)
    stretch: int = 0
    """The steps that a peer is timed on. With 0, it runs whole."""
    peers: tuple = ("TorchRL", "SB3", "SBX")

    @property
    def rollout(self):
        """Steps between rounds of updates, over all envs."""
        return self.settings["num_envs"] * self.settings["rollout_steps"]

    @property
    def idle_steps(self):
        """Our first steps, which no update follows: they fill replay, or measure the observations' scale."""
        return self.settings.get("warmup_steps", self.rollout * self.settings["normalize_obs"])

    @property
    def learning_steps(self):
        return self.settings["steps"] - self.idle_steps


COMMON = {"hidden": (64, 64), "activation": "relu", "lr": 1e-3, "gamma": 0.99, "num_envs": 1}
COMMON |= {"lr_schedule": "constant", "normalize_obs": False, "normalize_reward": False, "layer_norm": False}

COMPILED = {"compile_env": True}

PPO = COMMON | {"batch_size": 256, "clip": 0.2, "entropy_coef": 0.0, "value_coef": 0.5, "max_grad_norm": 0.5}
ZOO_PPO = PPO | {
    "steps": 391 * 256,
    "num_envs": 8,
    "rollout_steps": 32,
    "epochs": 20,
    "gamma": 0.98,
    "lam": 0.8,
    "activation": "tanh",
    # A stretch has no end to anneal towards, so the peers are spared these.
    "lr_schedule": "linear",
    "anneal_clip": True,
}
RLTOOLS_PPO = PPO | {
    "steps": (1 + 74) * 4096,  # one rollout for the normaliser, and then RLtools' 2,368 updates
    "num_envs": 4,
    "rollout_steps": 1024,
    "epochs": 2,
    "gamma": 0.9,
    "lam": 0.95,
    "log_std": math.log(2),
    "normalize_obs": True,
}
# These are PPO's defaults, with both normalisers, but for the epochs and the schedule.
OWN_ENCODER = PPO | {
    "steps": 98 * 1024,
    "num_envs": 8,
    "rollout_steps": 128,
    "epochs": 4,
    "lam": 0.95,
    "lr": 1.5e-3,
    "activation": "tanh",
    "normalize_obs": True,
    "normalize_reward": True,
}

SAC = COMMON | {"steps": 10_000, "rollout_steps": 1, "updates_per_step": 1, "tau": 0.005, "alpha": 1.0}
SAC |= {"warmup_hold": 1}
RLTOOLS_SAC = SAC | {"batch_size": 100, "warmup_steps": 100}
SMALL_SAC = SAC | {"batch_size": 128, "warmup_steps": 500, "lr": 3e-4}
LARGE_SAC = SMALL_SAC | {"steps": 3_000, "hidden": (256, 256), "batch_size": 256}

# Plain DQN, since SB3 and SBX have neither the double nor the dueling form.
DQN = COMMON | {
    "steps": 51_200,
    "warmup_steps": 1024,
    "warmup_hold": 1,
    "rollout_steps": 32,
    "updates_per_step": 0.25,
    "batch_size": 128,
    "double": False,
    "dueling": False,
    "n_step": 1,
    "huber": True,
    "target_every": 100,
    "max_grad_norm": 10.0,
    # A random action spares the peers their network. At a constant rate, a stretch is like the whole run.
    "epsilon": 0.1,
    "exploration": 0,
}


def _with_encoder(env, encoder, target):
    return Job("ppo", env, OWN_ENCODER | {"encoder": encoder}, {"SB3": target}, stretch=4096, peers=("SB3",))


JOBS = {
    "PPO on CartPole, the Zoo's settings, 100k steps": Job(
        "ppo", "CartPole-v1", ZOO_PPO, {"SBX": 5, "SB3": 9, "TorchRL": 10}, stretch=10_240
    ),
    "PPO on Pendulum (ours with --compile-env), RLtools' settings, 300k steps": Job(
        "ppo", "Pendulum-v1", RLTOOLS_PPO | COMPILED, {"SBX": 30}, stretch=8192
    ),
    "SAC on Pendulum, RLtools' settings, 10k steps": Job(
        "sac",
        "Pendulum-v1",
        RLTOOLS_SAC,
        {"SBX": 5, "RLtools": 1.1},
        stretch=400,
        peers=(*Job.peers, "RLtools"),
    ),
    "SAC on HalfCheetah, 64-64, 10k steps": Job(
        "sac", "HalfCheetah-v5", SMALL_SAC, {"SBX": 3, "TorchRL": 10}, stretch=400
    ),
    "SAC on HalfCheetah, 256-256, 3k steps": Job(
        "sac", "HalfCheetah-v5", LARGE_SAC, {"SBX": 1.2, "TorchRL": 2.5}, stretch=200
    ),
    "DQN on CartPole, 64-64, 50k steps": Job("dqn", "CartPole-v1", DQN, {"SBX": 3}, stretch=6272),
    "PPO with a user's set encoder, 100k steps": _with_encoder(free_envs.Items, encoders.SetEncoder, 6),
    "PPO with a user's transformer, 100k steps": _with_encoder(free_envs.Items, encoders.Transformer, 4),
    "PPO with a user's small CNN, 100k steps": _with_encoder(free_envs.Grid, encoders.SmallCNN, 4),
}


@workload("whole-training", {name: (job,) for name, job in JOBS.items()}, slow=True)
def whole_training(bench, job):
    return time_runs(bench, job)


def train(bench, job, **changes):
    options = {"out": bench.folder(), "quiet": True, "device": "cpu", "threads": 1, "eval_episodes": 0}
    return paceline.train(job.algorithm, job.env, **options, **job.settings | changes).path


def start_up(bench, job, steps):
    """Times what a process does only once, such as loading kernels. What each run does is in its figure."""
    seconds, started = {}, time.perf_counter()
    if job.settings.get("compile_env"):
        paceline.make_env(job.env, compile_env=True).close()
        seconds["compiling the env"], started = time.perf_counter() - started, time.perf_counter()
    train(bench, job, steps=steps)
    return seconds | {"Paceline": time.perf_counter() - started}


def describe(start_ups):
    waits = ", ".join(f"{name} {duration(seconds)}" for name, seconds in start_ups.items())
    return f"start-up, not in the figures: {waits}"


def time_runs(bench, job):
    """Makes whole runs of the job our side, and returns what the peers need."""

    def outcome(folder):
        counts = counts_of(folder, job.settings["batch_size"])
        loss = loops.assemble(bench, job.algorithm, job.env, **job.settings).learner.update.loss
        return counts | {"steps": counts["steps"] - job.idle_steps, "parameters": parameter_count(loss)}

    def note():
        scaled = f"peers: {job.stretch:,} steady steps, scaled to the {job.learning_steps:,} with updates; "
        scaled += "RLtools: whole runs; " * ("RLtools" in start_ups)
        return scaled * bool(job.stretch and start_ups.keys() & job.peers) + describe(start_ups)

    start_ups = start_up(bench, job, job.idle_steps + 3 * job.rollout)
    bench.ours(lambda: train(bench, job), outcome, job.settings["steps"])
    bench.rounds, bench.count_first_call, bench.note = 3, True, note
    return {"job": job, "start_ups": start_ups}
