import json
from pathlib import Path

import pytest
import yaml

import paceline
from processes import run_python


def write_run(folder, returns, env="E-v0", algorithm="ppo", **settings):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.yaml").write_text(
        yaml.dump({"algorithm": algorithm, "env": env, "lr": 1} | settings)
    )
    lines = [
        {"step": 100 * n, "time": 2.0 * n, "loss": -n} | ({} if value is None else {"episode_return": value})
        for n, value in enumerate(returns, 1)
    ]
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def curves(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_seeds_make_one_line_and_a_band_and_other_settings_another():
    write_run("runs/a", [1, 2, 3], seed=0)
    write_run("runs/b", [3, None, 9, 50], seed=1, log_every=7)
    write_run("runs/deeper/c", [5, 5], lr=2)
    write_run("runs/d", [7, 8], algorithm="dqn")
    write_run("runs/e", [0, 1], env="/somewhere/$my$.py:Env")
    first, second = paceline.plot(["runs", "runs/a"]).axes
    assert curves(first) == {
        "ppo lr=1 (2 runs)": [[100, 2], [200, 4], [300, 6]],
        "dqn": [[100, 7], [200, 8]],
        "ppo lr=2": [[100, 5], [200, 5]],
    }
    [band] = first.collections
    corners = {(100, 1), (200, 2), (300, 3), (100, 3), (200, 6), (300, 9)}
    assert set(map(tuple, band.get_paths()[0].vertices.tolist())) == corners
    assert (first.get_title(), second.get_title()) == ("E-v0", r"\$my\$.py:Env")


def test_an_algorithm_has_one_colour_in_every_panel():
    for folder, (env, algorithm) in enumerate([("A", "ppo"), ("B", "dqn"), ("B", "ppo"), ("B", "ppo")]):
        write_run(f"runs/{folder}", [1, 2], env, algorithm, seed=folder)
    colours = [
        {line.get_label(): line.get_color() for line in axes.lines} for axes in paceline.plot("runs").axes
    ]
    assert colours == [{"ppo": "C0"}, {"dqn": "C1", "ppo (2 runs)": "C0"}]


def test_time_another_metric_smoothing_and_a_half_written_line():
    write_run("a", [1, 3, 5, 11])
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"step": 5')
    assert curves(paceline.plot("a", x="time", points=2).axes[0]) == {"ppo": [[3, 2], [7, 8]]}
    assert curves(paceline.plot("a", metric="loss", points=2).axes[0]) == {"ppo": [[150, -1.5], [350, -3.5]]}


def test_the_command_plots_a_stored_run_without_torch():
    run = Path(__file__).parents[1] / "stored/run-1"
    script = "import sys, paceline.cli as c; c.main(sys.argv[1:]); print('torch' in sys.modules)"
    done = run_python("-c", script, "plot", str(run), "--metric=loss")
    assert done.stdout == "Plot saved in curves.png\nFalse\n"
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "episode_retrun"}, "Did you mean episode_return"),
        ({"metric": "eval_return"}, "--eval-every"),
        ({"out": "a.txt"}, "such as .png"),
        ({"out": "a/config.yaml/a.png"}, "Cannot write"),
        ({"x": "steps"}, "step or time"),
    ],
)
def test_bad_input(options, message):
    write_run("a", [1, 2])
    with pytest.raises(paceline.UsageError, match=message):
        paceline.plot("a", **options)
