"""A learner and a loop for each group of agents, on one collector."""

import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from paceline.nn.encoder import encoders_in
from paceline.nn.team import TeamPolicy
from paceline.settings import ActorCriticSettings, NetSettings
from paceline.training.algorithm import Algorithm
from paceline.training.job import Job
from paceline.training.protocols import Kept, Loop, Round, Stateful, Trained
from paceline.training.teams.collectors import SharedCollector
from paceline.training.teams.self_play import Pool
from paceline.training.teams.splitter import Splitter

log = logging.getLogger("paceline")

T = TypeVar("T")


def learner_and_loop(algorithm: Algorithm, job: Job) -> tuple[Trained, Loop]:
    """For an env of any number of agents."""
    if job.roster is None or job.settings.AGENTS == "joint":
        learner = algorithm.build_learner(job.settings, job)
        _settle_encoders(job)
        return learner, algorithm.build_loop(job.settings, job, learner)
    learners = _Learners(algorithm, job)
    _settle_encoders(job)
    return learners, _Loops(algorithm, job, learners)


def _settle_encoders(job: Job) -> None:
    """Applies the setting `encoder_train_mode` to the user's encoders, once the learners have built them."""
    net, encoders = job.settings.find(NetSettings), encoders_in(update.loss for update in job.updates)
    if net and not net.encoder_train_mode:
        for encoder in encoders:
            encoder.trained_layers = None
    elif job.settings.find(ActorCriticSettings) and any(x.has_dropout for x in encoders):
        log.warning(
            "The encoder's Dropout stays off, since an on-policy loss needs the probabilities that were "
            "acted on. To regularise, use --weight-decay."
        )


class _Learners:
    def __init__(self, algorithm: Algorithm, job: Job) -> None:
        self.each = {name: algorithm.build_learner(own.settings, own) for name, own in job.groups.items()}
        self.policy = job.team_policy([learner.policy for learner in self.each.values()])
        self.parts = _prefixed({name: learner.parts for name, learner in self.each.items()})

    def schedule(self, remaining: float) -> Mapping[str, float]:
        return _metrics({name: learner.schedule(remaining) for name, learner in self.each.items()})


class _Loops:
    """The groups' loops take their rounds in step, each on its share of the same games."""

    def __init__(self, algorithm: Algorithm, job: Job, learners: _Learners) -> None:
        assert job.roster
        run, team = job.settings.run, learners.policy
        self._pool = Pool(team, run.team) if run.team.self_play else None
        acting: TeamPolicy | Any = self._pool.match if self._pool else team
        shared = SharedCollector(functools.partial(job.collector, acting))

        self._each: dict[str, Loop] = {}
        parts: dict[str, Mapping[str, Stateful]] = {}
        for group in job.roster.groups:
            splitter = Splitter(job.roster, group, run.num_envs, has_state=job.settings.AGENTS == "central")
            own = job.groups[group.name]
            own.new_collector = functools.partial(shared.for_group, splitter)
            self._each[group.name] = loop = algorithm.build_loop(own.settings, own, learners.each[group.name])
            parts[group.name] = {**loop.parts, "waiting_moves": splitter.waiting}

        self.collector = shared.collector
        buffers = tuple(loop.buffer for loop in self._each.values() if loop.buffer is not None)
        self.buffer: Any = buffers or None
        self._updates = Kept(dict.fromkeys(self._each, 0))
        self.parts: dict[str, Stateful] = _prefixed(parts) | {"updates": self._updates}
        self.parts |= {"pool": self._pool} if self._pool else {}

    def rounds(self, step: int, updates: int) -> Iterator[Round]:
        if self._pool and not step:
            self._pool.fill()
        made = self._updates.value
        for rounds in zip(*(loop.rounds(step, made[name]) for name, loop in self._each.items()), strict=True):
            done = Round(rounds[0].steps, rounds[0].episodes)
            for name, own in zip(self._each, rounds, strict=True):
                made[name] += own.updates
                done.updates += own.updates
                done.samples += own.samples
            done.metrics = _metrics({name: own.metrics for name, own in zip(self._each, rounds, strict=True)})
            if losses := [own.metrics["loss"] for own in rounds if "loss" in own.metrics]:
                done.metrics["loss"] = sum(losses[1:], losses[0])

            if self._pool:
                done.episodes = done.episodes and self._pool.rate(done.episodes)
                done.metrics |= self._pool.advance(step, step + done.steps)
            step += done.steps
            yield done


def _prefixed(by_group: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    return {f"{group}/{name}": value for group, own in by_group.items() for name, value in own.items()}


def _metrics(by_group: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """With one group, their names are as for one agent."""
    if len(by_group) == 1:
        return dict(*by_group.values())
    return {f"{name}/{group}": value for group, own in by_group.items() for name, value in own.items()}
