"""Takes a request through the probe, `resolve` and the rules, and builds the envs of its plan."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Self

from paceline.envs.sources import source_of
from paceline.launch import budget, preflight, rules
from paceline.launch.named_code import load_code, name_code
from paceline.launch.probe import BuiltEnv, EnvInfo, Machine, describe, probe
from paceline.launch.process_state import command_scope
from paceline.launch.request import Request
from paceline.launch.resolve import RunPlan, merge, resolve
from paceline.launch.warm_start import WarmStart
from paceline.settings import Settings
from paceline.settings.base import share_of
from paceline.store import directions
from paceline.store.config_file import config_text
from paceline.training.isolation import isolated_rng
from paceline.training.job import Job
from paceline.training.run_envs import RunEnvs

log = logging.getLogger("paceline")


@dataclasses.dataclass(frozen=True)
class Draft:
    """Holds what is known of a run before its env is built."""

    request: Request
    env: EnvInfo
    machine: Machine
    settings: Settings

    @classmethod
    def of(cls, request: Request) -> Self:
        asked = request.algorithm.settings_class.read(request.given).run
        machine = Machine.find(asked.device)
        with isolated_rng(asked.seed):  # A user's file may draw random numbers as it is imported.
            env = describe(request.env, machine.device)
        return cls(request, env, machine, merge(request, env, machine))

    def check(self) -> None:
        """Raises for all that can be refused without building anything."""
        if self.request.is_new:
            rules.check_switches(self.request, self.settings, self.env, self.machine)
            directions.require_direction(self.settings.run.report.best_by)
        rules.check(self.request, self.settings, self.env, self.machine)


@contextlib.contextmanager
def open_plan(draft: Draft) -> Iterator[tuple[RunPlan, RunEnvs]]:
    """Yields a run's plan and its envs. The envs' settings are the plan's share, with its code loaded."""
    request, machine = draft.request, draft.machine
    with command_scope(draft.settings.run.seed), _probing(draft) as (env, probed):
        with contextlib.chdir(request.home):  # `module:name` is looked up there, and an env may have left it.
            plan = resolve(request, env, machine)
            share = load_code(plan.share)
        for warning in plan.warnings:
            log.warning(warning)
        with RunEnvs(request.env, share, env=probed.env) as envs:
            preflight.check_envs(envs)
            yield plan, envs


def dry_run(request: Request) -> tuple[Settings, bool, int]:
    """Makes the checks that training would, and writes nothing.

    Returns the run's total settings, whether its env is a robot simulator, and the memory that it needs. A
    robot simulator that is given by name is not built, since that takes minutes.
    """
    draft = Draft.of(request)
    draft.check()
    if source_of(request.env).is_robot_simulator:
        return draft.settings, True, 0
    with open_plan(draft) as (plan, envs):
        config_text(name_code(plan.totals))
        job = Job.of(envs)
        for own in job.groups.values() if job.groups and plan.share.AGENTS != "joint" else [job]:
            request.algorithm.algorithm.build_learner(own.settings, own)
        if plan.share.run.start.init_from:
            WarmStart.of(job, request.algorithm.name)
        memory = budget.memory_taken_by(plan.totals, envs.agent_space)
        return plan.totals, envs.env.innermost_env.as_robot is not None, memory


def preview_settings(request: Request) -> Settings:
    """Returns the settings for `--help` to show. The env is built unless its name tells the preset."""
    draft = Draft.of(request)
    if not request.env or draft.settings.run.preset != "classic":
        return draft.settings
    in_process = share_of(draft.settings).changed(workers=0, step_timeout=None)
    with command_scope(in_process.run.seed), RunEnvs(request.env, in_process) as envs:
        return merge(request, probe(draft.env, envs), draft.machine)


@contextlib.contextmanager
def _probing(draft: Draft) -> Iterator[tuple[EnvInfo, RunEnvs]]:
    """Yields what the env shows, and the envs to train on. They are the probe itself, if that is right.

    A simulator on a device is kept, and gets new transforms. Any other env is built again if it turns out to
    call for another preset.
    """
    request, env = draft.request, draft.env
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(RunEnvs(request.env, share_of(draft.settings)))
        if request.is_new:
            env = probe(env, envs)
            share = share_of(merge(request, env, draft.machine))
            if envs.env.device is not None:
                envs = stack.enter_context(envs.with_transforms_of(share))
            elif share.run.preset != draft.settings.run.preset:
                envs.close()
                with contextlib.chdir(request.home):
                    envs = stack.enter_context(RunEnvs(request.env, share))
        yield dataclasses.replace(env, built=BuiltEnv.of(envs)), envs
