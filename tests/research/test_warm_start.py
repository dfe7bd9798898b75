from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import paceline
from lab import logged, train, weights

OBS = np.random.default_rng(0).uniform(-1, 1, (16, 3)).astype(np.float32)
STILL = {"lr": 0.0, "seed": 5}


def start(algorithm, source, env="Pendulum-v1", **settings):
    """A run that takes all that it can from `source`, and does not learn."""
    short = {"steps": 64} if algorithm in ("ppo", "a2c") else {"steps": 8}
    given = {"quiet": True, "eval_episodes": 0, "num_envs": 2, "rollout_steps": 4} | short | STILL
    return paceline.train(algorithm, env, init_from=source, **given | settings).path


def first_policy(run):
    return paceline.load_policy(run, checkpoint=0)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    shape = {"hidden": [6, 5], "activation": "elu", "critic_hidden": [7]}
    return {
        name: train(name, "Pendulum-v1", out=folder / name, **shape).path for name in ("ppo", "sac", "td3")
    }


@pytest.mark.parametrize(
    ("source", "algorithm", "said"),
    [
        ("ppo", "ppo", "took the actor, observation normaliser, critics and reward scale."),
        ("ppo", "a2c", "critics and reward scale."),
        ("sac", "sac", "critics, temperature and reward scale."),
        ("sac", "td3", "critics and reward scale."),
        ("td3", "sac", "critics and reward scale."),
        ("td3", "ddpg", "normaliser. The critics start afresh: those of td3 do not fit."),
    ],
)
def test_a_run_starts_where_another_ended(sources, source, algorithm, said, capsys):
    run = start(algorithm, sources[source], env_kwargs={"g": 5.0}, quiet=False, keep_checkpoints=20)

    assert said in capsys.readouterr().err and said in (run / "config.yaml").read_text()
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["hidden"], config["activation"], config["init_from"]) == (
        [6, 5],
        "elu",
        str(sources[source]),
    )
    old = paceline.load_policy(sources[source])
    np.testing.assert_allclose(first_policy(run).predict(OBS), old.predict(OBS), atol=1e-6)
    if "afresh" not in said:
        values = [paceline.load_critic(one).value(OBS) for one in (run, sources[source])]
        np.testing.assert_allclose(*values, rtol=0.2, atol=0.2 * np.abs(values[1]).max())


def test_learning_begins_at_once_and_replay_is_filled_by_the_policy(sources):
    assert logged(start("ppo", sources["ppo"]), "updates")[0] > 0
    run = start("td3", sources["td3"], steps=400, noise=1e-9, log_every=400)
    played = paceline.evaluate(paceline.make_env("Pendulum-v1", 2, seed=5), paceline.load_policy(run), 2)
    assert logged(run, "episode_return") == pytest.approx([np.mean(played)], rel=1e-3)


def test_what_is_told_is_not_taken(sources):
    learned = weights(sources["ppo"])["policy.actor.1.log_std"]
    assert torch.equal(weights(start("ppo", sources["ppo"]))["policy.actor.1.log_std"], learned)
    run = start("ppo", sources["ppo"], log_std=-2, critic_hidden=[3], init_critics=False)
    assert weights(run)["policy.actor.1.log_std"].tolist() == [-2]


def test_resuming_does_not_start_again(sources):
    def stop(run):
        run.stop() if run.step == 32 else None

    whole, broken = (start("ppo", sources["ppo"], lr=0.01, callback=one) for one in (None, stop))
    paceline.resume(broken, quiet=True, init_from="gone")
    torch.testing.assert_close(weights(broken), weights(whole), atol=0, rtol=0)


def test_dqn_and_dreamer_start_warm():
    source = train("ppo", "CartPole-v1").path
    run, obs = start("dqn", source, "CartPole-v1"), np.random.default_rng(0).normal(size=(32, 4))
    assert first_policy(run).predict(obs).tolist() == paceline.load_policy(source).predict(obs).tolist()
    assert logged(run, "epsilon")[0] == pytest.approx(0.05)

    source = train("dreamer-v3", "CartPole-v1", compile=False).path
    run = paceline.train(
        "dreamer-v3", "CartPole-v1", init_from=source, steps=16, background=False, quiet=True
    ).path
    values = [paceline.load_critic(one).value(obs) for one in (run, source)]
    np.testing.assert_allclose(*values, atol=1e-6)
    assert np.ptp(values[0]) > 0


@pytest.mark.parametrize(
    ("source", "algorithm", "settings", "said"),
    [
        ("ppo", "ppo", {"hidden": [6, 6]}, r"The actor of .* actor.0.2.weight was \[5, 6\], and is \[6, 6\]"),
        ("ppo", "ppo", {"activation": "relu"}, "The actor of .* activation is elu"),
        ("ppo", "ppo", {"normalize_obs": False}, "The observation normaliser of"),
        ("ppo", "ppo", {"critic_hidden": [3]}, "The critic of .* --no-init-critics"),
        ("ppo", "ppo", {"env": "MountainCarContinuous-v0"}, "its observations were Box"),
        ("ppo", "sac", {}, "head of .* are clipped, and sac's go through tanh"),
        ("ppo", "ppo", {"init_checkpoint": "7"}, "no checkpoint '7'"),
    ],
)
def test_a_misfit_is_refused_by_its_part(sources, source, algorithm, settings, said):
    with pytest.raises(paceline.UsageError, match=said):
        start(algorithm, sources[source], out="run", **settings)
    assert not Path("run").exists()
