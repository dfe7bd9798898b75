"""How runs-2.zip, sweeps-2.zip, buffers-2.zip and settings-2.yaml were made.

It is a record, and runs only on commit 5e0c731, which is version 0.2.0.

Usage: python make_2.py FOLDER [runs] [sweeps] [buffers] [settings]
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import code_2
import numpy as np
import safetensors.torch
import torch
from gymnasium import spaces
from make_1 import (
    BACKGROUND,
    COMMON,
    DREAMER,
    OFF_POLICY,
    OFFLINE,
    ON_POLICY,
    PPO,
    PRIORITIZED,
    archive,
    changed,
    contiguous,
    flow,
)

import paceline
from paceline.algorithms.catalogue import ALGORITHMS
from paceline.nn import networks
from paceline.store import checkpoints, state_file

NATIVE = {"compile": True, "compile_backend": "native"}
DQN = OFF_POLICY | {"target_every": 5}
SEQUENCES = {"recurrent": "gru", "memory_size": 4, "sequence_length": 2, "burn_in": 1}
WRAPPED = {
    "wrappers": [{"gymnasium.wrappers:ClipReward": {"min_reward": -5, "max_reward": 0}}],
    "transforms": [{"ScaleReward": [0.1]}],
    "frame_stack": 2,
    "action_repeat": 2,
}
DREAMER_V3 = DREAMER | {"classes": 4, "bins": 9, "lr_warmup": 6}


def of_shape(*shape):
    return {"env_kwargs": {"shape": list(shape)}, "lr": 0.001}


RUNS = {
    "ppo": ("ppo", "CartPole-v1", PPO | NATIVE),
    "a2c": ("a2c", "Pendulum-v1", ON_POLICY),
    "impala": ("impala", "CartPole-v1", ON_POLICY | {"workers": 1, "lr": 0.001}),
    "reinforce": ("reinforce", "native/CartPole-v1", ON_POLICY),
    "dqn": ("dqn", "CartPole-v1", DQN | NATIVE),
    "rainbow": ("rainbow", "CartPole-v1", DQN | {"atoms": 5, "num_envs": 1}),
    "ddpg": ("ddpg", "Pendulum-v1", OFF_POLICY),
    "td3": ("td3", "Pendulum-v1", OFF_POLICY),
    "sac": ("sac", "Pendulum-v1", OFF_POLICY | NATIVE),
    "redq": ("redq", "Pendulum-v1", OFF_POLICY | {"critics": 3, "actor_every": 3}),
    "flash-sac": ("flash-sac", "Pendulum-v1", OFF_POLICY | {"atoms": 5, "hidden": [4], "critic_hidden": [4]}),
    "bc": ("bc", "Pendulum-v1", OFFLINE | {"dataset": "pendulum.npz"}),
    "td3-bc": ("td3-bc", "Pendulum-v1", OFFLINE | {"dataset": "pendulum.npz"}),
    "cql": ("cql", "Pendulum-v1", OFFLINE | {"dataset": "pendulum-data"}),
    "iql": ("iql", "CartPole-v1", OFFLINE | {"dataset": "cartpole-data"}),
    "distill": ("distill", "Pendulum-v1", ON_POLICY | {"teacher": "teacher", "epochs": 1}),
    "dreamer": ("dreamer", "Pendulum-v1", DREAMER | {"actor_lr": 0.01, "value_lr": 0.01}),
    "dreamer-v3": ("dreamer-v3", "CartPole-v1", DREAMER_V3),
    "mappo": ("mappo", "code_2.py:Game", PPO),
    "qmix": ("qmix", "code_2.py:Game", DQN | {"mixer_width": 4, "num_envs": 1}),
    "ppo-agent-ids": ("ppo", "code_2.py:Game", PPO | {"agent_ids": True}),
    "dqn-team": ("dqn", "code_2.py:Game", DQN | {"share_policy": False}),
    "ppo-self-play": (
        "ppo",
        "pettingzoo/classic/tictactoe-v3",
        PPO | {"self_play": True, "self_play_pool": 3, "self_play_every": 48, "step_limit": None},
    ),
    "sac-hindsight": ("sac", "code_2.py:Goal", OFF_POLICY | {"hindsight": True}),
    "ppo-recurrent": ("ppo", "CartPole-v1", PPO | {"recurrent": "lstm", "memory_size": 4}),
    "td3-recurrent": ("td3", "Pendulum-v1", OFF_POLICY | SEQUENCES),
    "dqn-prioritized": ("dqn", "CartPole-v1", DQN | PRIORITIZED | {"dueling": False}),
    "dqn-masked": ("dqn", "code_2.py:Masked", DQN),
    "ppo-keys": ("ppo", "code_2.py:Masked", PPO | {"actor_keys": ["noise"]}),
    "sac-demonstrations": ("sac", "Pendulum-v1", OFF_POLICY | {"dataset": "pendulum-data"}),
    "sac-warm-start": ("sac", "Pendulum-v1", OFF_POLICY | {"init_from": "source"}),
    "sac-wrapped": ("sac", "Pendulum-v1", OFF_POLICY | WRAPPED),
    "ppo-image": ("ppo", "code_2.py:Bytes", PPO | of_shape(16, 16, 3)),
    "ppo-six-channels": ("ppo", "code_2.py:Bytes", PPO | of_shape(16, 16, 6)),
    "ppo-twelve-channels": ("ppo", "code_2.py:Bytes", PPO | of_shape(10, 10, 12)),
    "ppo-batch-norm": ("ppo", "Pendulum-v1", PPO | {"encoder": "code_2.py:batch_norm"}),
    "sac-batch-norm": ("sac", "Pendulum-v1", OFF_POLICY | {"encoder": "code_2.py:batch_norm"}),
    "ppo-half-bounded": ("ppo", "code_2.py:HalfBounded", PPO),
    "ppo-own-loss": ("ppo", "CartPole-v1", PPO | NATIVE | {"loss": "code_2.py:DoubledLoss"}),
    "ppo-curriculum": ("ppo", "code_2.py:Curriculum", PPO),
    # Version 0.2.0 trained on these in ways that later versions mend for new runs.
    "iql-scaled-rewards": (
        "iql",
        "CartPole-v1",
        OFFLINE | {"dataset": "cartpole-data", "transforms": [{"ScaleReward": [10]}]},
    ),
    "iql-unread-array": ("iql", "Pendulum-v1", OFFLINE | {"dataset": "unread-array.npz"}),
    "ppo-normalizing-wrapper": ("ppo", "code_2.py:normalized", PPO),
    # These start processes.
    "ppo-workers": ("ppo", "CartPole-v1", PPO | {"workers": 1}),
    "a2c-sync": ("a2c", "CartPole-v1", ON_POLICY | {"collector": "sync", "workers": 1}),
    "sac-learners": ("sac", "Pendulum-v1", OFF_POLICY | {"learners": 2, "num_envs": 2}),
    "sac-background": ("sac", "Pendulum-v1", OFF_POLICY | BACKGROUND),
}


def make_runs():
    shutil.copy(code_2.__file__, ".")
    make_inputs()
    for name, (algorithm, env, settings) in RUNS.items():
        half, finished = Path(name, "half"), Path(name, "finished")

        def stop_halfway(run, total=settings["steps"]):
            if run.step >= total / 2:
                run.stop()

        with mock.patch.object(networks.CNN, "__init__", mostly_dead_cnn):
            stopped = paceline.train(algorithm, env, out=half, callback=stop_halfway, **COMMON | settings)
        assert stopped.steps < 0.75 * settings["steps"]
        tidy(half)
        Path(name, "expected.json").write_text(json.dumps(behaviour(half, settings), default=as_json))

        shutil.copytree(half, finished)
        paceline.resume(finished, quiet=True)
        tidy(finished)
        keep_only_the_policy(finished)
        print(name, flush=True)
    Path("code_2.py").unlink()


def mostly_dead_cnn(self, *args, build=networks.CNN.__init__, **kwargs):
    """Leave each layer four live units. The others' weights stay zero, which keeps the archive small."""
    build(self, *args, **kwargs)
    for layer in (*self.convolutions[::2], self.dense):
        layer.weight.data[4:] = 0
        layer.weight.data[:4] *= 3


