"""The horizon, the centring of rewards and the action noise, which adapt during a run."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Discrete
from torch import nn

import paceline
from paceline.algorithms.adaptation import ActionNoise, Horizon
from paceline.collect.actors.colored_noise import colored
from paceline.nn import RecurrentPolicy, StochasticPolicy
from paceline.nn.heads import GaussianHead
from paceline.settings import AdaptationSettings
from paceline.update import graph_cache
from runs import outcome

CENTRING = AdaptationSettings(center_rewards=True)
QUICK = {"steps": 512, "num_envs": 2, "rollout_steps": 32, "epochs": 2, "eval_episodes": 0, "quiet": True}


def episodes_of(length, terminated=False, reward=3.0, steps=600):
    ends = (torch.arange(1, steps + 1) % length == 0)[:, None]
    flags = {"terminated": ends & terminated, "truncated": ends & (not terminated)}
    return {
        "reward": torch.full((steps, 1), reward),
        "valid": torch.ones(steps, 1, dtype=torch.bool),
        **flags,
    }


@pytest.mark.parametrize(
    ("length", "terminated", "progress", "horizon"),
    [
        (10, False, 0.0, 100),
        (200, False, 0.5, 400),
        (600, False, 0.0, 1000),
        (10**6, False, 0.0, 1000),
        (200, True, 0.0, 50),
        (200, True, 0.35, 50 * 20**0.5),
        (200, True, 0.7, 400),
    ],
)
def test_the_horizon_is_two_episodes_and_starts_short_if_they_can_terminate(
    length, terminated, progress, horizon
):
    statistics = Horizon(AdaptationSettings(adapt_gamma=True, final_lam=0.5), 0.999, 0.9)
    statistics.update(rollout := episodes_of(length, terminated), progress)
    assert 1 / (1 - statistics.gamma) == pytest.approx(horizon)
    assert statistics.lam == pytest.approx(0.9 if terminated else 0.9 - 0.4 * progress)
    assert torch.equal(statistics.center(rollout), rollout["reward"])


def test_centring_lowers_every_value_by_the_offset_and_changes_no_advantage():
    generator = torch.Generator().manual_seed(0)
    reward, value, next_value, chance = torch.randn(4, 50, 3, generator=generator, dtype=torch.float64)
    ends = {"terminated": chance > 1, "truncated": chance < -1}
    reward -= 14
    rollout = {"reward": reward + 7, "valid": torch.ones(50, 3, dtype=torch.bool), **ends}
    statistics = Horizon(CENTRING, 0.9, 1.0)
    statistics.update(rollout, 0.0)
    centered, offset = statistics.center(rollout), statistics.offset

    assert centered.mean() == pytest.approx(0, abs=1e-6) and offset < -7
    plain, _ = paceline.gae(reward + 7, value, next_value, *ends.values(), 0.9)
    shifted, _ = paceline.gae(centered, value - offset, next_value - offset, *ends.values(), 0.9)
    torch.testing.assert_close(shifted, plain, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("terminates_at_first", "offset"), [(True, 0), (False, 30)])
def test_positive_values_keep_their_level_if_episodes_terminate_from_the_start(terminates_at_first, offset):
    statistics = Horizon(CENTRING, 0.9, 1.0)
    statistics.update(episodes_of(600, steps=8), 0.0)
    statistics.update(episodes_of(600, terminates_at_first), 0.0)
    statistics.update(episodes_of(600, not terminates_at_first), 0.5)
    assert statistics.offset == pytest.approx(offset, rel=0.02)


def test_extending_a_run_keeps_its_horizon():
    first, extended = (Horizon(AdaptationSettings(adapt_gamma=True), 0.999, 0.9) for _ in range(2))
    first.update(episodes_of(200, terminated=True), 1.0)
    extended.load_state_dict(first.state_dict())
    extended.update(episodes_of(200, terminated=True), 0.1)
    assert 1 / (1 - extended.gamma) == pytest.approx(400)


class Barren(gymnasium.Env):
    observation_space, action_space = Discrete(8), Discrete(4)

    def __init__(self, reward):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 2 * int(action) + int(self.np_random.integers(2)), self.reward, action == 0, False, {}


@pytest.mark.parametrize(
    ("reward", "damped", "stays_uniform"), [(0.0, True, True), (0.0, False, False), (1.0, True, False)]
)
def test_the_policy_stays_wide_until_rewards_tell_steps_apart(reward, damped, stays_uniform):
    settings = QUICK | {"steps": 2560, "epochs": 10, "log_every": 64, "damp_advantages": damped}
    paceline.train("ppo", Barren, env_kwargs={"reward": reward}, out="run", **settings)
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert (lines[-1]["entropy"] > 0.97 * np.log(4)) == stays_uniform


def test_padding_counts_for_nothing_and_an_endless_undiscounted_sum_is_not_centred():
    rollout = episodes_of(200)
    rollout["valid"][:100], rollout["reward"][:100] = False, torch.nan
    statistics, undiscounted = Horizon(CENTRING, 0.99, 1.0), Horizon(CENTRING, 1.0, 1.0)
    statistics.update(rollout, 0.0), undiscounted.update(rollout, 0.0)
    assert statistics.offset == pytest.approx(300) and undiscounted.offset == 0


class Steady(gymnasium.Env):
    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), 5 + self.np_random.normal(0, 0.01), False, self.t == 8, {}


def test_a_critic_of_centred_rewards_gives_whole_values_also_after_a_warm_start(capsys):
    obs = np.zeros(1, np.float32)
    paceline.train("ppo", Steady, out="first", **QUICK)
    assert paceline.load_critic("first").value(obs) == pytest.approx(5 / (1 - 0.99), rel=0.01)

    paceline.train("ppo", Steady, out="second", init_from="first", **QUICK)
    assert paceline.load_critic("second").value(obs) == pytest.approx(500, rel=0.01)
    paceline.train("a2c", Steady, init_from="first", steps=64, eval_episodes=0)
    assert "The critics start afresh" in capsys.readouterr().err


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_coloured_noise_has_unit_variance_and_the_spectrum_asked_for(beta):
    noise = colored(torch.randn(64, 4000, 1, generator=torch.Generator().manual_seed(0)), torch.tensor(beta))
    power = np.square(np.abs(np.fft.rfft(noise.numpy(), axis=0))).mean((1, 2))
    assert np.polyfit(np.log(np.arange(1, 33)), np.log(power[1:]), 1)[0] == pytest.approx(-beta, abs=0.03)
    torch.testing.assert_close(noise.var(1), torch.ones(64, 1), atol=0.1, rtol=0)


@pytest.mark.parametrize(("correlation", "beta"), [(0.0, 0.0), (-0.8, 0.0), (0.8, 0.8**4), (0.99, 0.99**4)])
def test_the_colour_is_the_observations_correlation_over_four_steps(correlation, beta):
    before, noise = torch.randn(2, 100, 50, 3, generator=torch.Generator().manual_seed(0))
    after = correlation * before + (1 - correlation**2) ** 0.5 * noise
    others = {"constant": torch.ones(100, 50), "choice": torch.randint(9, (100, 50))}
    color, valid = ActionNoise(None), torch.ones(100, 50, dtype=torch.bool)
    color.update({"obs": {"x": before, **others}, "next_obs": {"x": after, **others}, "valid": valid})
    head = GaussianHead(Box(-1, 1, (1,)), -0.7, bounded_mean=False)
    head.noise_color = torch.zeros(())
    assert color.apply_to(head, 1.0) == pytest.approx(beta, abs=0.02)
    assert color.apply_to(head, 0.5) == head.noise_color == pytest.approx(beta / 2, abs=0.01)
    assert head.log_std.item() == pytest.approx(-0.7 + 0.7 * beta, abs=0.02)  # It is widened only once.


class Passing(nn.Flatten):
    def __init__(self, space):
        super().__init__()


@pytest.mark.parametrize(
    ("kind", "options", "compile"),
    [
        (StochasticPolicy, {}, True),
        (StochasticPolicy, {"encoder": Passing}, True),
        (RecurrentPolicy, {"encoder": Passing, "memory_size": 2}, False),
    ],
    ids=["kernels", "tape", "torch"],
)
def test_every_actor_colours_the_noise_and_reports_true_log_probabilities(kind, options, compile):
    torch.manual_seed(0)
    env = paceline.make_env("native/Pendulum-v1", 16, seed=0)
    policy = kind(env.observation_space, env.action_space, hidden=(), **options)
    nn.init.zeros_(policy.actor[0][0].weight)
    policy.head.noise_color = torch.ones(())
    rollout = paceline.Collector(env, policy, 512, compile=compile).collect()

    noise = rollout["raw_action"][..., 0]
    assert (noise[1:] * noise[:-1]).mean() == pytest.approx(0.74, abs=0.1)  # as pink noise of this length has
    torch.testing.assert_close(rollout["log_prob"], torch.distributions.Normal(0, 1).log_prob(noise))
    assert policy.head.noise is None


@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param({"collector": "sync", "workers": 2}, marks=pytest.mark.slow),
        pytest.param({"learners": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_logs_what_it_adapts_and_resumes_with_it_exactly(more):
    def interrupt(run):
        if run.step == 320:
            raise KeyboardInterrupt

    settings = QUICK | {"checkpoint_every": 64, "log_every": 64} | more
    paceline.train("ppo", "Pendulum-v1", out="whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        paceline.train("ppo", "Pendulum-v1", out="broken", callback=interrupt, **settings)
    paceline.resume("broken", quiet=True)
    assert outcome("broken") == outcome("whole")

    lines = [json.loads(line) for line in Path("whole/metrics.jsonl").read_text().splitlines()]
    assert lines[2]["noise_color"] > 0.5 > 0.2 > lines[-1]["noise_color"]
    assert lines[-1]["lam"] == pytest.approx(0.7 + 0.25 / 8) and 0.997 < lines[-1]["gamma"] < 0.999


def test_a_run_says_what_adapts_and_a_value_that_is_given_stays_fixed(capsys):
    paceline.train("ppo", "Pendulum-v1", **QUICK | {"quiet": False})
    assert "Adapting: gamma follows the episodes' length, up to 0.999; lam goes" in capsys.readouterr().err

    paceline.train(
        "ppo", "Pendulum-v1", out="run", gamma=0.99, lam=0.95, log_std=0, **QUICK | {"quiet": False}
    )
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    adapted = [config[name] for name in ("adapt_gamma", "center_rewards", "final_lam", "noise_color")]
    assert adapted == [False, False, None, 0] and "Adapting" not in capsys.readouterr().err


class OwnEncoder(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 4)

    def forward(self, obs):
        return super().forward(obs).relu()


def test_adapting_makes_a_users_encoder_be_traced_no_more_often(monkeypatch):
    traces, trace = [], graph_cache.GuardedGraph
    monkeypatch.setattr(graph_cache, "GuardedGraph", lambda *args: traces.append(1) or trace(*args))
    paceline.train("ppo", "Pendulum-v1", encoder=OwnEncoder, **QUICK)
    assert len(traces) == 2  # the update and the values


def test_a_run_on_box2d_saves_its_envs_although_they_hold_objects_of_no_module():
    pytest.importorskip("Box2D")
    assert paceline.train("ppo", "BipedalWalker-v3", **QUICK | {"steps": 128}).steps == 128
