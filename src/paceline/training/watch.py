"""What a run looks at between rounds: its episodes, and whether it has diverged.

Beside a simulator on a device, looking waits for that, so it is put off until there is something to write.
"""

import logging
import math

from torch import Tensor

from paceline.collect import Collector, Episodes
from paceline.collect.evaluation import MOST_STEPS
from paceline.settings import RunSettings
from paceline.training.protocols import Loop, Round

log = logging.getLogger("paceline")

_USUAL_STEP_LIMIT = 1000  # as in MuJoCo's and dm_control's tasks
_LONG_EPISODE = 5000


class Watch:
    def __init__(self, loop: Loop) -> None:
        self._collector = collector = loop.collector if isinstance(loop.collector, Collector) else None
        self._ledger = collector and collector.ledger
        # With envs on the host, weights that have diverged would reach them at once.
        self._may_wait = loop.collector is not None and not self._ledger
        self._losses: Tensor | float = 0.0

    @property
    def is_put_off(self) -> bool:
        return isinstance(self._losses, Tensor)

    def note(self, done: Round) -> None:
        loss = done.metrics.get("loss", 0.0)
        if isinstance(loss, Tensor) and not (loss.is_cpu or self._may_wait):
            self._losses = loss.where(~loss.isfinite(), self._losses)
        elif not math.isfinite(number := float(loss)):
            self._losses = number

    def loss_if_not_finite(self) -> float | None:
        """Of any round so far."""
        self._losses = float(self._losses)
        return None if math.isfinite(self._losses) else self._losses

    def take_episodes(self) -> Episodes | None:
        """Those that the rounds have left on the device. It raises if the simulator's data was bad."""
        return self._ledger.take() if self._ledger else None

    def take_logged(self) -> dict[str, float]:
        return self._collector.env.innermost_env.take_logged() if self._collector else {}


class EndlessEpisodes:
    """Warns once, early in a run, that no episode has ended yet.

    It waits for a tenth of the run, but for at least 1,000 and at most 5,000 steps of each env.
    """

    def __init__(self, run: RunSettings, first_step: int) -> None:
        self._first_step, self._num_envs = first_step, run.num_envs * run.learners
        self._patience = min(max(run.steps // (10 * self._num_envs), _USUAL_STEP_LIMIT), _LONG_EPISODE)
        self._may_warn = not run.env.step_limit

    def warn_if_due(self, step: int) -> None:
        """Call this only while no episode has ended."""
        length = (step - self._first_step) // self._num_envs
        if self._may_warn and length > self._patience:
            self._may_warn = False
            log.warning(
                "No episode has ended in %s steps of each env, so there is no return to show. If this env's "
                "episodes never end, start again with a limit, such as --step-limit 1000. Without one, "
                "evaluation plays each episode for %s steps.",
                f"{length:,}",
                f"{MOST_STEPS:,}",
            )
