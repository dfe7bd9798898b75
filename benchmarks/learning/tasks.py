"""What is trained, and the figures that others have published for it."""

import dataclasses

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
    published_curve: dict = dataclasses.field(default_factory=dict)
    """The mean return at each number of the simulator's steps."""
    published_pace: tuple = ()
    """That run's steps before its first update, and from one update to the next."""

    @property
    def is_offline(self):
        return self.algorithm in ("cql", "iql")

    @property
    def name(self):
        return "-".join(filter(None, [self.algorithm, self.env.rpartition(":")[2], self.variant])).replace(
            "/", "-"
        )


MODEL_FREE = [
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

# From the score files of github.com/danijar/dreamerv3 and github.com/danijar/dreamer.
V3_BALANCE = {10_000: 316, 20_000: 227, 30_000: 371, 50_000: 490, 100_000: 840}
V1_BALANCE = {5000: 136, 105_000: 472}
V3_CHEETAH = {8000: 16, 16_000: 97, 24_000: 160, 32_000: 210, 48_000: 236, 96_000: 308}
V1_CHEETAH = {5000: 2, 105_000: 128}
BALANCE, CHEETAH, TWO = "dmc/cartpole-balance", "dmc/cheetah-run", range(30, 32)
PIXELS = {"seeds": range(30, 31), "variant": "pixels", "settings": {"pixels": True}}

DREAMER = [
    Task("dreamer-v3", BALANCE, 20_000, 800, seeds=TWO, published_curve=V3_BALANCE),
    Task("dreamer-v3", "CartPole-v1", 20_000, 475, seeds=range(40, 45)),
    Task("dreamer", BALANCE, 20_000, 600, seeds=TWO, published_curve=V1_BALANCE),
    Task("dreamer-v3", CHEETAH, 16_000, None, **PIXELS, published_curve=V3_CHEETAH, published_pace=(2048, 4)),
    Task("dreamer", CHEETAH, 16_000, None, **PIXELS, published_curve=V1_CHEETAH),
]
