"""`paceline.train`: from an algorithm's name, an env and settings to a finished run folder."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from paceline import seeding, spaces, tree
from paceline.algorithms.ppo import PPO
from paceline.collect import evaluate
from paceline.envs import BatchedEnv, make_env, sources, transforms
from paceline.errors import UsageError, nearest, require_count
from paceline.nn import DeterministicPolicy
from paceline.training.checkpoint import load_policy, require_known_format
from paceline.training.config_file import read_config
from paceline.training.run import CONFIG, Run, require_free
from paceline.training.runtime import isolated, pick_device
from paceline.training.settings import Settings
from paceline.training.update import UPDATES_TO_REPAY_COMPILING, can_compile

ALGORITHMS = {"ppo": PPO}

StrPath = str | os.PathLike[str]

_SMALL_WIDTH = 128  # up to here, a second thread costs more than it computes
_UNNAMED = "unnamed"


@dataclasses.dataclass(frozen=True)
class TrainResult:
    path: Path
    """The run folder."""
    policy: DeterministicPolicy
    steps: int
    """The env steps taken: those asked for, rounded up to whole rollouts."""
    returns: list[float]
    """Of the evaluation episodes."""

    @property
    def mean_return(self) -> float:
        return sum(self.returns) / len(self.returns) if self.returns else float("nan")


def train(
    algorithm: str,
    env: Any,
    *,
    out: StrPath | None = None,
    config: StrPath | None = None,
    quiet: bool = False,
    **settings: Any,
) -> TrainResult:
    """Train an agent, evaluate it, and leave the run in a folder.

    Args:
        algorithm: `"ppo"`.
        env: anything that `make_env` takes.
        out: the run folder, which must not hold a run yet. By default, a new one under `runs/`.
        config: a YAML or JSON file of settings.
        quiet: show no progress.
        settings: such as `steps` and `seed`; they beat the file. `paceline train ppo --help` lists them.
    """
    agent_class = find_algorithm(algorithm)
    from_file = read_config(config) if config is not None else {}
    _drop_heading(from_file, Path(config or ""), algorithm)
    given = from_file | settings
    chosen = agent_class.Settings.read(given)
    folder = None if out is None else Path(out).expanduser()
    if folder:
        require_free(folder)
    chosen = dataclasses.replace(chosen, device=pick_device(chosen.device))

    with isolated(chosen.seed), contextlib.ExitStack() as stack:
        batched = _build_env(env, chosen, chosen.num_envs, "num_envs" in given, stack)
        batched.seed(chosen.seed)
        chosen = _resolved(chosen, batched)
        torch.set_num_threads(chosen.threads)
        agent = agent_class(batched, chosen)
        run = stack.enter_context(
            contextlib.closing(Run(folder, algorithm.lower(), _name(env), chosen, quiet))
        )
        try:
            agent.train(run)
        finally:  # after Ctrl-C or an env's exception too, what has been learned is kept
            run.close()
            if run.step and all(p.isfinite().all() for p in agent.policy.parameters()):
                run.save(agent.policy)
        policy = load_policy(run.path, chosen.device)
        seed = seeding.derive(chosen.seed, "evaluation")
        returns = evaluate(batched, policy, chosen.eval_episodes, seed=seed) if chosen.eval_episodes else []
    return TrainResult(run.path, policy, run.step, returns)


def evaluate_run(
    run: StrPath, episodes: int = 10, *, seed: int | None = None, env: Any = None
) -> list[float]:
    """Evaluate a run's latest policy on the CPU, and return each episode's return.

    Args:
        seed: by default the one that the evaluation after training used.
        env: by default the one that `config.yaml` names. Building it imports whatever code that is.
    """
    require_count("episodes", episodes)
    policy, path = load_policy(run), Path(run).expanduser() / CONFIG
    values = read_config(path)
    algorithm, trained_on = values.get("algorithm", ""), values.get("env", _UNNAMED)
    _drop_heading(values, path, algorithm)
    settings = find_algorithm(algorithm).Settings.read(values)
    if env is None and trained_on.startswith(_UNNAMED):
        raise UsageError(f"{run} was trained on an env that has no importable name. Give one with --env.")
    seed = seeding.derive(settings.seed, "evaluation") if seed is None else require_count("seed", seed, 0)
    with isolated(seed), contextlib.ExitStack() as stack:
        batched = _build_env(
            trained_on if env is None else env, settings, min(episodes, settings.num_envs), False, stack
        )
        for name in ("observation_space", "action_space"):
            ours, theirs = getattr(policy, name), getattr(batched, name)
            if _shapes(ours) != _shapes(theirs):
                raise UsageError(f"The policy's {name} is {ours}, but the env's is {theirs}.")
        return evaluate(batched, policy, episodes, seed=seed)


def find_algorithm(name: Any) -> Any:
    if not isinstance(name, str) or name.lower() not in ALGORITHMS:
        known = ", ".join(ALGORITHMS)
        raise UsageError(f"Unknown algorithm {name!r}.{nearest(str(name), ALGORITHMS)} Available: {known}.")
    return ALGORITHMS[name.lower()]


def _drop_heading(values: dict[str, Any], path: Path, algorithm: str) -> None:
    """Remove what a run's own config.yaml has besides settings, so that it can be used again."""
    if "format_version" in values:
        require_known_format(values.pop("format_version"), path)
    if (theirs := str(values.pop("algorithm", algorithm))).lower() != algorithm.lower():
        raise UsageError(f"{path} is for {theirs}, not {algorithm}.")
    values.pop("env", None)


