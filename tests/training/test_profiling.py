import collections
import json
from pathlib import Path

import pytest

import paceline
from paceline.training.reporting.profiling import summary


def test_a_profile_names_the_phases_and_changes_no_result(capsys):
    settings = {"steps": 200, "warmup_steps": 100, "quiet": True, "device": "cpu", "log_every": 100}
    profiled = paceline.train("sac", "Pendulum-v1", out="a", profile=True, profile_shapes=True, **settings)
    events = json.loads(Path("a/profile/learner.json").read_text())["traceEvents"]
    counts = collections.Counter(event["name"] for event in events)
    assert [counts[name] for name in ("collect", "policy", "env", "sample", "update")] == [3, 24, 24, 3, 3]
    assert any("Input Dims" in event.get("args", {}) for event in events)
    assert "Learning is the limit" in capsys.readouterr().err
    assert profiled.returns == paceline.train("sac", "Pendulum-v1", out="b", **settings).returns
    assert not Path("b/profile").exists()

    line = json.loads(Path("b/metrics.jsonl").read_text().splitlines()[-1])
    assert (line["updates_per_step"], line["policy_lag"]) == (1, 0) and line["update_seconds"] > 0
    assert line["samples_per_second"] == pytest.approx(128 * line["updates_per_second"], rel=0.01)


@pytest.mark.parametrize("option", ["profile_memory", "profile_stacks"])
def test_allocations_and_stacks_are_each_recorded_on_request(option):
    settings = {"steps": 200, "warmup_steps": 100, "quiet": True, "device": "cpu", "eval_episodes": 1}
    paceline.train(
        "sac", "Pendulum-v1", out="a", profile=True, profile_record=1, **{option: True}, **settings
    )
    events = json.loads(Path("a/profile/learner.json").read_text())["traceEvents"]
    assert any(event["name"] == "[memory]" for event in events) == (option == "profile_memory")
    assert any(event.get("cat") == "python_function" for event in events) == (option == "profile_stacks")


def test_the_verdict():
    assert "Collection is the limit" in summary(collections.Counter(wait=2.0, update=7.0), 10.0)
    assert "Learning is the limit" in summary(collections.Counter(collect=2.0, update=7.0), 10.0)
    assert "other           1.000 s  10.0%" in summary(collections.Counter(collect=6.0, update=3.0), 10.0)
