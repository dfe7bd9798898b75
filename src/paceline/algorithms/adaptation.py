"""Adapts an actor-critic's horizon and exploration to what its rollouts show of the env."""

import math

import torch
from torch import Tensor, nn

from paceline.distributed import ALONE
from paceline.nn.heads import GaussianHead
from paceline.settings import AdaptationSettings
from paceline.specs import tree
from paceline.training import Batch, Tree

_MEMORY = 1000  # The statistics forget over this many steps of each env.
_FIRST_STEPS = 128  # Episodes terminate "from the start" if one does within these steps of each env.
_EPISODES_PER_HORIZON = 2
_FIRST_HORIZON, _SHORT_HORIZON, _LONG_HORIZON = 50, 100, 1000
_GROWING_SHARE = 0.7  # of the run
_WIDENING = 0.7  # The most sluggish env has this much added to its log std.
_LAG = 4  # The noise's colour is the observations' correlation over this many steps.


class Horizon(nn.Module):
    """Sets `gamma` and `lam`, and centres rewards, from the recent rates of rewards and of episodes' ends.

    With `adapt_gamma`, the horizon `1 / (1 - gamma)` is two episodes long, but at least 100 steps. If
    episodes can terminate, it also starts at 50 steps and grows. A long horizon makes a fall so costly that
    an agent would rather stand still than learn to walk.

    A lower `lam` keeps noise out of the advantages once the critic has learned. It stays high if episodes
    can terminate, since a critic cannot foresee a fall that has become rare.

    Centring takes `offset`, the mean of all values, out of the rewards (Naik et al. 2024). That changes no
    policy's rank. It leaves the critic only the differences between states, which at a long horizon would
    drown in its errors about their common level. But if episodes terminate from the start, positive values
    keep their level. A state that the critic has never seen then looks bad, which keeps the policy steady.
    """

    totals: Tensor
    offset: Tensor
    highest_offset: Tensor
    progress: Tensor
    steps_seen: Tensor
    ranks = ALONE

    def __init__(
        self, settings: AdaptationSettings, gamma: float, lam: float, starts_short: bool = True
    ) -> None:
        super().__init__()
        self._settings, self._highest_gamma, self._first_lam = settings, gamma, lam
        self._starts_short = starts_short
        self.gamma: Tensor | float = gamma
        self.lam: Tensor | float = lam
        self.register_buffer("totals", torch.zeros(4, dtype=torch.float64))
        self.register_buffer("offset", torch.zeros((), dtype=torch.float64))
        self.register_buffer("highest_offset", torch.tensor(math.inf, dtype=torch.float64))
        self.register_buffer("progress", torch.zeros((), dtype=torch.float64))
        self.register_buffer("steps_seen", torch.tensor(0))

    def update(self, rollout: Batch, progress: float) -> None:
        """Counts a rollout's valid rows. `progress` rises from 0 to 1 over the run."""
        progress = self.progress.clamp_(min=progress).item()  # It would fall when a run is extended.
        reward, valid, terminated = rollout["reward"], rollout["valid"], rollout["terminated"]
        columns = torch.stack([valid, reward, terminated, terminated | rollout["truncated"]])
        counted = columns.where(valid, 0).flatten(1).sum(1, dtype=torch.float64)
        self.totals = self.totals.to(reward.device) * math.exp(-len(reward) / _MEMORY)
        is_starting = self.steps_seen.item() < _FIRST_STEPS
        self.steps_seen += len(reward)
        self.totals += self.ranks.all_gather(counted).sum(0)
        steps, rewards, terminations, endings = self.totals

        if self._settings.adapt_gamma:
            horizon = (_EPISODES_PER_HORIZON * steps / endings).clamp(min=_SHORT_HORIZON)
            if self._starts_short:
                grown = _FIRST_HORIZON * (_LONG_HORIZON / _FIRST_HORIZON) ** (progress / _GROWING_SHARE)
                horizon = horizon.clamp(max=grown).where(terminations > 0, horizon)
            self.gamma = _number((1 - 1 / horizon).clamp(max=self._highest_gamma))
        if (final := self._settings.final_lam) is not None:
            moved = progress * (terminations == 0).double()
            self.lam = _number(self._first_lam + moved * (final - self._first_lam))
        if self._settings.center_rewards:
            # This is the value that a critic would learn if it could not tell states apart.
            discounted_away = steps * (1 - self.gamma) + terminations * self.gamma
            level = (rewards / discounted_away).where(discounted_away > 0, 0)
            self.highest_offset = self.highest_offset.to(level)
            if is_starting:
                self.highest_offset.masked_fill_(terminations > 0, 0)
            self.offset = level.minimum(self.highest_offset)

    def center(self, rollout: Batch) -> Tensor:
        """Returns rewards under which every state's value is lower by `offset`."""
        reward = rollout["reward"]
        return (reward - self.offset * (1 - self.gamma * ~rollout["terminated"])).to(reward.dtype)