def _build_env(
    source: Any, settings: Settings, count: int, insist: bool, stack: contextlib.ExitStack
) -> BatchedEnv:
    """`count` envs, unless the source fixes their number and the user did not `insist`."""
    if settings.pixels and not str(source).startswith("dmc/"):
        raise UsageError("pixels applies to dmc/ tasks only. For others, have the env return its picture.")
    steps = [
        transforms.ActionRepeat(settings.action_repeat) if settings.action_repeat > 1 else None,
        transforms.StepLimit(settings.step_limit) if settings.step_limit else None,
        transforms.FrameStack(settings.frame_stack) if settings.frame_stack > 1 else None,
    ]
    ready = hasattr(source, "step") and not isinstance(source, type)
    fixed = ready or isinstance(source, list | tuple)
    count = count if insist else max(count, settings.workers)
    env = make_env(
        source,
        None if fixed and not insist else count,
        settings.workers,
        transforms=[step for step in steps if step is not None],
        env_kwargs=settings.env_kwargs | ({"pixels": True} if settings.pixels else {}),
        step_timeout=settings.step_timeout,
    )
    return env if ready else stack.enter_context(env)  # a ready env stays the caller's to close


def _resolved(settings: Any, env: BatchedEnv) -> Any:
    """Settings with nothing left to `auto`. Only the plan decides, never the clock, so runs repeat."""
    settings = dataclasses.replace(settings, num_envs=env.num_envs)
    images = any(map(spaces.is_image, tree.leaves(spaces.unpack(env.observation_space))))
    small = not images and max(settings.hidden, default=0) <= _SMALL_WIDTH
    wanted = (
        settings.planned_updates >= UPDATES_TO_REPAY_COMPILING
        if settings.compile is None
        else settings.compile
    )
    return dataclasses.replace(
        settings,
        threads=settings.threads or (1 if small else torch.get_num_threads()),
        compile=wanted and can_compile(),
        log_every=settings.log_every or max(settings.steps // 100, 1),
    )


def _name(source: Any) -> str:
    """What to call the env in config.yaml, such that it can be built again from anywhere if possible."""
    if isinstance(source, str | Path):
        resolved = sources.resolve(source)
        return resolved if isinstance(resolved, str) else str(source)
    module, name = getattr(source, "__module__", "__main__"), getattr(source, "__qualname__", "")
    importable = name.isidentifier() and module != "__main__" and not module.startswith("_paceline_env_")
    return f"{module}:{name}" if importable else _UNNAMED


def _shapes(space: Any) -> dict[Any, Any]:
    return {
        path: (leaf.shape, (choices := spaces.choices(leaf)) and choices[0].tolist())
        for path, leaf in tree.items(spaces.unpack(space))
    }
