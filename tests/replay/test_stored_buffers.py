"""Buffers that earlier versions saved must go on with the samples that those would have drawn."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import paceline

STORED = Path(__file__).parents[1] / "stored"

PRIORITIZED = paceline.PrioritizedSampler(0.7, 0.5, anneal_over=10)
WITHOUT_REPLACEMENT = paceline.WithoutReplacementSampler()
SAMPLERS = {
    "uniform": paceline.UniformSampler(),
    "without-replacement": WITHOUT_REPLACEMENT,
    "prioritized": PRIORITIZED,
    "slices": paceline.SliceSampler(3),
    "slices-without-replacement": paceline.SliceSampler(3, starts=WITHOUT_REPLACEMENT),
    "slices-prioritized-across-episodes": paceline.SliceSampler(3, across_episodes=True, starts=PRIORITIZED),
}


def unpack(file):
    with zipfile.ZipFile(STORED / file) as archive:
        archive.extractall()


@pytest.mark.parametrize(
    ("file", "name"),
    [
        *(("buffers-1.zip", name) for name in SAMPLERS),
        *(("buffers-2.zip", name) for name in [*SAMPLERS, "memmap", "shared", "list", "prefetching"]),
    ],
)
def test_the_buffer_draws_what_it_would_have_drawn(file, name):
    unpack(file)

    buffer = paceline.ReplayBuffer.from_file(f"{name}/buffer.zip")

    assert buffer.sampler == SAMPLERS.get(name, SAMPLERS["uniform"])
    assert (buffer.n_step, buffer.frame_stack) == (3, 3)
    torch.testing.assert_close(buffer.sample(16), load_file(f"{name}/next.safetensors"))

    # These steps continue the saved episodes, so returns and stacks have to reach across the join.
    buffer.add_rollout(load_file("rollout.safetensors"))
    torch.testing.assert_close(buffer.sample(16), load_file(f"{name}/after-rollout.safetensors"))


def test_rows_of_any_length_and_their_text_are_kept():
    unpack("buffers-2.zip")

    batch = paceline.ReplayBuffer.from_file("rows/buffer.zip").sample(8)

    texts = json.loads(Path("rows/next.json").read_text())
    assert list(batch["text"]) == texts
    assert [tokens.tolist() for tokens in batch["tokens"]] == [list(range(len(text))) for text in texts]
