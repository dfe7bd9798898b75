"""TorchRL's prioritized sampler needs an extension that does not load beside the pinned torch, so those rows
have cpprb and Tianshou instead."""

import itertools

import cpprb
import numpy as np
import tianshou.data
import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.workloads import replay as ours
from benchmarks.workloads.replay import BATCH, EPISODE, IMAGE_BYTES, VECTOR_BYTES, bytes_in

STORAGES = {"in memory": data.LazyTensorStorage, "mapped": data.LazyMemmapStorage, "list": data.ListStorage}
SAMPLERS = {"uniform": data.RandomSampler, "without replacement": data.SamplerWithoutReplacement}


def _packed(rows):
    return TensorDict(rows, [len(next(iter(rows.values())))])


def _torchrl(storage, sampler, packed, **options):
    storage = STORAGES[storage](len(packed), **options)
    buffer = data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH)
    buffer.extend(packed)
    return buffer


def _cpprb(sampler, rows):
    count, layout = len(rows["a"]), {"a": {"shape": 5}, "c": {"shape": (3, 32, 32), "dtype": np.uint8}}
    prioritized = sampler == "prioritized"
    buffer = (
        cpprb.PrioritizedReplayBuffer(count, layout, alpha=0.7)
        if prioritized
        else cpprb.ReplayBuffer(count, layout)
    )
    buffer.add(a=rows["a"].numpy(), c=rows["b"]["c"].numpy())
    return buffer


def _tianshou(rows):
    buffer = tianshou.data.PrioritizedReplayBuffer(len(rows["a"]), 0.7, 0.9, ignore_obs_next=False)
    for a, c in zip(rows["a"].numpy(), rows["b"]["c"].numpy(), strict=True):
        buffer.add(tianshou.data.Batch(obs=c, act=a, rew=0, terminated=False, truncated=False, obs_next=0))
    return buffer


def images(bench, storage, sampler, iterate, rows):
    if sampler != "prioritized":
        buffer = _torchrl(storage, SAMPLERS[sampler](), _packed(rows))
        bench.peer("TorchRL", ours.drawing(buffer, iterate), IMAGE_BYTES, 4)
    if sampler != "without replacement" and storage == "in memory":
        quick, options = _cpprb(sampler, rows), {"beta": 0.9} if sampler == "prioritized" else {}
        bench.peer("cpprb", lambda: quick.sample(BATCH, **options), bytes_in(("a",), ("c",)))
    if (sampler, storage) == ("prioritized", "in memory"):
        other = _tianshou(rows)
        bench.peer("Tianshou", lambda: other.sample(BATCH)[0], bytes_in(("act",), ("obs",)))


def image_slices(bench, storage, rows):
    if storage != "list":  # TorchRL's slices need a storage of tensors
        packed = _packed(rows | {"episode": torch.arange(len(rows["a"])) // EPISODE})
        buffer = _torchrl(
            storage, data.SliceSampler(num_slices=8, traj_key="episode", cache_values=True), packed
        )
        bench.peer("TorchRL", buffer.sample, IMAGE_BYTES, 4)


def vectors(bench, rows, device):
    buffer = _torchrl("in memory", data.RandomSampler(), _packed(rows), device=device)
    bench.peer("TorchRL", buffer.sample, VECTOR_BYTES, 4)
    if device == "cpu":
        layout = {key: {"shape": x.shape[1:] or 1, "dtype": x.numpy().dtype} for key, x in rows.items()}
        (quick := cpprb.ReplayBuffer(len(rows["obs"]), layout)).add(
            **{key: x.numpy() for key, x in rows.items()}
        )
        bench.peer("cpprb", lambda: quick.sample(BATCH), VECTOR_BYTES)


def add_then_slice(bench, rows):
    sampler = data.SliceSampler(num_slices=8, end_key="truncated", cache_values=True)
    buffer = _torchrl("in memory", sampler, packed := _packed(rows))
    steps = itertools.cycle(packed[: 10 * EPISODE].unbind(0))
    bench.peer("TorchRL", lambda: (buffer.add(next(steps)), buffer.sample())[1], VECTOR_BYTES, 30)


def populate(bench, storage, sampler, rows):
    packed = _packed(rows)
    if sampler != "prioritized":
        bench.peer("TorchRL", lambda: _torchrl(storage, SAMPLERS[sampler](), packed), lambda x: x[:]["a"])
    if sampler != "without replacement" and storage == "in memory":
        bench.peer(
            "cpprb", lambda: _cpprb(sampler, rows), lambda x: torch.tensor(x.get_all_transitions()["a"])
        )


def extend_and_sample(bench, capacity):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(capacity))
    bench.peer("TorchRL", ours.extending_and_sampling(buffer), lambda batch: (len(buffer), batch.shape))


def storage_write(bench, pixels, as_list):
    packed, buffer = (
        _packed({"pixels": pixels}),
        data.ReplayBuffer(storage=data.LazyTensorStorage(len(pixels))),
    )
    rows = list(packed.unbind(0)) if as_list else packed
    bench.peer("TorchRL", lambda: buffer.extend(rows), lambda index: buffer[index]["pixels"])
