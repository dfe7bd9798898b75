import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import paceline
from lab import Reporting, lines, logged, train
from paceline.cli import main
from paceline.store import checkpoints


def best_step(run):
    return int(checkpoints.best(Path(run)).name)


def vector(mode):
    return lambda num_envs: gymnasium.vector.SyncVectorEnv([Reporting] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "lab:Reporting", {"env_kwargs": {"name": "success"}}),
        ("a2c", "lab:Reporting", {"workers": 2, "frame_stack": 2}),
        ("a2c", vector("SameStep"), {}),
        ("a2c", vector("NextStep"), {}),
        ("dqn", "lab:Reporting", {"rollout_steps": 2}),
        ("dqn", "lab:Reporting", {"collector": "sync", "workers": 1}),
    ],
)
def test_info_and_success_are_those_of_episodes_ends(algorithm, env, settings):
    result = train(algorithm, env, info_keys=["steps", "deep.level"], eval_episodes=12, **settings)

    ended = [line for line in lines(result.path) if "success_rate" in line]
    episodes, envs = sum(logged(result.path, "episodes")), 1 if algorithm == "dqn" else 4
    assert round(sum(x["success_rate"] * x["episodes"] for x in ended)) == episodes // envs // 3 * envs
    assert set(logged(result.path, "info/steps")) == {5} and set(logged(result.path, "info/deep.level")) == {
        0
    }
    assert result.success_rate == pytest.approx(1 / 3)
    saved = json.loads((result.path / "result.json").read_text())
    assert saved.pop("seconds") >= lines(result.path)[-1]["time"]
    assert saved.pop("seconds_in")["updates"] > 0
    assert saved == {
        "returns": result.returns,
        "mean_return": result.mean_return,
        "success_rate": result.success_rate,
        "steps": result.steps,
        "workers": settings.get("workers", 0),
        "info/steps": 5,
        "info/deep.level": 0,
    }


def test_an_episode_that_is_cut_short_reports_its_last_step():
    run = train("a2c", "lab:Reporting", info_keys="steps", step_limit=3).path
    assert set(logged(run, "info/steps")) == {3} and not logged(run, "success_rate")
    assert json.loads((run / "result.json").read_text())["success_rate"] is None


def test_minigrid_needs_no_file(capsys):
    env = "minigrid:MiniGrid-Empty-5x5-v0"
    with pytest.raises(paceline.UsageError, match=r"obs.mission .* --actor-keys direction image"):
        train("ppo", env)
    run = train("ppo", env, actor_keys="image", steps=2000, num_envs=1).path
    ended = [line for line in lines(run) if line["episodes"] == 1 and "success_rate" in line]
    assert {(x["success_rate"], x["episode_return"] > 0) for x in ended} == {(0, False), (1, True)}
    main(["check", env, "--actor-keys", "image", "--steps", "20"])
    main(["eval", str(run), "--stochastic", "--episodes", "1"])
    assert (
        "No problems found.\nEvaluation return" in (said := capsys.readouterr().out)
        and "Success rate" in said
    )


def test_callbacks_log_and_rank_and_outlive_a_resume():
    def second(run):
        run.log("twice", 2 * run.metrics["distance"])

    named = [{"lab:log_distance": {"centre": 256}}]
    run = train("a2c", "toys:Count", callbacks=named, callback=[second], best_by="min:distance").path
    assert logged(run, "distance") == [abs(step - 256) for step in range(64, 641, 64)]
    assert logged(run, "twice") == [2 * x for x in logged(run, "distance")]
    assert best_step(run) == 256

    paceline.resume(run, 704, quiet=True, callback=lambda _: assert_no_result(run))
    assert logged(run, "distance")[-1] == 448 and best_step(run) == 256
    assert json.loads((run / "result.json").read_text())["steps"] == 704
    assert paceline.plot(run, metric="distance").axes[0].get_ylabel() == "distance"
    with pytest.raises(paceline.UsageError, match="logs itself"):
        train("a2c", "toys:Count", callback=lambda run: run.log("loss", 0))


def assert_no_result(run):
    assert not (run / "result.json").exists()


