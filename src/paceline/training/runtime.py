"""The device, threads and global random streams that a run uses."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from paceline import cuda_graphs, seeding
from paceline.envs.exits import refusing_exit
from paceline.envs.parallel import seed_global_streams
from paceline.errors import TrainingError, UsageError

# By the first of these files that the error came through.
_WHAT_TAKES_MEMORY = {
    "replay/device.py": ("replay", "buffer_size, or keep replay on the host with --no-device-replay"),
    "update/": ("an update", "batch_size, or the networks' widths"),
    "training/loops/replayer.py": ("sampling", "batch_size"),
    "envs/": ("the simulator", "num_envs"),
    "training/loops/": ("a rollout", "num_envs or rollout_steps"),
    "": ("building the networks", "hidden, or whichever setting sizes them"),
}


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
def precision(device: str, tf32: bool) -> Iterator[None]:
    """This sets the flag that simulators and Inductor read. torch refuses a mix of it and its newer one."""
    if not (tf32 and cuda_graphs.is_cuda(torch.device(device))):
        yield
        return
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        frames = traceback.extract_tb(error.__traceback__)
        files = " ".join(Path(frame.filename).as_posix() for frame in frames)
        where, mend = next(
            found for place, found in _WHAT_TAKES_MEMORY.items() if f"paceline/{place}" in files
        )
        raise TrainingError(f"The GPU ran out of memory in {where}. Lower {mend}.") from error


@contextlib.contextmanager
def with_envs(seed: int) -> Iterator[None]:
    """`isolated`, for a whole command. Its envs neither end the process nor leave it in another folder."""
    with isolated(seed), contextlib.chdir(Path.cwd()), refusing_exit():
        yield
