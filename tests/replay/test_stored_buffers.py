"""Buffers that version 0.1.0 saved must go on with the samples that it would have drawn."""

import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import paceline

ARCHIVE = Path(__file__).parents[1] / "stored" / "buffers-1.zip"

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


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_buffer_draws_what_it_would_have_drawn(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall()

    buffer = paceline.ReplayBuffer.from_file(f"{name}/buffer.zip")

    assert buffer.sampler == SAMPLERS[name]
    assert (buffer.n_step, buffer.frame_stack) == (3, 3)
    torch.testing.assert_close(buffer.sample(16), load_file(f"{name}/next.safetensors"))

    # These steps continue the saved episodes, so returns and stacks have to reach across the join.
    buffer.add_rollout(load_file("rollout.safetensors"))
    torch.testing.assert_close(buffer.sample(16), load_file(f"{name}/after-rollout.safetensors"))
