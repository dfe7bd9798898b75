"""Every algorithm as it is put together: its targets, its three ways to update, its loops, and learning."""

import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Dict
from torch import nn
from torch.testing import assert_close

import paceline
from learners import learner_and_job
from paceline.training import Batches
from paceline.training.loops.batch_sources import online_source
from paceline.training.loops.statistics import ReplayStatistics
from processes import run_python
from runs import check_impala_goes_on_without_a_stalled_env
from toys import Count, Cue, Echo, Masked, Picture, Reach, Steered

ON_POLICY, OFFLINE = ["ppo", "a2c", "reinforce"], ["bc", "td3-bc", "cql", "iql"]
OFF_POLICY = ["dqn", "rainbow", "ddpg", "td3", "sac", "redq", "flash-sac"]
ALGORITHMS = ON_POLICY + OFF_POLICY + OFFLINE
LEARN_FROM_ANY_DATA = [name for name in ALGORITHMS if name != "bc"]
DISCRETE = ("dqn", "rainbow")
FAR = {"scale": 1e3, "offset": 5e4, "low": 200.0, "high": 900.0, "pay": 1e3}
TINY = {"scale": 1e-5, "low": -1e-3, "high": 2e-3, "pay": 1e-4}


def train(algorithm, env, **settings):
    return paceline.train(algorithm, env, **{"quiet": True, "device": "cpu", **settings})


def recorded(env, steps, **settings):
    """A dataset of random actions."""
    run = train("a2c", env, steps=1, eval_episodes=0, **settings).path
    return paceline.record(run, steps, run / "dataset", random=1.0, env=env).path


def agent_and_batch(algorithm, end="term", source=None, steps=6, **settings):
    """By default, an agent whose critics all give 5, and its batch of two episodes of `Count(3)`."""
    is_flat, settings = source is None, {"num_envs": 1} | settings
    source = source or functools.partial(Count if algorithm in DISCRETE else Steered, 3, end)
    settings |= {"dataset": recorded(source, 6)} if algorithm in OFFLINE else {}
    agent, job = learner_and_job(algorithm, source, **{"gamma": 0.9, "normalize_reward": False} | settings)
    agent.job, agent.loss = job, agent.update.loss
    for name, module in agent.loss.named_children():
        if is_flat and name.endswith(("critic", "critics", "value")):
            for network in [
                m for m in module.modules() if isinstance(m, paceline.nn.MLP | paceline.nn.Critics)
            ]:
                last = getattr(network, "layers", network)[-1]
                nn.init.zeros_(last.weight), nn.init.constant_(last.bias, 5)
    rollout = paceline.Collector(source, agent.policy, steps, seed=0).collect()
    if algorithm in ON_POLICY:
        return agent, next(iter(next(iter(agent.batches(rollout)))))
    if settings.get("recurrent"):
        (sequences := online_source(job.settings, job)).buffer.add_rollout(rollout)
        return agent, sequences.sample()
    sampler = paceline.PrioritizedSampler() if settings.get("prioritized") else paceline.UniformSampler()
    buffer = job.buffer(sampler, 100, n_step=job.settings.flat()["n_step"], gamma=0.9)
    buffer.add_rollout(rollout)
    return agent, buffer.sample(6) if settings.get("prioritized") else buffer.get(buffer.indices())


@pytest.mark.parametrize(("end", "expected"), [("term", 1), ("both", 1), ("trunc", 5.5)])
@pytest.mark.parametrize("algorithm", [x for x in ALGORITHMS if x not in ("bc", "rainbow", "flash-sac")])
def test_targets_bootstrap_only_through_truncation(algorithm, end, expected):
    settings = (
        {"n_step": 1} if algorithm == "dqn" else {"alpha": 1e-12} if algorithm in ("sac", "redq") else {}
    )
    agent, batch = agent_and_batch(algorithm, end, **settings)
    last = batch["obs"][:, 0] % 100 == 2
    if algorithm in ON_POLICY:
        assert batch["target"][last].tolist() == pytest.approx([expected] * 2)
    else:
        assert agent.loss(batch)[1]["error"][last].tolist() == pytest.approx([abs(5 - expected)] * 2)
        assert batch["reward"].tolist() == [1] * 6


