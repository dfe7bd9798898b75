"""A process that builds one checkout's rows and times them when asked, so that two can take turns.

Requests and replies are lines of JSON. Other commits' servers answer them too, so keep them as they are.
"""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness.bench import OURS, ROWS, Bench, Seconds, same

ROOT = Path(__file__).parents[2]
KEPT = ROOT / ".benchmarks"

# Every side gets one thread, whichever library it computes with.
ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "RAYON")} | {
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
}


class RowError(Exception):
    pass


class Server:
    """`server("open", ...)` calls that method of a `_Timer` in the checkout at `root`."""

    def __init__(self, root=ROOT):
        KEPT.mkdir(exist_ok=True)
        variables = os.environ | ONE_THREAD | {"PYTHONPATH": f"{root / 'src'}{os.pathsep}{root}"}
        with (KEPT / "output.log").open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.harness.server"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=root,
                env=variables,
                text=True,
            )

    def __call__(self, *request):
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            reply = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise RowError(f"The process has ended. See {KEPT / 'output.log'}.") from None
        if "error" in reply:
            raise RowError(reply["error"])
        return reply["result"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._process.communicate("", timeout=20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class _Timer:
    def __init__(self):
        self._bench = Bench()

    def rows(self):
        for module in pkgutil.iter_modules(workloads.__path__):
            importlib.import_module(f"{workloads.__name__}.{module.name}")
        return {
            name: {"group": row.group, "module": row.function.__module__, "slow": row.slow}
            for name, row in ROWS.items()
        }

    def gpu(self):
        torch = sys.modules.get("torch")
        return torch.cuda.get_device_name() if torch and torch.cuda.is_available() else None

    def open(self, module, name, kinds):
        """Build the row, call each side of these `kinds` once, and check that the peers do the same work."""
        self.close()
        importlib.import_module(module)
        row, bench = ROWS[name], self._bench
        shared = row.function(bench, *row.arguments)
        rivals = module.replace(".workloads.", ".rivals.")
        if "peer" in kinds and shared is not None:
            getattr(importlib.import_module(rivals), row.function.__name__)(bench, **shared)
        sides, outcomes = {}, {}
        for side_name, side in bench.sides.items():
            if side.kind in kinds:
                seconds, result = self._timed(side.function, 1)
                sides[side_name] = {"kind": side.kind, "target": side.target, "first_call": seconds}
                if "peer" in kinds and side.outcome:
                    outcomes[side_name] = side.outcome(result)
                if side.kind == "peer" and not same(outcomes[OURS], outcomes[side_name], side.tolerance):
                    raise RowError(f"{side_name} does other work: {outcomes}")
        return {"sides": sides} | {key: getattr(bench, key) for key in ("work", "rounds", "count_first_call")}

    def time(self, side, calls):
        """The seconds for each call."""
        time.sleep(self._bench.rest)
        return self._timed(self._bench.sides[side].function, calls)[0]

    def close(self):
        bench, self._bench = self._bench, Bench()
        with bench:
            return bench.note()

    def _timed(self, function, calls):
        started = time.perf_counter()
        for _ in range(calls):
            result = function()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return result if isinstance(result, Seconds) else (time.perf_counter() - started) / calls, result


def _serve():
    replies, timer = os.fdopen(os.dup(1), "w"), _Timer()
    os.dup2(2, 1)  # whatever a library prints
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(timer, method)(*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)
    timer.close()


if __name__ == "__main__":
    _serve()
