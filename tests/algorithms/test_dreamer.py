"""Dreamer's parts against numbers worked by hand, and both forms end to end."""

import functools
import json
import math
from pathlib import Path

import PIL.Image
import pytest
import torch
import yaml
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

import paceline
from learners import learner_and_job
from paceline.algorithms.dreamer.sequences import as_observations
from paceline.algorithms.dreamer.v3 import DreamerV3Settings, LaProp
from paceline.algorithms.dreamer.world import lambda_returns
from paceline.nn.latent.autoencoder import Decoder, LatentEncoder
from paceline.nn.latent.layers import TwoHot
from paceline.nn.latent.rssm import BlockCore, CategoricalLatent, GaussianLatent
from paceline.training import Batches
from plans import merged
from toys import Count, Masked, Picture, Steered, SteeredPicture

BOTH = ["dreamer", "dreamer-v3"]
TINY = {
    "batch_size": 3,
    "sequence_length": 7,
    "horizon": 3,
    "memory_size": 8,
    "latents": 2,
    "units": 8,
    "rssm_units": 8,
}
TINY |= {"depth": 2, "device": "cpu", "warmup_steps": 32}


def learn(agent, batch):
    """From a batch whose actions are vectors already."""
    as_in_replay = batch | {"action": agent.actions}
    return agent.learn(Batches(as_in_replay, size=1, first=1001))


def agent_and_batch(algorithm, end="trunc", **settings):
    source = functools.partial(Steered, 4, end)
    agent, job = learner_and_job(algorithm, source, **TINY | {"collector": "async", "workers": 1} | settings)
    env, agent.settings = paceline.make_env(source, 3, seed=0), job.settings
    batch = as_observations(paceline.Collector(env, None, 6).collect())  # 0 1 2 3 4 100 101
    agent.calibrate(batch["obs"])
    agent.actions = batch["action"]
    return agent, batch | {"action": agent.policy.actor.to_vector(batch["action"])}


def make_constant(network, *outputs):
    with torch.no_grad():
        network[-1].weight.zero_(), network[-1].bias.copy_(torch.tensor(outputs))


@pytest.mark.parametrize("end", ["term", "trunc"])
def test_sequences_hold_final_observations_and_what_led_to_each(end):
    rollout = paceline.Collector(functools.partial(Count, 2, end), None, 7).collect()
    rollout["action"] = torch.arange(7)[:, None]
    batch = {
        key: value.flatten().tolist()
        for key, value in as_observations({k: v[1:] for k, v in rollout.items()}).items()
    }
    assert batch["obs"] == [1, 2, 100, 101, 102, 200, 201]
    assert batch["first"] == [1, 0, 1, 0, 0, 1, 0] and batch["reward"] == [0, 1, 0, 1, 1, 0, 1]
    assert [batch["action"][t] for t in (1, 3, 4, 6)] == [1, 2, 3, 4]
    assert batch["terminal"] == [end == "term" and t in (1, 4) for t in range(7)]


@pytest.mark.parametrize("algorithm", BOTH)
def test_nothing_crosses_an_episodes_start(algorithm):
    agent, batch = agent_and_batch(algorithm)
    changed = {key: value.clone() for key, value in batch.items()}
    changed["obs"][:5] += 30
    changed["action"][:6] *= -1  # up to and including the one that the start's own row holds
    states = [(torch.manual_seed(1), agent.world.observe(one)[0])[1] for one in (batch, changed)]
    assert torch.equal(states[0][5:], states[1][5:]) and not torch.equal(states[0][4], states[1][4])


@pytest.mark.parametrize("algorithm", BOTH)
def test_the_policy_keeps_the_states_that_the_model_would_infer(algorithm, monkeypatch):
    agent, _ = agent_and_batch(algorithm)
    latent = agent.policy.rssm.latent
    monkeypatch.setattr(latent, "noise", lambda *shape, like: torch.full((*shape, latent.noise_size), 0.3))
    rollout = paceline.Collector(functools.partial(Steered, 9), agent.policy, 6).collect()
    batch = as_observations(rollout)
    states = agent.world.observe(batch | {"action": agent.policy.actor.to_vector(batch["action"])})[0]
    assert_close(states[:5], rollout["state"][1:, :, : agent.policy.rssm.size], atol=1e-4, rtol=1e-4)

    later = as_observations({key: value[2:] for key, value in rollout.items()})  # from its stored state
    from_there = agent.world.observe(later | {"action": agent.policy.actor.to_vector(later["action"])})[0]
    assert_close(from_there, states[2:], atol=1e-4, rtol=1e-4)