def test_the_best_checkpoint_holds_the_weights_of_the_best_line():
    seen = {}

    def keep(run):
        seen[run.step] = {name: x.clone() for name, x in run.policy.state_dict().items()}

    run = train("a2c", "lab:Reporting", info_keys=["peak"], best_by="info/peak", callback=keep).path
    assert best_step(run) == max(lines(run), key=lambda line: line["info/peak"])["step"] == 256
    torch.testing.assert_close(paceline.load_policy(run, checkpoint="best").state_dict(), seen[256])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"info_keys": ["step"]}, r"'step'.*deep.level, is_success, peak, steps, word. Did you mean steps"),
        ({"best_by": "sucess_rate"}, r"episode_return, episode_length, success_rate.*Did you mean"),
        ({"best_by": "info/peak"}, "--info-keys peak"),
        ({"best_by": "eval_success_rate"}, "--eval-every"),
        ({"best_by": "success_rate", "env_kwargs": {"name": "won"}}, "needs is_success or success.*won"),
        ({"callbacks": ["lab:log_distanse"]}, "Did you mean log_distance.*wrapped_cheetah"),
    ],
)
def test_an_unknown_name_is_refused_before_the_run(settings, said):
    with pytest.raises(paceline.UsageError, match=said):
        train("a2c", "lab:Reporting", out="run", **settings)
    assert not Path("run").exists()


def test_info_that_is_not_a_number_is_named():
    with pytest.raises(paceline.EnvDataError, match=r"info\['word'\] is 'a'"):
        train("a2c", "lab:Reporting", info_keys=["word"])


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "reinforce"])
def test_explained_variance_tells_a_critic_that_knows_from_one_that_cannot(algorithm):
    settings = {"steps": 6400, "lr": 0.01, "actor_keys": ["hint"]}
    blind, knowing = (
        np.mean(
            logged(train(algorithm, "lab:Secret", critic_keys=[key], **settings).path, "explained_variance")[
                -5:
            ]
        )
        for key in ("hint", "secret")
    )
    assert abs(blind) < 0.1 and 0.9 < knowing <= 1


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("a2c", {"eval_env_kwargs": {"level": 2}}),
        pytest.param(
            "dqn",
            {"eval_env": "lab:Reporting", "eval_env_kwargs": {"level": 2}, "background": True, "workers": 1},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_held_out_levels_give_every_score(algorithm, settings, capsys):
    training = {
        "env_kwargs": {"length": 4},
        "eval_every": 128,
        "eval_episodes": 12,
        "info_keys": ["deep.level"],
    }
    result = train(algorithm, "lab:Reporting", best_by="eval_success_rate", **training | settings)
    assert set(logged(result.path, "episode_return")) == {4}
    assert set(logged(result.path, "eval_return")) == set(result.returns) == {12}
    assert set(logged(result.path, "eval_info/deep.level")) == {2}
    assert checkpoints.score_of(checkpoints.best(result.path)) == pytest.approx(1 / 3)

    main(["eval", str(result.path), "--json", "--episodes", "12"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["mean_return"], printed["success_rate"]) == (12, pytest.approx(1 / 3))
    assert paceline.evaluate_run(result.path, 1, env="lab:Reporting").returns == [4]


def test_another_env_has_its_own_arguments_and_must_fit():
    result = train("a2c", "lab:Reporting", env_kwargs={"level": 2}, eval_env="toys:Count")
    assert (
        result.returns
        == paceline.evaluate_run(result.path, 1).returns
        == paceline.evaluate("toys:Count", None, 1)
    )
    with pytest.raises(paceline.UsageError, match="evaluation env does not fit"):
        train("a2c", "lab:Reporting", eval_env="CartPole-v1")


def test_stochastic_evaluation_samples_and_repeats():
    run = train("ppo", "lab:Secret", actor_keys="hint", critic_keys="hint", steps=64).path
    sampled = paceline.evaluate_run(run, 20, stochastic=True)
    assert sampled == paceline.evaluate_run(run, 20, stochastic=True) != paceline.evaluate_run(run, 20)
