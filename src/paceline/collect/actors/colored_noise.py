"""Correlates a Gaussian policy's action noise along each rollout."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from paceline.collect.actors.protocol import Actor, BoundActor
from paceline.collect.row_copies import RowCopies
from paceline.envs import BatchedEnv
from paceline.nn.heads import GaussianHead
from paceline.specs.tree import Tree


def colored(white: Tensor, beta: Tensor) -> Tensor:
    """Gives `[steps, envs, size]` standard normal noise a `1 / f^beta` spectrum over its steps.

    Each number stays standard normal, so the policy's log probabilities stay true of each step.
    """
    bins = torch.arange(len(white), dtype=white.dtype, device=white.device)
    frequency = torch.minimum(bins, len(white) - bins).clamp(min=1)
    power = frequency ** -beta.to(white)
    gain = (power / power.mean()).sqrt()
    return torch.fft.ifft(torch.fft.fft(white, dim=0) * gain[:, None, None], dim=0).real


class ColoredActor:
    """Has the `head` of a policy that acts through torch, or on a tape, sample with coloured noise."""

    def __init__(self, actor: Actor, head: GaussianHead, num_envs: int) -> None:
        self._actor, self._head = actor, head
        self._row = torch.zeros(num_envs, head.size, device=head.log_std.device)

    def is_current(self) -> bool:
        has_moved = self._head.log_std.device != self._row.device
        return self._head.noise_color is not None and not has_moved and self._actor.is_current()

    def begin(self, steps: int) -> None:
        assert self._head.noise_color is not None
        white = torch.randn(steps, *self._row.shape, device=self._row.device)
        self._noise = colored(white, self._head.noise_color).contiguous()
        with self._lending_noise():
            self._actor.begin(steps)
        self.columns = self._actor.columns

    def act(self, t: int) -> Tree:
        self._row.copy_(self._noise[t])
        with self._lending_noise():
            return self._actor.act(t)

    def bind(self, t: np.ndarray, env: BatchedEnv) -> BoundActor | None:
        if not (hasattr(self._actor, "bind") and (inner := self._actor.bind(t, env, self.act))):
            return None
        noise = RowCopies(t, [self._row.numpy()], reads=True)

        def begin() -> None:
            inner.begin()
            noise.point_at([self._noise.numpy()])

        bound: BoundActor = inner._replace(calls=[*noise.calls, *inner.calls], begin=begin)
        return bound

    @contextlib.contextmanager
    def _lending_noise(self) -> Iterator[None]:
        """Gives the head the noise only for now, since other code may call the policy between steps."""
        self._head.noise = self._row
        try:
            yield
        finally:
            self._head.noise = None
