"""How runs-1.zip, buffers-1.zip and settings-1.yaml were made. It is a record, and runs only on d6416f1.

Usage: python make_1.py FOLDER [runs] [buffers] [settings]
"""

import contextlib
import json
import shutil
import sys
import tempfile
import typing
import zipfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import yaml

import paceline
from paceline.algorithms.catalogue import ALGORITHMS

COMMON = {"quiet": True, "device": "cpu", "compile": False, "eval_episodes": 1, "step_limit": 15}
COMMON |= {"checkpoint_every": 1000, "log_every": 16}

# Layers of one shape, whose optimiser state can be mixed up without an error, and steps large enough to show.
NETWORK = {"hidden": [6, 6], "lr": 0.01}
ON_POLICY = NETWORK | {"steps": 192, "num_envs": 2, "rollout_steps": 12}
PPO = ON_POLICY | {"epochs": 1, "batch_size": 12}
# Seven updates come before the stop, so that the next is in mid-cycle for delayed actors and targets.
OFF_POLICY = NETWORK | {"steps": 80, "warmup_steps": 20, "updates_per_step": 0.25, "batch_size": 16}
OFF_POLICY |= {"rollout_steps": 8, "buffer_size": 200}
OFFLINE = NETWORK | {"steps": 20, "batch_size": 16, "log_every": 10, "eval_every": 10}
DREAMER = {"steps": 80, "warmup_steps": 16, "buffer_size": 200, "background": False, "lr": 0.01}
DREAMER |= {"batch_size": 4, "sequence_length": 4, "horizon": 3, "train_ratio": 2}
DREAMER |= {"memory_size": 8, "latents": 2, "units": 6, "rssm_units": 8}
PRIORITIZED = {"prioritized": True, "n_step": 3, "frame_stack": 2, "num_envs": 2, "buffer_size": 40}
BACKGROUND = {"background": True, "workers": 1, "publish_every": 2, "steps": 160, "lr": 0.001}

RUNS = {
    "ppo": ("ppo", "CartPole-v1", PPO),
    "a2c": ("a2c", "Pendulum-v1", ON_POLICY),
    "reinforce": ("reinforce", "native/CartPole-v1", ON_POLICY),
    "dqn": ("dqn", "CartPole-v1", OFF_POLICY | {"target_every": 5}),
    "ddpg": ("ddpg", "Pendulum-v1", OFF_POLICY),
    "td3": ("td3", "Pendulum-v1", OFF_POLICY),
    "sac": ("sac", "Pendulum-v1", OFF_POLICY),
    "redq": ("redq", "Pendulum-v1", OFF_POLICY | {"critics": 3, "actor_every": 3}),
    "cql": ("cql", "Pendulum-v1", OFFLINE | {"dataset": "pendulum-data"}),
    "iql": ("iql", "CartPole-v1", OFFLINE | {"dataset": "cartpole-data"}),
    "dreamer": ("dreamer", "Pendulum-v1", DREAMER | {"actor_lr": 0.01, "value_lr": 0.01}),
    "dreamer-v3": ("dreamer-v3", "CartPole-v1", DREAMER | {"classes": 4, "bins": 9, "lr_warmup": 6}),
    "sac-discrete": ("sac", "CartPole-v1", OFF_POLICY),
    "ppo-recurrent": ("ppo", "CartPole-v1", PPO | {"recurrent": "lstm", "memory_size": 4}),
    "dqn-prioritized": ("dqn", "CartPole-v1", OFF_POLICY | PRIORITIZED | {"target_every": 5}),
    "sac-background": ("sac", "Pendulum-v1", OFF_POLICY | BACKGROUND),
    "ppo-compiled": ("ppo", "Pendulum-v1", PPO | {"compile": True}),
}


def make_runs():
    for env, folder in (("Pendulum-v1", "pendulum-data"), ("CartPole-v1", "cartpole-data")):
        teacher = paceline.train("a2c", env, out="teacher", **COMMON | ON_POLICY)
        paceline.record(teacher.path, 45, folder, random=1.0)
        shutil.rmtree("teacher")

    for name, (algorithm, env, settings) in RUNS.items():
        half, finished = Path(name, "half"), Path(name, "finished")

        def stop_halfway(run, total=settings["steps"]):
            if run.step >= total / 2:
                run.stop()

        stopped = paceline.train(algorithm, env, out=half, callback=stop_halfway, **COMMON | settings)
        assert stopped.steps < 0.75 * settings["steps"]
        tidy(half)

        # Two steps, so that a recurrent policy's memory counts.
        policy = paceline.load_policy(half)
        obs = torch.randn(2, 4, *policy.observation_space.shape, generator=torch.Generator().manual_seed(0))
        expected = {"obs": obs.tolist(), "actions": act(policy, obs).tolist()}
        Path(name, "expected.json").write_text(json.dumps(expected))

        shutil.copytree(half, finished)
        paceline.resume(finished, quiet=True)
        tidy(finished)
        # Only the policy is compared, so the rest goes, as it does from a run's best checkpoint.
        (checkpoint,) = finished.glob("checkpoints/*")
        (checkpoint / "policy-only").touch()
        (checkpoint / "state.safetensors").unlink()
        shutil.rmtree(checkpoint / "replay", ignore_errors=True)


