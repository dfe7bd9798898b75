"""Decides the value of every setting, together with the algorithm's own file.

`merge` takes each value from the first of these places that has one:

1. the flags or keyword arguments;
2. the config file, or the `config.yaml` of the run that is resumed;
3. the run that `init_from` names, and then the defaults of the release that started the run's sweep;
4. what the built env shows (`_found_in_env`), which also replaces a given `auto`;
5. the preset, in the algorithm's `PRESETS`. Unless one is given, `preset_for()` names it, or else the env;
6. the algorithm's `defaults()`;
7. the defaults that all algorithms share (`_shared_defaults`);
8. the setting's declaration.

An `auto` device is the simulator's or the machine's best, or the CPU if `_is_faster_on_the_cpu`. A resumed
run has only 1, 2 and 8, so that it goes on as it was; `store/migrations.py` upgrades an older config first.

`resolve` takes `num_envs`, `workers`, `agent_order` and `key_order` from the envs as they were built. It then
replaces what is still `auto`:

9. `_mark_integers` and `_fill_from_spaces` set how Boxes are read, and intervals and sizes;
10. the algorithm's `resolved()` sets the algorithm's own;
11. `machine_choices.py` sets the threads, where replay is kept, and the update's backend.

Counts such as `num_envs` are totals over all learners, and are rounded up so that they divide among them.
These functions build nothing, open no file and time nothing.

Three things happen elsewhere. `workers` stays `auto`, for `auto_workers.py` to decide while the run goes on.
If a mask turns up in `info`, `mask_restart.py` starts again with `action_masks` as a flag. Each
further learner derives its own seed and device, in `ranks/replica_main.py`.
"""

import dataclasses
import math
from collections.abc import Collection

import torch
from gymnasium import Space
from gymnasium.spaces import Box

from paceline.envs.outcomes import SUCCESS
from paceline.errors import UsageError
from paceline.launch import rules
from paceline.launch.machine_choices import fill_from_machine
from paceline.launch.probe import BuiltEnv, EnvInfo, Machine
from paceline.launch.request import Request
from paceline.runtime import cuda_graphs
from paceline.settings import (
    ActorCriticSettings,
    AdaptationSettings,
    AdvantageSettings,
    BufferSettings,
    CollectSettings,
    DatasetSettings,
    Group,
    ImageSettings,
    MemorySettings,
    NetSettings,
    ReplaySettings,
    Settings,
)
from paceline.settings.base import share_of, totals_in, totals_of
from paceline.specs import observation_encoding, spaces
from paceline.store import migrations
from paceline.update.update import NATIVE

_FOR_A_LONG_HORIZON = {"gamma": 0.999, "critic_init": "uniform"}
_FEWEST_WARM_UP_ACTIONS = 200
_DEFAULT_WORKERS = 2
_HOLDOUT_WITH_NO_ENV = 0.2
_STEPS_PER_ROBOT = 1500 * 24  # This is as many as rsl_rl's recipes take.
_UPDATES_PER_STEP_OF_ALL_ROBOTS = 4
_LARGEST_ROBOT_BATCH = 8192
_REPLAY_BYTES = 3 * 10**9
_LONGEST_SEQUENCE = 16
_SMALL_MEMORY_SIZE = 256
_SMALL_OBSERVATION_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """Holds a run's final settings, in which only `workers` may be left to `auto`."""

    totals: Settings
    """These count envs, workers and batches over all learners, as `config.yaml` does."""
    share: Settings
    """Each learner is built with these."""
    warnings: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    """These lines tell the user which values were chosen, and why."""


def merge(request: Request, env: EnvInfo, machine: Machine) -> Settings:
    """Returns the settings after steps 1 to 8.

    It is first called before the env is built, for the settings to build it with. Step 4 finds nothing then.
    """
    kind, given = request.algorithm.settings_class, _given_values(request)
    if not request.is_new:
        settings = _adapt_to_move(kind.read(given).changed(device=machine.device), request)
        settings = settings.changed(workers=_workers_of(settings))
        return _round_up(settings, request.flags)

    asked = kind.read(given)
    preset = asked.run.preset or kind.preset_for(request.env, machine.device) or env.preset
    preset_values = kind.PRESETS.get(preset, {})
    name = request.algorithm.name.lower()
    given = migrations.earlier_defaults(request.defaults_of, name, preset, asked) | given
    found = _found_in_env(kind.read({**preset_values, **given}), env)
    given |= {name: x for name, x in found.items() if name not in given or _is_auto(asked.flat()[name])}
    device = given["device"] if _is_auto(asked.run.device) and "device" in found else machine.device
    chosen = {**preset_values, **given, "preset": preset, "device": device}

    shared = _shared_defaults(kind.read(chosen), given, env)
    own = kind.read(shared | chosen).defaults(given, request.env)
    settings = _round_up(kind.read({**shared, **own, **chosen}), request.given)

    if request.defaults_of and settings.run.workers is None:
        settings = settings.changed(workers=migrations.EARLIER_WORKERS)
    if _is_auto(asked.run.device) and env.built and _is_faster_on_the_cpu(settings, env.built):
        settings = settings.changed(device="cpu")
    return _fit_envs_to_workers(settings, env, may_change_count="num_envs" not in given)