def test_new_runs_mix_the_actor_store_latents_and_have_bins_for_their_discount_but_old_ones_do_not():
    def of_new_run(**given):
        return merged("dreamer-v3", "CartPole-v1", **given)

    old, new, far = DreamerV3Settings.read({}), of_new_run(), of_new_run(gamma=0.9999)
    assert (old.stored_latents, old.actor_unimix, new.stored_latents) == (False, 0, True)
    assert (new.bins, new.reach) == (old.bins, old.reach) and TwoHot(far.bins, far.reach).bins[-1] > 3e4

    actor = learner_and_job(
        "dreamer-v3", Masked, **TINY, actor_unimix=new.actor_unimix, collector="async", workers=1
    )[0].policy.actor
    make_constant(actor.network, 99.0, 0.0, 0.0, 0.0, 0.0)
    mask = torch.tensor([[True, True, False, False, False]])
    probs = actor(torch.zeros(1, actor.network[0].in_features), mask).log_probs.exp()
    assert probs[0].tolist() == pytest.approx([0.995, 0.005, 0, 0, 0], abs=1e-6)


def test_the_block_gru_starts_at_the_scale_of_all_its_blocks():
    core = BlockCore(memory=512, latent=8, actions=2, units=64, blocks=8)
    deviations = [weight.std().item() for weight in (core.own, core.shared.weight, core.gates)]
    assert deviations == pytest.approx([2048**-0.5, 2048**-0.5, 512**-0.5], rel=0.03)


def test_two_hot():
    two_hot = TwoHot(5, 2 * math.log(2))  # bins at -3, -1, 0, 1 and 3
    encoded = two_hot.encode(torch.tensor([1.5, -0.25, 0, 99]))
    assert_close(
        encoded,
        torch.tensor([[0, 0, 0, 0.75, 0.25], [0, 0.25, 0.75, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1]]),
    )
    assert_close(two_hot.mean(encoded.log()), torch.tensor([1.5, -0.25, 0, 3]))
    assert TwoHot(255, 20).mean(torch.zeros(255)) == 0


def test_the_latents():
    a, b = torch.randn(2, 4, 6)
    normals = [Normal(x[:, :3], nn.functional.softplus(x[:, 3:]) + 0.1) for x in (a, b)]
    assert_close(GaussianLatent(3).kl(a, b), kl_divergence(*normals).sum(-1))
    mixed = [Categorical(0.99 * x.view(4, 2, 3).softmax(-1) + 0.01 / 3) for x in (a, b)]
    latent = CategoricalLatent(2, 3)
    assert_close(latent.kl(a, b), kl_divergence(*mixed).sum(-1))
    samples = latent.sample(a.requires_grad_().expand(20_000, 4, 6), latent.noise(20_000, 4, like=a))
    assert set(samples.unique().tolist()) == {0, 1} and samples.requires_grad
    assert_close(samples.mean(0), mixed[0].probs.flatten(1), atol=0.015, rtol=0)


def test_lambda_returns():
    reward, discount, next_value = torch.tensor([[1.0, 2, 3], [0.5, 0, 0.5], [10, 20, 30]])[..., None]
    assert lambda_returns(reward, discount, next_value, 0.5)[:, 0].tolist() == [1 + 0.5 * (5 + 1), 2, 18]


def test_laprop_clips_by_the_weights_norm_and_normalises_before_momentum():
    optimizer = LaProp([weight := nn.Parameter(torch.tensor([10.0]))], 1.0)
    for gradient in (100.0, -1.0):
        weight.grad = torch.tensor([gradient])
        optimizer.step()
    rms = math.sqrt((0.999 * 3**2 + 1) / 1.999)  # the first was clipped to 3, and took a step of 1
    assert weight.item() == pytest.approx(9 - (0.9 - 1 / rms) / 1.9)


