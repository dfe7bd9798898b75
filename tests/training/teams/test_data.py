"""No reward, final observation or recurrent state goes to the wrong agent or step."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

import games
import outsiders
import paceline
from games import AGENT, EPISODE, LAST_ACTION, LOSS, MOVES, PAID
from paceline.settings import CollectSettings, NetSettings, ReplaySettings, Settings, group
from paceline.training import OnPolicyLoop, ReplayLoop


@dataclasses.dataclass(frozen=True)
class SpySettings(Settings):
    net: NetSettings = group(normalize_reward=False, gamma=0.5)
    collect: CollectSettings = group(rollout_steps=5)


@dataclasses.dataclass(frozen=True)
class CentralSettings(SpySettings):
    AGENTS = "central"


@dataclasses.dataclass(frozen=True)
class ReplaySpySettings(SpySettings):
    replay: ReplaySettings = group(n_step=2, warmup_steps=40, buffer_size=50)


def spied(env, kind=SpySettings, remembers=True, **settings):
    """What each group's learner was given."""
    seen = []

    class Spy:
        def __init__(self, settings, job):
            both_spaces = job.observation_space, job.action_space
            self.policy = (
                outsiders.Remembering(*both_spaces)
                if remembers
                else job.policy(settings.net, normalize=False)
            )
            self.parts, self.seen = {}, []
            seen.append(self.seen)

        def calibrate(self, obs):
            pass

        def schedule(self, remaining):
            return {}

        def batches(self, rollout):
            self.seen.append(rollout)
            return []

        def learn(self, batches):
            self.seen += [paceline.map_leaves(torch.clone, batch) for batch in batches]
            return {}

    algorithm = paceline.Algorithm(kind, Spy, ReplayLoop if kind is ReplaySpySettings else OnPolicyLoop)
    defaults = {"steps": 400, "num_envs": 4, "eval_episodes": 0, "quiet": True}
    paceline.train(algorithm, env, **defaults | settings)
    return seen


def sequences(rollouts):
    """For each agent of each game, its transitions in order."""
    found = {}
    for rollout in rollouts:
        for column, t in rollout["valid"].T.nonzero().tolist():
            row = {key: value[t, column] for key, value in rollout.items() if "game" not in key}
            found.setdefault(int(row["env_id"]), []).append(row)
    return found.values()


def check(rollouts, is_unbroken=True):
    agents, losses = set(), 0
    for rows in sequences(rollouts):
        assert len({int(row["obs"][AGENT]) for row in rows}) == 1
        for before, row in zip([None, *rows], rows, strict=False):
            obs, after = row["obs"], row["next_obs"]
            assert (after - obs)[[AGENT, MOVES, EPISODE, PAID]].tolist() == [0, 1, 0, row["reward"]]
            assert after[LAST_ACTION] == row["action"]
            assert row["first"] == (obs[MOVES] == 0)
            assert row["terminated"] == (obs[AGENT] == 1 and obs[MOVES] == 1) == (row["reward"] < LOSS / 2)
            if "state" in row:
                assert row["state"].tolist() == [obs[MOVES], obs[AGENT] * (obs[MOVES] > 0)]
            if before and is_unbroken:
                has_ended = before["terminated"] or (before["truncated"] and not before["paused"])
                assert row["first"] if has_ended else torch.equal(obs, before["next_obs"])
            agents.add(int(obs[AGENT]))
            losses += bool(row["terminated"])
    for rollout in rollouts:  # or a trace would run on into padding
        goes_on = rollout["valid"] & ~(rollout["terminated"] | rollout["truncated"])
        assert rollout["valid"][1:][goes_on[:-1]].all()
    return agents, losses


BACKENDS = {
    "local": {},
    "without torch": {"remembers": False},
    "workers": {"workers": 2},
    "sync": {"collector": "sync"},
    "async": {"collector": "async", "max_lag": 100},
    "ray": {"collector": "ray", "ray_address": "local"},
}


@pytest.mark.parametrize(
    ("env", "backend"),
    [
        pytest.param(
            env,
            backend,
            marks=[pytest.mark.slow] * (backend in ("ray", "async") or (env, backend) == ("AtOnce", "sync")),
        )
        for env in ("AtOnce", "InTurn")
        for backend in BACKENDS
    ],
)
def test_every_transition_is_its_own_agents(env, backend):
    red, blue = spied(f"games:{env}", **BACKENDS[backend])
    agents, losses = check(red)
    assert agents == {0, 1, 2} and losses >= 16
    assert check(blue) == ({3}, 0)