def resolve(request: Request, env: EnvInfo, machine: Machine) -> RunPlan:
    """Returns the plan of a run whose env has been built. It raises if `rules` refuses the settings."""
    assert env.built
    space = env.built.agent_space
    settings = totals_of(share_of(merge(request, env, machine)).changed(**env.built.layout))
    rules.check(request, settings, env, machine)

    if env.is_absent and not settings.run.report.eval_env:
        settings = settings.changed(eval_episodes=0)
    if request.is_new and "read_as" not in request.inherited:  # Stored weights keep the inputs they had.
        settings = _mark_integers(settings, space)
    settings = _fill_from_spaces(settings, space).resolved(space)
    settings, warnings = fill_from_machine(settings, env.built, machine, request.is_in_sweep)
    totals = _round_up(settings)
    rules.check(request, totals, env, machine)
    rules.require_memory(totals, space)

    share = share_of(totals)
    if (learners := totals.run.learners) > 1:
        try:
            rules.check(request, share.resolved(space), env, machine)
        except UsageError as error:
            raise UsageError(f"With the share that each of {learners} learners has: {error}") from None
    return RunPlan(totals, share, warnings, _describe_choices(totals, request))


def _describe_choices(settings: Settings, request: Request) -> tuple[str, ...]:
    values, lines, adapted = settings.flat(), [], []
    chosen = [name for name in settings.BY_STEPS if name not in request.given]
    if chosen := [name for name in chosen if values[name] != settings.described()[name].default]:
        listed = ", ".join(f"{name} {values[name]}" for name in chosen)
        lines.append(f"Chosen for {settings.run.steps:,} steps of this env: {listed}.")
    if adaptation := settings.find(AdaptationSettings):
        if adaptation.adapt_gamma:
            adapted.append(f"gamma follows the episodes' length, up to {values['gamma']}")
        if adaptation.final_lam is not None:
            adapted.append(f"lam goes to {adaptation.final_lam} unless episodes terminate")
        if adaptation.noise_color is None:
            adapted.append("action noise is as slow as the observations")
    return (*lines, f"Adapting: {'; '.join(adapted)}.") if adapted else tuple(lines)


def _given_values(request: Request) -> dict[str, object]:
    """Returns the values of steps 1 to 3. A flag also clears a value in the file that follows from it."""
    given, flags = request.given, request.flags
    if "compile_backend" in flags and "compile" not in flags:
        given.pop("compile", None)
    if "background" in flags and "collector" not in flags and given.get("collector") == "local":
        del given["collector"]
    return given


def _is_auto(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() == "auto")


def _adapt_to_move(settings: Settings, request: Request) -> Settings:
    """Sets back to `auto` what a resumed run had chosen for other cores, devices or learners."""
    run, before = settings.run, settings.read(request.file).run
    # The tape gives the same weights on any number of threads, which the other backends do not.
    is_free = request.has_chosen_threads and run.compute.compile_backend == NATIVE
    if (is_free or run.learners != before.learners) and "threads" not in request.flags:
        settings = settings.changed(threads=None)
    if run.compute.compile_backend == NATIVE and run.device != "cpu":
        return settings.changed(compile=None, compile_backend=None, cuda_graph=None)
    if run.device != before.device and "cuda_graph" not in request.flags:
        return settings.changed(cuda_graph=None)
    return settings


# Steps 4 and 7: the defaults of a new run.


def _found_in_env(settings: Settings, env: EnvInfo) -> dict[str, object]:
    found: dict[str, object] = {}
    if env.built and env.built.device is not None:  # Such a simulator is not built again.
        found["num_envs"] = totals_of(settings.changed(**env.built.layout)).run.num_envs
        if env.built.device.type != "cpu":
            found["device"] = str(env.built.device)
    if env.is_absent:
        found["holdout"] = _HOLDOUT_WITH_NO_ENV
    if env.actor_key:
        found["actor_keys"] = [env.actor_key]
    if env.has_simulator_conventions:
        found["standard_simulator"] = True
    if env.ends_on_success:  # A quicker policy then has a lower return.
        found["best_by"] = _success_metric(settings)
    return found


