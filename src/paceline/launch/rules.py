"""Lists the combinations of settings and envs that are refused. To refuse another, add a row to `RULES`.

An algorithm checks the settings that only it has in its own `resolved()`. `compatibility.py` checks that it
takes the env's spaces and agents.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from gymnasium import Space

from paceline import settings as groups
from paceline.errors import UsageError
from paceline.launch.compatibility import require_compatible
from paceline.launch.probe import EnvInfo, Machine
from paceline.launch.request import Request
from paceline.runtime import machine
from paceline.settings import Group, Settings
from paceline.settings.base import totals_in
from paceline.settings.learning import SampleSettings
from paceline.specs import spaces
from paceline.training.ranking import Ranking
from paceline.update.update import NATIVE

log = logging.getLogger("paceline")

_BYTES_BESIDE_OBSERVATIONS = 32
_GROUPS: tuple[type[Group], ...] = (
    *(groups.RunSettings, groups.CollectSettings, groups.NetSettings, groups.ActorCriticSettings),
    *(groups.AdvantageSettings, groups.BufferSettings, SampleSettings, groups.ReplaySettings),
    *(groups.DatasetSettings, groups.DemonstrationSettings, groups.HindsightSettings, groups.MemorySettings),
)


class Run:
    """Shows a run to the rules. Each built-in setting is an attribute, or None if the algorithm lacks it.

    The rules are checked before the env is built and again afterwards, so a setting may still be None for
    `auto`, and `env.built` may be None.
    """

    def __init__(self, request: Request, settings: Settings, env: EnvInfo, machine: Machine) -> None:
        self.settings, self.env, self.machine = settings, env, machine
        self.values = {name: None for kind in _GROUPS for name in kind.described()}
        self.names: set[str] = set()
        for group in filter(None, map(settings.find, _GROUPS)):
            self.values |= group.flat()
            self.names |= group.flat().keys()
        given = request.given if request.is_new else request.flags
        self.given = {name: value for name, value in settings.read(given).flat().items() if name in given}

        self.is_remote = settings.collects_remotely
        self.is_offline = settings.find(groups.DatasetSettings) is not None
        self.replay_option = next(iter(settings.replay_options), None)
        self.replays_sequences = "recurrent" in settings.replay_options
        self.unrolls_rollouts = bool(self.recurrent and settings.find(groups.AdvantageSettings))
        self.has_agents = bool(env.built and env.built.agents)
        self.has_text = bool(env.built and spaces.has_text(env.built.observation_space))
        self.fix_for_one_simulator = env.built and env.built.fix_for_one_simulator
        self.sequence_rows = self.least_buffer_size = 0
        if self.replays_sequences:
            self.sequence_rows = self.num_envs * (self.burn_in + self.sequence_length + self.n_step)
            self.least_buffer_size = 2 * self.sequence_rows + 2

    def __getattr__(self, name: str) -> Any:
        return self.values[name]


@dataclasses.dataclass(frozen=True)
class Rule:
    """Refuses the runs for which `applies` is true. In `message`, `{name}` stands for a `Run`'s attribute."""

    applies: Callable[[Run], object]
    message: str