@pytest.mark.parametrize("env", ["AtOnce", "InTurn"])
def test_a_step_limit_cuts_every_agents_episode(env):
    red, _ = spied(f"games:{env}", step_limit=3 if env == "AtOnce" else 10, rollout_steps=100)
    check(red, is_unbroken=False)
    for rows in sequences(red):
        assert all(x["terminated"] or x["truncated"] for x, y in itertools.pairwise(rows) if y["first"])


@pytest.mark.parametrize("env", ["AtOnce", "InTurn"])
def test_replay_adds_up_one_agents_rewards_over_n_steps_and_across_its_wrap(env):
    red, _ = spied(f"games:{env}", ReplaySpySettings, gamma=1.0)
    obs, after, reward, discount = (
        torch.cat([x[key] for x in red]) for key in ("obs", "next_obs", "reward", "discount")
    )
    change = after - obs
    assert torch.equal(change[:, PAID], reward) and not change[:, [AGENT, EPISODE]].any()
    assert set(change[:, MOVES].tolist()) == {1, 2}
    assert torch.equal(discount == 0, reward < LOSS / 2) and set(obs[:, AGENT].tolist()) == {0, 1, 2}


@pytest.mark.parametrize("env", ["AtOnce", "InTurn"])
def test_a_central_critic_gets_the_state_of_the_agents_own_game_and_step(env):
    red, _ = spied(f"games:{env}", CentralSettings)
    for rollout in red:
        keys, valid = ("game_state", "next_game_state"), rollout["valid"]
        now, then = (
            rollout[key]["state"].repeat_interleave(3 if env == "AtOnce" else 1, 1)[valid] for key in keys
        )
        assert torch.equal(now[:, 1], rollout["obs"][valid][:, EPISODE]) and torch.equal(
            now[:, 1], then[:, 1]
        )
        # A move pays the agent's number, or ten times that, and the clock.
        number, first, last = rollout["obs"][valid][:, AGENT], now[:, 0] + 1, then[:, 0]
        paid = (last - first + 1) * ((10 if env == "AtOnce" else 1) * number + (first + last) / 2)
        lives = ~rollout["terminated"][valid]
        assert torch.equal(paid[lives], rollout["reward"][valid][lives])


def test_in_self_play_only_the_teams_own_moves_are_learned_from():
    against_snapshots = {"self_play": True, "self_play_latest": 0.0}
    red, blue = spied("games:InTurn", **against_snapshots)
    assert check(red)[0] == {0, 1, 2} and check(blue)[0] == {3}
    reds, blues = ({int(x["obs"][EPISODE]) for rows in sequences(own) for x in rows} for own in (red, blue))
    assert not reds & blues and abs(len(reds) - len(blues)) <= 4


def test_steps_are_calls_of_the_envs_step_and_returns_are_means_over_those_who_took_part():
    envs = [games.InTurn()]
    result = paceline.train("a2c", envs, steps=96, eval_episodes=0, quiet=True)
    assert envs[0].calls == result.steps == 96

    with paceline.make_env(games.AtOnce) as env:
        env.seed([0])  # four steps: red_0 is paid 1 to 4, red_1 11 and its loss, red_2 24, blue_0 31 to 34
        collector = paceline.Collector(env, steps=4)
        collector.collect()
    episodes = collector.episodes
    assert episodes.returns.tolist() == [(10 + 11 + LOSS + 24 + 130) / 4] and episodes.lengths.tolist() == [4]
    assert episodes.mean_outcomes() == {"return/red": (10 + 11 + LOSS + 24) / 3, "return/blue": 130}


def test_vmas_gives_each_agent_what_the_scenario_does():
    import vmas

    options = {"max_steps": 3, "continuous_actions": False}
    with paceline.make_env("vmas/simple_speaker_listener", 2, env_kwargs=options) as env:
        env.seed([5, 6])
        rollout = paceline.Collector(env, steps=4).collect()
    bare = vmas.make_env("simple_speaker_listener", 2, **options)
    names, seen = list(rollout["action"]), bare.reset(seed=5)
    for t in range(3):
        assert all(
            torch.equal(rollout["obs"]["agents"][x][t, :, 0], y) for x, y in zip(names, seen, strict=True)
        )
        seen, rewards, _, _ = bare.step([rollout["action"][name][t] for name in names])
        assert torch.equal(rollout["next_obs"]["reward"][t], torch.stack(rewards, 1))
    assert torch.equal(rollout["next_obs"]["agents"][names[1]][2, :, 0], seen[1])
    assert (
        rollout["truncated"][:, 0].tolist() == [False, False, True, False] and not rollout["terminated"].any()
    )
    assert not np.allclose(rollout["obs"]["agents"][names[1]][3, :, 0], seen[1])
