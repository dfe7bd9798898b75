"""Provides the replay buffer on the host."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from zipfile import ZipFile

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from paceline.errors import UsageError, require_count
from paceline.jit.calls import BoundKernel, Call
from paceline.replay import blocks, samplers, saving
from paceline.replay import ring as rings
from paceline.replay.blocks import Array
from paceline.replay.fast_paths import BatchReader
from paceline.replay.prefetch import Prefetcher
from paceline.replay.protocols import Batch
from paceline.replay.samplers import PrioritizedSampler, Sampler, SliceSampler, WithoutReplacementSampler
from paceline.replay.state import BufferState
from paceline.replay.storages import ListStorage, Storage, TensorStorage
from paceline.replay.table import Schema
from paceline.replay.transforms import BatchTransform, BatchTransforms
from paceline.replay.transitions import RolloutRows
from paceline.runtime import devices, seeding
from paceline.runtime.files import StrPath
from paceline.specs import tree
from paceline.specs.tree import Tree


class ReplayBuffer:
    """Holds the newest `capacity` rows and draws batches from them. The first write sets the layout.

    Args:
        capacity: in rows. With `add_rollout`, an episode's final observation takes a row too, as does each
            older frame of its first stack.
        storage: `TensorStorage` (the default), `MemmapStorage`, `SharedStorage` or `ListStorage`.
        sampler: `UniformSampler` (the default), `WithoutReplacementSampler`, `PrioritizedSampler` or
            `SliceSampler`.
        n_step: a sampled transition spans this many steps, or fewer where its episode or the data ends.
        gamma: the discount, for n-step rewards and for `discount`.
        frame_stack: observations are stacks of this many frames, of which each is to be stored once.
        stacked_keys: the stacked entries of a dict observation. By default all tensors but the action mask.
        batch_size: the default for `sample`, and the size of batches when iterating.
        prefetch: the number of batches of `batch_size` to keep ready, in a background thread.
        device: where batches go, through pinned memory. By default they stay where the storage is.
        on_write, on_sample: transforms of rows before they are stored, and of batches once on `device`.
            Each is a function from a dict of tensors to another, or a transform of observations.
    """

    def __init__(
        self,
        capacity: int,
        storage: Storage | None = None,
        sampler: Sampler | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | None = 0,
        *,
        frame_stack: int = 1,
        stacked_keys: Sequence[str] | None = None,
        batch_size: int | None = None,
        prefetch: int = 0,
        device: str | torch.device | None = None,
        on_write: BatchTransform | Sequence[BatchTransform] | None = None,
        on_sample: BatchTransform | Sequence[BatchTransform] | None = None,
    ) -> None:
        self.capacity = require_count("capacity", capacity)
        self.storage = TensorStorage() if storage is None else storage
        self.sampler = samplers.UniformSampler() if sampler is None else sampler
        self.n_step, self.gamma = require_count("n_step", n_step), float(gamma)
        self.frame_stack = require_count("frame_stack", frame_stack)
        stacked_keys = [stacked_keys] if isinstance(stacked_keys, str) else stacked_keys
        self.stacked_keys = stacked_keys and list(stacked_keys)
        self.batch_size = None if batch_size is None else require_count("batch_size", batch_size)
        if not isinstance(self.storage, Storage):
            raise UsageError(f"storage must be a storage, such as MemmapStorage(), not {storage!r}.")
        if not isinstance(self.sampler, Sampler):
            raise UsageError(f"sampler must be a sampler, such as PrioritizedSampler(), not {sampler!r}.")
        if not 0 <= self.gamma <= 1:
            raise UsageError(f"gamma must be between 0 and 1, not {gamma}.")
        if require_count("prefetch", prefetch, 0) and batch_size is None:
            raise UsageError("prefetch needs a batch_size, to know what to fetch.")

        slices = self._slice_sampler = self.sampler if isinstance(self.sampler, SliceSampler) else None
        self._row_sampler = self.sampler.starts if isinstance(self.sampler, SliceSampler) else self.sampler
        span, across = (int(slices.length), bool(slices.across_episodes)) if slices else (1, False)
        if (slices or frame_stack > 1) and (needed := span + frame_stack) > capacity:
            raise UsageError(f"A sample needs {needed} rows, but the capacity is only {capacity}. Raise it.")
        self.is_prioritized = isinstance(self._row_sampler, PrioritizedSampler)
        ring_options = (self.is_prioritized, self.frame_stack - 1, span, across)
        self._state = BufferState(self.capacity, self.storage, ring_options)
        seed = None if seed is None else require_count("seed", seed, 0)
        self.rng = np.random.default_rng(seeding.derive(seed, "replay"))
        self._on_write = BatchTransforms(on_write, "on_write")
        self._on_sample = BatchTransforms(on_sample, "on_sample")
        self._device = None if device is None else torch.device(device)
        self._storage_device = self.storage.tensor_device()
        self._prefetcher = Prefetcher(prefetch) if prefetch else None
        self._readers: dict[tuple[object, ...], BatchReader | None] = {}
        # A background collector puts its error here, for the next sample to raise.
        self.writers_error: BaseException | None = None
        # If this is set, a rollout's `info` is fitted to the first rollout's keys, instead of being refused.
        self.has_fixed_info_keys = False
        # This function changes each batch in place, on the host, while the buffer is locked.
        self.relabel: Callable[[BufferState, Batch], None] | None = None

    def __len__(self) -> int:
        """Returns the number of transitions, or of rows from `extend`."""
        with self._state as state:
            return int(state.ring.counters[rings.STEPS])

    def add_rollout(self, rollout: Mapping[str, Tree]) -> None:
        """Adds the valid steps of a `[T, N, ...]` rollout, each to the sequence of its `env_id`.

        It needs `obs`, `next_obs`, `reward`, `terminated` and `truncated`, and may hold anything else.
        """
        if self._state.transitions and not self._on_write and type(rollout) is dict:
            with self.changing() as state:
                writer = state.transitions and state.transitions.fast_writer
                if writer and writer.write(writer.locate(rollout)):
                    return
        data, (_, num_envs) = blocks.from_batch(rollout, 2, self._storage_device, {})
        data = self._apply_on_write(data, num_envs)
        steps = RolloutRows(self._with_stored_info_keys(data) if self.has_fixed_info_keys else data, num_envs)
        self._refuse_reserved(steps.nested, "discount")
        if len(steps.envs):
            with self.changing() as state:
                state.write(steps, lambda: steps.schema(self.frame_stack, self.stacked_keys))

    def extend(self, rows: Tree) -> Tensor:
        """Adds independent rows, as a dict of `[B, ...]` tensors or a list of single rows.

        Returns their indices. Rows that are not dicts are kept under the key `"item"`.
        """
        if self._slice_sampler or self.frame_stack > 1:
            raise UsageError("Slices and frame stacks need to know the order of steps. Use add_rollout.")
        dtypes = self._state.table.dtypes if self._state.table else {}
        if not isinstance(rows, list):
            data, _ = blocks.from_batch(rows, 1, self._storage_device, dtypes)
        elif rows:
            ragged = isinstance(self.storage, ListStorage) and not self._on_write
            data = blocks.from_rows(rows, self._storage_device, dtypes, ragged)
        if (isinstance(rows, list) and not rows) or not len(tree.leaves(data)[0]):
            return torch.zeros(0, dtype=torch.int64)
        data = self._apply_on_write(data, 0)
        self._refuse_reserved(data)
        with self.changing() as state:
            began = int(state.ring.counters[rings.WRITTEN])
            state.write(data, lambda: Schema.of(data))
            return torch.from_numpy(np.arange(began, state.ring.counters[rings.WRITTEN]))

    def sample(self, batch_size: int | None = None) -> Batch:
        """Returns a batch with its `index`, shaped `[batch_size, ...]`. Slices have `length` before that."""
        size = self._batch_size_or_default(batch_size)
        self._raise_writers_error()
        if self._prefetcher and size == self.batch_size:
            batch = self._prefetcher.next(functools.partial(self._draw, size), self._finish)
        else:
            self._wait_for_prefetch()
            batch = self._draw(size)
            batch = batch and self._finish(batch)
        assert batch is not None
        return batch

    def batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Yields one fresh epoch with a `WithoutReplacementSampler`, and endless batches with any other."""
        size = self._batch_size_or_default(batch_size)
        if not isinstance(self._row_sampler, WithoutReplacementSampler):
            while True:
                yield self.sample(size)
        with self.changing() as state:
            state.ring.counters[rings.DRAWN] = 0
        draw = functools.partial(self._draw, size, rest_of_epoch=True)
        if not self._prefetcher:
            yield from map(self._finish, iter(draw, None))
            return
        self._prefetcher.clear()
        try:
            yield from iter(functools.partial(self._prefetcher.next, draw, self._finish), None)
        finally:
            self._prefetcher.clear()

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def indices(self) -> Tensor:
        """Returns the index of every row, oldest first."""
        with self._state as state:
            serials = np.arange(rings.oldest(state.ring), state.ring.counters[rings.WRITTEN])
            return torch.from_numpy(serials[state.holds(serials)])

    def get(self, index: Tensor | ArrayLike) -> Batch:
        """Returns the rows at these indices, as `sample` would give them."""
        serials = np.atleast_1d(_as_serials(index))
        with self._state as state:
            if state.table is None or not state.holds(serials).all():
                raise UsageError("Some of these rows are gone: newer ones have taken their place.")
            batch = state.read(serials, self.n_step, self.gamma) | {"index": serials.copy()}
        return self._finish(batch)

    def update_priority(self, index: Tensor | ArrayLike, priority: Tensor | ArrayLike) -> None:
        """Sets priorities, such as absolute TD errors: one for each index, for each slice, or for all.

        Rows that have been overwritten since they were sampled are skipped.
        """
        if not isinstance(self._row_sampler, PrioritizedSampler):
            raise UsageError("This buffer has no priorities. Make it with sampler=PrioritizedSampler().")
        serials = _as_serials(index)
        values = _as_priorities(priority, serials)
        with self.changing() as state:
            state.set_priorities(serials, values, self._row_sampler.epsilon, self._row_sampler.alpha)

    def write_back(self, index: Tensor | ArrayLike, fields: Mapping[str, Tree]) -> None:
        """Replaces some keys' values in sampled rows. Rows that have been overwritten since are skipped."""
        serials = np.atleast_1d(_as_serials(index))
        data, leading = blocks.from_batch(fields, serials.ndim, self._storage_device, {})
        if leading != serials.shape:
            raise UsageError(f"The fields start with shape {leading}, but index has {serials.shape}.")
        with self.changing() as state:
            state.write_back(serials.ravel(), data)

    def save(self, path: StrPath, *, allow_pickle: bool = False) -> None:
        """Writes everything that decides the next samples to one file, which it replaces atomically.

        Python's and NumPy's plain values are saved as data. Other objects need `allow_pickle`.
        """
        try:
            with self.changing() as state:
                saving.save(Path(path).expanduser(), state, self.sampling_state(), allow_pickle)
        except OSError as error:
            raise UsageError(f"Cannot save the buffer as {path}: {error.strerror}.") from None

    def load(self, path: StrPath, *, allow_pickle: bool = False) -> None:
        """Replaces this buffer's contents with those of a file from a buffer with the same settings.

        `allow_pickle` lets the file run any code. Without it, none runs.
        """
        with saving.open_archive(Path(path).expanduser(), allow_pickle) as (archive, manifest):
            saving.require_same_settings(path, manifest["settings"], self._settings())
            self.restore_from(archive, manifest, allow_pickle)

    @classmethod
    def from_file(cls, path: StrPath, *, allow_pickle: bool = False, **options: Any) -> Self:
        """Returns a new buffer with a file's settings and contents. `options` go to the constructor."""
        with saving.open_archive(Path(path).expanduser(), allow_pickle) as (_, manifest):
            settings = manifest["settings"]
            settings["sampler"] = samplers.from_plain(settings["sampler"])
            settings["storage"] = ListStorage() if settings.pop("loose") else None
        buffer = cls(**settings | options)
        buffer.load(path, allow_pickle=allow_pickle)
        return buffer

    def __getstate__(self) -> dict[str, object]:
        """Gives another process the same contents, with its own RNG and no prefetching."""
        return vars(self) | {"_prefetcher": None, "_readers": {}, "rng": self.rng.spawn(1)[0]}

    def bind_writer(self, rollout: Batch) -> Callable[[], object] | None:
        """Returns a function that adds what these tensors hold when it is called, without checking again."""
        transitions, write_directly = self._state.transitions, self.bind_unlocked_writer(rollout)
        if not isinstance(write_directly, BoundKernel):
            return write_directly

        def write() -> None:
            with self.changing() as state:
                if state.transitions is transitions and write_directly():
                    return
            self.add_rollout(rollout)

        return write

    def bind_unlocked_writer(self, rollout: Batch) -> Callable[[], object] | None:
        """Returns `bind_writer`'s call, for as long as nothing else uses the buffer or loads into it."""
        transitions = self._state.transitions
        if type(self) is not ReplayBuffer or self._on_write or not transitions:
            return None
        if self.frame_stack > 1 and (table := self._state.table) and all(map(table.is_plain, table.paths)):
            return functools.partial(self.add_rollout, rollout)  # No kernel writes stacks.
        located = transitions.fast_writer.locate(rollout)
        return None if located is None else transitions.fast_writer.bind(located)

    def sample_reusing_tensors(self, size: int, extra_keys: tuple[str, ...]) -> Batch:
        """Returns a batch that may have only a `BatchReader`'s keys, in an earlier batch's tensors."""
        if self._samples_plainly:
            with self._state as state:
                if reader := self._reader_for(size, extra_keys):
                    if type(self._row_sampler) is samplers.UniformSampler:
                        return self._relabel(reader.sample_uniformly(self.rng))
                    return self._relabel(reader.read(*self._draw_slots(state.ring, size)))
        return self.sample(size)

    def bind_unlocked_sampler(self, size: int, keys: tuple[str, ...]) -> tuple[list[Call], Batch] | None:
        """Returns calls that do `sample_reusing_tensors`, and their batch. See `bind_unlocked_writer`."""
        is_uniform = self._samples_plainly and type(self._row_sampler) is samplers.UniformSampler
        reader = self._reader_for(size, keys) if is_uniform and not self.relabel else None
        return reader.bind_uniform_sampling(self.rng) if reader else None

    def sample_with(self, read: Callable[[BufferState, Array, Array | None], Batch], size: int) -> Batch:
        """Samples `size` slots, and returns the batch that `read(state, slots, weights)` makes of them."""
        self._raise_writers_error()
        with self.changing() as state:
            self._require_rows(state)
            batch = read(state, *self._draw_slots(state.ring, size))
        return self._finish(batch)

    @property
    def can_be_sampled(self) -> bool:
        """Is true if a draw can succeed. A buffer of slices may have steps, but too few in a row."""
        with self._state as state:
            return bool(state.ring.counters[rings.MEMBERS])

    def for_writers(self) -> Self:
        """Returns a copy to send to a worker, without what only sampling needs, such as a GPU."""
        writer: Self = copy.copy(self)
        writer._on_sample, writer._device, writer.relabel = BatchTransforms(None, "on_sample"), None, None
        return writer

    def changing(self) -> BufferState:
        """Returns the state, to be entered and changed, once the prefetcher's draws have finished."""
        self._wait_for_prefetch()
        return self._state

    def sampling_state(self) -> saving.SamplingState:
        drawn = self._prefetcher.wait_for_draws() if self._prefetcher else []
        batches = tree.map_leaves(blocks.to_host, tuple(drawn))
        return {"settings": self._settings(), "random": self.rng.bit_generator.state, "prefetched": batches}

    def restore_from(
        self, archive: ZipFile, manifest: saving.Manifest, allow_pickle: bool, columns: bool = True
    ) -> None:
        """Restores the buffer from an open archive. Without `columns`, the caller restores the rows."""
        with self.changing() as state:
            saving.restore(archive, manifest, state, allow_pickle, columns)
            self.rng.bit_generator.state = manifest["random"]
        if self._prefetcher:
            self._prefetcher.clear()
            for batch in manifest["prefetched"]:
                self._prefetcher.add(batch.copy, self._finish)

    @property
    def _samples_plainly(self) -> bool:
        others = (self._slice_sampler, self._prefetcher, self._on_sample, self._device, self.writers_error)
        return not any(others)

    def _reader_for(self, size: int, extra_keys: tuple[str, ...]) -> BatchReader | None:
        """Returns the reader of such batches, or None if it cannot read these rows or there are none."""
        ring, table = self._state.ring, self._state.table
        key = (size, extra_keys, self.n_step, self.gamma, table)
        if table and key not in self._readers:
            stored = [name for name in extra_keys if name in table.schema.nesting]
            is_supported, options = BatchReader.supports(table, stored), (size, self.n_step, self.gamma)
            self._readers[key] = BatchReader(ring, table, stored, *options) if is_supported else None
        return self._readers.get(key) if ring.counters[rings.MEMBERS] else None

    def _settings(self) -> dict[str, object]:
        names = ("capacity", "n_step", "gamma", "frame_stack", "stacked_keys", "batch_size")
        return {name: getattr(self, name) for name in names} | {
            "sampler": samplers.to_plain(self.sampler),
            "prefetch": self._prefetcher.depth if self._prefetcher else 0,
            "loose": isinstance(self.storage, ListStorage),
        }

    def _batch_size_or_default(self, batch_size: int | None) -> int:
        if batch_size is not None:
            return require_count("batch_size", batch_size)
        if self.batch_size is None:
            raise UsageError("No batch size is set. Give one to sample(), to batches() or to the buffer.")
        return self.batch_size

    def _wait_for_prefetch(self) -> None:
        if self._prefetcher:
            self._prefetcher.wait_for_draws()

    def _apply_on_write(self, data: Batch, num_envs: int) -> Batch:
        if not self._on_write:
            return data
        stacked = tree.map_leaves(lambda b: np.stack(b) if isinstance(b, blocks.Unstacked) else b, data)
        result = self._on_write(tree.map_leaves(blocks.to_tensor, stacked), num_envs=num_envs)
        return blocks.from_batch(result, 1, self._storage_device, {})[0]

    def _with_stored_info_keys(self, data: Batch) -> Batch:
        """Returns the data with exactly the buffer's `info` keys. Missing entries are NaN."""
        with self._state as state:
            stored = state.table.schema.nesting.get("info", {}) if state.table else None
        info = data.get("info", {})
        if stored is None or stored.keys() == info.keys():
            return data
        info = {key: info.get(key, data["reward"] * np.nan) for key in stored}
        return {key: part for key, part in data.items() if key != "info"} | ({"info": info} if info else {})

    def _refuse_reserved(self, data: Batch, *more: str) -> None:
        for key in ("index", *more, "weight"):
            if key in data and (key != "weight" or self.is_prioritized):
                raise UsageError(f"The key {key!r} is one that the buffer adds to batches. Rename yours.")

    def _draw(self, size: int, rest_of_epoch: bool = False) -> Batch | None:
        """Returns a batch of blocks. With `rest_of_epoch`, it returns None once the epoch is over."""
        with self._state as state:
            ring = state.ring
            self._require_rows(state)
            if rest_of_epoch and isinstance(self._row_sampler, WithoutReplacementSampler):
                left = int(ring.counters[rings.MEMBERS] - ring.counters[rings.DRAWN])
                if not left or (left < size and self._row_sampler.drop_last):
                    return None
                size = min(size, left)
            slots, weights = self._draw_slots(ring, size)
            rings.follow_spans(ring, slots, serials := np.empty((ring.span, size), np.int64))
            serials = serials if self._slice_sampler else serials[0]
            batch = self._relabel(state.read(serials, self.n_step, self.gamma) | {"index": serials})
        if weights is not None:
            batch["weight"] = np.tile(weights, (ring.span, 1)) if self._slice_sampler else weights
        return batch

    def _draw_slots(self, ring: rings.Ring, size: int) -> samplers.Draw:
        drawn = self._row_sampler.draw(ring, self.rng.random(size))
        ring.counters[rings.DRAWS] += 1
        return drawn

    def _relabel(self, batch: Batch) -> Batch:
        if self.relabel:
            self.relabel(self._state, batch)
        return batch

    def _raise_writers_error(self) -> None:
        if self.writers_error:  # it is raised only once, so that the caller may handle it and go on
            error, self.writers_error = self.writers_error, None
            raise error

    def _require_rows(self, state: BufferState) -> None:
        counters = state.ring.counters
        if counters[rings.MEMBERS] and state.table is not None:
            return
        if not counters[rings.STEPS] or not (slices := self._slice_sampler):
            raise UsageError("The buffer is empty. Add rows with add_rollout or extend before sampling.")
        what, advice = ("env", "") if slices.across_episodes else ("episode", ", or set across_episodes")
        raise UsageError(
            f"No {what} in the buffer has {slices.length} steps, so no slice fits. Add more steps, "
            f"shorten the slices{advice}."
        )

    def _finish(self, drawn: Batch) -> Batch:
        """Returns the batch as transformed tensors on their device. `index` stays on the host."""
        # A prefetched batch may yet be saved, so the transforms must not change it.
        if self._prefetcher and self._on_sample:
            drawn = tree.map_leaves(blocks.clone, drawn)
        batch = tree.map_leaves(blocks.to_tensor, drawn)
        if (device := self._device or self._storage_device) is not None:
            batch = devices.upload(batch | {"index": None}, device) | {"index": batch["index"]}
        return self._on_sample(batch, batch["index"].ndim) if self._on_sample else batch


def _as_priorities(priority: Tensor | ArrayLike, serials: Array) -> Array:
    """Returns a checked priority for each serial."""
    values = torch.as_tensor(priority).detach().to("cpu", torch.float64).numpy()
    if values.shape not in (serials.shape, (*serials.shape, 1), serials.shape[1:], ()):
        raise UsageError(f"priority has shape {list(values.shape)}, but index has {list(serials.shape)}.")
    if values.size and not 0 <= values.min() <= values.max() < 1e30:
        bad = values[~((values >= 0) & (values < 1e30))].flat[0]
        raise UsageError(f"A priority must be finite and at least 0, not {bad}. Pass the absolute error.")
    if values.size == serials.size:
        return values.reshape(serials.shape)
    return np.broadcast_to(values, serials.shape)


def _as_serials(index: Tensor | ArrayLike) -> Array:
    serials = index.numpy(force=True) if isinstance(index, Tensor) else np.asarray(index)
    if serials.size and serials.dtype.kind not in "iu":
        raise UsageError(f'index must hold whole numbers, as a batch\'s "index" does, not {serials.dtype}.')
    return np.asarray(serials, np.int64, order="C")