def make_inputs():
    """Make the runs and the datasets that other runs read."""
    for env, folder in (("CartPole-v1", "cartpole-data"), ("Pendulum-v1", "pendulum-data")):
        shutil.rmtree("teacher", ignore_errors=True)
        paceline.train("a2c", env, out="teacher", **COMMON | ON_POLICY)
        paceline.record("teacher", 45, folder, random=1.0)
    paceline.train("sac", "Pendulum-v1", out="source", **COMMON | OFF_POLICY | {"seed": 5})
    tidy(Path("teacher"))
    tidy(Path("source"))

    rng, steps = np.random.default_rng(0), np.arange(48)
    arrays = {
        "observations": rng.uniform(-1, 1, (48, 3)).astype(np.float32),
        "actions": rng.uniform(-2, 2, (48, 1)).astype(np.float32),
        "rewards": rng.uniform(-1, 0, 48).astype(np.float32),
        "terminals": steps % 24 == 23,
    }
    np.savez("pendulum.npz", **arrays, timeouts=steps % 24 == 9)
    np.savez("unread-array.npz", **arrays, truncateds=steps % 24 == 9)


def behaviour(run, settings):
    """Return the policy's actions at consecutive steps, and the returns of an evaluation."""
    encoder = {"encoder": code_2.batch_norm} if "encoder" in settings else {}
    policy, rng = paceline.load_policy(run, **encoder), np.random.default_rng(0)
    if not hasattr(policy, "groups"):
        observations = [sample(policy.observation_space, rng) for _ in range(6)]
    elif "self_play" in settings:
        board = spaces.Dict(
            observation=spaces.Box(0, 1, (3, 3, 2), np.int8), action_mask=spaces.MultiBinary(9)
        )
        observations = [{agent: sample(board, rng) for agent in ("player_1", "player_2")} for _ in range(6)]
    else:
        game = code_2.Game()
        by_agent = spaces.Dict({agent: game.observation_space(agent) for agent in game.possible_agents})
        observations = [sample(by_agent, rng) for _ in range(12)]
    return {
        "obs": observations,
        "actions": [policy.predict(obs) for obs in observations],
        "returns": list(paceline.evaluate_run(run, episodes=2)),
    }


