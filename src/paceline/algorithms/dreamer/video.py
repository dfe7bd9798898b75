"""Real frames, above the model's reconstructions of them, above what it imagines."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.algorithms.dreamer.world import Batch, WorldModel
from paceline.errors import import_extra

_SEQUENCES, _SEEN = 6, 5
_TILE_PIXELS, _FRAME_MILLISECONDS = 96, 200


def require_writer() -> Any:
    return import_extra("PIL.Image", "video")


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
    zoom = max(_TILE_PIXELS // tiles.shape[3], 1)
    tiles = tiles.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4)
    sheets = (
        torch.nn.functional.pad(tiles, (0, 0, 1, 1, 1, 1), value=255)
        .transpose(2, 3)
        .flatten(3, 4)
        .flatten(1, 2)
    )
    first, *rest = (require_writer().fromarray(sheet.numpy()) for sheet in sheets)
    partial = path.with_name(f".{path.name}")
    first.save(partial, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0)
    partial.replace(path)
