"""What must hold whichever backend steps the env."""

import pytest
import torch
from gymnasium.spaces import Discrete

import paceline
from actors import Counter
from backends import BACKENDS, assert_same, joined, real
from paceline.nn import RewardNormalizer
from paceline.transforms import FrameStack, ScaleReward, StepLimit


@pytest.fixture(params=BACKENDS)
def make(request):
    return BACKENDS[request.param]


@pytest.mark.parametrize("end", ["term", "trunc", "both"])
def test_transitions_are_true_across_episode_ends_and_rollouts(make, end):
    with make(3, end) as env:
        collector = paceline.Collector(env, None, steps=2)
        rollout = joined([collector.collect() for _ in range(4)])
    ends = [False, False, True] * 2
    for index in range(2):
        assert real(rollout, "obs", index)[:6] == [0, 1, 2, 100, 101, 102]
        assert real(rollout, "next_obs", index)[:6] == [1, 2, 3, 101, 102, 103]
        assert real(rollout, "reward", index)[:6] == [1] * 6
        assert real(rollout, "first", index)[:6] == [True, False, False] * 2
        assert real(rollout, "terminated", index)[:6] == (ends if end != "trunc" else [False] * 6)
        assert real(rollout, "truncated", index)[:6] == (ends if end != "term" else [False] * 6)
        assert set(real(rollout, "env_id", index)) == {index}
    assert not (rollout["first"] & ~rollout["valid"]).any()


@pytest.mark.parametrize("name", BACKENDS)
def test_only_envs_that_cannot_reset_in_part_give_filler(name):
    with BACKENDS[name](3, "trunc") as env:
        valid = paceline.Collector(env, None, steps=8).collect()["valid"][:, 0].tolist()
    assert valid == ([True, True, True, False] * 2 if "filler" in name else [True] * 8)


@pytest.mark.parametrize(("end", "last_target"), [("trunc", 5.5), ("term", 1), ("both", 1)])
def test_only_termination_stops_the_bootstrap(make, end, last_target):
    with make(3, end) as env:
        rollout = paceline.Collector(env, None, steps=7).collect()
    five = torch.full((7, 2), 5.0)
    _, target = paceline.gae(
        rollout["reward"], five, five, rollout["terminated"], rollout["truncated"], 0.9, 1.0
    )
    assert target[2].tolist() == [last_target] * 2
    assert rollout["reward"][2].tolist() == [1, 1]


def test_episode_statistics_count_each_real_step_once(make):
    with make(3, "trunc", transforms=[ScaleReward(10)]) as env:
        collector, parts = paceline.Collector(env, None, steps=2), []
        while sum(map(len, parts)) < 10:
            assert set(real(collector.collect(), "reward")) == {10}
            parts.append(collector.episodes)
    episodes = paceline.Episodes.join(parts)
    assert episodes.lengths.tolist() == [3] * 10
    assert episodes.returns.tolist() == [3] * 10
    assert episodes.env_ids.tolist() == [0, 1] * 5


def test_reward_normalizer_sees_the_same_samples(make):
    normalizer, seen = RewardNormalizer(2, gamma=0.5), 0
    with make(4, "term") as env:
        collector = paceline.Collector(env, None, steps=1)
        while seen < 24:
            normalizer.update(rollout := collector.collect())
            seen += rollout["valid"].sum()
    returns = torch.tensor([1, 1.5, 1.75, 1.875])
    assert normalizer.returns.count == 24
    assert normalizer.returns.mean.item() == pytest.approx(returns.mean())
    assert normalizer.returns.var.item() == pytest.approx(returns.var(correction=0).item(), rel=1e-5)


def test_recurrent_state_carries_over_rollouts_and_resets_with_the_episode(make):
    with make(3, "term") as env:
        collector = paceline.Collector(env, Counter(), steps=2)
        rollout = joined([collector.collect() for _ in range(4)])
    assert real(rollout, "state", 1)[:6] == [0, 1, 2, 0, 1, 2]


def test_frame_stacks_respect_resets(make):
    with make(3, "term", transforms=[FrameStack(3)]) as env:
        rollout = paceline.Collector(env, None, steps=6).collect()
    obs, next_obs = (rollout[key][:, 0, :, 0][rollout["valid"][:, 0]].tolist() for key in ("obs", "next_obs"))
    assert obs[:5] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [100, 100, 100], [100, 100, 101]]
    assert next_obs[:4] == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [100, 100, 101]]


@pytest.mark.parametrize("name", BACKENDS)
def test_step_limit_works_or_is_refused(name):
    if name in ("filler", "async filler", "device"):
        with pytest.raises(paceline.UsageError, match="must reset single envs"):
            BACKENDS[name](10, "term", transforms=[StepLimit(2)])
        return
    with BACKENDS[name](10, "term", transforms=[StepLimit(2)]) as env:
        rollout = paceline.Collector(env, None, steps=5).collect()
    assert real(rollout, "obs") == [0, 1, 100, 101, 200]
    assert real(rollout, "next_obs") == [1, 2, 101, 102, 201]
    assert real(rollout, "truncated") == [False, True, False, True, False]


def test_setting_an_attribute_reaches_the_simulation(make):
    with make(3, "term") as env:
        collector = paceline.Collector(env, None, steps=1)
        collector.collect()
        env.set_attr("goal", 7.0)
        rollout = collector.collect()
        assert rollout["reward"].tolist() == [[7, 7]]
        assert rollout["obs"].flatten().tolist() == [1, 1]
        assert set(env.get_attr("goal")) == {7}
        for attempt in (
            lambda: env.set_attr("gaol", 1),
            lambda: env.get_attr("gaol"),
            lambda: env.call("gaol"),
        ):
            with pytest.raises(AttributeError, match="gaol"):
                attempt()
        assert collector.collect()["obs"].flatten().tolist() == [2, 2]


def test_info_is_the_steps_own_and_not_the_resets(make):
    with make(3, "term", info_keys={"t": Discrete(10)}) as env:
        rollout = paceline.Collector(env, None, steps=7).collect()
    assert real(rollout | rollout["info"], "t")[:6] == [1, 2, 3, 1, 2, 3]


def test_whole_episodes_and_evaluation(make):
    with make(3, "trunc") as env:
        collector = paceline.Collector(env, None)
        rollout = collector.collect_episodes(5)
        assert rollout["obs"][..., 0].T.tolist() == [[0, 1, 2]] * 2 + [[100, 101, 102]] * 2 + [
            [200, 201, 202]
        ]
        assert rollout["valid"].all()
        assert paceline.evaluate(env, None, episodes=5) == [3.0] * 5


def test_random_actions_follow_from_the_seed(make):
    rollouts = []
    for _ in range(2):
        with make(3, "term") as env:
            rollouts.append(paceline.Collector(env, None, steps=100).collect())
    assert_same(*rollouts)
    assert rollouts[0]["action"].unique().tolist() == [0, 1]


def test_close_twice_is_harmless_and_use_afterwards_is_an_error(make):
    env = make(3, "term")
    env.close()
    env.close()
    with pytest.raises(paceline.UsageError, match="closed"):
        env.reset()