def sample(space, rng):
    if isinstance(space, spaces.Dict):
        return {key: sample(part, rng) for key, part in space.items()}
    if isinstance(space, spaces.MultiBinary):
        return rng.permutation(np.arange(space.n) % 2).astype(space.dtype)
    if space.dtype.kind == "f":
        return (2 * rng.standard_normal(space.shape)).astype(space.dtype)
    return (rng.integers(0, 2, space.shape) * space.high).astype(space.dtype)


def as_json(array):
    return {"dtype": array.dtype.name, "values": array.tolist()}


def relative(text):
    return text.replace(f"{Path.cwd()}/", "").replace(str(Path.cwd()), ".")


def tidy(run):
    """Keep the newest checkpoint only, and make the paths in it and in the config relative."""
    *older, newest = checkpoints.saved(run)
    for folder in older:
        shutil.rmtree(folder)
    for lock in run.glob(".*"):
        lock.unlink()
    config = run / "config.yaml"
    config.write_text(relative(config.read_text()))

    path = newest / checkpoints.STATE
    if str(Path.cwd()).encode() in path.read_bytes():
        state = state_file.read(path)
        state |= {"settings": relative(state["settings"]), "notes": list(map(relative, state["notes"]))}
        path.write_bytes(state_file.to_bytes(state))
        manifest = checkpoints._manifest(newest)
        files = manifest["files"] | {path.name: checkpoints._checksum(path)}
        checkpoints._write_manifest(newest, manifest["score"], files)