def state_after_updates(algorithm, count=5, **settings):
    if algorithm == "flash-sac":  # batch norm cancels some gradients, and Adam would follow their rounding
        settings |= {"lr": 1e-7, "source": Reach, "steps": 90}
    agent, batch = agent_and_batch(algorithm, "trunc", **{"hidden": (8,)} | settings)
    torch.manual_seed(1)
    for number in range(1, count + 1):
        agent.schedule(1 - number / (2 * count))
        metrics = agent.learn(Batches(batch, first=number))
    assert agent.job.backends[0] == settings.get("compile_backend")
    state = agent.update.state_dict()
    return (
        state["loss"],
        state["optimizers"][0]["state"],
        {k: x if torch.is_tensor(x) else float(x) for k, x in metrics.items()},
    )


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((name, {"hidden": (32, 32)}) for name in ALGORITHMS),
        ("ppo", {"recurrent": "lstm", "sequence_length": 2}),
        ("a2c", {"recurrent": "gru", "sequence_length": 2, "share": "all", "entropy_coef": 0.1}),
        ("dqn", {"huber": True, "double": False, "target_every": 3}),
        *(
            (name, {"source": Masked, "steps": 30})
            for name in ("ppo", "reinforce", "dqn", "sac", "redq", "rainbow", "bc", "cql", "iql")
        ),
        ("dqn", {"source": Masked, "steps": 30, "recurrent": "lstm", "batch_size": 16, "memory_size": 8}),
        ("sac", {"steps": 30, "recurrent": "gru", "batch_size": 16, "memory_size": 8}),
        ("rainbow", {"distribution": "quantile", "atoms": 8, "noisy": False}),
        ("td3", {"layer_norm": True}),
        ("sac", {"prioritized": True, "max_grad_norm": 0.1, "learn_alpha": False}),
    ],
    ids=str,
)
def test_20_native_steps_equal_20_eager_ones(algorithm, settings, caplog):
    native = state_after_updates(algorithm, 20, compile=True, compile_backend="native", **settings)
    assert_close(native, state_after_updates(algorithm, 20, **settings), atol=2e-5, rtol=1e-3)
    assert "native" not in caplog.text  # nothing was left to torch


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *(
            pytest.param(
                name,
                {},
                marks=[pytest.mark.slow] * (name not in ("ppo", "a2c", "dqn", "td3", "sac", "bc", "cql")),
            )
            for name in ALGORITHMS
        ),
        ("ppo", {"recurrent": "lstm", "sequence_length": 2}),
    ],
)
def test_one_captured_graph_does_what_the_eager_update_does(algorithm, settings, pretend_cuda_graphs):
    captured = state_after_updates(algorithm, cuda_graph=True, **settings)
    assert_close(captured, state_after_updates(algorithm, cuda_graph=False, **settings), atol=2e-4, rtol=1e-3)
    assert len(pretend_cuda_graphs) == (2 if algorithm in ("td3", "td3-bc", "redq", "flash-sac") else 1)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac", "rainbow", "flash-sac"])
