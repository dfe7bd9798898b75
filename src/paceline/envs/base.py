"""Defines `BatchedEnv`, the interface of every env in Paceline, and the `Step` that it writes into."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import numpy as np
from gymnasium import Space, Wrapper
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from paceline.envs import arrays
from paceline.envs.arrays import ArrayT
from paceline.envs.convert import Mismatch, writer
from paceline.envs.masks import MaskReader
from paceline.envs.outcomes import SUCCESS, KeysByMetric, OutcomeWriter
from paceline.envs.wrapper_checks import OutlierDetector
from paceline.errors import EnvDataError, UsageError, require_count
from paceline.runtime import seeding
from paceline.specs import spaces, tree
from paceline.specs.tree import Path, Tree

if TYPE_CHECKING:
    import torch

    from paceline.envs.bound import BoundStep
    from paceline.envs.state.batch import BatchTracker

log = logging.getLogger("paceline")

InfoKeys = Sequence[str] | Mapping[str, Space | None]
Result = TypeVar("Result")


class Steppable(Protocol):
    """Is an env of any library, single or batched."""

    @property
    def step(self) -> Callable[..., object]: ...


@dataclasses.dataclass(slots=True, eq=False)
class Step(Generic[ArrayT]):
    """Holds the arrays that an env writes into, one row per env. Each step overwrites them."""

    obs: Tree
    """Is the observation to act on next. Where an episode has just ended, it is the first of the next."""
    next_obs: Tree
    """Is the true successor of the observation that was acted on, also at an episode's end."""
    reward: ArrayT
    """Is the step's reward, as `float32`."""
    terminated: ArrayT
    """Is true where the episode has ended, with no future to bootstrap from."""
    truncated: ArrayT
    """Is true where the episode was cut short."""
    valid: ArrayT
    """Is false where the env spent this step on a reset, and so made no transition."""
    score: ArrayT
    """Is the reward before any transform, which returns add up. Without one, it is the array `reward`."""
    info: dict[str, ArrayT]
    """Holds the `info_keys` that were asked for."""
    outcomes: dict[str, ArrayT] = dataclasses.field(default_factory=dict)
    """Holds, by metric, the numbers of `info` that a run logs when episodes end, and NaN where absent."""

    def map_arrays(self, function: Callable[[ArrayT], object]) -> "Step":
        """Returns a `Step` with `function(array)` in place of each array."""
        fields = {name: getattr(self, name) for name in self.__slots__ if name != "score"}
        parts = tree.map_leaves(function, fields)
        return Step(**parts, score=parts["reward"] if self.score is self.reward else function(self.score))

    def arrays(self) -> list[ArrayT]:
        found: list[ArrayT] = []
        self.map_arrays(found.append)
        return found


@dataclasses.dataclass(frozen=True)
class Robot:
    """Marks an env of a robot simulator. Every group of observations but the actor's is privileged."""

    actors_group: str | None


