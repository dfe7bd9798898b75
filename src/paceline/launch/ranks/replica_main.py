"""Runs a replica: it is sent the leader's settings, builds its share of the run, and trains in step."""

import dataclasses
import sys
from typing import Self

import torch

from paceline.distributed import Ranks
from paceline.envs import references
from paceline.envs.sources import EnvLike, source_of
from paceline.errors import PacelineError, UsageError, WorkerTimeoutError, without_warnings
from paceline.launch.algorithm_ref import AlgorithmRef
from paceline.launch.named_code import load_code, ship_code
from paceline.launch.process_state import command_scope, explaining_out_of_memory, matmul_precision
from paceline.launch.ranks.rendezvous import RankInfo
from paceline.launch.request import Request
from paceline.nn import DeterministicPolicy
from paceline.runtime import seeding, threads
from paceline.settings import Settings
from paceline.store import policy_file
from paceline.training.algorithm import Algorithm
from paceline.training.job import Job, torch_threads_of
from paceline.training.replicas.replica import Replica
from paceline.training.run_envs import RunEnvs
from paceline.training.teams.independent import build_learner_and_loop

_ONLY_FOR_THE_LEADER: dict[str, object] = {"callbacks": (), "eval_env": None, "eval_env_kwargs": {}}


@dataclasses.dataclass(frozen=True)
class ReplicaSpec:
    """Says what a replica builds. The leader resolves every setting, so that no replica can differ."""

    algorithm: str | Algorithm
    env: EnvLike | None
    """This is None for a simulator that each process has built for itself."""
    values: dict[str, object]
    """These are the settings that differ from their declared defaults."""

    @classmethod
    def of(cls, request: Request, share: Settings, with_files: bool) -> Self:
        """With `with_files`, the spec holds what the user's files define in place of their names."""
        declared, found = share.described(), request.algorithm
        values = {name: x for name, x in share.flat().items() if x is not declared[name].default}
        values |= _ONLY_FOR_THE_LEADER
        algorithm = found.algorithm if found.name == references.UNNAMED else found.name
        env = None if source_of(request.env).is_built else request.env
        if not with_files:
            return cls(algorithm, env, values)
        shipped = ship_code(algorithm, env, values)
        return cls(shipped.algorithm, shipped.env, shipped.values)

    def settings_for(self, kind: type[Settings], info: RankInfo) -> Settings:
        """Returns the settings of one replica, which has its own seed and GPU."""
        settings = kind.from_flat({name: one.default for name, one in kind.described().items()} | self.values)
        device = "cpu" if settings.run.device == "cpu" else f"cuda:{info.gpu}"
        return settings.changed(seed=seeding.derive([settings.run.seed, info.rank], "learner"), device=device)


def run_replica(info: RankInfo, own_env: EnvLike | None = None) -> tuple[DeterministicPolicy, int]:
    """Trains until the leader stops. Returns the final policy, and the steps that the run has taken."""
    # A replica's warnings would repeat the leader's.
    with info.joined() as ranks, explaining_out_of_memory(), without_warnings():
        return _train(ranks, info, ranks.broadcast(), own_env)


class ReplicaProcess:
    """Lives in a replica's worker process. Building it imports all that the replica will need."""

    def run(self, info: RankInfo) -> None:
        """Runs the replica. The leader reports any error, unless it is the leader itself that hangs."""
        try:
            run_replica(info)
        except WorkerTimeoutError as error:
            if str(error).startswith(("Learner 0 ", "Learners 0,")) and info.rank == 1:
                print(f"error: {error}", file=sys.stderr, flush=True)
        except PacelineError:
            pass

    def close(self) -> None:
        pass


def _train(
    ranks: Ranks, info: RankInfo, spec: ReplicaSpec, own_env: EnvLike | None
) -> tuple[DeterministicPolicy, int]:
    found, env = AlgorithmRef.find(spec.algorithm), spec.env if own_env is None else own_env
    if env is None:
        raise UsageError("Learner 0 was given an env that is built already. Give every learner its own.")
    settings = spec.settings_for(found.settings_class, info)
    run = settings.run
    if run.device != "cpu":
        torch.cuda.set_device(run.device)
    settings = load_code(settings)
    with (
        found.naming_errors(),
        command_scope(run.seed),
        RunEnvs(env, settings, info.rank) as envs,
        threads.only_on_tapes(run.compute.threads or 1),
        matmul_precision(run.device, run.compute.tf32),
    ):
        job = Job.of(envs, ranks)
        learner, loop = build_learner_and_loop(found.algorithm, job)
        replica = Replica(job, learner, loop)
        with threads.for_torch(torch_threads_of(job)):
            replica.train()
    policy = policy_file.deterministic(learner.policy, job.observation_space, job.action_space)
    return policy.requires_grad_(False).eval(), replica.step
