"""A policy on disk: safetensors, with what it takes to rebuild the module as JSON in the header."""

import json
import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from paceline import spaces
from paceline.errors import UsageError
from paceline.nn import DeterministicPolicy, StochasticPolicy

FORMAT_VERSION = 1
CHECKPOINTS = "checkpoints"
_POLICY_FILE = "policy.safetensors"


def save_checkpoint(run: Path, step: int, policy: StochasticPolicy) -> None:
    """Write `checkpoints/<step>/`. It appears whole or not at all."""
    description = {
        "format_version": FORMAT_VERSION,
        "kind": "stochastic",
        "observation_space": spaces.to_json(policy.observation_space),
        "action_space": spaces.to_json(policy.action_space),
        "options": policy.options,
    }
    weights = {name: tensor.cpu().contiguous() for name, tensor in policy.state_dict().items()}
    partial = run / CHECKPOINTS / f".{step}.partial"
    partial.mkdir(parents=True, exist_ok=True)
    with (partial / _POLICY_FILE).open("wb") as file:
        file.write(safetensors.torch.save(weights, {"paceline": json.dumps(description)}))
        file.flush()
        os.fsync(file.fileno())
    partial.rename(partial.with_name(f"{step:012d}"))


def load_policy(run: str | os.PathLike[str], device: str | torch.device = "cpu") -> DeterministicPolicy:
    """The latest policy of a run: a module from a batch of raw observations to its likeliest actions.

    This neither builds the env nor runs any code from the folder.
    """
    path = _latest(Path(run).expanduser()) / _POLICY_FILE
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["paceline"])
            require_known_format(description["format_version"], path)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        both_spaces = (spaces.from_json(description[key]) for key in ("observation_space", "action_space"))
        with torch.random.fork_rng(devices=[]):  # initial weights are drawn, only to be replaced
            policy = StochasticPolicy(*both_spaces, **description["options"])
        policy.load_state_dict(weights)
    except UsageError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise UsageError(f"{path} is damaged, or is not a Paceline policy: {error}") from None
    return policy.deterministic().requires_grad_(False).eval().to(device)


def require_known_format(version: object, path: Path) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise UsageError(
            f"{path} has format version {version}, but this Paceline reads only {FORMAT_VERSION}. Upgrade it."
        )


def _latest(run: Path) -> Path:
    if not run.is_dir():
        raise UsageError(f"There is no run folder at {run}.")
    saved = [path for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal()]
    if not saved:
        raise UsageError(f"{run} holds no checkpoint. Give the folder that `paceline train` wrote.")
    return max(saved, key=lambda path: int(path.name))