@pytest.mark.parametrize(("end", "ended"), [("term", 1 / 7), ("trunc", 0)])
def test_the_terms_of_dreamer(end, ended):
    agent, batch = agent_and_batch("dreamer", end, gamma=0.9, lam=0.5, free_nats=0.1, normalize_obs=False)
    world = agent.world
    (
        make_constant(world.decoder.mlp, 1),
        make_constant(world.reward, 3),
        make_constant(world.goes_on, math.log(3)),
    )
    make_constant(world.rssm.to_posterior[-1], 1, 1, 0, 0), make_constant(world.rssm.prior, 0, 0, 0, 0)
    make_constant(agent.value, 8)

    loss, terms = agent.updates["world"].loss(batch)
    vector, kl = (1 + 0 + 1 + 4 + 9 + 99**2 + 100**2) / 7, 1 / (math.log(2) + 0.1) ** 2
    wanted = 0.9 * (1 - ended)
    goes_on = -(wanted * math.log(0.75) + (1 - wanted) * math.log(0.25))
    assert [
        terms[name].item() for name in ("vector_loss", "reward_loss", "continue_loss", "kl")
    ] == pytest.approx([vector, 4, goes_on, kl])
    weights = agent.settings
    assert loss.item() == pytest.approx(
        weights.vector_weight * vector / 2
        + weights.reward_weight * 2
        + weights.continue_weight * goes_on
        + kl
    )

    loss, imagined = agent.updates["actor"].loss(terms | batch)
    later = 3 + 0.75 * 8
    sooner = 3 + 0.75 * (0.5 * 8 + 0.5 * later)
    assert loss.item() == pytest.approx(-(1 - ended) * (sooner + 0.75 * later) / 2)
    value_loss = 0.5 * (1 - ended) * ((sooner - 8) ** 2 + 0.75 * (later - 8) ** 2) / 2
    assert agent.updates["value"].loss(imagined)[0].item() == pytest.approx(value_loss)


@pytest.mark.parametrize("end", ["term", "trunc"])
def test_the_terms_of_dreamer_v3(end, monkeypatch):
    settings = {"gamma": 0.5, "lam": 0.5, "bins": 5, "reach": 2 * math.log(2), "classes": 2, "horizon": 2}
    agent, batch = agent_and_batch("dreamer-v3", end, **settings, free_nats=0.3, entropy_coef=0.1)
    world, loss, odds = (
        agent.world,
        agent.loss,
        [0.05, 0.1, 0.2, 0.25, 0.4],
    )  # over -3, -1, 0, 1, 3: a mean of 1.2
    (
        make_constant(world.reward, -99, -99, -99, 0, -99),
        make_constant(world.goes_on, 0),
    )  # 1, and a discount of 0.5
    make_constant(loss.value, *map(math.log, odds)), make_constant(loss.slow_value, -99, -99, 0, -99, -99)
    make_constant(world.rssm.to_posterior[-1], 99, 0, 99, 0), make_constant(world.rssm.prior, 0, 0, 0, 0)
    make_constant(loss.actor.network, 0, -2)  # a deviation of 0.55
    monkeypatch.setattr(loss.actor, "noise", lambda *shape, like: torch.ones(*shape, 1))
    loss.percentiles.copy_(torch.tensor([1.0, 5]))
    _, terms = loss(batch)

    def cross_entropy(value):  # with a value from 1 to 3, and with the slow critic's 0
        return -((3 - value) / 2 * math.log(0.25) + (value - 1) / 2 * math.log(0.4)) - math.log(0.2)

    kl = 2 * (0.995 * math.log(1.99) + 0.005 * math.log(0.01))
    assert [
        terms[name].item() for name in ("dynamics_loss", "representation_loss", "reward_loss")
    ] == pytest.approx([kl, kl, 0], abs=1e-5)
    returns, weights = [1 + 0.5 * (0.6 + 0.8), 1.6], [0.5, 0.25]
    entropy = (
        math.log(0.55 * math.sqrt(2 * math.pi)) + 0.5
    )  # one deviation out, the log density is minus this
    gains = [w * ((r - 1.2) / 4 * -entropy + 0.1 * entropy) for w, r in zip(weights, returns, strict=True)]
    assert terms["actor_loss"].item() == pytest.approx(-sum(gains) / 2, rel=1e-4)
    value_loss = sum(w * cross_entropy(r) for w, r in zip(weights, returns, strict=True)) / 2
    assert terms["value_loss"].item() == pytest.approx(value_loss, rel=1e-4)

    replayed = [1 if end == "term" else 1 + 0.5 * 1.7]
    for _ in range(3):
        replayed.append(1 + 0.5 * (0.5 * 1.7 + 0.5 * replayed[-1]))
    replay_loss = (
        sum(map(cross_entropy, [*replayed, 1 + 0.5 * 1.7])) / 6
    )  # nothing from the final observation
    assert terms["replay_value_loss"].item() == pytest.approx(replay_loss, rel=1e-4)


