"""The metric that chooses a run's best checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from paceline.envs import outcomes
from paceline.errors import UsageError, nearest
from paceline.settings import ActorCriticSettings, CollectSettings, Settings
from paceline.store import directions


@dataclasses.dataclass(frozen=True)
class Ranking:
    metric: str
    sign: float

    @classmethod
    def by(cls, best_by: str) -> Self:
        metric, sign = directions.split(best_by)
        return cls(metric, sign or 1.0)

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        """Higher is better."""
        return None if metrics.get(self.metric) is None else self.sign * float(metrics[self.metric])

    def require_logged(self, settings: Settings, may_log_others: bool) -> None:
        """A callback or a simulator may log any name but the run's own."""
        report, metric = settings.run.report, self.metric
        reported = list(outcomes.wanted(report.info_keys))
        evaluated = [f"eval_{name}" for name in ("return", *reported)]
        trained = ["episode_return", "episode_length", *reported]
        known = trained if settings.find(CollectSettings) else []
        known = known + ["explained_variance"] * bool(settings.find(ActorCriticSettings))
        known += evaluated if report.eval_every and report.eval_episodes else []

        if metric in known:
            return
        if metric in evaluated:
            mend = " That needs --eval-every."
        elif metric.removeprefix("eval_").startswith("info/"):
            mend = f" That needs --info-keys {metric.partition('/')[2]}."
        elif may_log_others and metric not in trained:
            return
        else:
            mend = nearest(metric, known)
        raise UsageError(f"best_by names {metric!r}, but it can be: {', '.join(known)}.{mend}")
