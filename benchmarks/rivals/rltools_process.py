"""RLtools' SAC, in a process of its own: with MKL, it refuses one that has imported torch.

The process takes an env's id and `rltools.SAC`'s options as JSON. It compiles, and writes a line when it is
ready. Then, for each line that it reads, it trains a whole run and writes the steps and the seconds.
"""

import json
import os
import subprocess
import sys
import time

from benchmarks.harness.bench import Seconds


class RLtoolsRuns:
    def __init__(self, job):
        settings = job.settings
        width, layers = settings["hidden"][0], len(settings["hidden"]) + 1
        self._options = {
            "STEP_LIMIT": settings["steps"],
            "N_WARMUP_STEPS": settings["warmup_steps"],
            "GAMMA": settings["gamma"],
            "ALPHA": settings["alpha"],
            "OPTIMIZER_ALPHA": settings["lr"],
        }
        for part in ("ACTOR", "CRITIC"):
            self._options |= {
                f"{part}_BATCH_SIZE": settings["batch_size"],
                f"{part}_POLYAK": 1 - settings["tau"],
                f"{part}_HIDDEN_DIM": width,
                f"{part}_NUM_LAYERS": layers,
                f"{part}_ACTIVATION_FUNCTION": settings["activation"].upper(),
            }
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, job.env, json.dumps(self._options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._observations, self._actions = self._reply()

    def train(self):
        print(file=self._process.stdin, flush=True)
        self._steps, seconds = self._reply()
        return Seconds(seconds)

    def outcome(self, _):
        """RLtools reports only its steps. The rest follows from the options that it was compiled with."""
        options, steps = self._options, self._steps - self._options["N_WARMUP_STEPS"]

        def weights(inputs, outputs):
            width, inner_layers = options["ACTOR_HIDDEN_DIM"], options["ACTOR_NUM_LAYERS"] - 2
            return (inputs + 1) * width + (width + 1) * (inner_layers * width + outputs)

        actor = weights(self._observations, 2 * self._actions)
        critic = weights(self._observations + self._actions, 1)
        rows = steps * options["ACTOR_BATCH_SIZE"]
        return {"steps": steps, "updates": steps, "rows": rows, "parameters": actor + 2 * critic + 1}

    def close(self):
        self._process.communicate()

    def _reply(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(
                "RLtools' process has ended. It needs g++ and Python's headers; see .benchmarks/output.log."
            )
        return json.loads(line)


def _serve(env_id, options):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever RLtools prints

    import gymnasium
    import rltools

    def make_env():
        """RLtools acts from -1 to 1."""
        env = gymnasium.wrappers.RescaleAction(gymnasium.make(env_id, disable_env_checker=True), -1, 1)
        env.reset(seed=0)
        return env

    sac, env = rltools.SAC(make_env, enable_evaluation=False, **options), make_env()
    print(json.dumps([*env.observation_space.shape, *env.action_space.shape]), file=replies, flush=True)
    for _ in sys.stdin:
        steps, started = 0, time.perf_counter()
        state = sac.State(0)
        while not state.step():
            steps += 1
        print(json.dumps([steps, time.perf_counter() - started]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
