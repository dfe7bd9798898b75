"""Tries an env out before training on it."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence

from paceline.envs import wrapper_checks, wrapping
from paceline.envs.arrays import Array
from paceline.envs.base import BatchedEnv
from paceline.envs.calls import Call
from paceline.envs.compiled.transform import compiled
from paceline.envs.exits import refusing_exit
from paceline.envs.make import Transforms, make_env
from paceline.envs.masking import with_masks
from paceline.envs.probes.findings import Finding
from paceline.envs.probes.quick import quick_findings
from paceline.envs.sources import EnvLike, preset_of_built, source_of
from paceline.envs.teams.acting import random_actor
from paceline.envs.teams.agent_grouping import AgentGrouping
from paceline.envs.teams.env import TeamEnv, with_grouping
from paceline.envs.teams.team_spec import AgentGroup, TeamSpec, team_spec_of
from paceline.envs.transforms.for_networks import with_only_keys
from paceline.errors import EnvDataError, MaskFound, UsageError, require_count
from paceline.specs import observation_encoding, observation_keys, spaces, tree
from paceline.specs.observation_keys import Keys
from paceline.specs.tree import Tree

_STEPS_TO_PROBE = 250  # Fewer are too little evidence.
_ENVS_TO_TIME = 16
_SECONDS_TO_PROBE = 5.0  # or as long as the random steps took


@dataclasses.dataclass
class EnvReport:
    """Holds what `check_env` found. `problems` would harm training, and `notes` may be as you intend.

    `findings` are the likely mistakes that the cheap probes of `diagnose` have found.
    """

    summary: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    steps_per_second: float | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        notes = [f"note: {note}" for note in self.notes]
        warnings = [f"warning: {finding}" for finding in self.findings]
        verdict = "It can be trained on, but see the warnings." if warnings else "No problems found."
        problems = [f"PROBLEM: {problem}" for problem in self.problems] or [verdict]
        return "\n".join([*self.summary, *notes, *warnings, *problems])


def check_env(
    source: EnvLike,
    steps: int = 1000,
    *,
    env_kwargs: Mapping[str, object] | None = None,
    wrappers: Sequence[object] = (),
    actor_keys: Sequence[str] | None = None,
    critic_keys: Sequence[str] | None = None,
    compile_env: bool = False,
) -> EnvReport:
    """Takes random steps, and reports space violations, seeding that does not reproduce, and the speed.

    Given 250 steps or more, it then runs the cheap probes of `diagnose`, for a few seconds at most.
    `wrappers`, `actor_keys` and `critic_keys` are the settings that the env is to be trained with. With
    `compile_env`, it also compiles the env, checks that against its class, and times both.
    """
    require_count("steps", steps)
    source, env_kwargs = source_of(source).with_atari_protocol(True, dict(env_kwargs or {}))
    wrap = wrapping.transforms_for([Call.read(entry, "wrappers") for entry in wrappers])
    keep_keys = functools.partial(with_only_keys, actor_keys, critic_keys)

    def check(action_masks: bool | None) -> EnvReport:
        def build(count: int | None = None, is_compiled: bool = False) -> BatchedEnv:
            add_masks = functools.partial(_add_masks, action_masks)
            transforms: Transforms = [*wrap, *([compiled] if is_compiled else []), add_masks, keep_keys]
            return make_env(source, count, env_kwargs=env_kwargs, transforms=transforms)

        report = _check(build, steps, (actor_keys, critic_keys))
        if compile_env and report.steps_per_second:
            _check_compiled(functools.partial(build, source_of(source).count or _ENVS_TO_TIME), report)
        return report

    try:
        return check(action_masks=None)
    except MaskFound:
        return check(action_masks=True)


def _check_compiled(build: Callable[[bool], BatchedEnv], report: EnvReport) -> None:
    from paceline.envs.compiled.report import describe  # This loads Numba.

    try:
        summary, notes = describe(build)
    except MaskFound:
        raise
    except UsageError as error:
        report.problems.append(str(error))
    else:
        report.summary += summary
        report.notes += notes


def _check(build: Callable[[], BatchedEnv], steps: int, keys: tuple[Keys, Keys]) -> EnvReport:
    report = EnvReport()
    with refusing_exit(), contextlib.ExitStack() as stack:
        try:
            env = stack.enter_context(build())
            _check_spaces(env, keys, report)
            trace, seconds = _play(env, 0, steps, steps)
            again, other = (_play(env, seed, min(steps, 200), steps)[0] for seed in (0, 1))
            _check_resets(env, trace)
        except EnvDataError as error:
            report.problems.append(str(error).removeprefix("Env 0: "))
            return report
        team = team_spec_of(env.observation_space)
        if steps >= _STEPS_TO_PROBE and not team and not report.problems and env.device is None:
            report.findings = quick_findings(env, steps, max(seconds, _SECONDS_TO_PROBE))
        report.problems += _all_violations(env, trace)
    if (where := _first_difference(trace, again)) is not None:
        gymnasium_fix = "Call super().reset(seed=seed), draw from self.np_random"
        fix = "Seed a generator in reset(), draw from it" if team else gymnasium_fix
        report.problems.append(
            f"Seeding does not reproduce: with the same seed and actions, {where}. {fix}, and reset all "
            "state in reset()."
        )
    elif _first_difference(trace, other) is None:
        report.notes.append("Two different seeds gave the same steps, so all copies of the env are alike.")
    episodes = sum(int((step["terminated"] | step["truncated"]).sum()) for step in trace[1:])
    if not episodes and not any(finding.kind == "no-episode-end" for finding in report.findings):
        report.notes.append(f"No episode ended in {steps:,} steps. If none ever does, use --step-limit.")
    if not any((step["next_obs"] if team else step)["reward"].any() for step in trace[1:]):
        report.notes.append("Every reward was 0.")
    total = steps * env.num_envs
    report.steps_per_second = total / seconds
    report.summary += [f"episodes: {episodes} in {total:,} steps", f"speed: {total / seconds:,.0f} steps/s"]
    return report


def _add_masks(action_masks: bool | None, env: BatchedEnv) -> BatchedEnv:
    if isinstance(env, TeamEnv):
        return with_grouping(AgentGrouping(state=True, action_masks=action_masks), env)
    return with_masks(action_masks, env)


def _check_spaces(env: BatchedEnv, keys: tuple[Keys, Keys], report: EnvReport) -> None:
    report.notes += wrapper_checks.warnings_about(env.layer_names())
    if team := team_spec_of(env.observation_space):
        order = "take turns" if team.is_turn_based else "act at once"
        state = "all observations, as it has no state()" if team.env_state_space is None else "its state()"
        count = len(team.agents)
        report.summary.append(f"{count} agents, which {order}. A central critic would read {state}.")
    for agents in team.groups if team else [env]:
        if isinstance(agents, AgentGroup):
            observation_keys.actor_critic_paths(
                agents.observation_space, *keys
            )  # which raises for unknown ones
            report.summary.append(f"group {agents.name}: {', '.join(agents.agents)}")
        report.summary += [f"observations: {agents.observation_space}", f"actions: {agents.action_space}"]
        _check_trainable(agents, preset_of_built(env), report)
        if spaces.uses_action_mask(agents.observation_space, agents.action_space):
            report.summary.append("action mask: in use")
        elif hint := spaces.unused_mask_warning(agents.observation_space, agents.action_space):
            report.notes.append(hint)


def _check_trainable(env: BatchedEnv | AgentGroup, preset: str, report: EnvReport) -> None:
    try:
        observation_encoding.require_numbers(env.observation_space)
        spaces.require_actable(env.action_space)
    except UsageError as error:
        report.problems.append(f"`paceline train` would refuse it. {error}")
    else:
        given = observation_encoding.BYTES_AS_IMAGES if preset == "atari" else {}
        read_as = observation_encoding.resolve_read_as(env.observation_space, given)
        report.summary.append(observation_encoding.summary(env.observation_space, read_as))
        report.notes += observation_encoding.channel_warnings(env.observation_space, read_as)


def _check_resets(env: BatchedEnv, trace: list[Tree]) -> None:
    if env.device is not None:
        ends = np.flatnonzero([(step["terminated"] | step["truncated"])[0] for step in trace[1:]])
        wrapper_checks.MissingResetDetector().see(np.zeros_like(ends), np.diff(ends, prepend=-1))


def _play(env: BatchedEnv, seed: int, steps: int, drawn: int) -> tuple[list[Tree], float]:
    """Returns host copies of the reset and of each step, and the seconds that the steps took.

    Actions are drawn for `drawn` steps at once, so they repeat only if that number does.
    """
    actor = random_actor(env, np.random.default_rng(0))
    actor.begin(drawn)
    trace, seconds = [{"obs": tree.map_leaves(_copy_to_host, env.reset(seed=seed))}], []
    for t in range(steps):
        action, started = actor.act(t), time.perf_counter()
        out = env.step(action)
        seconds.append(time.perf_counter() - started)
        names = ("next_obs", "obs", "reward", "terminated", "truncated")
        trace.append({name: tree.map_leaves(_copy_to_host, getattr(out, name)) for name in names})
    seconds[0] = seconds[len(seconds) // 2]  # the first step may have compiled something
    return trace, sum(seconds)


def _copy_to_host(array: Array) -> np.ndarray:
    return array.copy() if isinstance(array, np.ndarray) else array.cpu().numpy().copy()


def _all_violations(env: BatchedEnv, trace: list[Tree]) -> list[str]:
    if (team := team_spec_of(env.observation_space)) is None:
        return _violations(env.observation_space, trace)
    return [
        f"Agent {agent!r}: {problem}"
        for group in team.groups
        for agent in group.agents
        for problem in _violations(group.observation_space, _turns_of(team, trace, agent))
    ]


def _turns_of(team: TeamSpec, trace: list[Tree], agent: str) -> list[Tree]:
    """Returns the observations that `agent` was given at each step of the trace."""

    def given(obs: Tree) -> Tree:
        has_turn = (obs["acts"] | obs["terminated"] | obs["truncated"])[:, team.by_column.index(agent)]
        return tree.map_leaves(lambda values: values[has_turn], team.observations_of(agent, obs))

    return [{key: given(step[key]) for key in ("next_obs", "obs") if key in step} for step in trace]


def _violations(space: Space, trace: list[Tree]) -> list[str]:
    """Describes the first value of each leaf that lies outside its space."""
    found = {}
    leaves = dict(tree.items(spaces.unpack(space)))
    for t, step in enumerate(trace):
        for obs in (step[key] for key in ("next_obs", "obs") if key in step):
            for path, leaf in leaves.items():
                if path not in found and (problem := _first_violation(tree.get(obs, path), leaf)):
                    found[path] = f"{tree.name(('obs', *path))}{problem} at step {t}."
    return list(found.values())


def _first_violation(batch: np.ndarray, leaf: Box) -> str | None:
    """Describes the first value of the batch that lies outside the leaf's space, if there is one."""
    if not spaces.is_numeric(leaf):
        return next((f" is {value!r:.60}, outside {leaf}," for value in batch if value not in leaf), None)
    if choices := spaces.choices(leaf):
        sizes, low = (array.reshape(leaf.shape) for array in choices)
        high = low + sizes - 1
    else:
        low, high = leaf.low, leaf.high
    for row, *entry in np.argwhere((batch < low) | (batch > high)).tolist():
        index = tuple(entry)
        return f"{entry or ''} is {batch[row][index]}, outside its space's {low[index]} to {high[index]},"
    return None


def _first_difference(one: list[Tree], other: list[Tree]) -> str | None:
    for t, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        for (path, array), repeated in zip(tree.items(ours), tree.leaves(theirs), strict=True):
            if not data_equivalence(array, repeated, exact=True):
                return f"{tree.name(path)} differs " + (f"at step {t}" if t else "after the reset")
    return None
