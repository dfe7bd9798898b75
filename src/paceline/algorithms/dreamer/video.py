"""Real frames, above the model's reconstructions of them, above what it imagines."""

from pathlib import Path

import torch
from torch import Tensor

from paceline.algorithms.dreamer.world import Batch, WorldModel
from paceline.video import VideoFile

_SEQUENCES, _SEEN, _FRAME_RATE = 6, 5, 5


@torch.no_grad()
def frames(world: WorldModel, batch: Batch) -> Tensor:
    """`[T, 3, sequences, height, width, colour]` bytes. Row three sees five frames, then only actions."""
    whole = batch["first"][1:].any(0).argsort(stable=True)[:_SEQUENCES]  # those within one episode first
    with torch.random.fork_rng([whole.device] if whole.is_cuda else []):  # so that filming changes no run
        states, _, targets = world.observe(batch)
    states, real = states[:, whole], targets["image"][:, whole]
    imagined = list(states[:_SEEN])
    for action in batch["action"][_SEEN:, whole]:
        imagined.append(world.rssm.imagine(imagined[-1], action, None))
    rows = torch.stack([real, *(world.decoder(x)["image"] for x in (states, torch.stack(imagined)))], 1)
    in_colour = next(iter(world.encoder.images.values()))[-1] == 3
    shown = rows[:, :, :, :3] if in_colour else rows[:, :, :, -1:].expand(-1, -1, -1, 3, -1, -1)
    return ((shown + 0.5).clamp(0, 1) * 255).round().byte().movedim(3, -1).cpu()


def save(world: WorldModel, batch: Batch, path: Path) -> None:
    tiles = frames(world, batch)
    framed = torch.nn.functional.pad(tiles, (0, 0, 0, 1, 0, 1), value=255)
    with VideoFile(path).writing(_FRAME_RATE) as add_frame:
        for sheet in framed.transpose(2, 3).flatten(3, 4).flatten(1, 2):
            add_frame(sheet.numpy())
