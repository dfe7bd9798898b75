"""Divides one budget of cores among a run's threads, workers, evaluation and learners, and a sweep's runs.

`runtime/machine.py` says how many cores there are. Work that goes in turn shares them: envs step while the
update's threads rest, so both may have all. Work that goes on beside the updates has cores of its own.
"""

import math

from gymnasium import Space

from paceline.settings import BufferSettings, CollectSettings, NetSettings, ReplaySettings, Settings
from paceline.specs import observation_encoding
from paceline.update.update import NATIVE

_MODEST_WIDTH, _MOST_THREADS_FOR_MODEST_MLPS = 512, 4
# A step through workers takes this much longer, and this much more for each of them.
_SECONDS_TO_SHARE_A_STEP, _SECONDS_FOR_EACH_WORKER = 80e-6, 15e-6
_SECONDS_TO_ACT = 30e-6
_SECONDS_FOR_A_WEIGHT_AND_A_ROW = 4e-11
_LEAST_SHARE_SAVED, _LEAST_SECONDS_SAVED = 0.15, 2.0
_BYTES_OF_A_LEARNER = 400 * 10**6


def threads_for(settings: Settings, space: Space, cores: int, is_in_sweep: bool) -> int:
    """Returns the threads of each learner, in a run that has so many `cores`."""
    run, net = settings.run, settings.find(NetSettings)
    threads = max((cores - _in_background(settings)) // run.learners, 1)
    if settings.is_small(space):
        # Two critics can go side by side on a tape, but a sweep gains more from another run.
        has_branches = run.compute.compile_backend == NATIVE and settings.find(ReplaySettings)
        return min(threads, 2) if has_branches and not is_in_sweep else 1
    if net is None or net.encoder or observation_encoding.cnn_paths(space, run.env.read_as):
        return threads
    # The products of a modest MLP are too small to keep many cores busy.
    is_modest = max(net.hidden + net.critic_widths, default=0) <= _MODEST_WIDTH
    return min(threads, _MOST_THREADS_FOR_MODEST_MLPS) if is_modest else threads


def workers_for(step_seconds: float, learning_seconds: float, steps: float, num_envs: int, most: int) -> int:
    """Returns how many workers should step envs beside the learner's process, which steps a share too.

    The batch has so many `steps` left, and the seconds are those that one of them takes without workers.
    """

    def seconds_with(workers: int) -> float:
        sharing = _SECONDS_TO_SHARE_A_STEP + workers * _SECONDS_FOR_EACH_WORKER if workers else 0.0
        return step_seconds * math.ceil(num_envs / (workers + 1)) / num_envs + sharing

    best = min(range(max(min(most, num_envs - 1), 0) + 1), key=seconds_with)
    saved, whole = step_seconds - seconds_with(best), step_seconds + _SECONDS_TO_ACT + learning_seconds
    return best if saved >= _LEAST_SHARE_SAVED * whole and saved * steps >= _LEAST_SECONDS_SAVED else 0


def learning_seconds(settings: Settings, weights: int) -> float:
    """Estimates the updates' time for each env step, before any has been made, from their size."""
    replay, epochs = settings.find(ReplaySettings), settings.flat().get("epochs", 1)
    rows = replay.sample.batch_size * replay.updates_per_step if replay else epochs
    return weights * rows * _SECONDS_FOR_A_WEIGHT_AND_A_ROW if settings.run.device == "cpu" else 0.0


def cores_taken_by(settings: Settings) -> int:
    """Counts the cores that a run with these final settings keeps busy at once."""
    run, collect = settings.run, settings.find(CollectSettings)
    threads, workers = (run.compute.threads or 1) * run.learners, run.workers or 0
    beside = _in_background(settings) or (workers if collect and collect.lags else 0)
    return threads + beside if beside else max(threads, workers)


def memory_taken_by(settings: Settings, space: Space) -> int:
    """Estimates the bytes of a run's processes, and of as much of its replay as it will fill."""
    run, buffer = settings.run, settings.find(BufferSettings)
    rows = min(buffer.buffer_size or 0, run.steps) if buffer else 0
    with_torch = run.learners + (run.workers or 0) * settings.collects_remotely
    return with_torch * _BYTES_OF_A_LEARNER + rows * settings.bytes_in_replay(space)


def _in_background(settings: Settings) -> int:
    """Counts the processes that fill replay or evaluate while the learners train."""
    buffer, report = settings.find(BufferSettings), settings.run.report
    evaluates = bool(report.eval_every and report.eval_episodes)
    return (settings.run.workers or 0) + evaluates if buffer and buffer.background else 0
