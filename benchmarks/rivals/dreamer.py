"""One update of TorchRL's Dreamer losses, from Pendulum's state."""

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import data, envs, modules, objectives
from torchrl.envs.model_based.dreamer import DreamerEnv

from benchmarks.outcomes import parameter_count
from benchmarks.workloads.training import DREAMER

BATCH, LENGTH, HORIZON, MEMORY, LATENTS, UNITS = DREAMER.values()
OBS = 3


class Joined(nn.Sequential):
    def forward(self, *parts):
        return super().forward(torch.cat(parts, -1))


def dense(inputs, layers, outputs):
    return Joined(modules.MLP(inputs, outputs, layers, UNITS, nn.ELU))


def after(*keys):
    return [("next", key) for key in keys]


def torchrl_update(compile_step, device):
    """The update, and the number of parameters in each of the three parts."""
    prior = modules.RSSMPrior(data.Bounded(-1, 1, (1,)), MEMORY, MEMORY, LATENTS, action_dim=1)
    posterior = modules.RSSMPosterior(MEMORY, LATENTS, rnn_hidden_dim=MEMORY, obs_embed_dim=UNITS)
    size, state = MEMORY + LATENTS, ["state", "belief"]
    reward, decoder = dense(size, 1, 1), dense(size, 2, OBS).append(nn.Unflatten(-1, (1, 1, OBS)))
    rollout = modules.RSSMRollout(
        TensorDictModule(
            prior, [*state, "action"], [*after("prior_mean", "prior_std"), "_", *after("belief")]
        ),
        TensorDictModule(
            posterior, after("belief", "encoded_latents"), after("posterior_mean", "posterior_std", "state")
        ),
        compile_step=compile_step,
    )
    encoder = TensorDictModule(
        dense(OBS, 1, UNITS).append(nn.ELU()), after("observation"), after("encoded_latents")
    )
    transition = TensorDictSequential(
        encoder, rollout, TensorDictModule(decoder, after(*state), after("reco_pixels"))
    )
    world = modules.WorldModelWrapper(transition, TensorDictModule(reward, after(*state), after("reward")))

    imagining = TensorDictSequential(TensorDictModule(prior, [*state, "action"], ["_", "_", *state]))
    model_env = DreamerEnv(
        modules.WorldModelWrapper(imagining, TensorDictModule(reward, state, ["reward"])),
        (LATENTS,),
        (MEMORY,),
    )
    primer = envs.TensorDictPrimer(state=data.Unbounded((LATENTS,)), belief=data.Unbounded((MEMORY,)))
    model_env.set_specs_from_env(envs.GymEnv("Pendulum-v1").append_transform(primer))
    actor = modules.ProbabilisticActor(
        TensorDictModule(modules.DreamerActor(1, 2, UNITS), state, ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        default_interaction_type=InteractionType.RANDOM,
    )
    actor(TensorDict(state=torch.zeros(LATENTS), belief=torch.zeros(MEMORY)))
    value = TensorDictModule(dense(size, 2, 1), state, ["state_value"])
    losses = [
        objectives.DreamerModelLoss(world),
        objectives.DreamerActorLoss(actor, value, model_env, imagination_horizon=HORIZON, discount_loss=True),
        objectives.DreamerValueLoss(value, discount_loss=True),
    ]
    for module in (*losses, model_env):
        module.to(device)
    optimizers = [torch.optim.Adam(part.parameters(), 1e-4, fused=True) for part in (world, actor, value)]
    shape, obs = (BATCH, LENGTH), torch.randn(BATCH, LENGTH, OBS)
    flag = torch.zeros(*shape, 1, dtype=torch.bool)
    outcome = {
        "observation": obs,
        "pixels": obs[..., None, None, :],
        "reward": torch.randn(*shape, 1),
        "done": flag,
    }
    starts = {"state": torch.zeros(*shape, LATENTS), "belief": torch.zeros(*shape, MEMORY)}
    batch = TensorDict({**starts, "action": torch.rand(*shape, 1), "next": outcome}, shape).to(device)

    def update():
        passed = batch.copy()
        for loss, optimizer in zip(losses, optimizers, strict=True):
            terms, passed = loss(passed.reshape(-1) if loss is losses[1] else passed)
            optimizer.zero_grad()
            sum(terms.values()).sum().backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 100.0)
            optimizer.step()

    return update, {
        "world": parameter_count(world),
        "actor": parameter_count(actor),
        "value": parameter_count(value),
    }
