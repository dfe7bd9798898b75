import functools
import inspect

import rlox
import torch
from torchrl.objectives.value import functional

from benchmarks.workloads.estimators import first_result

_NAMES = {"gae": "generalized_advantage_estimate", "vtrace": "vtrace_advantage_estimate"}


def estimator(bench, name, data):
    """Each gets its data in the layout that it prefers. TorchRL has looped and vectorised forms."""
    laid_out = {key: x.T[..., None].contiguous() if torch.is_tensor(x) else x for key, x in data.items()}
    renamed = {
        "state_value": "value",
        "next_state_value": "next_value",
        "done": "terminated",
        "log_pi": "log_ratio",
    }
    laid_out |= {theirs: laid_out[ours] for theirs, ours in renamed.items()}
    laid_out |= {"lmbda": 0.95, "log_mu": torch.zeros_like(laid_out["log_pi"])}
    looped = _NAMES.get(name, f"{name}_return_estimate")
    for form in (looped, f"vec_{looped}"):
        if function := getattr(functional, form, None):
            given = {key: x for key, x in laid_out.items() if key in inspect.signature(function).parameters}
            bench.peer(
                f"TorchRL {form}",
                functools.partial(function, **given),
                lambda result: first_result(result)[..., 0].T,
                target=None if name in ("td0", "vtrace") else 20,
            )
    if name == "gae" and data["reward"].is_cpu and not torch.is_tensor(data["gamma"]):
        flat = [laid_out[key].float().numpy().ravel() for key in ("reward", "value", "done")]
        steps, last = len(data["reward"]), data["next_value"][-1].numpy()
        bench.peer(
            "rlox",
            functools.partial(rlox.compute_gae_batched_f32, *flat, last, steps, data["gamma"], 0.95),
            lambda result: torch.from_numpy(result[0]).view(-1, steps).T,
        )
