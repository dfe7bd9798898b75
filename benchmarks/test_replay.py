"""Sampling, iterating, populating and writing, beside TorchRL.

TorchRL's prioritized sampler needs a compiled extension that does not load beside the pinned torch, so those
rows have cpprb beside them instead.
"""

import itertools
import subprocess
import sys

import cpprb
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl import data

import paceline
from paceline import tree

BATCH, EPISODE = 256, 123
STORAGES = {
    "tensor": (paceline.TensorStorage(), data.LazyTensorStorage),
    "memmap": (paceline.MemmapStorage(), data.LazyMemmapStorage),
    "list": (paceline.ListStorage(), data.ListStorage),
}
SAMPLERS = {
    "uniform": (paceline.UniformSampler(), data.RandomSampler),
    "without_replacement": (paceline.WithoutReplacementSampler(), data.SamplerWithoutReplacement),
    "prioritized": (paceline.PrioritizedSampler(alpha=0.7, beta=0.9), None),
}


def image_rows(count):
    return {"a": torch.randn(count, 5), "b": {"c": torch.randint(255, (count, 3, 32, 32), dtype=torch.uint8)}}


def vector_rows(count):
    obs, flags = torch.randn(count + 1, 17), torch.zeros(count, dtype=torch.bool)
    rows = {
        "obs": obs[:-1],
        "next_obs": obs[1:].clone(),
        "action": torch.randn(count, 6),
        "reward": torch.randn(count),
    }
    return rows | {"terminated": flags, "truncated": torch.arange(count) % EPISODE == EPISODE - 1}


def as_rollout(rows):
    return tree.map_leaves(lambda x: x[:, None], rows)


def torchrl_buffer(storage, sampler, capacity, **options):
    return data.ReplayBuffer(
        storage=STORAGES[storage][1](capacity), sampler=sampler, batch_size=BATCH, **options
    )


def peer_filler(storage, sampler, rows, capacity):
    """The peer's name, and a function that makes its buffer, fills it and returns a way to sample."""
    count = len(rows["a"])

    def torchrl(packed=TensorDict(rows, [count])):  # noqa: B008
        buffer = torchrl_buffer(storage, SAMPLERS[sampler][1](), capacity)
        buffer.extend(packed)
        return buffer

    def other():
        layout = {"a": {"shape": 5}, "c": {"shape": (3, 32, 32), "dtype": np.uint8}}
        buffer = cpprb.PrioritizedReplayBuffer(capacity, layout, alpha=0.7)
        buffer.add(a=rows["a"].numpy(), c=rows["b"]["c"].numpy())
        return buffer

    return ("cpprb", other) if sampler == "prioritized" else ("TorchRL", torchrl)


def our_buffer(storage, sampler, rows, capacity):
    buffer = paceline.ReplayBuffer(capacity, STORAGES[storage][0], SAMPLERS[sampler][0], batch_size=BATCH)
    buffer.extend(rows)
    return buffer


def bare_gather(rows):
    columns, random = [x.contiguous().numpy().copy() for x in tree.leaves(rows)], np.random.default_rng(0)

    def gather():
        index = random.integers(len(columns[0]), size=BATCH)
        return [torch.from_numpy(column.take(index, 0)) for column in columns]

    return gather


def forever(buffer):
    return itertools.chain.from_iterable(itertools.repeat(buffer)).__next__


