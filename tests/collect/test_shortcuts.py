"""The short ways of collecting and sampling give what the general ones give, bit for bit."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import paceline
from paceline.collect.actors.cpu_actor import build_cpu_actor
from paceline.envs.transforms import FrameStack
from paceline.nn import StochasticPolicy
from toys import Masked


def collector_of(source, num_envs=3, steps=70, transforms=(), **options):
    torch.manual_seed(0)
    env = paceline.make_env(source, num_envs, seed=0, transforms=transforms)
    return paceline.Collector(
        env, StochasticPolicy(env.observation_space, env.action_space), steps, **options
    )


@pytest.mark.parametrize(("start", "hidden"), [(0, (8, 8)), (0, ()), (2, (8, 8))])
def test_a_discrete_observation_is_looked_up_if_it_starts_at_0(start, hidden):
    policy = StochasticPolicy(Discrete(40, start=start), Box(-99, 99, (2,)), hidden=hidden).deterministic()
    for parameter in policy.parameters():
        torch.nn.init.normal_(parameter)
    obs = np.zeros(5, np.int64)
    actor = build_cpu_actor(policy, obs, None)
    assert (actor.network[0] is obs) == (start == 0)
    obs[:] = [2, 39, 0, -1, 1000]  # The last two are in no one-hot vector.
    actor.begin(1)
    np.testing.assert_allclose(actor.act(0), policy(obs), atol=1e-3)


@pytest.mark.parametrize("source", ["CartPole-v1", "native/Pendulum-v1", Masked])
def test_collecting_into_a_buffer_reuses_columns_but_never_a_callers(source):
    outcomes = []
    for is_direct in (True, False):
        collector = collector_of(source, steps=7, warmup_steps=21, total_steps=850)
        buffer, kept, lengths = paceline.ReplayBuffer(1000), [], []
        while not collector.finished:
            if len(lengths) % 9 == 5:
                buffer.add_rollout(rollout := collector.collect())
                kept.append(rollout)
            elif is_direct:
                collector.collect_into(buffer)
            else:
                buffer.add_rollout(collector.collect())
            lengths.append(collector.episodes.lengths)
            if len(lengths) == 20:
                collector.policy.actor[0][0].bias.data = torch.ones(64)
                buffer.save("buffer.zip"), buffer.load("buffer.zip")
        assert (collector._refill is not None) == is_direct
        outcomes.append((buffer.get(buffer.indices()), kept, lengths))
    assert_close(*outcomes, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("sampler", [paceline.UniformSampler(), paceline.PrioritizedSampler()])
@pytest.mark.parametrize(("source", "n_step"), [("CartPole-v1", 5), ("Pendulum-v1", 1), (Masked, 3)])
@pytest.mark.parametrize("frames", [1, 3])
def test_a_batch_read_over_the_last_is_what_sample_gives(source, n_step, sampler, frames):
    options = {"sampler": sampler, "n_step": n_step, "frame_stack": frames}
    ours, theirs = (paceline.ReplayBuffer(300, **options) for _ in range(2))
    collector = collector_of(source, transforms=[FrameStack(frames)] if frames > 1 else [])
    for size in (40, 40, 7):
        rollout = collector.collect()
        ours.add_rollout(rollout), theirs.add_rollout(rollout)
        batch, expected = ours.sample_reusing_tensors(size, ("action",)), theirs.sample(size)
        assert batch.keys() - {"weight"} == {"obs", "action", "next_obs", "reward", "discount", "index"}
        assert_close(batch, {key: expected[key] for key in batch}, atol=0, rtol=0)
