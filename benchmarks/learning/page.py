"""The tables and curves of docs/results.md."""

import json
import statistics

import imageio.v3
import matplotlib.figure
import matplotlib.ticker
import numpy as np

import paceline
from benchmarks.harness.figures import fill, table
from benchmarks.learning import runs
from paceline.store.run_folder import RunConfig

PAGE = runs.ROOT / "docs/results.md"
_HEAD = ["algorithm", "env", "steps", "evaluation", "each seed", "late training", "mark: seeds past"]


def write_model_free(tasks):
    """A task that has not been run here keeps its row. The curves are drawn only if all have."""
    rows = _rows("model-free", tasks, _model_free_row)
    fill(PAGE, "model-free", table([*_HEAD, "to compare"], rows))
    if not all(map(runs.is_done, tasks)):
        return
    panels = list(dict.fromkeys(task.panel or task.env for task in tasks))
    figure, axes = _figure(panels, 4)
    for task in tasks:
        _draw(axes[task.panel or task.env], task, f"{task.algorithm} {task.variant}")
    _save(figure, "results.png")


def write_dreamer(tasks):
    """Likewise."""
    more = ["random", "published", "published at equal updates", "minutes"]
    fill(PAGE, "dreamer", table([*_HEAD, *more], _rows("dreamer", tasks, _dreamer_row)))
    if not all(map(runs.is_done, tasks)):
        return
    figure, axes = _figure([task.name for task in tasks], 3)
    for task in tasks:
        _draw(axes[task.name], task, "training, small preset", _repeat_of(task))
        if curve := task.published_curve:
            axes[task.name].plot(list(curve), list(curve.values()), "o--", color="black", label="published")
    _save(figure, "results-dreamer.png")
    strips = [_dream(task) for task in tasks if task.settings.get("pixels")]
    imageio.v3.imwrite(PAGE.with_name("results-dreams.png"), np.concatenate(strips))


def _rows(section, tasks, row_of):
    text = PAGE.read_text().partition(f"<!-- {section} -->")[2].partition("<!-- end -->")[0]
    before = {tuple(row[:2]): row for row in (line[2:-2].split(" | ") for line in text.splitlines())}
    return [row_of(task) if runs.is_done(task) else before[tuple(_names(task))] for task in tasks]


def _dreamer_row(task):
    repeat, curve = _repeat_of(task), task.published_curve
    updates = _results(task)[0]["updates"]

    def published_after(steps):
        return shown(np.interp(steps, list(curve), list(curve.values()))) if curve else ""

    at_equal_updates = ""
    if task.published_pace:
        first, steps_between = task.published_pace
        at_equal_updates = f"{published_after(first + steps_between * updates)} after {updates:,}"
    minutes = ", ".join(f"{result['minutes']:.0f}" for result in _results(task))
    published = [published_after(repeat * task.steps), at_equal_updates]
    return [*_cells(task, repeat), shown(_random_play(task.env, repeat)), *published, minutes]


def _repeat_of(task):
    return int(RunConfig.of_run(_first_run(task)).values["action_repeat"])


def _model_free_row(task):
    data = task.is_offline and f"the data: {shown(runs.mixed_dataset()[1])}"
    return [*_cells(task), data or task.published]


def _names(task):
    return [task.algorithm + f" ({task.variant})" * bool(task.variant), task.env.rpartition(":")[2]]


def _first_run(task):
    return runs.kept(task, task.seeds[0]).with_suffix("")


def _random_play(env, repeat):
    batch = paceline.make_env(env, 10, seed=0, transforms=[paceline.transforms.ActionRepeat(repeat)])
    return statistics.fmean(paceline.evaluate(batch, None, 30))


def _dream(task):
    """Of the six sequences in the run's video, the one that moves most, with time from left to right."""
    frames = imageio.v3.imread(_first_run(task) / "dreams.gif")
    sequences = np.split(frames[..., :3], 6, 2)
    strip = np.concatenate(max(sequences, key=lambda x: x[:, : x.shape[1] // 3].std(0).sum()), 1)
    return np.pad(strip, ((0, 16), (0, 0), (0, 0)), constant_values=255)


def _results(task):
    return [json.loads(runs.kept(task, seed).read_text()) for seed in task.seeds]


def shown(value):
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2f}"


def _cells(task, repeat=1):
    results = _results(task)
    scores = [statistics.fmean(result["returns"]) for result in results]
    late = [value for result in results for step, value in result["curve"] if step > 0.9 * task.steps]
    return [
        *_names(task),
        f"{repeat * task.steps:,}",
        f"**{shown(statistics.fmean(scores))}**",
        ", ".join(map(shown, scores)),
        "" if task.is_offline else shown(statistics.fmean(late)),
        "" if task.mark is None else f"{task.mark:,}: {sum(x >= task.mark for x in scores)} of {len(scores)}",
    ]


def _figure(panels, columns):
    rows = -(-len(panels) // columns)
    figure = matplotlib.figure.Figure((14, 11 / columns * rows), layout="constrained")
    return figure, {
        panel: figure.add_subplot(rows, columns, 1 + place, title=panel.removeprefix("toys:"))
        for place, panel in enumerate(panels)
    }


def _draw(plot, task, label, repeat=1):
    grid = np.linspace(0, task.steps, 26)[1:]
    curves = np.array([_binned(np.array(result["curve"]), grid) for result in _results(task)])
    [line] = plot.plot(repeat * grid, curves.mean(0), label=label)
    plot.fill_between(repeat * grid, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.2, lw=0)
    if task.mark is not None:
        plot.axhline(task.mark, color="grey", linestyle=":")


def _binned(curve, grid):
    """The mean return in each stretch of steps; where there is none, that of its neighbours."""
    stretch = np.searchsorted(grid, curve[:, 0]).clip(max=len(grid) - 1)
    filled = np.unique(stretch)
    return np.interp(grid, grid[filled], [curve[stretch == index, 1].mean() for index in filled])


def _save(figure, name):
    for plot in figure.axes:
        plot.legend(fontsize=8, frameon=False)
        plot.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    figure.savefig(PAGE.with_name(name), dpi=80)
