"""Hands some of a `SerialEnv`'s envs over to workers, while the batch goes on stepping.

The batch's own first steps are timed, and recorded. If workers would repay their start, they build copies of
their envs in the background, and rehearse: they repeat all that was recorded, and must get the same results.
Once they have caught up, they take over. So nothing waits for a worker, no step is taken only to be timed,
and until the handover any failure leaves the run as it would have been without workers.
"""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import cloudpickle
import numpy as np

from paceline.envs.base import log
from paceline.envs.parallel import Build, join_results, name_envs
from paceline.envs.serial import SerialEnv
from paceline.envs.spreading.server import Outputs, Recorded, Reply, ShareServer
from paceline.errors import WorkerError
from paceline.specs import spaces, tree
from paceline.specs.tree import Tree
from paceline.workers import SharedMemory, WorkerGroup

# The probe ends after this many steps, or after a few if they have taken this long.
_PROBE_STEPS, _FEWEST_PROBE_STEPS, _PROBE_SECONDS = 32, 5, 0.1
_SECONDS_TO_WAIT_FOR_A_REPLY = 0.0
_SECONDS_LEFT_TO_REHEARSE = 0.02  # The batch waits for the workers once they are this close behind.
_MOST_STEPS_TO_CATCH_UP = 2_000_000  # of single envs, whose actions take memory meanwhile
_MOST_REHEARSALS = 40  # Each leaves a worker that has a core at most two thirds as far behind.
_SECONDS_FOR_THE_HANDOVER = 10.0
_SECONDS_BETWEEN_MOVES = 0.02
_STEPS_TO_THE_FIRST_CHECK, _GROWTH_BETWEEN_CHECKS = 1000, 1.5  # of the state that envs share


class Terms(Protocol):
    """Knows the run, and so whether workers are of use and can do no harm."""

    def count_workers(self, step_seconds: float) -> int:
        """Returns how many workers are worth starting, if a step of the whole batch takes this long."""

    def find_obstacle(self, env: SerialEnv) -> str | None:
        """Returns why workers could change the data, if they could."""


