"""Which backend a run takes, and what it does when that fails."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from gymnasium.spaces import Box
from torch import nn

import paceline
from paceline.cli import main
from paceline.launch.probe import Machine
from paceline.store import checkpoints, state_file
from plans import resolved_for_spaces
from processes import run_python
from runs import OFF_POLICY, outcome, prepared

VECTOR, IMAGE = Box(0, 1, (3,)), Box(0, 255, (3, 40, 40), np.uint8)
LARGE, SHORT = {"hidden": (512, 512), "threads": 4}, {"steps": 2000}


def stored(run):
    config = yaml.safe_load(Path(run, "config.yaml").read_text())
    return config["compile"], config["compile_backend"]


@pytest.mark.parametrize(
    ("given", "space", "with_compiler", "without"),
    [
        ({}, VECTOR, "native", "native"),
        ({"compile": True} | SHORT, VECTOR, "native", "native"),
        ({"compile": False, "compile_backend": "native"}, VECTOR, None, None),
        ({"compile_backend": "inductor"} | SHORT, VECTOR, "inductor", "native"),
        (LARGE, VECTOR, "native", "native"),
        (LARGE | SHORT, VECTOR, "native", "native"),
        (LARGE | {"threads": 1}, VECTOR, "native", "native"),
        ({"threads": 2}, IMAGE, "native", "native"),
        ({"threads": 4}, IMAGE, "native", "native"),
        ({"threads": 4} | SHORT, IMAGE, "native", "native"),
        ({"threads": 4, "compile": True} | SHORT, IMAGE, "native", "native"),
        ({"autocast": "bfloat16"} | SHORT, VECTOR, None, None),
        ({"autocast": "bfloat16"}, VECTOR, "inductor", None),
        ({"device": "cuda"}, VECTOR, "inductor", None),
    ],
)
def test_the_plan_decides(given, space, with_compiler, without):
    for missing_compiler, expected in ((None, with_compiler), ("g++", without)):
        assert chosen_backend(given, space, missing_compiler) == expected


def chosen_backend(given, space, missing_compiler=None):
    machine = Machine(given.get("device", "cpu"), missing_compiler=missing_compiler)
    plan = resolved_for_spaces("sac", space, Box(-1, 1), machine=machine, **{"threads": 1} | given)
    return plan.totals.run.compute.compile_backend


def test_native_off_the_cpu_and_unknown_backends_are_explained():
    with pytest.raises(paceline.UsageError, match="--device cpu, or --compile-backend auto"):
        chosen_backend({"device": "cuda", "compile_backend": "native"}, VECTOR)
    with pytest.raises(paceline.UsageError, match="Did you mean native"):
        paceline.train("sac", "Pendulum-v1", compile_backend="nativ")
    assert not Path("runs").exists()


def test_a_default_run_is_native_with_no_compiler_and_says_so(monkeypatch, capsys, caplog):
    monkeypatch.setenv("CXX", "/bin/false")
    for out, flags, expected in (("a", [], (True, "native")), ("b", ["--no-compile"], (False, None))):
        main(["train", "sac", "Pendulum-v1", "--steps", "1010", "--device", "cpu", "--out", out, *flags])
        assert f"Update backend: {expected[1] or 'eager'}" in capsys.readouterr().err
        assert stored(out) == expected and not caplog.text


@pytest.mark.slow
def test_a_compiler_that_cannot_build_is_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "/bin/false")
    flags = "--steps 2048 --epochs 1 --hidden 8 --compile-backend inductor --device cpu --quiet --out a"
    done = run_python("-m", "paceline", "train", "ppo", "CartPole-v1", *flags.split())
    [warning] = done.stderr.splitlines()
    assert done.returncode == 0 and "Updates are native, since the inductor backend failed" in warning
    assert stored("a") == (True, "native")


class Peeking(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, obs):
        return obs if obs.abs().max() < 3 else obs.clamp(-3, 3)


def test_an_untraceable_run_warns_once_and_is_the_eager_run(caplog):
    settings = OFF_POLICY | {"encoder": Peeking, "quiet": True, "device": "cpu"}
    paceline.train("td3", "Pendulum-v1", out="a", **settings)
    [warning] = caplog.messages
    assert "Updates are eager" in warning and "obs.clamp(-3, 3)`) reads a tensor's value" in warning
    paceline.train("td3", "Pendulum-v1", out="b", compile=False, **settings)
    assert outcome("a") == outcome("b") and stored("a") == (False, None)


def test_a_stored_config_without_a_backend_means_inductor(monkeypatch):
    asked = []
    monkeypatch.setattr("paceline.runtime.torch_private.compiler", lambda name, _: asked.append(name))
    algorithm, env, settings = prepared("ppo")
    paceline.train(algorithm, env, out="a", **settings)
    config = Path("a/config.yaml")
    text = re.sub("format_version: .*", "format_version: 1", config.read_text())
    config.write_text(text.replace("compile_backend: native\n", ""))
    paceline.train(algorithm, env, config=config, steps=64, quiet=True)
    paceline.resume("a", quiet=True)
    assert asked == ["inductor"] * 2
    config.write_text(config.read_text().replace("compile: true", "compile: false"))
    run = paceline.train(algorithm, env, config=config, steps=64, compile_backend="native", quiet=True)
    assert stored(run.path) == (True, "native")  # flags beat the file


@pytest.mark.parametrize("name", ["ppo", "dqn", "td3", "sac"])
def test_whole_runs_and_their_checkpoints_agree_between_backends(name):
    algorithm, env, settings = prepared(name)
    saved = []
    for backend in ("native", None):
        run = paceline.train(algorithm, env, compile=bool(backend), **settings).path
        assert stored(run)[1] == backend
        last = checkpoints.list_folders(run)[-1]
        update = state_file.load_parts(last)["update"]
        weights = safetensors.torch.load_file(last / checkpoints.POLICY)
        saved.append((weights, update["loss"], update["optimizers"][0]["state"]))
    torch.testing.assert_close(*saved, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_diverged_native_run_stops(algorithm):
    with pytest.raises(paceline.TrainingError, match="Try a lower learning rate"):
        paceline.train(
            algorithm, "native/Pendulum-v1", lr=1e30, steps=5000, quiet=True, device="cpu", out="a"
        )
    assert stored("a") == (True, "native")
