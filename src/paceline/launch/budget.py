"""Divides one budget of cores among a run's threads, workers, evaluation and learners, and a sweep's runs.

`runtime/machine.py` says how many cores there are. Work that goes in turn shares them: envs step while the
update's threads rest, so both may have all. Work that goes on beside the updates has cores of its own.
"""

from gymnasium import Space

from paceline.settings import BufferSettings, NetSettings, Settings
from paceline.specs import observation_encoding

_MODEST_WIDTH, _MOST_THREADS_FOR_MODEST_MLPS = 512, 4


def threads_for(settings: Settings, space: Space, cores: int) -> int:
    """Returns the threads of each learner, in a run that has so many `cores`."""
    if settings.is_small(space):
        return 1
    run, net = settings.run, settings.find(NetSettings)
    threads = max((cores - _in_background(settings)) // run.learners, 1)
    if net is None or net.encoder or observation_encoding.cnn_paths(space, run.env.read_as):
        return threads
    # The products of a modest MLP are too small to keep many cores busy.
    is_modest = max(net.hidden + net.critic_widths, default=0) <= _MODEST_WIDTH
    return min(threads, _MOST_THREADS_FOR_MODEST_MLPS) if is_modest else threads


def _in_background(settings: Settings) -> int:
    """Counts the processes that fill replay or evaluate while the learners train."""
    buffer, report = settings.find(BufferSettings), settings.run.report
    evaluates = bool(report.eval_every and report.eval_episodes)
    return settings.run.workers + evaluates if buffer and buffer.background else 0
