"""Decides the settings that depend on the machine: the threads, where replay is kept, and the backend."""

import torch
from gymnasium import Space

from paceline.launch import budget
from paceline.launch.probe import BuiltEnv, Machine
from paceline.settings import ReplaySettings, Settings
from paceline.specs import spaces
from paceline.update.update import INDUCTOR, NATIVE


def fill_from_machine(
    settings: Settings, env: BuiltEnv, machine: Machine, is_in_sweep: bool
) -> tuple[Settings, tuple[str, ...]]:
    """Returns the settings, and a warning if the best backend cannot be had."""
    backend, warnings = _choose_backend(settings, env.agent_space), list[str]()
    if backend == INDUCTOR and (compiler := machine.missing_compiler):
        backend = NATIVE if settings.supports_native else None
        warnings.append(f"No C++ compiler was found ({compiler}), so updates are {backend or 'eager'}.")
    settings = settings.changed(compile=backend is not None, compile_backend=backend)

    if not settings.run.compute.threads:
        threads = budget.threads_for(settings, env.agent_space, machine.threads, is_in_sweep)
        settings = settings.changed(threads=threads)
    if (replay := settings.find(ReplaySettings)) and replay.device_replay is None:
        settings = settings.changed(device_replay=_replay_fits_on_device(settings, env, machine))
    return settings, tuple(warnings)


def _replay_fits_on_device(settings: Settings, env: BuiltEnv, machine: Machine) -> bool:
    """Returns whether replay is plain, and fits in half the free memory of the simulator's accelerator."""
    replay, device = settings.require(ReplaySettings), torch.device(settings.run.device)
    if replay.sample.prioritized or settings.replay_options or settings.collects_remotely or env.agents:
        return False
    if device.type == "cpu" or env.device is None or env.device.type != device.type:
        return False
    rows = (replay.buffer.buffer_size or 0) // settings.run.learners
    return 2 * spaces.bytes_in(env.agent_space) * rows <= machine.free_memory(device) / 2


def _choose_backend(settings: Settings, space: Space) -> str | None:
    """Returns the name of the update's backend, or None for eager updates."""
    compute = settings.run.compute
    if compute.compile is False or spaces.has_text(space):
        return None
    if compute.compile_backend:
        return compute.compile_backend
    if settings.supports_native:
        return NATIVE
    repays_compiling = settings.planned_updates >= settings.UPDATES_TO_REPAY_COMPILING
    return INDUCTOR if compute.compile or repays_compiling else None
