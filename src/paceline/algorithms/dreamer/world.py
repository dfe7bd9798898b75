"""The world model: states from a sequence of observations, and sequences imagined from those."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline import parallel_scan
from paceline.nn import legal_actions
from paceline.nn.latent import Decoder, Dense, LatentPolicy
from paceline.training import Batch, Job, scan

from .settings import WorldSettings

_SENSES = ("normalize_obs", "units", "encoder_layers", "convolutions", "depth")
_SIZES = ("actor_layers", "memory_size", "latents", "rssm_units")


def latent_policy(settings: WorldSettings, job: Job, **form: Any) -> LatentPolicy:
    sizes = {name: getattr(settings, name) for name in _SENSES + _SIZES}
    return LatentPolicy(
        job.observation_space, job.action_space, read_as=settings.run.env.read_as, **sizes, **form
    )


class WorldModel(nn.Module):
    """The policy's encoder and RSSM, with the heads that only training needs.

    With an action mask, it learns to predict that too, so that imagined actions are legal ones.
    """

    def __init__(self, policy: LatentPolicy, settings: WorldSettings, reward_outputs: int) -> None:
        super().__init__()
        self.encoder, self.rssm, v3 = policy.encoder, policy.rssm, policy.encoder.v3
        size, head = self.rssm.size, (settings.units, settings.reward_layers, v3)
        self.decoder = Decoder(
            self.encoder, size, settings.units, settings.encoder_layers, settings.convolutions, settings.depth
        )
        self.reward = Dense(size, *head, reward_outputs, 0.0 if v3 else 1.0)
        self.goes_on = Dense(size, *head, 1) if settings.continue_weight else None
        self.legal = Dense(size, *head, policy.actor.size) if policy.masked else None
        self.gamma = settings.gamma

    def observe(self, batch: Batch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Each observation's state and posterior, and what is to be reconstructed. Actions are vectors."""
        rssm, first = self.rssm, batch["first"]
        targets = self.encoder.prepare(batch["obs"], first.device)
        evidence = rssm.from_embedding(self.encoder(targets)).float()
        resets, actions = first[..., None].float(), batch["action"]
        start = evidence.new_zeros(first.shape[1], rssm.size)
        if "state" in batch:  # the policy's, which ends with its last action, and is 0 at an episode's start
            start, last_action = batch["state"].split([rssm.size, rssm.actions], -1)
            resets = torch.cat([torch.zeros_like(resets[:1]), resets[1:]])
            actions = torch.cat([last_action[None], actions[1:]])
        parts = [resets, actions, evidence, rssm.latent.noise(*first.shape, like=first)]

        def step(state: Tensor, inputs: Tensor) -> Tensor:
            starts, action, seen, noise = inputs.split([part.shape[-1] for part in parts], -1)
            return rssm.observe(
                state.masked_fill(starts > 0, 0), action.masked_fill(starts > 0, 0), seen, noise
            )

        states = scan(step, rssm, start, torch.cat(parts, -1))
        return states, rssm.posterior(states[..., : rssm.memory], evidence), targets

    def state_of(self, obs: Any, before: Tensor) -> Tensor:
        """The most probable, given the policy's state before `obs`."""
        rssm = self.rssm
        evidence = rssm.from_embedding(self.encoder(self.encoder.prepare(obs, before.device)))
        return rssm.observe(before[:, : rssm.size], before[:, rssm.size :], evidence, None)

    def errors(self, batch: Batch, states: Tensor, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        """Means over rows: each reconstruction's summed squared error, and the flags' cross-entropies."""
        decoded = self.decoder(states)
        errors = {
            f"{key}_loss": (decoded[key] - x).square().flatten(2).sum(-1).mean() for key, x in targets.items()
        }
        if self.goes_on is not None:
            wanted = self.gamma * ~batch["terminal"]
            losses = functional.binary_cross_entropy_with_logits(
                self.goes_on(states)[..., 0], wanted, reduction="none"
            )
            errors["continue_loss"] = losses.mean()
        if self.legal is not None:
            legal = legal_actions(batch["obs"], states).float()
            errors["mask_loss"] = (
                functional.binary_cross_entropy_with_logits(self.legal(states), legal) * legal.shape[-1]
            )
        return errors

    def discount(self, states: Tensor) -> Tensor:
        """Gamma, times the probability that the episode has not ended by each state."""
        return (
            torch.full_like(states[..., 0], self.gamma)
            if self.goes_on is None
            else self.goes_on(states)[..., 0].sigmoid()
        )

    def mask(self, states: Tensor) -> Tensor | None:
        return None if self.legal is None else self.legal(states) > 0

    def imagine(self, actor: Any, starts: Tensor, horizon: int) -> tuple[Tensor, Tensor]:
        """`horizon` actions and the states after them. No gradient flows from an action to its state."""
        rssm, shape = self.rssm, (horizon, len(starts))
        noises = actor.noise(*shape, like=starts), rssm.latent.noise(*shape, like=starts)

        def step(carried: Tensor, noise: Tensor) -> Tensor:
            state = carried[:, : rssm.size]
            action = actor.act(state.detach(), noise[:, : actor.noise_size], self.mask(state))
            return torch.cat([rssm.imagine(state, action, noise[:, actor.noise_size :]), action], -1)

        used = nn.ModuleList([rssm, actor, *[self.legal] * (self.legal is not None)])  # type: ignore[list-item]
        result = scan(step, used, functional.pad(starts, (0, actor.size)), torch.cat(noises, -1))
        return result[..., rssm.size :], result[..., : rssm.size]


def lambda_returns(reward: Tensor, discount: Tensor, next_value: Tensor, lam: Tensor | float) -> Tensor:
    """`G[t] = reward[t] + discount[t] ((1 - lam) next_value[t] + lam G[t + 1])`; the last only bootstraps."""
    steps = torch.arange(len(reward), device=reward.device)[:, None]
    trace = lam * (steps < len(reward) - 1)
    return parallel_scan(discount * trace, reward + discount * (1 - trace) * next_value)


def running_product(factors: Tensor) -> Tensor:
    """`cumprod` over time, in operations that compile."""
    products = [factors[0]]
    for factor in factors[1:]:
        products.append(products[-1] * factor)
    return torch.stack(products)


def mean_after_actions(losses: Tensor, batch: Batch) -> Tensor:
    """A sequence may start in mid-episode, so the reward at a `first` observation is not known."""
    return losses.masked_fill(batch["first"], 0).sum() / (~batch["first"]).sum().clamp(min=1)
