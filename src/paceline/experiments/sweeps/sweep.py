"""Implements `paceline.sweep`, which turns a request into a folder of finished runs."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.envs import references
from paceline.envs.sources import EnvLike, source_of
from paceline.errors import PacelineError, UsageError, require_count
from paceline.experiments.sweeps import sweep_file
from paceline.experiments.sweeps.grid import GridPoint, grid_points
from paceline.experiments.sweeps.local_executor import LocalExecutor, Resources
from paceline.experiments.sweeps.progress import SweepProgress
from paceline.experiments.sweeps.ray_executor import RayExecutor
from paceline.experiments.sweeps.request import SweepRequest
from paceline.experiments.sweeps.runner import Needs
from paceline.experiments.sweeps.scheduler import STOP_SECONDS, Executor, Scheduler, check_runs
from paceline.experiments.sweeps.search import BEST, Search
from paceline.launch.ranks.launcher import require_room_for_processes
from paceline.launch.request import require_consent_to_start
from paceline.runtime.files import StrPath
from paceline.runtime.machine import cores_for_a_run
from paceline.store import consent, migrations, result_file, run_folder
from paceline.store.effects import Effect, effects_of
from paceline.store.run_folder import SWEEP
from paceline.training.algorithm import Algorithm
from paceline.training.signals import StopRequests
from paceline.workers.ray_cluster import connected

_ON_THE_CPU = {"device": "cpu", "cuda_graph": None, "device_replay": None}
_MAY_NAME_A_GPU = ("device", "env_kwargs")


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """Holds the result of `sweep`. Any function that takes a sweep's folder takes this too."""

    path: Path
    """Is the sweep's folder."""
    runs: list[Path]
    """Lists the finished runs' folders, for `compare`. After a search, those have the best settings."""
    failed: dict[Path, str]
    """Holds the error of each run or trial that failed, by its folder."""
    best: Path | None = None
    """Is the config file with the best settings, after a search."""

    def __fspath__(self) -> str:
        return str(self.path)


def sweep(
    algorithm: str | Algorithm | Iterable[str | Algorithm] | None = None,
    env: EnvLike | Iterable[EnvLike] | None = None,
    *,
    seeds: Iterable[int] | None = None,
    vary: Mapping[str, object] | None = None,
    out: StrPath | None = None,
    config: StrPath | None = None,
    search: int | None = None,
    jobs: int | None = None,
    ray_address: str | None = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: object,
) -> SweepResult:
    """Trains every combination of algorithms, envs, settings and seeds, as many at once as fit.

    Each run is the folder that `train` would have made. Called again with the same `out`, it keeps the runs
    that have finished and resumes the others. A run that fails does not stop the rest.

    Args:
        algorithm, env: as for `train`, or a list of several.
        seeds: by default 0 to 4.
        vary: for each setting its values, as in `{"lr": [1e-3, 3e-4], "env_kwargs.size": [5, 9]}`. For a
            search, it may be a range such as `"1e-5..1e-2"`, which is logarithmic if it spans a factor of 10.
        out: the sweep's folder. By default, a new one under `runs/`.
        config: a YAML or JSON file of settings. It may also have `algorithm`, `env`, `seeds`, `vary` and
            `search`.
        search: have Optuna try this many values of `vary`, each on a new seed, and prune the poor ones.
            The best are then trained on the `seeds`.
        jobs: how many runs go at once, sharing the cores equally. By default each has the threads that
            `train` would give it, and as many go at once as fit.
        ray_address: a cluster's `HOST:PORT` to run them on, `"local"` for a private one, or `"auto"` for the
            Ray that this process has started. With `collector="ray"`, it is the runs' own setting instead.
        quiet: show no progress.
        trust: as for `train`. It also covers the unfinished runs in `out`.
        settings: for all runs, as for `train`. Each goes to the algorithms that have it.
    """
    own = {"algorithm": algorithm, "env": env, "seeds": seeds, "vary": vary, "search": search}
    file = None if config is None else Path(config).expanduser()
    if file:
        sweep_file.require_consent(file, trust)
    request = SweepRequest.of({name: x for name, x in own.items() if x is not None}, settings, file)
    folder = None if out is None else Path(out).expanduser()
    return run_sweep(request, folder, jobs, ray_address, quiet, trust)


