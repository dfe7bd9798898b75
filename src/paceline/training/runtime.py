"""The device, threads and global random streams that a run uses."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from paceline import seeding
from paceline.envs.exits import refusing_exit
from paceline.envs.parallel import seed_global_streams
from paceline.errors import UsageError


def pick_device(name: str) -> str:
    if name.lower() == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name.lower())
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(
            f"The device {name!r} is not available to torch {torch.__version__} here. Use cpu, or auto."
        ) from None
    return str(device)


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seed the global streams. Afterwards they, and torch's thread count, are as the caller had them."""
    streams, threads = seeding.global_streams(), torch.get_num_threads()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.manual_seed(seeding.derive(seed, "torch"))
        seed_global_streams(seeding.derive(seed, "globals"))
        try:
            yield
        finally:
            seeding.set_global_streams(streams)
            torch.set_num_threads(threads)


@contextlib.contextmanager
def with_envs(seed: int) -> Iterator[None]:
    """`isolated`, for a whole command. Its envs neither end the process nor leave it in another folder."""
    with isolated(seed), contextlib.chdir(Path.cwd()), refusing_exit():
        yield