def test_inductors_graph_does_too(algorithm):
    compiled = state_after_updates(algorithm, compile=True, compile_backend="inductor")
    assert_close(compiled, state_after_updates(algorithm), atol=2e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("algorithm", LEARN_FROM_ANY_DATA)
def test_a_real_cuda_graph_learns(algorithm, compile):
    assert_learns(algorithm, device="cuda", cuda_graph=True, compile=compile)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_under_autocast_layers_are_in_half_precision_and_the_loss_is_close(algorithm, dtype):
    losses = []
    for autocast in (dtype, None):
        agent, batch = agent_and_batch(algorithm, hidden=(8,), autocast=autocast)
        seen = set()
        for layer in agent.loss.modules():
            if isinstance(layer, nn.Linear | paceline.nn.Critics):
                layer.register_forward_hook(lambda _, inputs, output, seen=seen: seen.add(output.dtype))
        losses.append(agent.update(batch)["loss"])
        assert seen == {getattr(torch, autocast or "float32")}
    assert losses[0].dtype is torch.float32
    assert_close(*losses, atol=0.3, rtol=0.1)


def assert_learns(algorithm, scales=FAR, **settings):
    if algorithm in DISCRETE:
        settings |= {"gamma": 0.5, "lr": 5e-3} if algorithm == "rainbow" else {}
        assert train(algorithm, Masked, steps=1500, warmup_steps=300, **settings).mean_return >= 9.5
        return
    steps = {"ppo": 12_000, "a2c": 25_000, "reinforce": 40_000, "redq": 700, "cql": 1200, "iql": 1500}
    if algorithm in OFFLINE:
        settings |= {"dataset": recorded(Reach, 3000, env_kwargs=scales), "eval_every": 10**6}
    if algorithm not in ON_POLICY:
        settings |= {"hidden": (32, 32), "lr": 3e-3, "gamma": 0.9, "tau": 0.02, "batch_size": 64}
    if algorithm == "flash-sac":
        settings["hidden"], steps[algorithm] = (16,), 3000
    settings |= {"value_weight": 20} if algorithm == "td3-bc" else {}  # the data is random
    settings |= {"warmup_steps": 400} if algorithm in OFF_POLICY else {}
    result = train(algorithm, Reach, steps=steps.get(algorithm, 1800), env_kwargs=scales, **settings)
    assert result.mean_return / scales["pay"] > -6  # staying still scores -20


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x in ("reinforce", "redq", "flash-sac", "cql")))
        for x in LEARN_FROM_ANY_DATA
    ],
)
def test_it_learns_far_from_unit_scale(algorithm):
    assert_learns(algorithm, TINY if algorithm in ("td3", "reinforce", "iql") else FAR)


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param("a2c", marks=pytest.mark.slow),
        "reinforce",
        "dqn",
        "sac",
        pytest.param("redq", marks=pytest.mark.slow),
        "cql",
        "iql",
    ],
)
def test_every_discrete_algorithm_obeys_the_mask_and_learns_under_it(algorithm):
    settings = (
        {"steps": 15_000}
        if algorithm in ON_POLICY
        else {"steps": 400, "hidden": (32,), "lr": 1e-2, "gamma": 0.5}
    )
    settings |= {"dataset": recorded(Masked, 500)} if algorithm in OFFLINE else {}
    settings |= {"warmup_steps": 200, "prioritized": True, "n_step": 2} if algorithm in OFF_POLICY else {}
    assert train(algorithm, Masked, **settings).mean_return >= 8  # an illegal action raises; chance is 5


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        pytest.param("ppo", {"collector": "async"}, marks=pytest.mark.slow),
        pytest.param("reinforce", {"collector": "async"}, marks=pytest.mark.slow),
        pytest.param("a2c", {"collector": "sync", "rollout_steps": 16}, marks=pytest.mark.slow),
        pytest.param("sac", {"background": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_learns_through_workers(algorithm, settings):
    assert_learns(algorithm, out="a", **settings)
    last = json.loads(Path("a/metrics.jsonl").read_text().splitlines()[-1])
    assert algorithm in ON_POLICY or (last["step"], last["updates"]) == (1800, 1400)


def test_under_lag_advantages_are_corrected_and_steps_are_measured_from_the_present_policy():
    agent, _ = agent_and_batch("ppo", collector="async", workers=1, lam=1.0)
    rollout = paceline.Collector(Steered, agent.policy, 3).collect()
    halved = rollout | {"log_prob": rollout["log_prob"] + np.log(2)}  # every ratio is 1/2
    data = agent.model.advantages(halved, agent.update)
    # Errors are 0.5, 0.5 and -4. Each term is halved, and halved again for each step that leads to it.
    assert data["advantage"][:, 0].tolist() == pytest.approx(
        [0.25 + 0.45 * (0.25 - 0.9), 0.25 - 0.9, -2], abs=1e-4
    )
    assert_close(data["log_prob"], rollout["log_prob"], atol=1e-5, rtol=1e-5)


def test_reinforce_holds_steps_back_until_their_episode_has_ended():
    envs = [functools.partial(Count, n) for n in (3, 5)]
    agent, _ = learner_and_job(
        "reinforce", envs, num_envs=2, gamma=1.0, normalize_reward=False, baseline=False
    )
    collector = paceline.Collector(envs, agent.policy, 2)
    rounds = [
        sorted(
            (int(obs), int(target))
            for batches in agent.batches(collector.collect())
            for batch in batches
            for obs, target in zip(batch["obs"][batch["valid"]], batch["target"][batch["valid"]], strict=True)
        )
        for _ in range(3)
    ]
    assert rounds[:2] == [[], [(0, 3), (1, 2), (2, 1)]]
    assert rounds[2] == [(0, 5), (1, 4), (2, 3), (3, 2), (4, 1), (100, 3), (101, 2), (102, 1)]


@pytest.mark.parametrize(
    ("algorithm", "cell"), [("ppo", "gru"), pytest.param("a2c", "lstm", marks=pytest.mark.slow)]
)
def test_a_recurrent_policy_remembers(algorithm, cell):
    settings = (
        {"epochs": 4, "lr": 5e-3, "rollout_steps": 32} if algorithm == "ppo" else {"lr": 1e-2, "hidden": ()}
    )
    result = train(
        algorithm, Cue, steps=12_000, env_kwargs={"delay": 2}, recurrent=cell, eval_episodes=40, **settings
    )
    assert result.mean_return > 0.9 and paceline.evaluate_run(result.path, 40).returns == result.returns


@pytest.mark.parametrize(("share", "common"), [("encoder", 6), ("all", 10), ("nothing", 0)])
def test_what_actor_and_critic_share(share, common):
    loss = learner_and_job("ppo", Picture, share=share)[0].loss
    actor, critic = ({*loss.trunk.parameters(), *part.parameters()} for part in (loss.actor, loss.critic))
    assert len(actor & critic) == common


def seeing_both():
    space = Dict(image=Picture.observation_space, state=Box(0, 255, (1,)))
    return gymnasium.wrappers.TransformObservation(
        Picture(), lambda x: {"image": x, "state": np.float32(x[0, 0, 1:2])}, space
    )


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_stacked_images_beside_a_vector_train_the_cnn(algorithm):
    settings = {"steps": 40, "warmup_steps": 24, "batch_size": 4, "frame_stack": 2, "keep_checkpoints": 20}
    train(algorithm, seeing_both, out="a", **settings)
    first, *_, last = sorted(Path("a/checkpoints").iterdir())
    before, after = (safetensors.torch.load_file(path / "policy.safetensors") for path in (first, last))
    assert not torch.equal(*(weights["encoder.cnns.0.convolutions.0.weight"] for weights in (before, after)))


def test_warm_up_actions_are_uniform_in_the_envs_units_and_one_mapping_serves_both_phases():
    env, (agent, _) = paceline.make_env(Echo, seed=0), learner_and_job("td3", Echo)
    collector = paceline.Collector(env, agent.policy, 10_000, warmup_steps=10_000)
    warm_up, acted = collector.collect(), collector.collect(100)
    assert warm_up["next_obs"].mean() == pytest.approx(15, abs=0.15) and warm_up[
        "next_obs"
    ].std() == pytest.approx(2.89, abs=0.1)
    for rollout in (warm_up, acted):
        assert_close(15 + 5 * agent.update.loss.actions.to_raw(rollout["action"]), rollout["next_obs"])


@pytest.mark.slow
def test_two_td3_runs_in_fresh_processes_are_the_same_bit_for_bit():
    for out in "ab":
        flags = f"--steps 110 --warmup-steps 100 --device cpu --eval-episodes 0 --out {out}".split()
        assert run_python("-m", "paceline", "train", "td3", "Pendulum-v1", *flags).returncode == 0
    a, b = (Path(out, "checkpoints/000000000110/policy.safetensors").read_bytes() for out in "ab")
    assert a == b


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("dqn", {"warmup_steps": 40, "buffer_size": 200}), ("ppo", {"rollout_steps": 32, "epochs": 1})],
)
def test_the_atari_preset_runs(algorithm, settings):
    result = train(
        algorithm,
        "ALE/Pong-v5",
        steps=64,
        num_envs=2,
        batch_size=8,
        eval_episodes=0,
        env_kwargs={"max_num_frames_per_episode": 120},
        **settings,
    )
    assert json.loads((result.path / "metrics.jsonl").read_text().splitlines()[-1])["updates"] > 0


def test_a_sparse_reward_is_scaled_from_its_first_showing():
    statistics = ReplayStatistics(lambda obs: None, scale_rewards=True)
    statistics.calibrate(lambda: {"obs": None, "reward": torch.zeros(2)})
    assert statistics.scaled_reward({"obs": None, "reward": torch.tensor([0, 1e6])}, 1).tolist() == [0, 1]


@pytest.mark.slow
def test_impala_never_waits_for_its_slowest_env():
    check_impala_goes_on_without_a_stalled_env()