RULES = (
    # Workers and learners.
    Rule(
        lambda run: run.is_remote and run.env.is_users_object,
        "Workers build their own envs: give an id or a function, or use --collector local.",
    ),
    Rule(
        lambda run: run.is_remote and run.workers and run.num_envs % run.workers,
        "num_envs, {num_envs}, must be a multiple of workers, {workers}.",
    ),
    Rule(
        lambda run: run.background and not run.is_remote,
        "--background needs workers to collect. Use --collector sync, async or ray.",
    ),
    Rule(
        lambda run: run.max_restarts and not run.is_remote,
        "max_restarts needs --collector sync, async or ray.",
    ),
    Rule(
        lambda run: run.ray_address and run.collector != "ray" and run.learners == 1,
        "ray_address needs --collector ray, or --learners.",
    ),
    Rule(
        lambda run: any(not run.is_remote or index >= (run.workers or 0) for index in run.profile_workers),
        "profile_workers must be among the workers of a sync or async collector, which count from 0.",
    ),
    Rule(
        lambda run: run.learners > 1 and run.env.is_users_object and not run.machine.is_under_torchrun,
        "Each learner builds its own envs: give an id or a function, or use torchrun.",
    ),
    Rule(
        lambda run: run.env.count and not run.env.is_users_object and run.env.count % run.learners,
        "The list's {env.count} envs do not divide among {learners} learners. Change either number.",
    ),
    # Devices.
    Rule(
        lambda run: run.learners > 1 and run.device not in ("cpu", "cuda", "cuda:0"),
        "Several learners run on cpu or cuda, not {device}. Each takes the next GPU, so choose the GPUs with "
        "CUDA_VISIBLE_DEVICES.",
    ),
    Rule(
        lambda run: run.env.built and run.compile and run.compile_backend == NATIVE and run.device != "cpu",
        "The native backend runs on the CPU, not on {device}. Use --device cpu, or --compile-backend auto.",
    ),
    Rule(
        lambda run: run.device_replay and run.has_agents,
        "device_replay is for envs of one agent. Leave it out.",
    ),
    Rule(
        lambda run: run.device_replay and run.replay_option,
        "device_replay does not go with {replay_option}. Leave it out.",
    ),
    Rule(
        lambda run: run.device_replay and (run.prioritized or run.is_remote),
        "device_replay takes neither priorities nor workers that collect. Leave it out.",
    ),
    # Networks.
    Rule(
        lambda run: (
            not run.settings.READS_CRITIC_KEYS
            and run.critic_keys
            and set(run.critic_keys) != set(run.actor_keys or ())
        ),
        "This algorithm has no critic that could read other keys. Give only actor_keys.",
    ),
    Rule(
        lambda run: run.unrolls_rollouts and run.share == "nothing",
        "With --recurrent, the actor and the critic read one memory, so share must be encoder or all.",
    ),
    Rule(
        lambda run: run.unrolls_rollouts and run.sequence_length and run.rollout_steps % run.sequence_length,
        "sequence_length, {sequence_length}, must divide rollout_steps, {rollout_steps}.",
    ),
    Rule(
        lambda run: run.self_play and run.opponent is not None,
        "self_play plays past snapshots, and opponent one fixed policy. Leave one out.",
    ),
    # Replay.
    Rule(lambda run: run.hindsight and run.has_agents, "hindsight is for envs of one agent. Leave it out."),
    Rule(
        lambda run: run.hindsight and run.recurrent,
        "hindsight does not go with recurrent, since the stored state remembers the old goal. Leave one out.",
    ),
    Rule(
        lambda run: run.hindsight and run.frame_stack > 1,
        "hindsight does not go with frame_stack, since compute_reward takes no stacks. Leave one out.",
    ),
    Rule(
        lambda run: run.hindsight and run.action_repeat > 1,
        "hindsight does not go with action_repeat, since the goals achieved in between are not kept. "
        "Leave one out.",
    ),
    Rule(
        lambda run: run.replays_sequences and run.batch_size < run.sequence_length,
        "batch_size counts steps, so it must be at least sequence_length, {sequence_length}.",
    ),
    Rule(
        lambda run: run.buffer_size and run.buffer_size < run.least_buffer_size,
        "With recurrent, buffer_size must be at least {least_buffer_size:,}, not {buffer_size:,}.",
    ),
    Rule(
        lambda run: run.background and run.warmup_steps < run.sequence_rows,
        "warmup_steps must be at least {sequence_rows:,}, so that there is a sequence to learn from.",
    ),
    # Datasets.
    Rule(
        lambda run: run.env.built and run.is_offline and not run.dataset,
        "Name the data to learn from: --dataset ID, FOLDER or FILE. `paceline record` makes one.",
    ),
    Rule(lambda run: run.dataset and run.has_agents, "dataset is for envs of one agent. Leave it out."),
    Rule(
        lambda run: run.dataset and run.has_text,
        "Text cannot be read from a dataset. Leave it out, with --actor-keys.",
    ),
    Rule(
        lambda run: run.discrete_actions is not None and not run.env.is_absent,
        "discrete_actions is for runs with no env, since an env says what its actions are. Leave it out.",
    ),
    # Evaluation.
    Rule(
        lambda run: run.env.is_absent and not run.eval_env and "eval_" in (run.best_by or ""),
        "best_by {best_by} needs an env to evaluate in. Give --eval-env.",
    ),
    Rule(
        lambda run: run.env.is_absent and run.eval_env and not run.eval_episodes,
        "eval_env would have no effect, since eval_episodes is 0. Give --eval-episodes too.",
    ),
    Rule(
        lambda run: (
            run.fix_for_one_simulator
            and run.collector
            and run.eval_every
            and not run.eval_env
            and run.best_by
            and Ranking.parse(run.best_by).metric.startswith("eval_")
        ),
        "best_by {best_by} needs a second env, but training has the only one: {fix_for_one_simulator}.",
    ),
)


@dataclasses.dataclass(frozen=True)
class Switch:
    """Says that the `settings` have no effect without `flag`. By default, that is the setting `names[0]`."""

    flag: str
    settings: tuple[str, ...]
    names: tuple[str, ...]
    is_on: Callable[[Run], object] | None = None