def test_which_parameters_each_of_v3s_terms_reaches():
    agent, batch = agent_and_batch("dreamer-v3", free_nats=0)
    world, loss = agent.world, agent.loss
    parts = {
        "encoder": world.encoder,
        "prior": world.rssm.prior,
        "reward": world.reward,
        "actor": loss.actor,
        "value": loss.value,
    }
    expected = {
        "world_loss": "encoder prior reward",
        "actor_loss": "actor",
        "value_loss": "value",
        "replay_value_loss": "encoder value",
        "representation_loss": "encoder",
    }
    terms = loss(batch)[1]
    for term, names in expected.items():
        gradients = torch.autograd.grad(
            terms[term],
            [next(part.parameters()) for part in parts.values()],
            retain_graph=True,
            allow_unused=True,
        )
        assert [name for name, g in zip(parts, gradients, strict=True) if g is not None] == names.split(), (
            term
        )


@pytest.mark.parametrize("algorithm", BOTH)
@pytest.mark.slow
def test_the_traced_update_does_what_the_eager_one_does(algorithm, pretend_cuda_graphs):
    def metrics(**settings):
        agent, batch = agent_and_batch(algorithm, **settings)
        return [learn(agent, batch) for _ in range(3)]

    assert_close(metrics(cuda_graph=True), metrics(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("algorithm", BOTH)
def test_20_native_steps_equal_20_eager_ones(algorithm, caplog):
    def outcome(**settings):
        agent, batch = agent_and_batch(algorithm, **settings)
        metrics = [learn(agent, batch) for _ in range(20)]
        return metrics, agent.policy.state_dict(), agent.world.state_dict()

    assert_close(outcome(compile=True, compile_backend="native"), outcome(), atol=1e-4, rtol=1e-3)
    assert "native" not in caplog.text  # it neither failed nor left anything to torch


def test_all_three_losses_go_to_the_chosen_compiler(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "paceline.runtime.torch_private.compiler",
        lambda *choice: asked.append(choice) or (lambda graph, _: graph),
    )
    choices = {"compile_backend": "eager", "compile_mode": "max-autotune"}
    agent, _ = agent_and_batch("dreamer", compile=True, **choices)
    assert asked == 3 * [("eager", "max-autotune")]
    assert [name for name, update in agent.updates.items() if update.compiled] == ["world", "actor", "value"]


@pytest.mark.parametrize("algorithm", BOTH)
def test_it_runs_under_autocast(algorithm):
    agent, batch = agent_and_batch(algorithm, autocast="bfloat16")
    exact, _ = agent_and_batch(algorithm)
    seen = set()
    for layer in agent.world.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    losses = [(torch.manual_seed(1), learn(one, batch)["world_loss"])[1] for one in (agent, exact)]
    assert_close(*losses, atol=0, rtol=0.1)
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize(
    ("convolutions", "size", "features"),
    [("v1", 64, 2 * 2 * 16), ("v3", 32, 2 * 2 * 8), ("strided", 24, 3 * 3 * 8)],
)
def test_each_kind_of_convolutions_gives_the_picture_back_at_its_size(convolutions, size, features):
    encoder = LatentEncoder(
        Box(0, 255, (2, size, size, 3), "uint8"), convolutions == "v3", None, False, 4, 1, convolutions, 2
    )
    prepared = encoder.prepare(torch.full((5, 1, 2, size, size, 3), 255, dtype=torch.uint8), "cpu")
    assert encoder(prepared).shape == (5, 1, features) and prepared["image"].unique() == 0.5
    assert Decoder(encoder, 7, 4, 1, convolutions, 2)(torch.zeros(5, 1, 7))["image"].shape == (
        5,
        1,
        6,
        size,
        size,
    )


def train(algorithm, env, **settings):
    return paceline.train(
        algorithm, env, **TINY | {"quiet": True, "train_ratio": 3, "eval_episodes": 2} | settings
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "more"),
    [
        pytest.param("dreamer", SteeredPicture, {"eval_every": 100}, marks=pytest.mark.slow),
        pytest.param(
            "dreamer-v3", "dmc/cartpole-balance", {"pixels": True, "step_limit": 10}, marks=pytest.mark.slow
        ),
    ],
)
def test_from_pixels_with_background_collection_and_the_profiler(algorithm, env, more):
    profiling = {"profile": True, "profile_skip": 0, "profile_workers": [0], "publish_every": 2}
    result = train(algorithm, env, steps=160, image_size=16, out="a", **profiling, **more)
    learner, worker = (
        {event["name"] for event in json.loads(Path(f"a/profile/{who}.json").read_text())["traceEvents"]}
        for who in ("learner", "worker-0")
    )
    assert learner >= {"wait", "sample", "publish"} and worker >= {
        "load weights",
        "policy",
        "env",
        "write to replay",
    }
    lines = [json.loads(line) for line in Path("a/metrics.jsonl").read_text().splitlines()]
    assert (lines[-1]["step"], lines[-1]["updates"]) == (160, 18) and lines[-1]["image_loss"] > 0
    assert [line["eval_return"] for line in lines if "eval_step" in line] == [3] * ("eval_every" in more)
    with PIL.Image.open("a/dreams.gif") as video:
        assert video.n_frames == 7 and video.size == (254, 254)  # 3 x 3 tiles, enlarged
    assert paceline.evaluate_run("a", 2).returns == pytest.approx(result.returns)


@pytest.mark.slow
def test_without_the_background_a_seed_repeats_and_a_mask_is_obeyed():
    for out in "ab":
        train("dreamer-v3", Masked, steps=100, background=False, out=out)  # an illegal action raises
    a, b = (Path(out, "checkpoints/000000000100/policy.safetensors").read_bytes() for out in "ab")
    assert a == b


@pytest.mark.parametrize(
    ("algorithm", "preset", "sizes"),
    [
        ("dreamer", "paper", {"memory_size": 200, "latents": 30, "units": 400, "depth": 32, "horizon": 15}),
        ("dreamer-v3", "size1m", {"memory_size": 512, "units": 64, "classes": 4, "depth": 4, "bins": 255}),
    ],
)
def test_a_papers_networks_take_an_update(algorithm, preset, sizes):
    brief = {"steps": 16, "warmup_steps": 8, "batch_size": 2, "sequence_length": 4, "train_ratio": 1}
    brief |= {"num_envs": 1, "background": False, "video": False, "eval_episodes": 1, "compile": False}
    paceline.train(algorithm, SteeredPicture, preset=preset, out="a", quiet=True, device="cpu", **brief)
    assert yaml.safe_load(Path("a/config.yaml").read_text()).items() >= (sizes | {"image_size": 64}).items()
    line = json.loads(Path("a/metrics.jsonl").read_text().splitlines()[-1])
    assert line["updates"] == 1 and 0 < line["image_loss"] < math.inf


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": 20}, "multiples of 8, not 20 x 20"),
        ({"convolutions": "v1"}, "need images 64 x 64"),
        ({"buffer_size": 6}, "need a buffer_size of at least 16"),
        ({"warmup_steps": 3}, "warmup_steps must be at least 7"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(settings, message, monkeypatch):
    monkeypatch.setattr("paceline.workers.group.WorkerProcess", None)
    with pytest.raises(paceline.UsageError, match=message):
        train("dreamer-v3", Picture, **settings)
    assert not Path("runs").exists()