class BatchedEnv(Generic[ArrayT]):
    """Holds `num_envs` copies of an env that step together and reset themselves when an episode ends.

    A subclass implements `_reset` and `_step`, which write into `self.out`.
    The arrays are NumPy's or, given a `device`, tensors on it. `info_keys` is as for `make_env`.
    """

    partial_reset = True
    """Is true if `reset` takes a mask."""
    partial_step = True
    """Is true if `step` takes a mask."""
    cuda_graph_safe = False
    """Is true if a run may replay its steps as a CUDA graph: they change its tensors in place, read no
    value and keep no state in Python."""
    as_robot: Robot | None = None
    reads_any_action = False
    """Is true if `_step` takes its action from any array, and does not change it."""
    first_env_id = 0
    """Is the number of this env's first row, when it is one worker's share of a larger batch."""
    reads_info = False
    """Is true if the env hands each `info` to its `outcome_writer` and `mask_reader`, which a run may set."""
    outcome_writer: OutcomeWriter | None = None
    mask_reader: MaskReader | None = None
    built_from: Mapping[str, object] | None = None
    """Holds the `env_kwargs` that `make_env` built the env with."""
    state_tracker: "BatchTracker | None" = None
    """Follows the env's attributes, for checkpoints."""
    step_seconds = 0.0
    """Adds up the time of the steps that Python has called."""
    _checked_leaves: Collection[Path] | None = None

    def __init__(
        self,
        num_envs: int,
        observation_space: Space,
        action_space: Space,
        *,
        info_keys: InfoKeys = (),
        device: "torch.device | str | None" = None,
    ) -> None:
        self.num_envs = require_count("num_envs", num_envs)
        """Is the number of envs in the batch."""
        self.observation_space = observation_space
        """Is the observation space of a single env."""
        self.action_space = action_space
        """Is the action space of a single env."""
        self.closed = False
        self._outliers = OutlierDetector()
        self._resets_and_steps, self._bound_steps = 0, np.zeros(1, np.int64)
        # This counts `call` and `set_attr`, after which a captured rollout may be out of date.
        self.calls_and_sets = 0
        # For each freeze of the wrappers' statistics, this holds the calls that undo it.
        self.thawing: list[list[Callable[[], None]]] = []
        self.seed(None)
        if isinstance(info_keys, str):
            raise UsageError(f"info_keys must be a list of names, such as [{info_keys!r}].")
        typed = info_keys if isinstance(info_keys, Mapping) else dict.fromkeys(info_keys)
        reward = np.zeros(num_envs, np.float32)
        out: Step = Step(
            obs=spaces.zeros(observation_space, num_envs),
            next_obs=spaces.zeros(observation_space, num_envs),
            reward=reward,
            terminated=np.zeros(num_envs, bool),
            truncated=np.zeros(num_envs, bool),
            valid=np.ones(num_envs, bool),
            score=reward,
            info={key: spaces.zeros(Space() if s is None else s, num_envs) for key, s in typed.items()},
        )
        if device is None:
            placed = iter(arrays.pack_in_block(out.arrays()))
            out = out.map_arrays(lambda _: next(placed))
        else:
            out = out.map_arrays(lambda array: arrays.place(array, device))
        self.write_into(out)
        self.device: torch.device | None = None if device is None else out.reward.device
        """Is the device of the env's tensors, or None if it works on NumPy arrays."""
        self._receive_actions_in(spaces.zeros(action_space, num_envs))
        self._untouched_valid = None if device is None else (out.valid, out.valid._version)

    def _reset(self, seeds: list[int] | None, mask: ArrayT | None) -> None:
        """Starts an episode in each env of `mask` (None: all), and writes its `out.obs`.

        `seeds`, one per env, come only with a reset of all envs.
        """
        raise NotImplementedError

    def _step(self, action: Tree, mask: ArrayT | None) -> None:
        """Steps each env of `mask` (None: all) and writes its row of `out`. Other rows must not change."""
        raise NotImplementedError

    def _bind_step(self, action: Tree) -> "BoundStep | None":
        """Returns calls that do `_step(action, None)` and leave `action` as it is, if the env has kernels."""
        return None

    def _close(self) -> None:
        """Frees what the env holds."""

    def seed(self, seed: int | Sequence[int] | None) -> None:
        """Seeds the next reset. An int gives each env an RNG of its own, and a list has each env's seed."""
        if isinstance(seed, Sequence):
            if len(seed) != self.num_envs:
                raise UsageError(f"There are {len(seed)} seeds for {self.num_envs} envs. Give one for each.")
            self.seeds = [require_count("seed", one, 0) for one in seed]
        else:
            root = None if seed is None else require_count("seed", seed, 0)
            self.seeds = seeding.env_seeds(root, self.num_envs)
        self.awaits_seeded_reset = True

    def reset(self, *, seed: int | Sequence[int] | None = None, mask: ArrayT | None = None) -> Tree:
        """Starts new episodes, in all envs or in those where `mask` is true, and returns `out.obs`."""
        if seed is not None:
            self.seed(seed)
        if mask is not None or self.closed:
            self._check_usable(mask, self.partial_reset, "reset")
        self._reset(self.seeds if self.awaits_seeded_reset else None, mask)
        self.awaits_seeded_reset = False
        self._resets_and_steps += 1
        self._check_finite("obs")
        return self.out.obs

    def step(self, action: Tree, mask: ArrayT | None = None) -> Step[ArrayT]:
        """Gives each env its action and returns `out`. Copy what you keep: the next step overwrites it."""
        if mask is not None or self.closed or self.awaits_seeded_reset:
            self._check_usable(mask, self.partial_step, "step")
        if self.device is None:
            try:
                self._write_action(..., action)
            except Mismatch as mismatch:
                raise UsageError(f"{mismatch} when batched over {self.num_envs} envs.") from None
            action = self._action
        else:  # a simulator may change what it is given
            action = tree.map_leaves(lambda part: part.clone() if hasattr(part, "clone") else part, action)
        return self.checked_step(action, mask)

    def checked_step(self, action: Tree, mask: ArrayT | None = None) -> Step[ArrayT]:
        """Steps like `step`, for actions that are known to be arrays of the right shapes and dtypes."""
        self._resets_and_steps += 1
        began = time.perf_counter()
        self._step(action, mask)
        self.step_seconds += time.perf_counter() - began
        self._check_results()
        return self.out

    def bind_step(self, action: Tree, is_checked: bool = False) -> "BoundStep":
        """Returns calls that do `step`, or `checked_step`, with whatever the arrays `action` then hold."""
        from paceline.envs import bound  # An env worker starts sooner without Numba.

        methods = ("step", "checked_step", "_step")
        is_same = bound.unchanged(
            self, "out", "_watched", "_action", "mask_reader", "outcome_writer", *methods
        )
        if bound.is_replaced(self, "step") or not bound.is_laid_out_like(action, self._action):
            return bound.BoundStep([functools.partial(self.step, action)], is_same)
        action = tree.map_leaves(lambda _, leaf: leaf, self._action, action)  # in our order of keys
        copies, action = ([], action) if is_checked else (bound.copies(self._action, action), self._action)
        if any(bound.is_replaced(self, name) for name in methods) or not (own := self._bind_step(action)):
            return bound.BoundStep([*copies, functools.partial(self.checked_step, action)], is_same)
        checks = bound.checking(self._watched, self._bound_steps, self._check_results)
        return bound.BoundStep([*copies, *own.calls, *checks], lambda: is_same() and own.is_current())

    @property
    def resets_and_steps(self) -> int:
        """Counts both, so that a collector can tell whether other code has used the env."""
        return self._resets_and_steps + self._bound_steps.item()

    @property
    def has_taken_bound_steps(self) -> bool:
        """Is true if any step has run as kernels, whose time `step_seconds` lacks."""
        return bool(self._bound_steps.item())

    def call(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        """Calls a method of every env, through its wrappers, and returns the results."""
        self.calls_and_sets += 1
        return [method(*args, **kwargs) for method in self.get_attr(name)]

    def get_attr(self, name: str) -> list[Any]:
        """Returns an attribute of every env. A simulator that is one object gives a list of one."""
        return [getattr(owner, name) for owner in self._owners(name)]

    def set_attr(self, name: str, value: object) -> None:
        """Sets an attribute in every env, on the wrapper or env that has it. An unknown name raises."""
        self.calls_and_sets += 1
        for owner in self._owners(name):
            setattr(owner, name, value)

    def write_into(self, out: Step[ArrayT]) -> None:
        """Makes `out` the arrays that this env writes into."""
        self.out = out
        """Is the `Step` that the env writes into."""
        self._watch("obs", "next_obs", "reward")

    def close(self) -> None:
        """Frees the env's resources. This never raises, and may be called again."""
        if not self.closed:
            self.closed = True
            try:
                self._close()
            except Exception as error:
                log.warning("Closing the env failed: %r", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_envs} envs, {self.observation_space}, {self.action_space})"

    def track_outcomes(self, wanted: KeysByMetric) -> Self:
        """Fills `out.outcomes` from now on. An env that does not read `info` takes them from `out.info`."""
        if self.reads_info:
            blank = np.full(self.num_envs, np.nan, np.float64 if self.device is None else np.float32)
            self.out.outcomes = {metric: arrays.place(blank.copy(), self.device) for metric in wanted}
            self.outcome_writer = OutcomeWriter(wanted)
            return self
        info = self.out.info
        known = {key: x for key, x in info.items() if tuple(getattr(x, "shape", ())) == (self.num_envs,)}
        found = {metric: known[key] for metric, keys in wanted.items() for key in keys if key in known}
        if missing := [keys[0] for metric, keys in wanted.items() if metric not in (SUCCESS, *found)]:
            raise UsageError(
                f"info_keys names {missing[0]!r}, but the env reports {', '.join(known) or 'no info'}."
            )
        self.out.outcomes = found
        return self

    @property
    def innermost_env(self) -> "BatchedEnv":
        """Is this env without its transforms."""
        return self

    @property
    def has_only_valid_steps(self) -> bool:
        """Is true for an env on a device that has never written `out.valid`. Asking forces no sync."""
        tensor, version = self.innermost_env._untouched_valid or (None, None)  # noqa: SLF001
        return tensor is not None and tensor._version == version and tensor is self.out.valid

    def take_logged(self) -> dict[str, float]:
        """Returns the means of the simulator's `info["log"]` since the last call."""
        return {}

    def stagger_episodes(self) -> bool:
        """Sets the envs' clocks at random, so that episodes do not end together. Returns whether it could."""
        return False

    def check_only(self, leaves: Collection[Path]) -> None:
        """Checks only these leaves of an observation from now on, so that the others may hold NaN."""
        self._checked_leaves = leaves
        self._watch("obs", "next_obs", "reward")

    def episode_streams(self, verb: str, streams: list[Any] | None = None) -> list[Any]:
        """Returns the RNG state that each env began its episode from, or nothing if the env has none.

        `verb` is `"keep"` to start keeping the states, `"get"`, or `"set"` to reset from `streams` next.
        """
        return []

    def in_each_process(self, function: Callable[..., Result], *args: object) -> list[Result]:
        """Returns `function(env, *args)` for this env, and then for each worker's share of it."""
        return [function(self, *args), *self.innermost_env.in_workers(function, *args)]

    def in_workers(self, function: Callable[..., Result], *args: object) -> list[Result]:
        """Returns `function(share, *args)` for each worker's share of this env, if it has workers."""
        return []

    def transform_chain(self) -> list["BatchedEnv"]:
        """Returns the transforms that this env consists of, from the outermost in."""
        return []

    def layers(self) -> list[object]:
        """Returns the simulators and their wrappers, as far as they are in this process."""
        return [layer for simulator in self._simulators() for layer in layers_of(simulator)]

    def layer_names(self) -> list[str]:
        """Returns the class names of the simulators and their wrappers, also from workers."""
        return list(dict.fromkeys(type(layer).__name__ for layer in self.layers()))

    def _simulators(self) -> Sequence[object]:
        """Returns the objects that `call`, `get_attr` and `set_attr` reach."""
        return [self]

    def _owners(self, name: str) -> list[object]:
        """Returns, for each simulator, its outermost layer that has the attribute `name`."""
        owners = []
        for layer in self._simulators():
            while not hasattr(layer, name):
                if not isinstance(layer, Wrapper | VectorWrapper):
                    raise AttributeError(f"Neither {type(layer).__name__} nor its wrappers have {name!r}.")
                layer = layer.env
            owners.append(layer)
        return owners

    def _receive_actions_in(self, action: Tree) -> None:
        self._action = action
        self._write_action = writer(action, ("action",), batched=True)

    def _check_usable(self, mask: ArrayT | None, takes_mask: bool, verb: str) -> None:
        if self.closed:
            raise UsageError("This env is closed. Make a new one.")
        if self.awaits_seeded_reset:
            raise UsageError("Reset all envs first: call env.reset().")
        if not takes_mask:
            raise UsageError(f"This {type(self).__name__} can only {verb} all of its envs at once.")
        is_bool = "bool" in str(getattr(mask, "dtype", None))
        if not is_bool or tuple(getattr(mask, "shape", ())) != (self.num_envs,):
            raise UsageError(f"mask must be a bool array of shape ({self.num_envs},).")

    def _watch(self, *names: str) -> None:
        """Has these parts of `out`, and no others, checked for NaN and infinity after each step."""
        self._watched = arrays.merge_adjacent([array for _, array in self._floats(*names)])

    def _check_results(self) -> float:
        """Raises if a step's numbers are not finite. Returns the sum of squares up to which all is well."""
        for floats in self._watched:
            # A dot product costs a quarter of isfinite().all(), and is finite only if every entry is.
            if not (squares := np.vdot(floats, floats)) <= self._outliers.limit:
                self._check_finite("next_obs", "reward", "obs")
                self._look_for_outliers(float(squares))
        return self._outliers.limit

    def _check_finite(self, *names: str) -> None:
        for name, array in self._floats(*names) if self._watched else ():
            if not np.isfinite(array).all():
                index = tuple(np.argwhere(~np.isfinite(array))[0])
                raise self._bad_data(index[0], f"{name} holds {array[index]}; it must be finite")

    def _look_for_outliers(self, squares: float) -> None:
        floats = self._floats("next_obs", "reward")
        self._outliers.observe(floats, squares, self.first_env_id, self.resets_and_steps - 1)

    def _floats(self, *names: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the checked float arrays in these parts of `out` that can be read without a device sync."""
        leaves = self._checked_leaves
        for name in names:
            for path, leaf in tree.items(getattr(self.out, name), (name.removeprefix("next_"),)):
                is_checked = name == "reward" or leaves is None or path[1:] in leaves
                if is_checked and (array := arrays.host_floats(leaf)) is not None:
                    yield tree.name(path), array

    def _bad_data(self, index: int, problem: object) -> EnvDataError:
        return EnvDataError(f"Env {self.first_env_id + index}: {problem}.")


def layers_of(env: object) -> list[object]:
    """Returns `env` and the wrappers and envs inside it, from the outermost in."""
    inner = [env.env] if isinstance(env, Wrapper | VectorWrapper) else []
    inner += env.envs if isinstance(env, SyncVectorEnv) else []
    return [env, *(layer for one in inner for layer in layers_of(one))]
