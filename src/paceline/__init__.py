"""Fast, readable reinforcement learning on PyTorch.

Names are imported when first used, so that env workers and `paceline --help` never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from paceline.algorithms import *  # noqa: F403
    from paceline.collect import *  # noqa: F403
    from paceline.envs import *  # noqa: F403
    from paceline.errors import PacelineError as PacelineError
    from paceline.replay import *  # noqa: F403
    from paceline.returns import *  # noqa: F403
    from paceline.training import *  # noqa: F403

_EXPORTS = {
    "algorithms": [
        "A2CLoss",
        "CQLLoss",
        "DDPGLoss",
        "DQNLoss",
        "IQLLoss",
        "PPOLoss",
        "REDQLoss",
        "ReinforceLoss",
        "SACLoss",
        "TD3Loss",
        "TrainResult",
        "evaluate_run",
        "record",
        "resume",
        "train",
    ],
    "collect": [
        "Collector",
        "Episodes",
        "MultiAsyncCollector",
        "MultiSyncCollector",
        "RayCollector",
        "evaluate",
        "share_gpus",
        "weights_checksum",
    ],
    "envs": ["BatchedEnv", "ParallelEnv", "SerialEnv", "Step", "check_env", "make_env"],
    "errors": [
        "EnvDataError",
        "PacelineError",
        "TrainingError",
        "UsageError",
        "WorkerError",
        "WorkerTimeoutError",
    ],
    "replay": [
        "ListStorage",
        "MemmapStorage",
        "PrioritizedSampler",
        "ReplayBuffer",
        "SharedStorage",
        "SliceSampler",
        "TensorStorage",
        "UniformSampler",
        "WithoutReplacementSampler",
    ],
    "returns": ["discounted_returns", "gae", "n_step", "td0", "td1", "td_lambda", "vtrace"],
    "training": ["Update", "load_policy"],
}
_HOME_OF = {name: package for package, names in _EXPORTS.items() for name in names}
_NAMESPACES = ("nn", "transforms")

__all__ = sorted([*_HOME_OF, *_NAMESPACES])


def __getattr__(name: str) -> Any:
    if name in _NAMESPACES:
        return importlib.import_module(f"paceline.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"paceline.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
