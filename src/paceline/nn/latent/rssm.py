"""The recurrent state-space model: a deterministic memory, and a stochastic latent drawn given it.

A state is the two side by side. Noise is an argument, so that a step can be computed again exactly.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.nn.latent.layers import Dense, activation, initialized
from paceline.nn.networks import widened


class GaussianLatent(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.outputs, self.noise_size = size, 2 * size, size

    def noise(self, *leading: int, like: Tensor) -> Tensor:
        return torch.randn(*leading, self.size, device=like.device)

    def sample(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """Without noise, the mode."""
        mean, std = self._moments(outputs)
        return mean if noise is None else mean + std * noise

    def kl(self, posterior: Tensor, prior: Tensor) -> Tensor:
        (mean, std), (prior_mean, prior_std) = self._moments(posterior), self._moments(prior)
        spread = (std.square() + (mean - prior_mean).square()) / (2 * prior_std.square())
        return ((prior_std / std).log() + spread - 0.5).sum(-1)

    def _moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = outputs.chunk(2, -1)
        return mean, functional.softplus(raw) + 0.1


class CategoricalLatent(nn.Module):
    """`count` choices among `classes`, each 1% uniform. Samples are one-hot, with their odds' gradient."""

    def __init__(self, count: int, classes: int) -> None:
        super().__init__()
        self.size = self.outputs = count * classes
        self.noise_size, self.classes = count, classes

    def noise(self, *leading: int, like: Tensor) -> Tensor:
        return torch.rand(*leading, self.noise_size, device=like.device)

    def sample(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        probs = self._probs(outputs)
        return (one_hot_draw(probs.detach(), noise) + (probs - probs.detach())).flatten(-2)

    def kl(self, posterior: Tensor, prior: Tensor) -> Tensor:
        probs = self._probs(posterior)
        return (probs * (probs / self._probs(prior)).log()).sum((-2, -1))

    def _probs(self, outputs: Tensor) -> Tensor:
        return 0.99 * outputs.unflatten(-1, (-1, self.classes)).softmax(-1) + 0.01 / self.classes


def one_hot_draw(probs: Tensor, uniform: Tensor | None) -> Tensor:
    """The choice in whose share of 0 to 1 the number `uniform` falls; with None, the mode."""
    places = torch.arange(probs.shape[-1], device=probs.device)
    if uniform is None:
        return (probs.argmax(-1, keepdim=True) == places).to(probs.dtype)
    with torch.autocast(probs.device.type, enabled=False):
        so_far = probs @ (places[:, None] <= places).to(probs.dtype)  # cumsum, which is slow on short rows
    passed = so_far[..., :-1] <= uniform.unsqueeze(-1) * so_far[..., -1:]
    return (passed.sum(-1, keepdim=True) == places).to(probs.dtype)


class GRUCore(nn.Module):
    def __init__(self, memory: int, latent: int, actions: int, units: int) -> None:
        super().__init__()
        self.inputs, self.cell = Dense(latent + actions, units, 1, v3=False), nn.GRUCell(units, memory)

    def forward(self, memory: Tensor, latent: Tensor, action: Tensor) -> Tensor:
        return widened(self.cell(self.inputs(torch.cat([latent, action], -1)), memory))


class BlockCore(nn.Module):
    """A GRU whose large products are block-diagonal."""

    def __init__(self, memory: int, latent: int, actions: int, units: int, blocks: int) -> None:
        super().__init__()
        self.blocks, width = blocks, memory // blocks
        self.inputs = nn.ModuleList(Dense(size, units, 1, v3=True) for size in (memory, latent, actions))
        # One hidden layer over a block of the memory and all three inputs, kept as its two parts.
        fan_in = blocks * (3 * units + width)  # of all blocks together, as in the authors' code
        self.shared = initialized(nn.Linear(3 * units, memory), True, math.sqrt(3 * units / fan_in))
        self.own = _block_weights(blocks, width, width, fan_in)
        self.activation = activation(memory, v3=True)
        self.gates = _block_weights(blocks, width, 3 * width, memory)
        self.gate_bias = nn.Parameter(torch.zeros(blocks, 3 * width))

    def forward(self, memory: Tensor, latent: Tensor, action: Tensor) -> Tensor:
        parts = (memory, latent, action.clamp(-1, 1))
        inputs = torch.cat([layer(part) for layer, part in zip(self.inputs, parts, strict=True)], -1)
        hidden = self.activation(self.shared(inputs) + self._by_block(memory, self.own).flatten(1))
        reset, candidate, update = (self._by_block(hidden, self.gates) + self.gate_bias).chunk(3, -1)
        update = (update - 1).sigmoid()
        return (
            update * (reset.sigmoid() * candidate).tanh() + (1 - update) * memory.view_as(update)
        ).flatten(1)

    def _by_block(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.bmm(x.unflatten(1, (self.blocks, -1)).transpose(0, 1), weights).transpose(0, 1)


def _block_weights(blocks: int, inputs: int, outputs: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(blocks, inputs, outputs)) * 1.1368 * fan_in**-0.5)


class RSSM(nn.Module):
    """With `classes`, V3's form: `latents` categorical choices. With 0, V1's: a Gaussian of that size."""

    def __init__(
        self, embedding: int, actions: int, memory: int, latents: int, classes: int, units: int, blocks: int
    ) -> None:
        super().__init__()
        v3 = classes > 0
        self.latent: Any = CategoricalLatent(latents, classes) if v3 else GaussianLatent(latents)
        self.memory, self.size, self.actions, self.units = memory, memory + self.latent.size, actions, units
        shape = (memory, self.latent.size, actions, units)
        self.core = BlockCore(*shape, blocks) if v3 else GRUCore(*shape)
        self.prior = Dense(memory, units, 2 if v3 else 1, v3, self.latent.outputs)
        # The posterior's first layer, in two parts, so that a whole sequence's observations pass at once.
        shares = [math.sqrt(size / (memory + embedding)) if v3 else 1.0 for size in (embedding, memory)]
        self.from_embedding = initialized(nn.Linear(embedding, units), v3, shares[0])
        self.from_memory = initialized(nn.Linear(memory, units, bias=False), v3, shares[1])
        self.to_posterior = nn.Sequential(activation(units, v3), Dense(units, 0, 0, v3, self.latent.outputs))

    def posterior(self, memory: Tensor, evidence: Tensor) -> Tensor:
        """`evidence` is an observation's embedding, put through `from_embedding`."""
        return self.to_posterior(self.from_memory(memory) + evidence)

    def observe(self, state: Tensor, action: Tensor, evidence: Tensor, noise: Tensor | None) -> Tensor:
        """The state after taking `action` and seeing what came of it."""
        memory = self.core(state[:, : self.memory], state[:, self.memory :], action)
        return torch.cat([memory, self.latent.sample(self.posterior(memory, evidence), noise)], -1)

    def imagine(self, state: Tensor, action: Tensor, noise: Tensor | None) -> Tensor:
        """The state after taking `action`, with nothing seen."""
        memory = self.core(state[:, : self.memory], state[:, self.memory :], action)
        return torch.cat([memory, self.latent.sample(self.prior(memory), noise)], -1)
