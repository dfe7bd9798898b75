"""What an algorithm is to the rest: settings, a policy, and a loop that trains it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from gymnasium import Space
from torch import nn
from torch.optim import Optimizer

from paceline import spaces, tree
from paceline.envs import sources
from paceline.errors import UsageError
from paceline.settings.fields import Settings, setting
from paceline.training import backends
from paceline.training.reporting.metrics_log import numbers
from paceline.training.task import Task
from paceline.training.trainer import Run
from paceline.update.update import Update

_SMALL_WIDTH = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings(Settings):
    """Of the algorithms whose networks are an encoder and MLPs."""

    hidden: tuple[int, ...] = setting((64, 64), "the layer widths of the MLPs", least=1)
    activation: Literal["tanh", "relu"] = setting("tanh", "their activation: tanh or relu")
    encoder: str | None = setting(
        None,
        "file.py:name, which builds from the observation space your own module before the MLPs",
        code=True,
    )
    normalize_obs: bool = setting(True, "standardise observations by running statistics")
    normalize_reward: bool = setting(True, "scale rewards by running statistics")
    gamma: float = setting(0.99, "the discount", least=0, most=1)
    lr: float = setting(1e-3, "the learning rate", least=0)
    anneal_lr: bool = setting(False, "lower the learning rate linearly to 0")
    max_grad_norm: float | None = setting(None, "the norm that gradients are clipped to", above=0)

    def is_small(self, observation_space: Space) -> bool:
        return not spaces.has_images(observation_space) and max(self.hidden, default=0) <= _SMALL_WIDTH

    def policy_options(self) -> dict[str, Any]:
        """For `StochasticPolicy`."""
        if self.encoder == sources.UNNAMED:
            raise UsageError("That config's encoder had no importable name. Give it again, with --encoder.")
        encoder = sources.load(self.encoder) if isinstance(self.encoder, str) else self.encoder
        return {
            "hidden": self.hidden,
            "activation": self.activation,
            "normalize": self.normalize_obs,
            "encoder": encoder,
        }


class Agent:
    Settings: ClassVar[type[Settings]]
    ACTIONS: ClassVar[tuple[str, ...]]
    """The kinds of action space that it takes, as `spaces.action_kind` names them."""

    KEPT: ClassVar[tuple[str, ...]] = ()
    """Other attributes that a checkpoint must hold."""

    policy: Any

    def __init__(self, observation_space: Space, action_space: Space, settings: Any) -> None:
        self.observation_space, self.action_space, self.settings = observation_space, action_space, settings
        self.metrics: dict[str, Any] = {}
        """The latest of each."""
        self.backends = backends.with_fallbacks(settings, observation_space)
        """The first is the one that its updates take."""

    def train(self, task: Task, run: Run) -> None:
        raise NotImplementedError

    def schedule(self, remaining: float) -> dict[str, float]:
        """Set whatever changes over a run, in which `remaining` falls from 1 to 0, and return it by name."""
        return {}

    def state(self) -> dict[str, Any]:
        """All that training changes: every module and `Update` that is an attribute, and those in `KEPT`."""
        return {
            "parts": {name: part.state_dict() for name, part in self._parts().items()},
            "kept": {name: getattr(self, name) for name in self.KEPT},
            "metrics": {name: x for name, x in numbers(self.metrics).items() if x is not None},
        }

    def load_state(self, state: dict[str, Any]) -> None:
        try:
            for name, part in self._parts().items():
                part.load_state_dict(state["parts"][name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise UsageError(
                f"The checkpoint does not fit the env and config.yaml as they are now: {error}"
            ) from None
        device = self.settings.device
        vars(self).update(
            tree.map_leaves(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, state["kept"])
        )
        self.metrics = state["metrics"]

    def _parts(self) -> dict[str, Any]:
        return {tree.name(path): x for path, x in tree.items(vars(self)) if isinstance(x, nn.Module | Update)}

    def make_update(
        self, loss: nn.Module, optimizer: Optimizer, may_compile: bool = True, **options: Any
    ) -> Update:
        settings, backend = self.settings, self.backends[0] if may_compile else None
        options |= {"compile": True, "backend": backend} if backend else {}
        autocast = settings.autocast and getattr(torch, settings.autocast)
        update = Update(loss, optimizer, cuda_graph=settings.cuda_graph, autocast=autocast, **options)
        if update.compiled:
            update.backends = self.backends
        return update


class NetworkAgent(Agent):
    """A subclass builds its `policy` and its one loss, and passes the latter to `learn_with`."""

    def learn_with(
        self,
        loss: nn.Module,
        optimizer: Optimizer,
        targets: Sequence[tuple[nn.Module, nn.Module]] = (),
        tau: float = 0.0,
    ) -> None:
        settings = self.settings
        self.policy.to(settings.device)
        self.loss: Any = loss.to(settings.device)
        self.optimizer, self._rates = optimizer, [group["lr"] for group in optimizer.param_groups]
        self.update = self.make_update(
            loss, optimizer, max_grad_norm=settings.max_grad_norm, targets=targets, tau=tau
        )

    def schedule(self, remaining: float) -> dict[str, float]:
        if not self.settings.anneal_lr:
            return {}
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * remaining
        return {"lr": self._rates[0] * remaining}
