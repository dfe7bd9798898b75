"""Reads a dataset's steps as the run's env would give them, with each wrapper and transform applied once."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from gymnasium import Space

from paceline import datasets
from paceline.datasets import Episode
from paceline.datasets.checking import BothSpaces
from paceline.datasets.minari_store import AppliedStages, Stage
from paceline.envs import ParallelEnv, masks, statistics, wrapping
from paceline.envs.convert import Mismatch
from paceline.envs.no_env import NoEnv
from paceline.envs.transforms.base import without_run_transforms
from paceline.errors import UsageError
from paceline.runtime import seeding
from paceline.settings import CollectSettings, DatasetSettings, ImageSettings, Settings
from paceline.settings.learning import DatasetReadingSettings
from paceline.specs import observation_keys, spaces, tree
from paceline.training import holdout, playback
from paceline.training.env_plan import EnvPlan
from paceline.training.playback import stages_of, with_only_stages
from paceline.training.run_envs import RunEnvs

# Applying these stages twice changes nothing, and a run without them can use steps that have had them.
_IDEMPOTENT = ("step_limit", "action_bounds")
_SKIP_ADVICE = "To use the dataset as it is, add --dataset-transformed."


@dataclasses.dataclass(frozen=True)
class DatasetSteps:
    """Holds the steps that go into replay, in `parts` of one or more whole episodes."""

    parts: Iterable[Episode]
    count: int
    episodes: int
    lacks_terminal_observations: bool
    has_rewards: bool

    @classmethod
    def of(cls, dataset: datasets.Dataset) -> Self:
        counts = dataset.steps, dataset.episodes
        return cls(dataset, *counts, dataset.lacks_terminal_observations, dataset.has_rewards)

    def with_steps(self, steps: Episode) -> Self:
        episodes = int((steps["terminated"] | steps["truncated"]).sum())
        return dataclasses.replace(self, parts=[steps], count=len(steps["reward"]), episodes=episodes)

    def joined(self) -> Episode:
        return tree.map_leaves(lambda *parts: np.concatenate(parts), *self.parts)


def read_dataset(name: str, settings: Settings, outer: BothSpaces, envs: RunEnvs | None) -> DatasetSteps:
    """Returns the steps to train on, which are all but those of any episodes that are held out."""
    steps, offline = read_all_steps(name, settings, outer, envs), settings.find(DatasetSettings)
    if not (offline and offline.holdout):
        return steps
    return steps.with_steps(holdout.split(steps.joined(), offline.holdout).training)


def read_all_steps(name: str, settings: Settings, outer: BothSpaces, envs: RunEnvs | None) -> DatasetSteps:
    """Reads the dataset for a run whose networks see the `outer` spaces, or raises with the cause."""
    try:
        return _DatasetReader(name, settings, outer, envs).read()
    except UsageError as error:
        if not spaces.added_mask(outer[0]):
            raise
        with_masks = error
    own = spaces.without_added_mask(outer[0]), outer[1]
    try:
        steps = _DatasetReader(name, settings.changed(action_masks=False), own, envs).read()
        parts = list(steps.parts)
    except UsageError as error:
        raise UsageError(f"{error} Nor can it be read with the env's action masks. {with_masks}") from None
    path = masks.observed_mask(*own)
    if path is None and settings.find(CollectSettings):
        raise UsageError(
            f"The env gives action masks, but the dataset {name} has none, so its targets would count on "
            "actions that the run never tries. Record it with its masks, or add --no-action-masks."
        )
    return dataclasses.replace(steps, parts=[_with_masks(part, path, outer[1]) for part in parts])


def _with_masks(steps: Episode, path: tree.Path | None, action_space: Space) -> Episode:
    """Returns the steps with the masks that are at `path` in their observations, or else with all legal."""

    def masked(obs: tree.Tree) -> tree.Tree:
        shape = len(steps["reward"]), masks.option_count(action_space)
        legal = np.ones(shape, bool) if path is None else tree.get(obs, path) != 0
        return masks.with_mask(obs, legal.astype(np.int8))

    return steps | {key: masked(steps[key]) for key in ("obs", "next_obs")}


class _DatasetReader:
    """Reads a dataset, and applies those of the run's stages that the dataset has not been through."""

    def __init__(self, name: str, settings: Settings, outer: BothSpaces, envs: RunEnvs | None) -> None:
        self._name, self._settings, self._outer, self._envs = name, settings, outer, envs
        self._logs = envs.source.logs if envs and isinstance(envs.source, NoEnv) else None
        self._reading = settings.require(DatasetReadingSettings)

    def _read_unchanged(self) -> DatasetSteps:
        dataset = self._open(self._outer, any(self._settings.observation_keys))
        if spaces.added_mask(self._outer[0]):
            next(iter(dataset), None)  # this raises now if it has no masks
        return DatasetSteps.of(dataset)

    def read(self) -> DatasetSteps:
        """Returns the steps after each of the run's stages that they have not been through yet."""
        if (envs := self._envs) is None or (self._reading.dataset_transformed and not self._logs):
            return self._read_unchanged()
        self._require_no_running_statistics(envs)
        stages, images = stages_of(self._settings), self._settings.find(ImageSettings)
        is_declared_raw = self._reading.dataset_transformed is False or bool(self._logs)
        applied = AppliedStages() if is_declared_raw else datasets.applied_stages(self._name)
        done = self._applied_indices(applied, stages)
        pending = [index for index in range(len(stages)) if index not in done]
        resizes = bool(images and images.image_size)
        if not pending and not resizes:
            return self._read_unchanged()

        listed = ", ".join(str(stages[index]) for index in pending) or "image_size"
        with self._report_failure(listed):
            if spaces.added_mask(self._outer[0]):
                raise Mismatch("its masks would be lost")
            inner = _bare_spaces(envs)
            if done:
                inner = playback.spaces_after(self._transforms(envs, done, is_whole=False), inner)
            ambiguous = self._ambiguous_stages(envs, stages, pending, inner)
        try:
            dataset, steps, inner = self._read_before_transforms(inner)
        except UsageError as error:
            if not ambiguous and not is_declared_raw:
                # Each stage changes the shapes, so a dataset with the final ones has been through them all.
                with contextlib.suppress(UsageError):
                    return self._read_unchanged()
            raise UsageError(
                f"{error} The dataset is taken to hold the env's steps from before {listed}. {_SKIP_ADVICE}"
            ) from None
        if applied.is_unknown and ambiguous:
            raise UsageError(
                f"The dataset {self._name} does not say whether it has been through {ambiguous[0]}. If "
                "it was recorded from a run that had that, add --dataset-transformed; if not, add "
                "--no-dataset-transformed."
            )

        is_only_limited = [stages[index].setting for index in pending] == ["step_limit"] and not resizes
        if is_only_limited and playback.longest_episode(steps) <= (self._settings.run.env.step_limit or 0):
            return self._read_unchanged()
        with self._report_failure(listed):
            transforms = self._transforms(envs, pending)
            seed = seeding.derive(self._settings.run.seed, "dataset")
            if dataset.is_shuffled and playback.depends_on_earlier_steps(transforms, steps, inner, seed):
                raise Mismatch("its rows are not in the order in which they were played")
            steps = playback.play_through(transforms, steps, inner, seed)
        return DatasetSteps.of(dataset).with_steps(steps)

    def _require_no_running_statistics(self, envs: RunEnvs) -> None:
        if measured := statistics.gather(envs.env):
            wrapper = min(measured).partition(".")[0]
            raise UsageError(
                f"The env is wrapped in {wrapper}, whose running statistics the dataset {self._name} "
                "does not share. Leave that out: normalize_obs and normalize_reward do the same for both. "
                f"{_SKIP_ADVICE}"
            )

    def _applied_indices(self, applied: AppliedStages, stages: list[Stage]) -> list[int]:
        """Returns the indices of the run's stages that the dataset has had. They must be the first ones."""
        indices = [index for index, stage in enumerate(stages) if stage.setting not in _IDEMPOTENT]
        theirs = [stage for stage in applied.stages if stage.setting not in _IDEMPOTENT]
        wrappers = [stage for stage in stages if stage.setting == "wrappers"]
        theirs += [stage for stage in wrappers if stage.value.partition("(")[0] in applied.wrapper_names]
        if theirs != [stages[index] for index in indices[: len(theirs)]]:
            ours = ", ".join(str(stages[index]) for index in indices) or "no wrappers or transforms"
            raise UsageError(
                f"The dataset {self._name} was recorded with {', '.join(map(str, theirs))}, but this run has "
                f"{ours}, so their steps would differ. Give the run the same ones first. {_SKIP_ADVICE}"
            )
        repeated = [i for i, stage in enumerate(stages) if stage in applied.stages and i not in indices]
        return sorted(indices[: len(theirs)] + repeated)

    def _ambiguous_stages(
        self, envs: RunEnvs, stages: list[Stage], pending: list[int], inner: BothSpaces
    ) -> list[Stage]:
        """Returns the stages for which a dataset's shapes cannot tell whether it has been through them."""
        ambiguous = []
        for index in pending:
            after = playback.spaces_after(self._transforms(envs, [index], is_whole=False), inner)
            has_same_shapes = spaces.outline(inner[0]) == spaces.outline(after[0])
            is_idempotent = stages[index].setting in _IDEMPOTENT
            if has_same_shapes and spaces.same_actions(inner[1], after[1]) and not is_idempotent:
                ambiguous.append(stages[index])
            inner = after
        return ambiguous

    def _read_before_transforms(self, inner: BothSpaces) -> tuple[datasets.Dataset, Episode, BothSpaces]:
        """Returns the dataset, its steps and their spaces. It may lack keys that the run drops."""
        leaves = dict(tree.items(spaces.unpack(inner[0])))
        numeric = [path for path, leaf in leaves.items() if spaces.is_numeric(leaf)]
        kept = [path for path in numeric if path in spaces.outline(self._outer[0])]

        def read(paths: list[tree.Path]) -> tuple[datasets.Dataset, Episode, BothSpaces]:
            both_spaces = observation_keys.narrow_space(inner[0], paths), inner[1]
            allow_extra_keys = len(paths) < len(leaves) or any(self._settings.observation_keys)
            dataset = self._open(both_spaces, allow_extra_keys)
            return dataset, DatasetSteps.of(dataset).joined(), both_spaces

        try:
            return read(numeric)
        except UsageError:
            if kept in ([], numeric):
                raise
        return read(kept)

    def _open(self, both_spaces: BothSpaces, allow_extra_keys: bool) -> datasets.Dataset:
        if self._logs:  # They were read for their spaces.
            return self._logs.with_only(spaces.outline(both_spaces[0]))
        options = self._reading.dataset_ignore, self._reading.columns, self._settings.NEEDS_REWARDS
        return datasets.open_dataset(self._name, both_spaces, allow_extra_keys, *options)

    def _transforms(self, envs: RunEnvs, indices: list[int], is_whole: bool = True) -> playback.Transforms:
        """Returns the transforms of these stages. With `is_whole`, they also pick keys and resize images."""
        off: dict[str, object] = {"info_keys": ()}
        if not is_whole:
            off |= {"actor_keys": None, "critic_keys": None, "image_size": None}
        return EnvPlan.of(
            envs.source, with_only_stages(self._settings, indices).changed(**off, compile_env=False)
        ).transforms

    @contextlib.contextmanager
    def _report_failure(self, stages: str) -> Iterator[None]:
        """Reports any error as a `UsageError`, since a user's wrapper may raise anything on a dataset."""
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"The dataset {self._name} cannot be passed through {stages}: {str(error).rstrip('.')}. "
                f"Record it with those, or leave them out. {_SKIP_ADVICE}"
            ) from error


def _bare_spaces(envs: RunEnvs) -> BothSpaces:
    """Returns the spaces of the run's env without the wrappers and transforms that the run has put on it."""
    env = envs.spare_env() if isinstance(envs.env, ParallelEnv) else envs.env
    if env is None:
        raise UsageError("the env is only in workers, and one is needed here. Use --workers 0")
    return wrapping.spaces_before_wrappers(without_run_transforms(env))