def resume_sweep(folder: Path, quiet: bool, changes: Mapping[str, Any], trust: bool) -> SweepResult:
    """Resumes the sweep in `folder`, in the working directory that it was started in if it needs that."""
    if others := changes.keys() - {"jobs", "ray_address"}:
        raise UsageError(f"{folder} is a sweep, so {min(others)} cannot change. Resume its runs singly.")
    folder = folder.absolute()
    with _explaining_os_errors(folder):
        stored = sweep_file.read(folder / SWEEP)
        given = {name: value for name, value in changes.items() if value is not None}
        options = (stored.get(sweep_file.STARTED_WITH) or {}) | given
        home = Path(str(stored.get(sweep_file.STARTED_IN) or ""))
        home = home.resolve() if home.is_dir() and sweep_file.depends_on_directory(stored) else Path.cwd()
        with _working_in(home):
            effects = sweep_file.effects_of_runs(stored) + sweep_file.effects_of_unfinished_runs(folder)
            effects += effects_of({"ray_address": options.get("ray_address")}, changes)
        if home != Path.cwd():
            effects.append(Effect(sweep_file.STARTED_IN, "", str(home)))
    with _working_in(home):
        consent.require(folder / SWEEP, effects, trust)
        if references.UNNAMED in str(stored).replace("'", " ").split():
            raise UsageError(f"{folder} uses code with no importable name. Call paceline.sweep again.")
        request = SweepRequest.of({}, {}, folder / SWEEP)
        return run_sweep(request, folder, options.get("jobs"), options.get("ray_address"), quiet, trust)


