"""The compiled envs, step for step against Gymnasium's."""

import gymnasium
import numpy as np
import pytest

import paceline


def balance(obs):
    return (obs @ np.array([0.1, 0.3, 3.0, 1.0]) > 0).astype(np.int64)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_each_step_equals_gymnasiums(name):
    ours = paceline.make_env(f"native/{name}", 4, seed=0)
    theirs = [gymnasium.make(name) for _ in range(4)]
    assert (ours.observation_space, ours.action_space) == (
        theirs[0].observation_space,
        theirs[0].action_space,
    )
    obs, random, ends = ours.reset(), np.random.default_rng(0), np.zeros(2, int)
    for env in theirs:
        env.reset()
    for _ in range(1100):
        if name == "CartPole-v1":  # two envs last until the time limit, and two fall
            action = np.concatenate([balance(obs[:2]), random.integers(2, size=2)])
        else:
            action = random.uniform(-3, 3, (4, 1)).astype(np.float32)
        for env, state in zip(theirs, ours.state, strict=True):
            env.unwrapped.state = state.copy()
        out = ours.step(action)
        for i, env in enumerate(theirs):
            next_obs, reward, terminated, truncated, _ = env.step(action[i])
            np.testing.assert_allclose(out.next_obs[i], next_obs, rtol=1e-6, atol=1e-6)
            assert out.reward[i] == pytest.approx(reward, rel=1e-6)
            assert (out.terminated[i], out.truncated[i]) == (terminated, truncated)
            assert (out.obs[i] == out.next_obs[i]).all() != (terminated or truncated)
            ends += [terminated, truncated]
            if terminated or truncated:
                env.reset()
    assert ends[1] >= 4 and (ends[0] > 50) == (name == "CartPole-v1")


@pytest.mark.parametrize(("name", "bounds"), [("CartPole-v1", [0.05] * 4), ("Pendulum-v1", [np.pi, 1])])
def test_starts_are_uniform_and_independent(name, bounds):
    env = paceline.make_env(f"native/{name}", 20_000, seed=0)
    env.reset()
    scaled = env.state / bounds
    quantiles = np.quantile(scaled, [0, 0.25, 0.5, 0.75, 1], axis=0).T
    np.testing.assert_allclose(quantiles, [[-1, -0.5, 0, 0.5, 1]] * len(bounds), atol=0.03)
    neighbours = np.hstack([scaled[1:], scaled[:-1]])
    np.testing.assert_allclose(np.corrcoef(neighbours.T), np.eye(2 * len(bounds)), atol=0.03)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_mask_leaves_the_other_envs_alone(name):
    env, mask = paceline.make_env(f"native/{name}", 2, seed=0), np.array([True, False])
    before = env.reset().copy()
    after = env.step(np.zeros((2, *env.action_space.shape), int), mask).obs.copy()
    assert (after != before).any(1).tolist() == [True, False]
    assert (env.reset(mask=~mask) != after).any(1).tolist() == [False, True]


def test_an_action_outside_the_space_raises():
    env = paceline.make_env("native/CartPole-v1")
    env.reset()
    with pytest.raises(ValueError, match="0 and 1"):
        env.step([2])