_PROFILE_OPTIONS = ("skip", "warmup", "record", "workers", "shapes", "memory", "stacks", "cuda")

SWITCHES = (
    Switch("--prioritized", ("priority_alpha", "priority_beta"), ("prioritized",)),
    Switch("--hindsight", ("hindsight_share",), ("hindsight",)),
    Switch("--dataset", ("dataset_share", "dataset_transformed", "dataset_ignore", "columns"), ("dataset",)),
    Switch("--init-from", ("init_checkpoint", "init_critics"), ("init_from",)),
    Switch("--self-play", ("self_play_pool", "self_play_every", "self_play_latest"), ("self_play",)),
    Switch("--background", ("publish_every",), ("background",)),
    Switch("--profile", tuple(f"profile_{option}" for option in _PROFILE_OPTIONS), ("profile",)),
    Switch("--recurrent gru or lstm", ("memory_size", "sequence_length", "burn_in"), ("recurrent",)),
    Switch(
        "--collector async",
        ("max_lag",),
        ("collector",),
        lambda run: run.settings.require(groups.CollectSettings).lags,
    ),
    Switch("--collector ray", ("ray_async",), ("collector",), lambda run: run.collector == "ray"),
    Switch(
        "--collector ray",
        ("ray_cpus", "ray_gpus", "ray_timeout"),
        ("collector", "learners"),
        lambda run: run.collector == "ray" or run.learners > 1,
    ),
)


def check(request: Request, settings: Settings, env: EnvInfo, machine: Machine) -> None:
    """Raises if the algorithm cannot be trained on the env, or if a row of `RULES` applies."""
    if env.built:
        require_compatible(request, settings, env.built)
    run = Run(request, settings, env, machine)
    _require_divisible(run)
    for rule in RULES:
        if rule.applies(run):
            raise UsageError(rule.message.format_map(run.values | vars(run)))


def check_switches(request: Request, settings: Settings, env: EnvInfo, machine: Machine) -> None:
    """Raises if a new run is given a setting whose feature is off. In a sweep, it only warns.

    A switch that is itself given may be off, as it is in a run's own config or in half of a sweep.
    """
    run, kind = Run(request, settings, env, machine), type(settings)
    usual = kind.read(kind.PRESETS.get(settings.run.preset or "", {})).flat()
    for name in sorted(run.given.keys() - kind.offered().keys()):
        if run.given[name] != usual[name]:
            log.warning("%s has no effect in %s.", name, request.algorithm.name)
    for switch in SWITCHES:
        idle = next((name for name in switch.settings if name in run.given and name in run.names), None)
        if idle is None or run.given.keys() & switch.names:
            continue
        if switch.is_on(run) if switch.is_on else run.values[switch.names[0]]:
            continue
        if not request.is_in_sweep:
            raise UsageError(
                f"{idle} would have no effect without {switch.flag}. Add that, or leave {idle} out."
            )
        log.warning("%s has no effect in the runs that lack %s.", idle, switch.flag)


def require_memory(settings: Settings, observation_space: Space) -> None:
    """Raises if a rollout, a batch or replay could not fit in memory, going by the least that each takes."""
    run, observation_bytes = settings.run, spaces.bytes_in(observation_space)
    row_bytes = 2 * observation_bytes + _BYTES_BESIDE_OBSERVATIONS
    if collect := settings.find(groups.CollectSettings):
        rows = run.num_envs * collect.rollout_steps // run.learners
        machine.require_memory(rows * row_bytes, f"A rollout of {rows:,} steps", "rollout_steps or num_envs")
    if sample := settings.find(SampleSettings):
        rows = sample.batch_size
        machine.require_memory(rows * row_bytes, f"A batch of {rows:,} rows", "batch_size")
    if (buffer := settings.find(groups.BufferSettings)) and (capacity := buffer.buffer_size):
        # Replay keeps each frame of a stack once.
        filled = min(capacity, run.steps) * observation_bytes // max(run.env.frame_stack, 4)
        needed = filled + capacity * _BYTES_BESIDE_OBSERVATIONS
        machine.require_memory(needed // run.learners, f"Replay of {capacity:,} rows", "buffer_size")


def _require_divisible(run: Run) -> None:
    """Raises if the user has given a total that does not divide among the learners."""
    for name in totals_in(run.settings):
        total = run.given.get(name)
        if total and (left_over := total % run.learners):
            nearest = filter(None, [total - left_over, total - left_over + run.learners])
            raise UsageError(
                f"{name}, {total}, is a total, and does not divide among {run.learners} learners. "
                f"Use {' or '.join(map(str, nearest))}."
            )
