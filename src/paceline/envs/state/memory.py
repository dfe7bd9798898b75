"""Finds out whether envs carry something from one episode to the next, as a curriculum does.

An evaluation must not depend on the episodes that came before it, so such envs are built anew for it.
"""

from paceline.envs.base import BatchedEnv
from paceline.envs.state import kinds
from paceline.envs.state.attributes import Tracker
from paceline.envs.state.batch import single_envs

# A seeded reset takes these packages' envs and wrappers back to the start.
_FORGETFUL_PACKAGES = kinds.PLAIN_PACKAGES | kinds.SIMULATOR_PACKAGES


def may_need_rebuilding(env: BatchedEnv) -> bool:
    """Returns whether the envs have code that may remember, and nothing that a new copy could disturb.

    A new copy might overwrite a log or a video, or be refused by a server that takes one client.
    """
    found = [packages for packages in env.in_each_process(_packages_of_handles) if packages is not None]
    has_only_simulators = all(packages <= kinds.SIMULATOR_PACKAGES for packages in found)
    return bool(found) and has_only_simulators and "RecordVideo" not in env.layer_names()


def digest_after_reset(env: BatchedEnv, seed: int) -> list[dict[str, int]]:
    """Resets the envs, and returns a value that differs if anything has been carried over that reset."""
    env.reset(seed=seed)
    return env.in_each_process(_digests)


def _packages_of_handles(env: BatchedEnv) -> set[str] | None:
    """Looks at the first env only. Returns None if this process has no code that may remember."""
    singles = single_envs(env.innermost_env)
    tracker = _tracker(env, singles[0] if singles else env.layers())
    return tracker.hidden_packages() if tracker else None


def _digests(env: BatchedEnv) -> dict[str, int]:
    tracker = _tracker(env, env.layers())
    return tracker.first_digests() if tracker else {}


def _tracker(env: BatchedEnv, layers: list[object]) -> Tracker | None:
    batches = [*env.transform_chain(), env.innermost_env]
    own = [x for x in (*batches, *layers) if kinds.package_of(type(x)) not in _FORGETFUL_PACKAGES]
    others = [x for x in (*batches, *env.layers()) if not any(x is one for one in own)]
    return Tracker(own, {}, others) if own else None
