"""Real frames, above the model's reconstructions of them, above what it imagines."""

import numpy as np
import torch
from torch import Tensor

from paceline.training import Batch, Job

from .world import WorldModel

_SEQUENCES, _SEEN, _FRAME_RATE = 6, 5, 5


class Dreams:
    """Keeps `dreams.gif`, of the `latest` batch, if it is `wanted` and the model sees images."""

    def __init__(self, world: WorldModel, job: Job, wanted: bool) -> None:
        self._world = world
        self.latest: Batch = {}
        if wanted and world.encoder.images:
            job.film("dreams.gif", self._sheets, _FRAME_RATE)

    def _sheets(self) -> list[np.ndarray]:
        if not self.latest:
            return []
        framed = torch.nn.functional.pad(frames(self._world, self.latest), (0, 0, 0, 1, 0, 1), value=255)
        return list(framed.transpose(2, 3).flatten(3, 4).flatten(1, 2).numpy())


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
