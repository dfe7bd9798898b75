"""Defines the base class of the transforms, and helpers that pick an observation's leaves."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Self

from gymnasium import Space

from paceline.envs.arrays import Array
from paceline.envs.base import BatchedEnv
from paceline.envs.outcomes import KeysByMetric
from paceline.envs.teams.team_spec import team_spec_of
from paceline.errors import UsageError, nearest
from paceline.specs import spaces, tree
from paceline.specs.tree import Path, Tree

if TYPE_CHECKING:
    from paceline.envs.bound import BoundStep
    from paceline.jit.calls import Call


class Transform(BatchedEnv):
    """Is the base of the transforms. Calling a transform on an env returns a copy that wraps the env.

    A subclass lists in `owns` the arrays of `out` that it writes itself, and shares the rest with the wrapped
    env, `self.env`. It overrides any of `_spaces`, `_attach`, `_reset` and `_step`.
    """

    owns: tuple[str, ...] = ()
    env: BatchedEnv
    is_tracked_from_here = False
    built_with: tuple[tuple[object, ...], dict[str, object]]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        transform = super().__new__(cls)
        transform.built_with = args, kwargs  # for config.yaml
        return transform

    def __init__(self) -> None:
        pass

    def __call__(self, env: BatchedEnv) -> BatchedEnv:
        if not isinstance(env, BatchedEnv):
            raise UsageError(f"{type(self).__name__} takes a batched env. Pass {env} through make_env first.")
        keeps_spaces = type(self)._spaces is Transform._spaces  # noqa: SLF001
        if team_spec_of(env.observation_space) and not (keeps_spaces and set(self.owns) <= {"truncated"}):
            raise UsageError(
                f"{type(self).__name__} is for envs of one agent. For several, wrap the env itself, as with "
                "SuperSuit and --wrappers; for memory, use --recurrent."
            )
        wrapper: Transform = copy.copy(self)
        wrapper.env = env
        BatchedEnv.__init__(wrapper, env.num_envs, *wrapper._spaces(), device=env.device)
        wrapper.write_into(dataclasses.replace(env.out, **{n: getattr(wrapper.out, n) for n in self.owns}))
        wrapper._watch(*{"obs", "next_obs", "reward"}.intersection(self.owns))
        wrapper.partial_reset, wrapper.partial_step = env.partial_reset, env.partial_step
        wrapper.first_env_id, wrapper.seeds = env.first_env_id, env.seeds
        wrapper.outcome_writer = env.outcome_writer
        is_built_in = type(self).__module__.startswith("paceline.envs.transforms")
        wrapper.cuda_graph_safe = env.cuda_graph_safe and (self.cuda_graph_safe or is_built_in)
        wrapper._attach()
        return wrapper

    def _spaces(self) -> tuple[Space, Space]:
        """Returns the observation space and the action space of the transformed env."""
        return self.env.observation_space, self.env.action_space

    def _attach(self) -> None:
        """Allocates whatever state the transform keeps."""

    def _reset(self, seeds: list[int] | None, mask: Array | None) -> None:
        self.env.reset(seed=seeds, mask=mask)

    def _step(self, action: Tree, mask: Array | None) -> None:
        self.env.step(action, mask)

    def _bind_step(self, action: Tree) -> "BoundStep | None":
        return self._bind_around([], action, [])

    def _bind_around(
        self, before: "list[Call]", action: Tree, after: "list[Call]", *names: str
    ) -> "BoundStep":
        """Returns the wrapped env's step between these calls, which rely on the attributes `names`."""
        from paceline.envs.bound import BoundStep, unchanged

        inner, is_same = self.env.bind_step(action), unchanged(self, "env", *names)
        return BoundStep([*before, *inner.calls, *after], lambda: is_same() and inner.is_current())

    def call(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        return self.env.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        return self.env.get_attr(name)

    def set_attr(self, name: str, value: object) -> None:
        self.env.set_attr(name, value)

    def episode_streams(self, verb: str, streams: list[Any] | None = None) -> list[Any]:
        return self.env.episode_streams(verb, streams)

    def layers(self) -> list[object]:
        return self.env.layers()

    def layer_names(self) -> list[str]:
        return self.env.layer_names()

    @property
    def innermost_env(self) -> BatchedEnv:
        return self.env.innermost_env

    def transform_chain(self) -> list[BatchedEnv]:
        return [self, *self.env.transform_chain()]

    def check_only(self, leaves: Collection[Path]) -> None:
        super().check_only(leaves)
        ours = dict(tree.items(self.out.obs))
        if all(ours.get(path) is leaf for path, leaf in tree.items(self.env.out.obs)):
            self.env.check_only(leaves)  # observations that are only passed on are checked there

    def track_outcomes(self, wanted: KeysByMetric) -> Self:
        self.is_tracked_from_here = True
        self.out.outcomes = self.env.track_outcomes(wanted).out.outcomes
        self.outcome_writer = self.env.outcome_writer
        return self

    def _look_for_outliers(self, squares: float) -> None:
        self._outliers.observe((), squares, 0, self.resets_and_steps)  # the wrapped env has warned already

    def _close(self) -> None:
        self.env.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env if hasattr(self, 'env') else ''})"


def without_run_transforms(env: BatchedEnv) -> BatchedEnv:
    """Returns the env beneath the transforms that a run has put on it."""
    while isinstance(env, Transform) and not env.is_tracked_from_here:
        env = env.env
    return env


def select_paths(
    transform: object, space: Space, keys: Sequence[str] | str | None, fits: Callable[[Space], bool]
) -> list[Path]:
    """Returns the paths under the dotted `keys`, or else of all leaves that `fits` accepts but the mask."""
    leaves = spaces.leaves_of(space)
    who = type(transform).__name__
    if keys is None:
        chosen = [path for path, leaf in leaves.items() if fits(leaf) and path != (spaces.ACTION_MASK,)]
        if not chosen:
            raise UsageError(f"{who} finds nothing that it applies to in {space}.")
        return chosen
    chosen = []
    for key in [keys] if isinstance(keys, str) else keys:
        under = [path for path in leaves if f"{tree.name(path)}.".startswith(f"{key}.")]
        if not under:
            raise missing_key_error(transform, key, [tree.name(path) for path in leaves])
        chosen += under
    for path in chosen:
        if not fits(leaves[path]):
            raise UsageError(f"{who} does not apply to {tree.name(path)!r}, which is {leaves[path]}.")
    return chosen


def missing_key_error(transform: object, key: str, keys: list[str]) -> UsageError:
    problem = f"the observation has no {key!r}, only {keys}"
    return UsageError(f"{type(transform).__name__} was given a wrong key: {problem}.{nearest(key, keys)}")


def replace_leaves(parts: Tree, paths: Sequence[Path], function: Callable[[Path, Tree], Tree]) -> Tree:
    """Returns `parts` with `function(path, leaf)` in place of each leaf at `paths`."""
    return tree.unflatten(parts, [function(p, leaf) if p in paths else leaf for p, leaf in tree.items(parts)])
