"""Builds a batch of envs from any kind of source."""

import functools
from collections.abc import Callable, Mapping, Sequence

from paceline.envs.adapters.dispatch import adapt, is_batch
from paceline.envs.base import BatchedEnv, InfoKeys
from paceline.envs.compiled.transform import compiled
from paceline.envs.parallel import ParallelEnv
from paceline.envs.sources import EnvKwargs, EnvLike, EnvSource, source_of
from paceline.envs.triton_first import load_triton_first
from paceline.errors import UsageError, closing_on_error, require_count

Transforms = Sequence[Callable[[BatchedEnv], BatchedEnv]]


def make_env(
    source: EnvLike,
    num_envs: int | None = None,
    workers: int = 0,
    seed: int | None = None,
    *,
    transforms: Transforms = (),
    info_keys: InfoKeys = (),
    env_kwargs: Mapping[str, object] | None = None,
    step_timeout: float | None = None,
    compile_env: bool = False,
) -> BatchedEnv:
    """Builds a batch of envs.

    Args:
        source: a Gymnasium id; `dmc/cheetah-run`, `envpool/Pong-v5` or `native/CartPole-v1`;
            `path/to/file.py:name` or `package.module:name`; a function that returns an env; a list of
            such functions; or a ready vector env or batched simulator. A function that has a `num_envs`
            argument is called once, for the whole batch.
        num_envs: the number of envs. By default as many as the source has, or else one per worker.
        workers: the number of processes to share the envs out over. 0 steps them in this one.
        seed: gives every env an RNG of its own, the same for any `workers`. None: unseeded.
        transforms: applied in order, inside the workers if there are any.
        info_keys: entries of each step's `info` to record. A list of names records Python objects (None
            where missing); a dict from name to space records tensors (zeros where missing).
        env_kwargs: passed to the env's constructor.
        step_timeout: the seconds after which a worker that has not answered is an error.
        compile_env: compiles the `step` of a Gymnasium env to machine code, and checks that first.
    """
    transforms = [compiled, *transforms] if compile_env else transforms
    require_count("workers", workers, 0)
    if num_envs is not None:
        require_count("num_envs", num_envs)
    if seed is not None:
        require_count("seed", seed, 0)
    if step_timeout is not None and not workers:
        raise UsageError(
            "step_timeout needs workers: a step in this process cannot be interrupted. "
            "Set workers to 1 or more."
        )
    if is_batch(source):
        if workers or env_kwargs:
            raise UsageError("workers and env_kwargs need a function that builds the env, not a ready one.")
        _check_count(source_of(source).count, num_envs)
        env = _apply_transforms(adapt(source, info_keys), transforms)
    else:
        build, count = env_builder(source, transforms, info_keys, env_kwargs, in_worker=workers > 0)
        _check_count(count, num_envs)
        ids = range(num_envs or count or workers or 1)
        env = ParallelEnv.of_shares(build, len(ids), workers, step_timeout) if workers else build(ids)
    if seed is not None:
        env.seed(seed)
    return env


def env_builder(
    source: EnvLike,
    transforms: Transforms,
    info_keys: InfoKeys,
    env_kwargs: Mapping[str, object] | None,
    in_worker: bool,
) -> tuple[Callable[[range], BatchedEnv], int | None]:
    """Returns a function that builds any share of the envs in any process, and their number if fixed."""
    load_triton_first()
    resolved = source_of(source).resolve()
    build = functools.partial(_build, resolved, transforms, info_keys, dict(env_kwargs or {}), in_worker)
    return build, resolved.count


def _build(
    source: EnvSource,
    transforms: Transforms,
    info_keys: InfoKeys,
    options: EnvKwargs,
    in_worker: bool,
    ids: range,
) -> BatchedEnv:
    env = source.build(ids, info_keys, options, in_worker)
    env.first_env_id = ids.start
    if compiled in transforms:
        at = transforms.index(compiled)
        spare = functools.partial(_build, source, transforms[:at], (), options, in_worker, ids[:1])
        compile_it = functools.partial(compiled, build_spare=spare)
        transforms = [*transforms[:at], compile_it, *transforms[at + 1 :]]
    env = _apply_transforms(env, transforms)
    env.built_from = options
    return env


def _apply_transforms(env: BatchedEnv, transforms: Transforms) -> BatchedEnv:
    for transform in transforms:
        with closing_on_error(env.close):
            if isinstance(transform, type) or not isinstance(env := transform(env), BatchedEnv):
                raise UsageError(
                    f"{transform!r} is not a transform. Pass instances, such as FrameStack(4); "
                    "Gymnasium's wrappers go in the env's factory, or in a run's wrappers."
                )
    return env


def _check_count(count: int | None, num_envs: int | None) -> None:
    if count is not None and num_envs not in (None, count):
        raise UsageError(f"num_envs is {num_envs}, but the source has {count}. Leave num_envs out.")