class Spreader:
    """Receives the calls of a batch that has not been reset yet, and shares them out if `terms` allow it.

    The batch keeps the first envs. `builder` returns what builds the others' copies, as for a `ParallelEnv`.
    """

    def __init__(self, env: SerialEnv, builder: Callable[[], Build], terms: Terms) -> None:
        self._env, self._builder, self._terms = env, builder, terms
        self._outputs = Outputs(env)
        self._recorded: list[Recorded] = []
        self._step_seconds: list[float] = []
        self._typical_seconds = 0.0
        self._shares: list[range] = []
        self._group: WorkerGroup | None = None
        self._replies_owed, self._rehearsals, self._next_move = 0, 0, 0.0
        self._steps_shared, self._next_check = 0, _STEPS_TO_THE_FIRST_CHECK
        self._say: Callable[[str], None] | None = None
        self._choice = ""
        self.workers = 0
        """Counts the workers that have taken over."""
        self.envs_here = env.num_envs
        """Counts the envs that this process steps."""
        env.spreader = self

    @contextlib.contextmanager
    def training(self, say: Callable[[str], None]) -> Iterator[None]:
        """Allows the handover within the block, and not while a checkpoint is restored. `say` is told why."""
        self._say = say
        self._announce(self._choice)
        yield
        if not self.workers:
            self._stay("the run ended before they were ready" if self._group else "", could_gain=False)
        elif self._next_check:
            self._warn_of_shared_state()

    def reset(self, seeds: list[int] | None, mask: np.ndarray | None) -> None:
        if self.workers:
            self._share_out(("reset", seeds, mask), seeds, mask, is_step=False)
        else:
            self._env.reset_here(seeds, mask)
            self._record("reset", seeds, mask)

    def step(self, action: Tree, mask: np.ndarray | None) -> None:
        if self.workers:
            for shared, own in zip(self._actions, tree.leaves(action), strict=True):
                shared[...] = own
            self._share_out(() if mask is None else ("step", mask), action, mask, is_step=True)
            self._steps_shared += 1
            if self._steps_shared == self._next_check:
                self._warn_of_shared_state()
            return
        began = time.perf_counter()
        self._env.step_here(action, mask)
        seconds = time.perf_counter() - began
        self._record("step", tree.map_leaves(np.array, action), mask)
        try:
            if not self._group:
                self._probe(seconds)
            elif self._say:
                self._rehearse(self._group)
        except Exception as error:  # Whatever has failed, this process still has all the envs.
            last_line = (str(error).strip() or repr(error)).splitlines()[-1]
            self._stay(f"one failed: {last_line.rstrip('.'):.200}")

    def forward(self, method: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Calls a method of each worker's batch and returns the results, or notes the call for later."""
        if self.workers:
            return self._ask_workers("call", method, args, kwargs)
        self._recorded.append(Recorded("call", (method, args, kwargs)))
        return []

    def close(self) -> None:
        """Has the workers close their envs. Copies that have only rehearsed are ended without that."""
        if self._group:
            (self._group.close if self.workers else self._group.kill)()

    def _record(self, method: str, argument: object, mask: np.ndarray | None) -> None:
        mask = None if mask is None else mask.copy()
        digests = self._outputs.digests(mask, is_step=method == "step")
        self._recorded.append(Recorded(method, (argument, mask), digests))

    def _probe(self, seconds: float) -> None:
        """Notes a step's time. After enough of them, it starts the workers or decides against them."""
        times = self._step_seconds
        times.append(seconds)
        if len(times) < (_PROBE_STEPS if sum(times[1:]) < _PROBE_SECONDS else _FEWEST_PROBE_STEPS):
            return
        self._typical_seconds, num_envs = statistics.median(times), self._env.num_envs
        if not (count := self._terms.count_workers(self._typical_seconds)):
            self._stay("they would not repay their cost", could_gain=False)
        elif obstacle := self._terms.find_obstacle(self._env):
            self._stay(obstacle)
        else:
            edges = [num_envs * process // (count + 1) for process in range(1, count + 2)]
            self._shares = list(itertools.starmap(range, itertools.pairwise(edges)))
            self._group, build = WorkerGroup([], []), cloudpickle.dumps(self._builder())
            for number, ids in enumerate(self._shares):
                server = functools.partial(ShareServer, build, ids, self._outputs.layout)
                self._group.add(server, f"Worker {number} ({name_envs(ids)})")
            self._replies_owed = count
            self._group.move_off_this_core()

    def _rehearse(self, group: WorkerGroup) -> None:
        """Sends idle workers what has been recorded meanwhile, and hands over if that is little."""
        self._keep_apart(group)
        while self._replies_owed and (received := group.receive(patience=_SECONDS_TO_WAIT_FOR_A_REPLY)):
            self._replies_owed -= 1
            if received[1]:
                return self._stay(received[1])
        is_far_behind = len(self._recorded) * self._env.num_envs > _MOST_STEPS_TO_CATCH_UP
        if is_far_behind or self._rehearsals > _MOST_REHEARSALS:
            return self._stay(
                "they could not catch up, as when other work keeps the cores busy", could_gain=False
            )
        if self._replies_owed:
            return None
        recorded, self._recorded = self._recorded, []
        if len(recorded) > max(_SECONDS_LEFT_TO_REHEARSE / self._typical_seconds, 2):
            for index in range(len(group)):
                group.send(index, "rehearse", recorded)
            self._replies_owed, self._rehearsals = len(group), self._rehearsals + 1
            return None
        found = next(filter(None, self._last_obstacles(group, recorded)), None)
        return self._stay(found) if found else self._hand_over(group)

    def _last_obstacles(self, group: WorkerGroup, recorded: list[Recorded]) -> Iterator[str | None]:
        """Makes the checks before the handover, for which the batch waits."""
        timeout = _SECONDS_FOR_THE_HANDOVER + 4 * self._typical_seconds
        yield self._terms.find_obstacle(self._env)
        yield from group.call_all("rehearse", recorded, timeout=timeout)
        if tracker := self._env.state_tracker:
            yield from group.call_all("compare", tracker.constants(), timeout=timeout)

    def _hand_over(self, group: WorkerGroup) -> None:
        env, here, count = self._env, self._shares[0].start, len(group)
        actions, results = SharedMemory(), SharedMemory()
        layout = [
            (leaf.shape, leaf.dtype) for leaf in tree.leaves(spaces.zeros(env.action_space, env.num_envs))
        ]
        self._actions = actions.map(layout)
        self._outputs.share(results, slice(here, None), slice(here, None))
        group.call_all("take_over", actions, layout, results, timeout=_SECONDS_FOR_THE_HANDOVER)
        self._is_here = np.arange(env.num_envs) < here
        self.workers, self.envs_here = count, here
        who = "1 worker steps" if count == 1 else f"{count} workers step"
        self._announce(f"Workers: {who} {env.num_envs - here} of the {env.num_envs} envs from now on.")

    def _stay(self, reason: str, could_gain: bool = True) -> None:
        """Leaves all envs in this process for good."""
        self.close()
        self._env.spreader, self._group, self._recorded = None, None, []
        advice = " If that does no harm, --workers N may be faster." if could_gain else ""
        self._announce(reason and f"Workers: none, since {reason}.{advice}")

    def _announce(self, choice: str) -> None:
        self._choice = choice
        if self._say and choice:
            self._say(choice)

    def _share_out(
        self, request: tuple[Any, ...], argument: Any, mask: np.ndarray | None, is_step: bool
    ) -> None:
        """Has the workers serve `request` while this process does its own share."""
        group, do_here = self._group, self._env.step_here if is_step else self._env.reset_here
        assert group
        try:
            for index in range(self.workers):
                group.send(index, *request)
            self._keep_apart(group)
            try:
                do_here(argument, self._is_here if mask is None else mask & self._is_here)
            finally:
                replies = group.gather()
        except (WorkerError, KeyboardInterrupt):  # Requests and replies may be out of step now.
            group.close()
            raise
        self._outputs.read_shared(mask, is_step)
        for ids, name, reply in zip(self._shares, group.names, replies, strict=True):
            if isinstance(reply, Reply):
                self._env.note_streams(reply.streams)
                self._outputs.read_objects(reply.objects, ids, mask, is_step)
            elif reply:
                join_results([reply], [name])  # This raises the env's own error.

    def _warn_of_shared_state(self) -> None:
        """Warns, once, if any process's envs have changed what they share. Checks get ever rarer."""
        own = tracker.shared_changes() if (tracker := self._env.state_tracker) else []
        changes = own or self._ask_workers("shared_changes")
        self._next_check = 0 if changes else math.ceil(self._next_check * _GROWTH_BETWEEN_CHECKS)
        if changes:
            log.warning(
                "The envs have changed %s, of which each process has its own. So this run may differ from "
                "one with --workers 0, where they all share one.",
                changes[0],
            )

    def _keep_apart(self, group: WorkerGroup) -> None:
        if (now := time.monotonic()) > self._next_move:
            self._next_move = now + _SECONDS_BETWEEN_MOVES
            group.move_off_this_core()

    def _ask_workers(self, method: str, *args: object) -> list[Any]:
        assert self._group
        return join_results(self._group.call_all(method, *args), self._group.names)
