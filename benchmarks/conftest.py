"""The `compare` fixture, and the table that it prints at the end."""

import os
import statistics
import time

# Every side gets one thread, whichever library it computes with. This must precede their imports.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")

import pytest

SAMPLE_SECONDS = 0.05
_rows, _notes = [], []


def _timed(function, calls):
    started = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - started) / calls


def _calibrated(function):
    """The seconds of the first call, which compiles and warms up, and the calls that fill a sample."""
    first = _timed(function, 1)
    calls = 1
    while (seconds := _timed(function, calls)) * calls < SAMPLE_SECONDS / 10:
        calls *= 4
    return first, max(1, round(SAMPLE_SECONDS / seconds))


@pytest.fixture
def compare(benchmark, request):
    """Time `ours` and each of `others` in turn, round after round, and record the ratios of the medians.

    `targets` gives, for some of the others, the speed-up over it that we aim for. `work` is the number of
    steps or rows in a call. `rest` is the seconds between sides, for workers that run ahead to finish.
    A miss is shown, not failed: timings on a shared machine are noisy.
    """

    def run(ours, others, targets=None, work=None, rounds=9, rest=0.0):
        first, calls = _calibrated(ours)
        warmed = {name: _calibrated(function) for name, function in others.items()}
        samples = {name: [] for name in others}

        def time_others():
            for name, function in others.items():
                time.sleep(rest)
                samples[name].append(_timed(function, warmed[name][1]))
            time.sleep(rest)

        benchmark.pedantic(ours, teardown=time_others, rounds=rounds, iterations=calls)
        seconds = benchmark.stats["median"]
        row = {"seconds": seconds, "first_call": first, "work": work, "others": {}}
        for name, values in samples.items():
            theirs = statistics.median(values)
            row["others"][name] = {
                "seconds": theirs,
                "first_call": warmed[name][0],
                "speed_up": theirs / seconds,
                "target": (targets or {}).get(name),
            }
        benchmark.extra_info.update(row)
        _rows.append((request.node.name.removeprefix("test_"), row))

    return run


@pytest.fixture
def closing():
    opened = []
    yield lambda env: opened.append(env) or env
    for env in opened:
        env.close()


@pytest.fixture
def note(request):
    """Add a line of text to the table, for a figure that is not a ratio."""
    return lambda text: _notes.append(f"{request.node.name.removeprefix('test_')}: {text}")


def _shown(side, work):
    seconds = side["seconds"]
    text = f"{seconds * 1e3:,.3f} ms" if seconds < 0.1 else f"{seconds * 1e3:,.0f} ms"
    text += f", {work / seconds:,.0f}/s" if work else ""
    return text + (f" (first call {side['first_call']:.1f} s)" if side["first_call"] > seconds + 1 else "")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("beside the peers: medians, sides taken in turn")
    for text in _notes:
        terminalreporter.line(text, bold=True)
    for name, row in _rows:
        terminalreporter.line(f"{name}: {_shown(row, row['work'])}", bold=True)
        for peer, side in row["others"].items():
            verdict = ""
            if side["target"]:
                verdict = f"  target {side['target']:.3g}x " + (
                    "met" if side["speed_up"] >= side["target"] else "MISSED"
                )
            terminalreporter.line(f"  {side['speed_up']:8.2f}x {peer}: {_shown(side, row['work'])}{verdict}")