class ActionNoise(nn.Module):
    """Holds the exponent `beta` of the action noise's `1 / f^beta` spectrum (Hollenstein et al. 2024).

    White noise cancels out before a sluggish env has answered it, but a quick one needs it. So unless it is
    given, `beta` is how much the quickest quarter of the first observations still correlate 4 steps later.
    A sluggish env then gets wider noise too.
    """

    beta: Tensor
    ranks = ALONE

    def __init__(self, beta: float | None) -> None:
        super().__init__()
        self.register_buffer("beta", torch.tensor(beta or 0.0))
        self._is_known, self._must_widen = beta is not None, False

    def update(self, rollout: Batch) -> None:
        """Measures `beta`, if it is not known yet."""
        if self._is_known:
            return
        self._is_known = self._must_widen = True
        pairs = zip(_vectors(rollout["obs"]), _vectors(rollout["next_obs"]), strict=True)
        if correlations := [_correlation(*pair, rollout["valid"].reshape(-1, 1)) for pair in pairs]:
            quick = torch.cat(correlations).nanquantile(0.25).nan_to_num(0).clamp(0, 1)
            self.beta = self.ranks.all_gather(quick).mean().float() ** _LAG

    @torch.no_grad()
    def apply_to(self, head: GaussianHead, remaining: float) -> Tensor:
        """Sets the noise of the next rollout, and returns its colour, which fades as `remaining` falls."""
        assert head.noise_color is not None
        if self._must_widen:
            head.log_std.add_(_WIDENING * self.beta.to(head.log_std))
            self._must_widen = False
        return head.noise_color.copy_(self.beta * remaining).clone()

    def get_extra_state(self) -> tuple[bool, bool]:
        return self._is_known, self._must_widen

    def set_extra_state(self, state: tuple[bool, bool]) -> None:
        self._is_known, self._must_widen = state


def _number(value: Tensor) -> Tensor | float:
    """Returns a float, unless reading the value would force a sync with a GPU."""
    return value.item() if value.is_cpu else value.float()


def _vectors(obs: Tree) -> list[Tensor]:
    """Returns the `[T, N, ...]` observations' real-valued parts, other than images, with a row a step."""
    parts = [x for x in tree.leaves(obs) if isinstance(x, Tensor) and x.is_floating_point() and x.ndim <= 4]
    return [part.flatten(0, 1).reshape(len(part) * part.shape[1], -1).double() for part in parts]


def _correlation(before: Tensor, after: Tensor, valid: Tensor) -> Tensor:
    """Returns each column's correlation from one step to the next, or NaN if the column is constant."""

    def spread(values: Tensor) -> Tensor:
        mean = values.where(valid, 0).sum(0) / valid.sum()
        return (values - mean).where(valid, 0).square().sum(0)

    total = spread(before)
    return (1 - spread(after - before) / (2 * total)).where(total > 0, math.nan)