def keep_only_the_policy(run):
    (checkpoint,) = checkpoints.saved(run)
    (checkpoint / "policy-only").touch()
    for part in checkpoint.iterdir():
        if part.name not in ("policy-only", "manifest.json", checkpoints.POLICY):
            shutil.rmtree(part) if part.is_dir() else part.unlink()


SWEEPS = {
    "grid": {"seeds": [1, 2], "vary": {"lr": [0.01, 0.003]}},
    "search": {"seeds": [1], "vary": {"lr": "1e-3..1e-2", "gamma": [0.9, 0.99]}, "search": 3},
}


def make_sweeps():
    """Each is cut back to what an interruption leaves: a finished run, half a run, and some not begun."""
    settings = {name: x for name, x in (COMMON | PPO).items() if name != "lr"} | {"checkpoint_every": 96}
    for name, request in SWEEPS.items():
        half, finished = Path(name, "half"), Path(name, "finished")
        paceline.sweep("ppo", "Pendulum-v1", out=half, jobs=1, keep_checkpoints=3, **request | settings)
        runs = sorted(
            (path.parent for path in half.rglob("config.yaml")), key=lambda run: run.stat().st_mtime
        )
        for run in runs[2:]:
            shutil.rmtree(run)
        cut_back(runs[1], 96)
        if name == "search":
            shutil.rmtree(half / "best")
            (half / "best.yaml").unlink()
            trials = json.loads((half / "trials.json").read_text())
            (half / "trials.json").write_text(json.dumps(trials | {"chosen": trials["chosen"][:2]}, indent=1))
        tidy_sweep(half)

        shutil.copytree(half, finished)
        assert not paceline.resume(finished, quiet=True).failed
        tidy_sweep(finished)
        for config in finished.rglob("config.yaml"):
            keep_only_the_policy(config.parent)


def cut_back(run, step):
    (run / "result.json").unlink()
    for checkpoint in checkpoints.saved(run):
        if int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(line for line in lines if json.loads(line)["step"] <= step))


def tidy_sweep(folder):
    for config in folder.rglob("config.yaml"):
        tidy(config.parent)
    for lock in folder.glob(".*"):
        lock.unlink()
    (folder / "sweep.yaml").write_text(relative((folder / "sweep.yaml").read_text()))


def make_buffers():
    prioritized = paceline.PrioritizedSampler(0.7, 0.5, anneal_over=10)
    without_replacement = paceline.WithoutReplacementSampler()
    across_episodes = paceline.SliceSampler(3, True, prioritized)
    options = {
        "uniform": {"sampler": paceline.UniformSampler()},
        "without-replacement": {"sampler": without_replacement},
        "prioritized": {"sampler": prioritized},
        "slices": {"sampler": paceline.SliceSampler(3)},
        "slices-without-replacement": {"sampler": paceline.SliceSampler(3, starts=without_replacement)},
        "slices-prioritized-across-episodes": {"sampler": across_episodes},
        "memmap": {"storage": paceline.MemmapStorage()},
        "shared": {"storage": paceline.SharedStorage()},
        "list": {"storage": paceline.ListStorage()},
        "prefetching": {"prefetch": 2, "batch_size": 16},
    }
    transforms = [paceline.transforms.StepLimit(13), paceline.transforms.FrameStack(3)]
    with paceline.make_env("CartPole-v1", 2, seed=0, transforms=transforms) as env:
        collector = paceline.Collector(env, None, 8)
        *earlier, later = [{key: x.clone() for key, x in collector.collect().items()} for _ in range(7)]
    safetensors.torch.save_file(later, "rollout.safetensors")

    for name, own in options.items():
        # Saved once it has wrapped around, in mid-episode and mid-epoch, and with uneven priorities.
        buffer = paceline.ReplayBuffer(64, n_step=3, gamma=0.9, seed=1, frame_stack=3, **own)
        for rollout in earlier:
            buffer.add_rollout(rollout)
            batch = buffer.sample(own.get("batch_size", 4))
            if "weight" in batch:
                buffer.update_priority(batch["index"], batch["index"] % 7 + 0.5)
        buffer.save(f"{name}/buffer.zip")

        safetensors.torch.save_file(contiguous(buffer.sample(16)), f"{name}/next.safetensors")
        buffer.add_rollout(later)
        safetensors.torch.save_file(contiguous(buffer.sample(16)), f"{name}/after-rollout.safetensors")

    rows = paceline.ReplayBuffer(4, paceline.ListStorage(), seed=1)
    rows.extend([{"tokens": torch.arange(length), "text": "é" * length} for length in range(1, 7)])
    rows.save("rows/buffer.zip")
    Path("rows/next.json").write_text(json.dumps(list(rows.sample(8)["text"])))


