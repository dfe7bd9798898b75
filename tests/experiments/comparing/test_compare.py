"""`compare`: its statistics against SciPy and by simulation, its groups, and its reports."""

import csv
import html.parser
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import paceline
from made_up_runs import summary, write_runs
from paceline import cli
from paceline.experiments.comparing import estimates
from processes import run_python

STORED = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize("sizes", [[3], [7], [20], [5, 5, 5], [6, 9, 12]], ids=str)
def test_the_statistics_are_scipys(sizes):
    random = np.random.default_rng(1)
    ours, theirs = ([random.normal(shift, 1, size).round(1) for size in sizes] for shift in (0.5, 0))

    def iqm(*samples, axis):
        if len(set(sizes)) > 1:  # repeated to 36 runs each, the envs weigh the same
            samples = [np.repeat(own, 36 // own.shape[axis], axis) for own in samples]
        return scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    def improvement(*samples, axis):
        pairs = zip(samples[: len(sizes)], samples[len(sizes) :], strict=True)
        wins = [
            scipy.stats.mannwhitneyu(x, y, axis=axis, method="asymptotic")[0] / x.shape[axis] ** 2
            for x, y in pairs
        ]
        return np.mean(wins, 0)

    found = estimates.iqm_with_interval(ours), estimates.improvement_with_interval(ours, theirs)
    for (estimate, interval), statistic, data in zip(
        found, (iqm, improvement), (ours, ours + theirs), strict=True
    ):
        assert estimate == pytest.approx(statistic(*data, axis=-1))
        expected = scipy.stats.bootstrap(data, statistic, method="percentile", rng=2).confidence_interval
        assert interval == pytest.approx(tuple(expected), abs=0.05)


@pytest.mark.parametrize(("runs", "envs", "least"), [(3, 1, 0.7), (5, 1, 0.85), (10, 1, 0.9), (5, 4, 0.85)])
def test_how_often_the_interval_holds_the_true_value(runs, envs, least):
    """Scores are normal, around means that are symmetric about 0."""
    random, means = np.random.default_rng(0), np.arange(envs) - (envs - 1) / 2
    samples = ([random.normal(mean, 1, runs) for mean in means] for _ in range(1000))
    intervals = np.array([estimates.iqm_with_interval(scores, 500)[1] for scores in samples])
    coverage = ((intervals[:, 0] < 0) & (intervals[:, 1] > 0)).mean()
    assert least < coverage < 0.97


def test_groups_are_told_by_what_differs_and_ranked():
    write_runs([1, 2, 3, 4, 100], lr=1, threads=1, log_every=3)
    write_runs([5, 6, 7, 8, 9], lr=2, threads=2)
    write_runs([6.5, 7.5], algorithm="dqn", hidden=[8, 8])
    write_runs([0], algorithm="dqn", hidden=[4])
    found = paceline.compare("runs")
    assert summary(found.groups) == [
        ("ppo lr=2", 5, 7),
        ("dqn hidden=8x8", 2, 7),
        ("ppo lr=1", 5, 3),
        ("dqn hidden=4", 1, 0),
    ]
    assert [group.too_few_runs for group in found.groups] == [False, True, False, True]
    pairs = {(pair.label, pair.over): (pair.probability, pair.verdict) for pair in found.improvements}
    assert pairs["ppo lr=2", "ppo lr=1"] == (0.8, "no clear difference") and len(pairs) == 6
    assert pairs["dqn hidden=8x8", "dqn hidden=4"] == (1, "too few runs to tell")
    assert found.groups[0].seconds == 3 and "too few runs to tell" in found.notes[0]
    assert {group.iqm for group in paceline.compare("runs", metric="success_rate").groups} == {0.5}


def test_automatic_workers_are_grouped_with_none():
    write_runs([1], seed=0, workers=0)
    write_runs([2], seed=1, workers=None)
    with Path("runs/1/config.yaml").open("a") as config:
        config.write("# Up to step 100, workers was 0.\n")
    assert summary(paceline.compare("runs").groups) == [("ppo", 2, 1.5)]
    write_runs([3], seed=0, workers=None)
    assert [group.runs for group in paceline.compare("runs").groups] == [2, 1]


def test_threads_split_a_group_only_on_one_seed_and_other_settings_can_be_ignored():
    for seed in range(3):
        write_runs([seed], seed=seed, threads=1 + seed % 2, init_from=f"pre/{seed}")
    assert len(paceline.compare("runs").groups) == 3
    assert summary(paceline.compare("runs", ignore="init-from").groups) == [("ppo", 3, 1)]
    write_runs([9], threads=2, init_from="pre/0")
    assert summary(paceline.compare("runs", ignore=["init_from"]).groups) == [
        ("ppo threads=2", 2, 5),
        ("ppo threads=1", 2, 1),
    ]
    with pytest.raises(paceline.UsageError, match="Did you mean init_from"):
        paceline.compare("runs", ignore="init_form")


def test_envs_are_normalised_and_pooled_whatever_their_presets_changed():
    for env, unit in (("A", 1), ("B", 1000)):
        write_runs([0, unit, 2 * unit], env, batch_size=unit)
        write_runs([6 * unit, 8 * unit, 10 * unit], env, "sac", batch_size=unit)
    found = paceline.compare("runs")
    assert summary(found.groups) == [("sac", 6, pytest.approx(0.8)), ("ppo", 6, pytest.approx(0.1))]
    assert [group.iqm for group in found.by_env] == [8, 1, 8000, 1000]
    assert [(pair.env, pair.verdict) for pair in found.improvements] == [(None, "better")]
    assert paceline.compare("runs", bounds={"A": (0, 1), "B": (0, 1000)}).groups[0].iqm == 8

    write_runs([1], "C")
    assert len((found := paceline.compare("runs")).groups) == 5 and "not pooled" in found.notes[0]


def test_what_is_left_out_or_scored_otherwise_is_said():
    write_runs([4, 6])
    write_runs([99], last_step=150, has_result=False, seed=7)
    write_runs([10], lr=2, has_result=False)
    write_runs([4], seed=0)
    found = paceline.compare("runs")
    assert summary(found.groups) == [("ppo lr=2", 1, 5), ("ppo lr=1", 3, pytest.approx(14 / 3))]
    said = ["have not finished: runs/2.", "episode_return): runs/3.", "are not independent: runs/4."]
    assert all(note.endswith(end) for note, end in zip(found.notes, said, strict=False))


def test_runs_of_the_first_release_compare_without_torch():
    with zipfile.ZipFile(STORED / "runs-1.zip") as archive:
        archive.extractall("old")
    shutil.copytree(STORED / "run-1", "old/another")
    script = "import sys, paceline.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = run_python("-c", script, "compare", "old", "--json", "--metric", "loss")
    groups = json.loads(done.stdout)["groups"]
    assert done.returncode == 0 and len(groups) > 12
    assert all(group["interval"][0] <= group["iqm"] <= group["interval"][1] for group in groups)
    assert "for want of a final evaluation" in str(paceline.compare("old"))


def test_names_and_settings_stay_text_in_every_report(capsys):
    evil = '<script>x</script> | *a* [b](http://c) $d$ \x1b[31m\n"'
    write_runs([1, 2], "=HYPERLINK(1)", "@ppo", note=evil)
    write_runs([3, 4], "=HYPERLINK(1)", "@ppo", note="plain_one")
    cli.main(["compare", "runs", "--out", "r.html", "r.md", "r.csv", "r.json"])
    assert "\x1b" not in capsys.readouterr().out

    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page := Path("r.html").read_text())
    assert "script" not in tags and any("<script>x</script> | *a*" in text for text in texts)
    assert page.count("src=") == page.count('src="data:image/svg+xml') == 1

    markdown = Path("r.md").read_text()
    assert (
        r"&lt;script&gt;x&lt;/script&gt; \| \*a\* \[b\](http\://c) \$d\$" in markdown
        and "plain_one" in markdown
    )
    rows = list(csv.reader(Path("r.csv").read_text().splitlines()))
    assert rows[1][:4] == ["'=HYPERLINK(1)", "'@ppo note=plain_one", "2", "3.5"] and len(rows) == 3
    assert json.loads(Path("r.json").read_text())["groups"][1]["label"] == f"@ppo note={evil}"


def test_plot_draws_the_same_interval():
    write_runs(scores := [0, 8, 12, 16, 20, 24, 400])
    [axes] = paceline.plot("runs", band="interval").axes
    [group] = paceline.compare("runs", metric="episode_return").groups
    ends = [y for x, y in axes.collections[0].get_paths()[0].vertices if x == 200]
    assert axes.lines[0].get_ydata()[-1] == group.iqm == np.mean(scores[1:-1]) / 2
    assert (min(ends), max(ends)) == pytest.approx(group.interval, abs=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "r.pdf"}, "must end in one of .md, .csv, .html, .json"),
        ({"metric": "sucess_rate"}, "Did you mean success_rate"),
        ({"bounds": {"F": (0, 1)}}, "the runs are on E-v0"),
        ({"bounds": {"E-v0": (1, 0)}}, "a low score and a higher one"),
        ({"runs": "nothing"}, "no run folder at nothing"),
    ],
    ids=str,
)
def test_bad_input(options, message):
    write_runs([1])
    with pytest.raises(paceline.UsageError, match=message):
        paceline.compare(**{"runs": "runs"} | options)