def act(policy, observations):
    if not hasattr(policy, "initial_state"):
        return torch.stack([policy(obs) for obs in observations])
    actions, state = [], policy.initial_state(observations.shape[1])
    for obs in observations:
        output = policy(obs, state)
        actions.append(output["action"])
        state = output["state"]
    return torch.stack(actions)


def tidy(run):
    """Keep the newest checkpoint only, and name the dataset by a relative path."""
    for older in sorted(run.glob("checkpoints/*"))[:-1]:
        shutil.rmtree(older)
    for lock in run.glob(".*"):
        lock.unlink()
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))


def make_buffers():
    prioritized = paceline.PrioritizedSampler(0.7, 0.5, anneal_over=10)
    without_replacement = paceline.WithoutReplacementSampler()
    samplers = {
        "uniform": paceline.UniformSampler(),
        "without-replacement": without_replacement,
        "prioritized": prioritized,
        "slices": paceline.SliceSampler(3),
        "slices-without-replacement": paceline.SliceSampler(3, starts=without_replacement),
        "slices-prioritized-across-episodes": paceline.SliceSampler(3, True, prioritized),
    }
    transforms = [paceline.transforms.StepLimit(13), paceline.transforms.FrameStack(3)]
    with paceline.make_env("CartPole-v1", 2, seed=0, transforms=transforms) as env:
        collector = paceline.Collector(env, None, 8)
        *earlier, later = [{key: x.clone() for key, x in collector.collect().items()} for _ in range(7)]
    assert all(any(rollout[end].any() for rollout in earlier[-3:]) for end in ("terminated", "truncated"))
    safetensors.torch.save_file(later, "rollout.safetensors")

    for name, sampler in samplers.items():
        # Saved once it has wrapped around, in mid-episode and mid-epoch, and with uneven priorities.
        buffer = paceline.ReplayBuffer(64, sampler=sampler, n_step=3, gamma=0.9, seed=1, frame_stack=3)
        for rollout in earlier:
            buffer.add_rollout(rollout)
            batch = buffer.sample(4)
            if "weight" in batch:
                buffer.update_priority(batch["index"], batch["index"] % 7 + 0.5)
        buffer.save(f"{name}/buffer.zip")

        safetensors.torch.save_file(contiguous(buffer.sample(16)), f"{name}/next.safetensors")
        buffer.add_rollout(later)
        safetensors.torch.save_file(contiguous(buffer.sample(16)), f"{name}/after-rollout.safetensors")


def contiguous(batch):
    return {key: x.clone(memory_format=torch.contiguous_format) for key, x in batch.items()}


class Resolved(Exception):
    pass


def resolved(algorithm, env, preset):
    """The settings that `train` builds its agent from, which are those of config.yaml."""

    def report(self, observation_space, action_space, settings):
        raise Resolved(settings)

    given = {"preset": preset, "device": "cpu"} | ({"dataset": "."} if algorithm in ("cql", "iql") else {})
    with (
        mock.patch.object(ALGORITHMS[algorithm], "__init__", report),
        mock.patch("paceline.experiments.launch.require_fit"),
    ):
        try:
            paceline.train(algorithm, env, **given)
        except Resolved as stop:
            (settings,) = stop.args
    left_out = ("preset", "threads", "device", "compile", "dataset")
    values = {name: getattr(settings, name) for name in settings.described() if name not in left_out}
    return json.loads(json.dumps(values))


def make_settings():
    Path("data").mkdir()
    Path("data/metadata.json").touch()
    envs = {"classic": "Pendulum-v1", "mujoco": "HalfCheetah-v5", "atari": "ALE/Pong-v5"}
    found = {}
    for algorithm, agent in ALGORITHMS.items():
        presets = typing.get_args(typing.get_args(typing.get_type_hints(agent.Settings)["preset"])[0])
        cases = [(preset, envs.get(preset, "Pendulum-v1")) for preset in presets]
        if algorithm.startswith("dreamer"):
            cases += [(preset, "dmc/cartpole-swingup") for preset in presets[:2]]
        found[algorithm] = {f"{preset} on {env}": resolved(algorithm, env, preset) for preset, env in cases}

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


def changed(values, base):
    assert base.keys() <= values.keys()
    return {name: value for name, value in values.items() if name not in base or base[name] != value}


def flow(values, indent):
    """A YAML mapping with as many settings to a line as fit."""
    lines = []
    for name, value in values.items():
        entry = yaml.safe_dump({name: value}, default_flow_style=True).strip()[1:-1] + ","
        if lines and indent + len(lines[-1]) + len(entry) < 108:
            lines[-1] += " " + entry
        else:
            lines.append(entry)
    return "{" + "".join("\n" + " " * indent + line for line in lines).removesuffix(",") + "}"


def archive(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as file:
        for member in sorted(Path().rglob("*")):
            if member.is_file():
                file.writestr(member.as_posix(), member.read_bytes())


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    for kind in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if kind == "settings":
                (out / "settings-1.yaml").write_text(make_settings())
            else:
                {"runs": make_runs, "buffers": make_buffers}[kind]()
                archive(out / f"{kind}-1.zip")