def _success_metric(settings: Settings) -> str | None:
    """Returns the evaluations' success rate if there are any during training, or else training's own."""
    report, collects = settings.run.report, settings.find(CollectSettings) is not None
    if report.eval_episodes and (not collects or (report.eval_every and report.eval_env)):
        return f"eval_{SUCCESS}"
    return SUCCESS if collects else None


def _shared_defaults(settings: Settings, given: Collection[str], env: EnvInfo) -> dict[str, object]:
    defaults = _defaults_for_robots(settings, given, env) if settings.run.preset == "locomotion" else {}
    is_one_agent = settings.AGENTS in ("independent", "one") and not (env.built and env.built.agents)
    if is_one_agent and settings.find(AdaptationSettings) and settings.run.preset in ("classic", "mujoco"):
        defaults |= _adaptive_defaults(settings, given, env)
    if is_one_agent and settings.find(ReplaySettings) and settings.run.preset == "classic":
        defaults |= _warm_up_defaults(settings, given)
    if buffer := settings.find(BufferSettings):
        is_local = settings.require(CollectSettings).collector == "local"
        if "background" not in given and (env.builds_once or (is_local and "collector" in given)):
            defaults["background"] = False
        elif buffer.background and is_local:
            defaults["collector"] = "async"
    if "hindsight" in settings.replay_options:
        defaults |= {"gamma": 0.98, "n_step": 1}
    if "dataset" in settings.replay_options:
        # Without it, values run away on the actions that no demonstration has (Ball et al. 2023).
        defaults["layer_norm"] = True
    return defaults


def _left_open(settings: Settings, given: Collection[str], *groups: type[Group]) -> set[str]:
    """Returns the settings of these groups that neither the user, the preset nor the algorithm has set."""
    values, usual = settings.flat(), {name: x for kind in groups for name, x in kind.read({}).flat().items()}
    return {name for name in usual if name not in given and values.get(name) == usual[name]}