def run_sweep(
    request: SweepRequest,
    out: Path | None,
    jobs: int | None,
    ray_address: str | None,
    quiet: bool,
    trust: bool,
) -> SweepResult:
    """Checks the request, sets up an executor, and trains all the runs that have not finished."""
    resources = Resources.of_this_machine(None if jobs is None else require_count("jobs", jobs))
    if request.settings.get("collector") == "ray" and ray_address:
        request = dataclasses.replace(request, settings=request.settings | {"ray_address": ray_address})
        ray_address = None
    with _explaining_os_errors(out):
        stored = sweep_file.read(out / SWEEP) if out and (out / SWEEP).is_file() else {}
    if isinstance(labels := stored.get(migrations.FOLDER_LABELS), dict):
        request = dataclasses.replace(request, folder_labels=labels)
    request = dataclasses.replace(request, defaults_of=stored.get(migrations.DEFAULTS_OF))
    search = Search(request) if request.search else None
    points = search.extreme_points() if search else grid_points(request)
    total = len(request.seeds) + search.count if search else len(request.seeds) * len(points)
    with _explaining_os_errors(out):
        _check_request(request, points, out, 0 if ray_address else min(jobs or 1, total), trust)
    threads = max(resources.cores // jobs, 1) if jobs and not ray_address else cores_for_a_run()

    with contextlib.ExitStack() as stack:
        if ray_address:
            stack.enter_context(connected(None if ray_address == "auto" else ray_address, 1))
        is_pinned = any("cuda:" in str(x.settings.get(key)) for x in points for key in _MAY_NAME_A_GPU)
        resources = dataclasses.replace(resources, gpus=resources.gpus[:1]) if is_pinned else resources
        local = LocalExecutor(resources, threads, 1 if ray_address else total, is_pinned)
        executor: Executor = stack.enter_context(contextlib.closing(local))
        needs = _measure_needs(local, request, points, is_remote=bool(ray_address))
        if ray_address:
            local.close()
            executor = stack.enter_context(contextlib.closing(RayExecutor(threads, jobs)))

        stack.enter_context(_explaining_os_errors(out))
        folder = stack.enter_context(run_folder.lock_sweep_folder(out, points[0].name.partition(",")[0]))
        request.save_in(folder, jobs=jobs, ray_address=ray_address)
        _remember_consent(folder, request.home, ray_address)
        heaviest = max(needs, key=lambda own: (own.gpus, own.cores))
        at_once = (jobs or total) if ray_address else resources.at_once(heaviest)
        if not quiet:
            _announce(folder, total, at_once, heaviest, is_remote=bool(ray_address))
        if not ray_address:
            heaviest, *needs = (resources.with_spare_cores(own, total) for own in (heaviest, *needs))
        progress = stack.enter_context(contextlib.closing(SweepProgress(total, quiet)))
        stop = stack.enter_context(StopRequests(STOP_SECONDS, lambda: bool(executor.running)))
        scheduler = Scheduler(executor, progress, stop)
        try:
            if search:
                points, needs = [search.run_trials(folder, scheduler, heaviest, at_once)], [heaviest]
            # One seed of every point comes first, so that a sweep that is cut short still compares them all.
            pairs = list(zip(points, needs, strict=True))
            specs = [x.spec(folder, seed, request.home, need) for seed in request.seeds for x, need in pairs]
            scheduler.run_all(specs)
        except (KeyboardInterrupt, SystemExit):
            progress.warn(f"The sweep was stopped. To go on: paceline resume {folder}")
            raise

    runs = [folder / spec.name for spec in specs if result_file.read(spec.folder)]
    failed = {folder / name: why for name, why in scheduler.failed.items()}
    runs.sort(key=lambda run: run.parent)
    return SweepResult(folder, runs, failed, folder / BEST if search else None)


def _check_request(
    request: SweepRequest, points: list[GridPoint], out: Path | None, at_once: int, trust: bool
) -> None:
    """Makes the quick checks, which build no env. `at_once` runs would go on this machine at a time.

    It also asks for consent to all that the runs will do, since the workers have no terminal.
    """
    if out:
        run_folder.require_free_for_sweep(out)
        consent.require(out, sweep_file.effects_of_unfinished_runs(out), trust)
        for spec in (point.spec(out, seed, request.home) for point in points for seed in request.seeds):
            if not result_file.read(spec.folder):
                run_folder.require_writable_in_sweep(out.absolute(), spec.folder, spec.log)
    for env in request.envs:
        if source_of(env).is_built:
            raise UsageError("Each run of a sweep builds its own env: give an id or a function, not an env.")
        references.name_of(env)
    for point in points:
        kind = point.algorithm.settings_class
        try:
            settings = kind.read(point.settings)
            if at_once:
                require_room_for_processes(settings, at_once)
            require_consent_to_start(kind, point.settings, trust)
        except UsageError as error:
            raise UsageError(f"No run was started. {point.name}: {error}") from None


def _remember_consent(folder: Path, home: Path, ray_address: str | None) -> None:
    """Records that the user has agreed to this sweep's effects, so that resuming it does not ask."""
    stored = sweep_file.read(folder / SWEEP)
    effects = sweep_file.effects_of_runs(stored) + effects_of({"ray_address": ray_address})
    if sweep_file.depends_on_directory(stored):
        effects.append(Effect(sweep_file.STARTED_IN, "", str(home)))
    consent.remember(effects)


@contextlib.contextmanager
def _working_in(home: Path) -> Iterator[None]:
    """Changes the working directory, but not what a relative entry of `sys.path` (a notebook's) means."""
    relative = {str(Path(entry).absolute()): entry for entry in sys.path if not Path(entry).is_absolute()}
    sys.path[:] = [str(Path(entry).absolute()) for entry in sys.path]
    try:
        with contextlib.chdir(home):
            yield
    finally:
        sys.path[:] = [relative.pop(entry, entry) for entry in sys.path]


@contextlib.contextmanager
def _explaining_os_errors(folder: Path | None) -> Iterator[None]:
    """Turns an `OSError` into a `UsageError` that names the path."""
    try:
        yield
    except OSError as error:
        if isinstance(error, PacelineError):
            raise
        place = error.filename or folder or "runs"
        raise UsageError(f"Cannot write the sweep to {place}: {error.strerror or error}.") from None


def _measure_needs(
    local: LocalExecutor, request: SweepRequest, points: list[GridPoint], is_remote: bool
) -> list[Needs]:
    """Checks each point on this machine, and returns its needs.

    A cluster's runs may ask for a GPU that this machine lacks, so those are checked on the CPU.
    """
    specs = [point.spec(Path(), request.seeds[0], request.home) for point in points]
    wants_gpu = [is_remote and spec.settings.get("device", "").startswith("cuda") for spec in specs]
    for spec in itertools.compress(specs, wants_gpu):
        spec.settings.update({name: x for name, x in _ON_THE_CPU.items() if name in spec.settings})
    measured = zip(check_runs(local, specs), wants_gpu, strict=True)
    return [dataclasses.replace(needs, gpu=needs.gpu or gpu) for needs, gpu in measured]


def _announce(folder: Path, total: int, at_once: int, heaviest: Needs, is_remote: bool) -> None:
    runs, where = "run" if total == 1 else "runs", " on Ray" if is_remote else ""
    print(f"Training {total:,} {runs}{where}, into {folder}", file=sys.stderr)
    if heaviest.cores > 1 and at_once < total and not (is_remote or heaviest.gpu):
        print(
            f"A run takes up to {heaviest.cores} cores, as with train, so only {at_once} can go at once. "
            "With --jobs, more share the cores, which usually finishes sooner.",
            file=sys.stderr,
        )