@pytest.mark.parametrize("how", ["sample", "iterate"])
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_images(compare, storage, sampler, how):
    rows = image_rows(count := 4000 if storage == "list" else 10_000)
    ours, (name, fill) = our_buffer(storage, sampler, rows, count), peer_filler(storage, sampler, rows, count)
    peer = fill()
    if name == "cpprb":
        theirs = lambda: peer.sample(BATCH, beta=0.9)  # noqa: E731
    else:
        theirs = peer.sample if how == "sample" else forever(peer)
    targets = {"TorchRL": 4} | (
        {"bare gather": 1 / 1.3} if (storage, sampler) == ("tensor", "uniform") else {}
    )
    compare(
        ours.sample if how == "sample" else forever(ours),
        {name: theirs, "bare gather": bare_gather(rows)},
        targets,
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_image_slices(compare, storage):
    """TorchRL's slices need a tensor storage, so the list row has its in-memory one beside it."""
    rows = image_rows(count := 4000 if storage == "list" else 10_000)
    ends = torch.arange(count) % EPISODE == EPISODE - 1
    ours = paceline.ReplayBuffer(
        count + count // EPISODE + 1, STORAGES[storage][0], paceline.SliceSampler(32)
    )
    steps = {
        "obs": rows["a"],
        "next_obs": rows["a"].roll(-1, 0),
        "b": rows["b"],
        "reward": torch.zeros(count),
    }
    ours.add_rollout(as_rollout(steps | {"terminated": ends, "truncated": ends}))
    sampler = data.SliceSampler(num_slices=8, traj_key="episode", cache_values=True)
    theirs = torchrl_buffer("tensor" if storage == "list" else storage, sampler, count)
    theirs.extend(TensorDict(rows | {"episode": torch.arange(count) // EPISODE}, [count]))
    compare(lambda: ours.sample(8), {"TorchRL": theirs.sample}, {"TorchRL": 1 if storage == "list" else 4})


@pytest.mark.parametrize("count", [10**6, 10**7])
def test_vectors(compare, count):
    rows = vector_rows(count)
    ours, theirs = paceline.ReplayBuffer(count), torchrl_buffer("tensor", data.RandomSampler(), count)
    ours.extend(rows)
    theirs.extend(TensorDict(rows, [count]))
    others = {"TorchRL": theirs.sample, "bare gather": bare_gather(rows)}
    compare(lambda: ours.sample(BATCH), others, {"TorchRL": 4})


def adding_and_slicing(count):
    buffer, rollout = (
        paceline.ReplayBuffer(count, sampler=paceline.SliceSampler(32)),
        as_rollout(vector_rows(count)),
    )
    buffer.add_rollout(rollout)
    steps = itertools.cycle(
        [tree.map_leaves(lambda x, t=t: x[t : t + 1], rollout) for t in range(10 * EPISODE)]
    )
    return lambda: (buffer.add_rollout(next(steps)), buffer.sample(8))


def test_add_then_slice(compare):
    count = 10**6
    theirs = torchrl_buffer(
        "tensor", data.SliceSampler(num_slices=8, end_key="truncated", cache_values=True), count
    )
    theirs.extend(packed := TensorDict(vector_rows(count), [count]))
    steps = itertools.cycle(packed[: 10 * EPISODE].unbind(0))
    others = {
        "TorchRL": lambda: (theirs.add(next(steps)), theirs.sample()),
        "ours at 10M rows": adding_and_slicing(10 * count),
    }
    compare(adding_and_slicing(count), others, {"TorchRL": 30})


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_populate(compare, storage, sampler):
    rows = image_rows(400)
    name, fill = peer_filler(storage, sampler, rows, 400)
    compare(lambda: our_buffer(storage, sampler, rows, 400), {name: fill}, {"TorchRL": 1})


@pytest.mark.parametrize("capacity", [10**4, 10**5, 10**6])
def test_extend_and_sample(compare, capacity):
    values = torch.arange(10_000)

    def rounds(buffer):
        return lambda: [(buffer.extend(values), buffer.sample(3)) for _ in range(100)]

    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(capacity))
    compare(rounds(paceline.ReplayBuffer(capacity)), {"TorchRL": rounds(theirs)}, {"TorchRL": 1})


@pytest.mark.parametrize("form", ["block", "list"])
@pytest.mark.parametrize(
    "shape",
    [(50, 3, 64, 64), (100, 4, 84, 84), (100, 4, 128, 128), (200, 4, 84, 84)],
    ids=lambda s: "x".join(map(str, s)),
)
def test_storage_write(compare, shape, form):
    pixels, count = torch.rand(shape), shape[0]
    rows, packed = {"pixels": pixels}, TensorDict({"pixels": pixels}, [count])
    if form == "list":
        rows, packed = [{"pixels": row} for row in pixels], list(packed.unbind(0))
    ours, theirs = paceline.ReplayBuffer(count), torchrl_buffer("tensor", data.RandomSampler(), count)
    source, target = pixels.numpy(), np.ones(shape, np.float32)
    others = {"TorchRL": lambda: theirs.extend(packed), "memcpy": lambda: np.copyto(target, source)}
    compare(lambda: ours.extend(rows), others, {"TorchRL": 1, "memcpy": 1 / 1.2})


FILL = """
import psutil, sys, time, torch, paceline
steps, size = map(int, sys.argv[1:])
frames = torch.randint(255, (1004, 1, size, size), dtype=torch.uint8)
stacks = frames.unfold(0, 4, 1).movedim(-1, 2).contiguous()
rollout = paceline.Collector("CartPole-v1", None, 1000).collect()
rollout |= {"obs": stacks[:-1], "next_obs": stacks[1:]}
rollout["first"] = rollout["terminated"] = torch.zeros(1000, 1, dtype=torch.bool)
rollout["truncated"][-1] = True
warm = paceline.ReplayBuffer(2000, frame_stack=4)
warm.add_rollout(rollout), warm.sample(32)
before = psutil.Process().memory_info().rss
buffer = paceline.ReplayBuffer(steps + steps // 250, frame_stack=4)
for _ in range(steps // 1000):
    buffer.add_rollout(rollout)
assert len(buffer) == steps
used, started = psutil.Process().memory_info().rss - before, time.perf_counter()
for _ in range(1000):
    buffer.sample(32)
each = time.perf_counter() - started
print(f"{used / 1e9:.2f} GB, {used / steps:,.0f} bytes a step; a batch of 32 in {each:.3f} ms")
"""


@pytest.mark.parametrize(("steps", "frame"), [(10**5, 84), (10**6, 84), (10**6, 8), (10**7, 8)])
def test_stacked_memory(benchmark, note, steps, frame):
    """Resident memory after filling, with 1,000-step episodes. Ten million use small frames, to fit."""
    command = [sys.executable, "-c", FILL, str(steps), str(frame)]
    note(benchmark.pedantic(subprocess.check_output, (command,), {"text": True}, rounds=1).strip())
