"""A policy on disk: safetensors, with what it takes to rebuild the module as JSON in the header."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from paceline import spaces
from paceline.errors import UsageError
from paceline.nn import DeterministicPolicy, RecurrentPolicy, StochasticPolicy
from paceline.nn.latent.policy import LatentPolicy
from paceline.nn.policy import EncoderFactory

FORMAT_VERSION = 1
CHECKPOINTS = "checkpoints"
_POLICY_FILE = "policy.safetensors"
_KINDS: dict[str, Any] = {
    "stochastic": StochasticPolicy,
    "recurrent": RecurrentPolicy,
    "latent": LatentPolicy,
}


def save_checkpoint(run: Path, step: int, policy: Any) -> None:
    """Write `checkpoints/<step>/`. It appears whole or not at all."""
    description = {
        "format_version": FORMAT_VERSION,
        "kind": {kind: name for name, kind in _KINDS.items()}[type(policy)],
        "own_encoder": getattr(policy.encoder, "network", None) is not None,
        "observation_space": spaces.to_json(policy.observation_space),
        "action_space": spaces.to_json(policy.action_space),
        "options": policy.options,
    }
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in policy.state_dict().items()}
    partial = run / CHECKPOINTS / f".{step}.partial"
    partial.mkdir(parents=True, exist_ok=True)
    with (partial / _POLICY_FILE).open("wb") as file:
        file.write(safetensors.torch.save(weights, {"paceline": json.dumps(description)}))
        file.flush()
        os.fsync(file.fileno())
    partial.rename(partial.with_name(f"{step:012d}"))


def prune_checkpoints(run: Path, keep: int) -> None:
    for path in _saved(run)[:-keep]:
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.removed")))  # never seen half gone


def load_policy(
    run: str | os.PathLike[str], device: str | torch.device = "cpu", *, encoder: EncoderFactory | None = None
) -> DeterministicPolicy:
    """The latest policy of a run: a module from a batch of raw observations to its likeliest actions.

    This neither builds the env nor runs any code from the folder. So a run that was given an `encoder`
    needs it again here.
    """
    path = _latest(Path(run).expanduser()) / _POLICY_FILE
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["paceline"])
            require_known_format(description["format_version"], path)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        both_spaces = (spaces.from_json(description[key]) for key in ("observation_space", "action_space"))
        if description["own_encoder"] and encoder is None:
            raise UsageError(f"{run} was trained with an encoder of your own. Pass it again, as encoder=.")
        options = description["options"] | ({"encoder": encoder} if description["own_encoder"] else {})
        with torch.random.fork_rng(devices=[]):  # initial weights are drawn, only to be replaced
            policy = _KINDS[description["kind"]](*both_spaces, **options)
        policy.load_state_dict(weights)
    except UsageError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        cause = "does not fit this encoder" if encoder else "is not a Paceline policy"
        raise UsageError(f"{path} is damaged, or {cause}: {error}") from None
    return policy.deterministic().requires_grad_(False).eval().to(device)


def require_known_format(version: object, path: Path) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise UsageError(
            f"{path} has format version {version}, but this Paceline reads only {FORMAT_VERSION}. Upgrade it."
        )


def _latest(run: Path) -> Path:
    if not run.is_dir():
        raise UsageError(f"There is no run folder at {run}.")
    if not (saved := _saved(run)):
        raise UsageError(f"{run} holds no checkpoint. Give the folder that `paceline train` wrote.")
    return saved[-1]


def _saved(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(
        (path for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal()),
        key=lambda path: int(path.name),
    )