OBSERVATIONS = {
    "Pendulum-v1": spaces.Box(-8, 8, (3,)),
    "HalfCheetah-v5": spaces.Box(-np.inf, np.inf, (17,)),
    "ALE/Pong-v5": spaces.Box(0, 255, (4, 84, 84), np.uint8),
    "dmc/cartpole-swingup": spaces.Box(-np.inf, np.inf, (5,)),
}


def resolved(algorithm, env, preset):
    kind = ALGORITHMS[algorithm].settings
    given = {"preset": preset} | ({"dataset": "."} if algorithm in ("bc", "td3-bc", "cql", "iql") else {})
    given |= {"teacher": "."} if algorithm == "distill" else {}
    values = kind.for_new_run(given, env, "cpu").resolved(OBSERVATIONS[env]).flat()
    left_out = ("preset", "threads", "device", "compile", "compile_backend", "dataset", "teacher", "loss")
    return json.loads(json.dumps({name: value for name, value in values.items() if name not in left_out}))


def make_settings():
    Path("data").mkdir()
    Path("data/metadata.json").touch()
    envs = {"mujoco": "HalfCheetah-v5", "locomotion": "HalfCheetah-v5", "atari": "ALE/Pong-v5"}
    found = {}
    for name, algorithm in ALGORITHMS.items():
        presets = algorithm.settings.described()["preset"].choices
        cases = [(preset, envs.get(preset, "Pendulum-v1")) for preset in presets]
        if name.startswith("dreamer"):
            cases += [(preset, "dmc/cartpole-swingup") for preset in presets[:2]]
        found[name] = {f"{preset} on {env}": resolved(name, env, preset) for preset, env in cases}

    firsts = {algorithm: next(iter(cases.values())) for algorithm, cases in found.items()}
    common = {
        name: value
        for name, value in firsts["ppo"].items()
        if all(name in first and first[name] == value for first in firsts.values())
    }
    lines = [
        "# The resolved settings of each algorithm and preset. A case has those under `common`, then those",
        "# under its algorithm's `base`, and then its own.",
        f"common: {flow(common, 2)}",
        "algorithms:",
    ]
    for algorithm, cases in found.items():
        lines += [f"  {algorithm}:", f"    base: {flow(changed(firsts[algorithm], common), 6)}"]
        lines += [f"    {case}: {flow(changed(x, firsts[algorithm]), 6)}" for case, x in cases.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    assert paceline.__version__ == "0.2.0"
    sys.dont_write_bytecode = True
    out = Path(sys.argv[1]).resolve()
    for kind in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if kind == "settings":
                (out / "settings-2.yaml").write_text(make_settings())
            else:
                {"runs": make_runs, "sweeps": make_sweeps, "buffers": make_buffers}[kind]()
                for cache in Path().glob("__pycache__"):
                    shutil.rmtree(cache)
                files = [path for path in Path().rglob("*") if path.is_file()]
                assert not [path for path in files if folder.encode() in path.read_bytes()]
                archive(out / f"{kind}-2.zip")
