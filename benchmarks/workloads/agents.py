"""Several agents: collecting beside the bare env, MAPPO's iterations, and their cost as agents are added."""

import functools

import numpy as np
import pettingzoo
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_spread_v4

from benchmarks import loops
from benchmarks.harness.bench import workload

SPREAD, CONNECT_FOUR = "mpe2.simple_spread_v4:parallel_env", "classic/connect_four-v3"
GAMES, STEPS = 32, 25


@workload("agents", "collecting simple_spread with MAPPO's policy, 32 games")
def collect_at_once(bench):
    run = loops.assemble(bench, "mappo", SPREAD, num_envs=GAMES, rollout_steps=STEPS)
    bench.ours(run.loop.collector.collect, work=GAMES * STEPS)
    envs = [simple_spread_v4.parallel_env() for _ in range(GAMES)]
    choices = np.random.default_rng(0).integers(5, size=(STEPS, 3)).tolist()

    def bare():
        for env in envs:
            env.reset()
            for actions in choices:
                env.step(dict(zip(env.agents, actions, strict=True)))
                env.state()

    bench.floor("the bare envs", bare, 1.3)


@workload("agents", "collecting Connect Four in self-play, 32 games")
def collect_in_turn(bench):
    sizes = {"num_envs": GAMES, "rollout_steps": STEPS, "hidden": (128, 128)}
    run = loops.assemble(bench, "ppo", f"pettingzoo/{CONNECT_FOUR}", self_play=True, **sizes)
    bench.ours(run.loop.collector.collect, work=GAMES * STEPS)
    envs = [pettingzoo.make("aec", CONNECT_FOUR) for _ in range(GAMES)]
    liking = np.random.default_rng(0).random((STEPS, GAMES, 7)) + 1
    for env in envs:
        env.reset()

    def bare():
        for row in liking:
            for env, own in zip(envs, row, strict=True):
                obs, _, terminated, _, _ = env.last()
                env.step(None if terminated else int((own * obs["action_mask"]).argmax()))
                if not env.agents:
                    env.reset()

    bench.floor("the bare envs", bare, 1.3)


ITERATIONS = {
    "VMAS navigation, 64-64": ("vmas/navigation", 32, 64, 10, 256, (64, 64)),
    "VMAS navigation, the settings of TorchRL's tutorial": ("vmas/navigation", 60, 100, 30, 400, (256, 256)),
    "simple_spread, 64-64": (SPREAD, 32, 64, 10, 256, (64, 64)),
}


@workload("agents", {f"a MAPPO iteration, {name}": case for name, case in ITERATIONS.items()}, slow=True)
def mappo_iteration(bench, env, num_envs, rollout_steps, epochs, batch_size, hidden):
    settings = {"num_envs": num_envs, "rollout_steps": rollout_steps, "epochs": epochs}
    settings |= {"batch_size": batch_size, "hidden": hidden}
    iterate = _iterations(bench, env, **settings)
    bench.ours(
        iterate,
        lambda x: {"steps": x.steps, "updates": x.updates, "rows": x.samples},
        num_envs * rollout_steps,
    )
    return {"env": env, **settings}


class Crowd(pettingzoo.ParallelEnv):
    """It costs next to nothing, and an agent's observation is the same size however many there are."""

    metadata = {}  # noqa: RUF012

    def __init__(self, agents):
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self._obs = dict(
            zip(self.possible_agents, np.random.default_rng(0).random((agents, 18), "f"), strict=True)
        )

    def observation_space(self, agent):
        return Box(0, 1, (18,))

    def action_space(self, agent):
        return Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents, self._clock = self.possible_agents, 0
        return self._obs, {}

    def step(self, actions):
        self._clock += 1
        self.agents = self.agents if self._clock < STEPS else []
        return self._obs, actions, dict.fromkeys(actions, False), dict.fromkeys(actions, not self.agents), {}


@workload(
    "agents",
    {f"an iteration of {name} with 30 agents": (name.lower(),) for name in ("PPO", "MAPPO", "QMIX")},
    slow=True,
)
def thirty_agents(bench, algorithm):
    many, few = (_iterations(bench, functools.partial(Crowd, count), algorithm) for count in (30, 3))
    bench.ours(many)
    bench.reference("ten with 3 agents", lambda: [few() for _ in range(10)], 1)


def _iterations(bench, env, algorithm="mappo", **settings):
    rounds = loops.assemble(bench, algorithm, env, steps=10**9, **settings).loop.rounds(0, 0)
    while not next(rounds).updates:
        pass
    return lambda: next(rounds)