def _warm_up_defaults(settings: Settings, given: Collection[str]) -> dict[str, object]:
    """Returns a warm-up that goes far. Actions that change at every step cancel out, and find no reward."""
    free = _left_open(settings, given, BufferSettings)
    steps = settings.require(BufferSettings).warmup_steps
    if "warmup_steps" in free and "dataset" not in settings.replay_options:
        steps = min(max(settings.run.steps // 20, steps), 10_000)
    hold = min(max(steps // _FEWEST_WARM_UP_ACTIONS, 1), 10)
    return {name: x for name, x in {"warmup_steps": steps, "warmup_hold": hold}.items() if name in free}


def _adaptive_defaults(settings: Settings, given: Collection[str], env: EnvInfo) -> dict[str, object]:
    """Switches on each kind of adaptation, unless what it would change has been set."""
    free = _left_open(settings, given, NetSettings, AdvantageSettings, ActorCriticSettings)
    defaults: dict[str, object] = {}
    if settings.flat()["adapt_gamma"] or ("gamma" in free and "adapt_gamma" not in given):
        defaults |= {"adapt_gamma": True, "center_rewards": True, "damp_advantages": True}
        defaults |= {name: x for name, x in _FOR_A_LONG_HORIZON.items() if name in free}
    if "lam" in free:
        defaults["final_lam"] = 0.7
    is_continuous = bool(env.built and _has_continuous_part(env.built.action_space))
    if "log_std" in free and is_continuous:
        defaults |= {"log_std": -0.7, "noise_color": None}
    if "entropy_coef" in free:  # Without it, exploration dies out long before a long run ends.
        defaults["entropy_coef"] = 0.005 if is_continuous else 0.01
    return defaults


def _has_continuous_part(actions: Space) -> bool:
    return any(isinstance(part, Box) for part in spaces.leaves_of(actions).values())


def _defaults_for_robots(settings: Settings, given: Collection[str], env: EnvInfo) -> dict[str, object]:
    """Returns the defaults that have to grow with the number of envs."""
    count = settings.run.num_envs if "num_envs" in given else env.default_num_envs or settings.run.num_envs
    defaults: dict[str, object] = {"num_envs": count}
    if collect := settings.find(CollectSettings):
        defaults["steps"] = max(settings.run.steps, _STEPS_PER_ROBOT * count)
        defaults["stagger_episodes"] = collect.collector == "local"
    if replay := settings.find(ReplaySettings):
        defaults["updates_per_step"] = min(replay.updates_per_step, _UPDATES_PER_STEP_OF_ALL_ROBOTS / count)
        defaults["batch_size"] = max(replay.sample.batch_size, min(4 * count, _LARGEST_ROBOT_BATCH))
        defaults["warmup_steps"] = max(replay.buffer.warmup_steps, 10 * count)
    return defaults


def _is_faster_on_the_cpu(settings: Settings, env: BuiltEnv) -> bool:
    """Returns whether the networks are so small that reaching a GPU would take longer than computing."""
    values, compute = settings.flat(), settings.run.compute
    if (env.device is not None and env.device.type != "cpu") or compute.cuda_graph or compute.autocast:
        return False
    has_large_memory = values.get("recurrent") and values.get("memory_size", 0) > _SMALL_MEMORY_SIZE
    has_wide_input = spaces.bytes_in(env.agent_space) > _SMALL_OBSERVATION_BYTES
    may_be_large = values.get("encoder") or has_large_memory or has_wide_input
    return settings.is_small(env.agent_space) and not may_be_large


# Counts.


def _fit_envs_to_workers(totals: Settings, env: EnvInfo, may_change_count: bool) -> Settings:
    """Gives a remote collector its workers, and every worker the same number of envs or at least one."""
    share = share_of(totals)
    count = share.run.num_envs
    workers = _workers_of(share)
    if may_change_count and env.count:
        count = env.count if env.is_users_object else math.ceil(env.count / share.run.learners)
    elif may_change_count:
        count = _next_multiple(count, workers or 1) if share.collects_remotely else max(count, workers or 0)
    return totals_of(share.changed(num_envs=count, workers=workers))


def _workers_of(settings: Settings) -> int | None:
    return (settings.run.workers or _DEFAULT_WORKERS) if settings.collects_remotely else settings.run.workers


def _round_up(totals: Settings, given: Collection[str] = ()) -> Settings:
    """Rounds totals up until they divide among the learners. `rules` refuses a `given` one that does not."""
    if not totals_in(totals):
        return totals
    share, units = share_of(totals), {}
    if share.collects_remotely:
        units["num_envs"] = share.run.workers or 1
    if (memory := share.find(MemorySettings)) and memory.recurrent:
        units["batch_size"] = memory.sequence_length
    rounded = {name: _next_multiple(share.flat()[name], units[name]) for name in units if name not in given}
    return totals_of(share.changed(**rounded))


def _next_multiple(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


# Step 9: what `auto` means.


def _mark_integers(settings: Settings, space: Space) -> Settings:
    """Lets a user's encoder have any integer Box that it reads as ids unstandardised."""
    if not ((net := settings.find(NetSettings)) and net.encoder):
        return settings
    return settings.changed(read_as=observation_encoding.with_integers(space, settings.run.env.read_as))


def _fill_from_spaces(settings: Settings, space: Space) -> Settings:
    run = settings.run
    auto: dict[str, object] = {
        "log_every": max(run.steps // 100, 1),
        "checkpoint_every": max(run.steps // 10, 1),
    }
    # A user who turns compiling off wants to debug, and text is read in Python.
    is_traceable = run.compute.compile is not False and not spaces.has_text(space)
    auto["cuda_graph"] = is_traceable and cuda_graphs.is_cuda(torch.device(run.device))
    if run.team.self_play:
        auto["self_play_every"] = max(run.steps // 25, 1)
    if settings.find(BufferSettings):
        rows = _REPLAY_BYTES // max(settings.bytes_in_replay(space), 1)
        auto["buffer_size"] = min(max(rows, 1000), 10**6)
    if settings.find(DatasetSettings):
        auto["eval_every"] = max(run.steps // 10, 1)
    if (advantages := settings.find(AdvantageSettings)) and advantages.recurrent:
        steps = settings.require(CollectSettings).rollout_steps
        auto["sequence_length"] = max(n for n in range(1, _LONGEST_SEQUENCE + 1) if steps % n == 0)

    values = settings.flat()
    changes = {name: value for name, value in auto.items() if values[name] is None}
    return settings.changed(**changes, read_as=_choose_read_as(settings, space))


def _choose_read_as(settings: Settings, space: Space) -> dict[str, str]:
    env, net = settings.run.env, settings.find(NetSettings)
    # Atari's and dm_control's bytes are known to be images, and a user's encoder gets bytes as they are.
    has_images = settings.run.preset == "atari" or env.pixels or (net and net.encoder)
    given = {**observation_encoding.BYTES_AS_IMAGES, **env.read_as} if has_images else env.read_as
    only_bytes = bool(settings.find(ImageSettings))
    return observation_encoding.resolve_read_as(space, given, env.frame_stack, only_bytes)
