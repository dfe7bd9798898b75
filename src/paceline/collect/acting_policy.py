"""Decides whether a collector's policy acts itself or through a copy, and numbers its weights' versions."""

from collections.abc import Callable

import torch

from paceline.collect import policies
from paceline.collect.placement import Placement, device_of, same_device
from paceline.collect.weights import Publisher, WeightSource, layout_of, require_same_layout
from paceline.errors import UsageError
from paceline.nn.protocols import Policy


class ActingPolicy:
    """Holds the `policy` that acts. That is a copy if the given one cannot be moved or changed as needed."""

    def __init__(
        self,
        given: Policy | None,
        factory: Callable[[], Policy] | None,
        placement: Placement,
        env_device: torch.device,
    ) -> None:
        if placement.env_device is not None and not same_device(placement.env_device, env_device):
            raise UsageError(
                f"env_device is {placement.env_device}, but the env is on {env_device}. Only a simulator "
                "that works on tensors can move: give its factory a `device` argument."
            )
        self._given, self._placement = given, placement
        self._publisher: Publisher | None = None
        self.version, self._is_version_fresh = 0, False
        self.policy = given if factory is None else policies.call_factory(factory)
        placement.check(device_of(self.policy), env_device)
        wanted = placement.policy_device
        must_move = wanted is not None and not same_device(wanted, device_of(given))
        if factory is not None:
            self._use_copy(self.policy)
        elif given is not None and (must_move or placement.policy_dtype is not None):
            self._use_copy(policies.factory_of_copies(given, to_host=must_move)())

    @property
    def is_copy(self) -> bool:
        return self._publisher is not None

    def update_weights(self, weights: WeightSource) -> int:
        """Publishes these weights, or the given policy's, and returns their version. Others need a copy."""
        given = self._given
        if self._publisher is None and weights is not None and weights is not given:
            self._use_copy(None if given is None else policies.factory_of_copies(given)())
        if self._publisher:
            return self._publisher.publish(weights)
        self.version, self._is_version_fresh = self.version + 1, True
        return self.version

    def load_newest(self) -> None:
        """Brings the weights and `version` up to date for a rollout."""
        if self._publisher:
            self._publisher.publish_changes()
            self.version = self._publisher.snapshot.load_into(self._module, self.version)
        elif self.policy is not None and not self._is_version_fresh:
            self.version += 1  # The given policy acts, and may have changed.
        self._is_version_fresh = False

    def _use_copy(self, copy: Policy | None) -> None:
        """Acts with a policy that is not the caller's. It is cast before anything refers to its tensors."""
        module, source = policies.find_module(copy), policies.find_module(self._given)
        layout = layout_of(module if source is None else source)
        require_same_layout(layout_of(module), layout, "The factory's policy")
        self.policy, self._module = copy, module
        self._publisher = Publisher(source, layout, shared=False, version=self.version)
        if module is not None:
            module.to(device=self._placement.policy_device, dtype=self._placement.policy_dtype)
