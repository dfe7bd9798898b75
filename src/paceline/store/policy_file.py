"""A policy on disk: safetensors, with what it takes to rebuild the module as JSON in the header."""

import json
import os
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
from paceline.store import checkpoints
from paceline.store.checkpoints import FORMAT_VERSION, require_known_format

_KINDS: dict[str, Any] = {
    "stochastic": StochasticPolicy,
    "recurrent": RecurrentPolicy,
    "latent": LatentPolicy,
}


def to_bytes(policy: Any) -> bytes:
    description = {
        "format_version": FORMAT_VERSION,
        "kind": {kind: name for name, kind in _KINDS.items()}[type(policy)],
        "own_encoder": getattr(policy.encoder, "network", None) is not None,
        "observation_space": spaces.to_json(policy.observation_space),
        "action_space": spaces.to_json(policy.action_space),
        "options": policy.options,
    }
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in policy.state_dict().items()}
    return safetensors.torch.save(weights, {"paceline": json.dumps(description)})


def load_policy(
    run: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    *,
    checkpoint: str | int = "latest",
    encoder: EncoderFactory | None = None,
) -> DeterministicPolicy:
    """A run's policy: a module from a batch of raw observations to its likeliest actions.

    `checkpoint` is `"latest"`, `"best"` or a step. This neither builds the env nor runs any code from the
    folder. So a run that was given an `encoder` needs it again here.
    """
    path = _chosen(Path(run).expanduser(), str(checkpoint)) / checkpoints.POLICY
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


def _chosen(run: Path, name: str) -> Path:
    if not run.is_dir():
        raise UsageError(f"There is no run folder at {run}.")
    if not (saved := checkpoints.saved(run)):
        raise UsageError(f"{run} holds no checkpoint. Give the folder that `paceline train` wrote.")
    among = {str(int(path.name)): [path] for path in saved} | {
        "latest": saved,
        "best": [checkpoints.best(run) or saved[-1]],
    }
    if name not in among:
        raise UsageError(f"{run} has no checkpoint {name!r}, only {', '.join(among)}.")
    if not (found := checkpoints.newest_intact(among[name], whole=False)):
        raise UsageError(f"The {name} checkpoint of {run} is damaged.")
    return found
