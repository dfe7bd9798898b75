"""Action distributions. `log_prob` and `entropy` are summed over an action's entries.

Unlike torch's they check only shapes: checking values would cost more than the maths and wait for the device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paceline.errors import require_shape

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
TANH_LIMIT = 1 - 1e-6  # keeps atanh finite


class Categorical:
    """One of `logits.shape[-1]` choices. Where `mask` is false, a choice has probability zero."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        if mask is not None:  # finite, so that the entropy and its gradient are
            require_shape("The mask", mask.shape, logits.shape[logits.ndim - max(mask.ndim, 1) :])
            logits = logits.masked_fill(~mask, max(torch.finfo(logits.dtype).min / 2, -1e20))
        self.logits, self.log_probs = logits, logits.log_softmax(-1)

    def masked(self, mask: Tensor) -> "Categorical":
        """The same, without the choices where `mask` is false."""
        return Categorical(self.logits, mask)

    @property
    def mode(self) -> Tensor:
        """The most probable choice."""
        return self.logits.argmax(-1)

    def sample(self) -> Tensor:
        """A draw, which carries no gradient."""
        noise = torch.rand_like(self.log_probs, dtype=torch.float32).clamp_(min=1e-30)
        return (self.log_probs.detach() - noise.log_().neg_().log_()).argmax(-1)

    def log_prob(self, choice: Tensor) -> Tensor:
        """One number for each row."""
        require_shape("The action", choice.shape, self.logits.shape[:-1])
        return self.log_probs.gather(-1, choice.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        """One number for each row."""
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class EpsilonGreedy(Categorical):
    """The legal choice with the highest value, or with probability `epsilon` any legal one."""

    def __init__(self, values: Tensor, epsilon: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(values, mask)
        self.epsilon = epsilon
        anything = Categorical(torch.zeros_like(values), mask).log_probs.exp()
        greedy = self.mode.unsqueeze(-1) == torch.arange(values.shape[-1], device=values.device)
        self.log_probs = (epsilon * anything + (1 - epsilon) * greedy).clamp(min=1e-30).log()

    def masked(self, mask: Tensor) -> "EpsilonGreedy":
        return EpsilonGreedy(self.logits, self.epsilon, mask)


class MultiCategorical:
    """Independent choices among `sizes` options each. `logits` and `mask` hold them end to end.

    It has the methods of a `Categorical`.
    """

    def __init__(self, logits: Tensor, sizes: Sequence[int], mask: Tensor | None = None) -> None:
        self.logits, self.sizes = logits, list(sizes)
        masks = [None] * len(self.sizes) if mask is None else mask.split(self.sizes, -1)
        self.parts = [Categorical(*part) for part in zip(logits.split(self.sizes, -1), masks, strict=True)]

    def masked(self, mask: Tensor) -> "MultiCategorical":
        return MultiCategorical(self.logits, self.sizes, mask)

    @property
    def mode(self) -> Tensor:
        return torch.stack([part.mode for part in self.parts], -1)

    def sample(self) -> Tensor:
        return torch.stack([part.sample() for part in self.parts], -1)

    def log_prob(self, choices: Tensor) -> Tensor:
        require_shape("The action", choices.shape, (*self.logits.shape[:-1], len(self.sizes)))
        return torch.stack([part.log_prob(choices[..., i]) for i, part in enumerate(self.parts)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


class Gaussian:
    """A Gaussian with diagonal covariance over the last axis.

    Like a `Categorical`, it has `mode`, `sample`, `log_prob` and `entropy`.
    """

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    @property
    def mode(self) -> Tensor:
        return self.mean

    def rsample(self) -> Tensor:
        """A draw that gradients flow through."""
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def sample(self) -> Tensor:
        return self.rsample().detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self.noise_of(value).square().sum(-1) - (self.log_std + HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + HALF_LOG_TAU)).sum(-1).expand(self.mean.shape[:-1])

    def noise_of(self, value: Tensor) -> Tensor:
        require_shape("The action", value.shape, self.mean.shape, leading=True)
        return (value - self.mean) * (-self.log_std).exp()


class SquashedGaussian:
    """The tanh of a `Gaussian` (Haarnoja et al. 2018), which lies between -1 and 1.

    Like a `Categorical`, it has `mode`, `sample`, `log_prob` and `entropy`.
    """

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.unsquashed = Gaussian(mean, log_std)

    @property
    def mode(self) -> Tensor:
        return self.unsquashed.mean.tanh()

    def repeated(self, count: int) -> "SquashedGaussian":
        """`count` copies, along a new first axis."""
        inner = self.unsquashed
        return SquashedGaussian(inner.mean.expand(count, *inner.mean.shape), inner.log_std)

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """A differentiable sample and its log density, which is exact even where tanh has saturated."""
        mean, log_std = self.unsquashed.mean, self.unsquashed.log_std
        noise = torch.randn_like(mean)
        inner = torch.addcmul(mean, log_std.exp(), noise)
        return inner.tanh(), self._log_prob(inner, noise)

    def sample(self) -> Tensor:
        return self.unsquashed.sample().tanh()

    def log_prob(self, value: Tensor) -> Tensor:
        inner = value.clamp(-TANH_LIMIT, TANH_LIMIT).atanh()
        return self._log_prob(inner, self.unsquashed.noise_of(inner))

    def entropy(self) -> Tensor:
        """An estimate from one sample: there is no closed form."""
        return -self.rsample_with_log_prob()[1]

    def _log_prob(self, inner: Tensor, noise: Tensor) -> Tensor:
        """Of `inner = mean + std noise`, by `-log(1 - tanh(x)^2) = 2 softplus(2x) - 2x - log 4`."""
        gaussian = torch.rsub(noise * noise, -HALF_LOG_TAU - math.log(4), alpha=0.5) - self.unsquashed.log_std
        return gaussian.add(functional.softplus(inner, 2), alpha=4).sub(inner, alpha=2).sum(-1)
