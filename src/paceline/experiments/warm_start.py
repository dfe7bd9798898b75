"""`init_from`: starting a run from another's actor, critics and normalisers."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline import spaces
from paceline.errors import UsageError
from paceline.nn import Normalizer
from paceline.settings import Settings
from paceline.store import checkpoints, policy_file, state_file
from paceline.store.run_folder import RunConfig
from paceline.training.job import Job
from paceline.training.protocols import Stateful
from paceline.update.update import Update

Weights = dict[str, Tensor]

# Parameters, and the settings that give them their first values. Told another, the new run keeps that.
_STARTED_BY = {"log_std": "log_std", "log_alpha": "alpha"}
_SAME_IN_ANY_ACTOR = ("activation", "layer_norm", "cell", "v3")
_THROUGH_TANH = ("bounded_mean", "squashed", "softly_squashed")
_PARTS = {"encoder.normalizer": "observation normaliser", "recurrent": "memory", "rssm": "world model"}


def inherited_settings(kind: type[Settings], given: Mapping[str, Any]) -> dict[str, Any]:
    """The network settings of the run that `given` starts from, if any, and its folder from anywhere."""
    settings = kind.read(given)
    if (run := settings.run.start.init_from) is None:
        return dict(given)
    path = Path(run).expanduser().absolute()
    config = RunConfig.of_run(path)
    names = (settings.inherited() & config.values.keys()) - given.keys()
    if not kind.READS_CRITIC_KEYS:
        names -= {"critic_keys", "critic_hidden"}
    if "encoder" in names:
        config.before_importing("encoder", None)
    inherited = {name: config.values[name] for name in names}
    return inherited | dict(given) | {"init_from": str(path)}


@dataclasses.dataclass(frozen=True)
class WarmStart:
    job: Job
    algorithm: str
    config: RunConfig
    checkpoint: Path
    stored: policy_file.StoredPolicy

    @classmethod
    def of(cls, job: Job, algorithm: str) -> Self:
        start = job.settings.run.start
        run = Path(start.init_from or "")
        config, checkpoint = RunConfig.of_run(run), policy_file.chosen(run, start.init_checkpoint)
        stored = policy_file.StoredPolicy.read(checkpoint / checkpoints.POLICY)
        return cls(job, algorithm, config, checkpoint, stored)

    def load_into(self, parts: Mapping[str, Stateful], policy: nn.Module) -> str:
        """Returns what was taken, in words."""
        taken = self._take_policy(policy)
        others, reason = self._take_critics(parts, policy)
        for update in self.job.updates:
            update.move_targets()
        *most, last = dict.fromkeys(taken + others)
        listed = f"{', '.join(most)} and {last}" if most else last
        afresh = f" The critics start afresh: {reason}." if reason else ""
        step = int(self.checkpoint.name)
        return f"From step {step:,} of {self.config.path.parent}, took the {listed}.{afresh}"

    def _take_policy(self, policy: nn.Module) -> list[str]:
        stored = self.stored
        self._require_alike("observations", stored.observation_space, self.job.observation_space)
        self._require_alike("actions", stored.action_space, self.job.action_space)
        ours, theirs = json.loads(json.dumps(getattr(policy, "options", {}))), stored.options
        for name in _SAME_IN_ANY_ACTOR:
            if (ours.get(name) or None) != (theirs.get(name) or None):
                raise self._misfit(
                    "actor", f"its {name} is {theirs.get(name)}, and this run's {ours.get(name)}"
                )

        own, weights = policy.state_dict(keep_vars=True), stored.weights()
        if not self.job.discrete and ours.get("head") != theirs.get("head"):
            weights |= self._output_layer_for(own, weights, theirs.get("head"), ours.get("head"))
        needed = [name for name in own | weights if not name.endswith(("log_std", "epsilon"))]
        if problem := _first_misfit(needed, own, weights):
            raise self._misfit(_part_of(problem[0]), problem[1])
        deviations = [name for name in own.keys() & weights.keys() if self._goes_on_learning(name, own[name])]
        policy.load_state_dict({name: weights[name] for name in needed + deviations}, strict=False)
        return sorted({_part_of(name) for name in needed})

    def _output_layer_for(self, own: Weights, weights: Weights, theirs: Any, ours: Any) -> Weights:
        """A squashed head has the same means as a bounded one, and then its log deviations."""
        if not (theirs in _THROUGH_TANH and ours in _THROUGH_TANH):
            said = ["go through tanh" if head in _THROUGH_TANH else "are clipped" for head in (theirs, ours)]
            can_follow = theirs in _THROUGH_TANH and "tanh_mean" in self.job.settings.flat()
            cause = f"its actions {said[0]}, and {self.algorithm}'s {said[1]}"
            raise self._misfit("actor's head", cause, "Add --tanh-mean." if can_follow else "")
        layer = {}
        for name in [name for name in own if name.startswith("actor.0.")][-2:]:
            if name in weights and weights[name].shape[1:] == own[name].shape[1:]:
                means = min(len(own[name]), len(weights[name]))
                layer[name] = torch.cat([weights[name][:means], own[name].detach().cpu()[means:]])
        return layer

    def _take_critics(self, parts: Mapping[str, Stateful], policy: nn.Module) -> tuple[list[str], str | None]:
        """What was taken; or else why not."""
        updates = {name: part for name, part in parts.items() if isinstance(part, Update)}
        own = {name: _critic_weights(update, policy) for name, update in updates.items()}
        if not any(own.values()):
            return [], None
        if not self.job.settings.run.start.init_critics:
            return [], "init_critics is false"
        if not checkpoints.has_intact_state(self.checkpoint):
            return [], "that checkpoint has only the policy"
        stored = state_file.read(self.checkpoint / checkpoints.STATE)["agent"]["parts"]
        losses = {name: stored.get(name, {}).get("loss", {}) for name in updates}

        problems = (_first_misfit(list(own[name]), own[name], losses[name]) for name in updates)
        problem = next((found[1] for found in problems if found), None) or self._other_critic_space()
        if problem and self.config.algorithm.lower() == self.algorithm.lower():
            raise self._misfit("critic", problem, "To take the actor alone, add --no-init-critics.")
        if problem:
            return [], f"those of {self.config.algorithm} do not fit"

        taken = ["critics"]
        for name, update in updates.items():
            scalars = update.loss.named_parameters(recurse=False)
            learned = [key for key, x in scalars if key in losses[name] and self._goes_on_learning(key, x)]
            taken += ["temperature"] * ("log_alpha" in learned)
            update.loss.load_state_dict(
                {key: losses[name][key] for key in [*own[name], *learned]}, strict=False
            )
        for name, part in parts.items():
            if isinstance(part, nn.Module) and part is not policy and name in stored:
                taken += ["reward scale"] * _take_normalizers(part, stored[name])
        return taken, None

    def _other_critic_space(self) -> str | None:
        theirs, ours = self.stored.critic_space, self.job.critic_space
        return None if _are_alike(theirs, ours) else f"it read {theirs}, and this run's reads {ours}"

    def _goes_on_learning(self, name: str, weight: Tensor) -> bool:
        setting = _STARTED_BY.get(name.rpartition(".")[2])
        ours = self.job.settings.flat().get(setting or "")
        is_told = ours is not None and float(self.config.values.get(setting or "", ours)) != ours
        groups = [group for update in self.job.updates for x in update.optimizers for group in x.param_groups]
        is_trained = weight.requires_grad and any(weight is x for group in groups for x in group["params"])
        return bool(setting) and is_trained and not is_told

    def _require_alike(self, what: str, theirs: Space, ours: Space) -> None:
        if not _are_alike(theirs, ours):
            raise self._misfit("actor", f"its {what} were {theirs}, and this run's are {ours}")

    def _misfit(self, part: str, cause: str, mend: str = "") -> UsageError:
        mend = mend or "Use the same networks and spaces, or leave out --init-from."
        return UsageError(f"The {part} of {self.config.path.parent} does not fit: {cause}. {mend}")


def _are_alike(one: Space, other: Space) -> bool:
    """In shape and in order. Bounds may differ, since networks work in units of those."""
    return list(spaces.outline(one).items()) == list(spaces.outline(other).items())


def _first_misfit(names: list[str], own: Weights, stored: Weights) -> tuple[str, str] | None:
    for name in names:
        if name not in own or name not in stored:
            return name, f"only {'this' if name in own else 'that'} run has {name}"
        if isinstance(own[name], Tensor) and own[name].shape != stored[name].shape:
            return name, f"{name} was {list(stored[name].shape)}, and is {list(own[name].shape)} here"
    return None


def _part_of(name: str) -> str:
    return next((part for start, part in _PARTS.items() if name.startswith(start)), name.partition(".")[0])


def _critic_weights(update: Update, policy: nn.Module) -> Weights:
    """Those of the loss's networks that are neither the policy's nor a target's."""
    found: Weights = {}
    of_policy = set(map(id, policy.state_dict(keep_vars=True).values()))
    for name, network in update.loss.named_children():
        parameters = list(network.parameters())
        is_target = parameters and not any(weight.requires_grad for weight in parameters)
        if not is_target and (parameters or any(isinstance(x, Normalizer) for x in network.modules())):
            weights = network.state_dict(prefix=f"{name}.", keep_vars=True)
            found |= {key: weight for key, weight in weights.items() if id(weight) not in of_policy}
    return found


def _take_normalizers(part: nn.Module, stored: Mapping[str, Any]) -> bool:
    """But not what goes with an env, such as its return so far."""
    starts = [f"{name}." for name, module in part.named_modules() if isinstance(module, Normalizer)]
    if starts:
        wanted = (*starts, "_extra_state")
        part.load_state_dict({key: x for key, x in stored.items() if key.startswith(wanted)}, strict=False)
    return bool(starts)
