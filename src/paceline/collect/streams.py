"""The global random streams of a process that has torch."""

from typing import Any

import torch

from paceline import seeding


def random_streams() -> dict[str, Any]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"torch": torch.get_rng_state(), "cuda": on_gpus, "others": seeding.global_streams()}


def set_random_streams(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    for device, stream in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(stream, device)
    seeding.set_global_streams(state["others"])
