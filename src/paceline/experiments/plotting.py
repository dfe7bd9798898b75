"""`paceline.plot`: learning curves, with runs that differ only in their seed as one line and a band."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from paceline.errors import UsageError, import_extra, nearest, printable, require_count
from paceline.files import StrPath, replacing
from paceline.store.metrics_file import METRICS, read_lines
from paceline.store.run_folder import CONFIG, RunConfig

# Settings that do not change what is learned.
_INCIDENTAL = re.compile(
    r"seed|log_every|eval_e(very|pisodes)|(checkpoint|profile|stop|step_timeout|ray_|keep_).*"
    r"|tensorboard|wandb|info_keys|best_by"
)
_X_AXES = {"step": "steps", "time": "seconds"}
_PANELS_IN_A_ROW, _MOST_NAMED_SETTINGS = 3, 4


@dataclasses.dataclass
class _Group:
    config: RunConfig
    settings: dict[str, Any]
    curves: list[np.ndarray]


def plot(
    runs: StrPath | Iterable[StrPath],
    out: StrPath | None = None,
    *,
    metric: str | None = None,
    x: Literal["step", "time"] = "step",
    points: int = 50,
) -> Any:
    """Draw learning curves, a panel for each env, and return the matplotlib figure.

    Runs that differ only in their seed make one line, their mean, with a band from the lowest to the
    highest. They may be unfinished: the line ends where the shortest does.

    Args:
        runs: run folders, or folders that hold them.
        out: a file to save it as, such as a `.png`, `.svg` or `.pdf`.
        metric: a key of `metrics.jsonl`. By default `episode_return`, or for offline runs `eval_return`.
        x: `"step"` or `"time"`.
        points: at most this many to a line, each the mean over its stretch. Fewer are smoother.
    """
    if x not in _X_AXES:
        raise UsageError(f"x must be step or time, not {x!r}.")
    require_count("points", points, 2)
    figures, ticker = (import_extra(f"matplotlib.{name}", "plot") for name in ("figure", "ticker"))
    panels: dict[str, dict[str, _Group]] = collections.defaultdict(dict)
    names = set()
    for folder in _run_folders([runs] if isinstance(runs, str | os.PathLike) else runs):
        config = RunConfig.of_run(folder)
        settings = {name: value for name, value in config.values.items() if not _INCIDENTAL.fullmatch(name)}
        key = json.dumps([config.algorithm, settings], sort_keys=True)
        is_offline = "dataset" in config.values and "collector" not in config.values
        name, curve = _curve(folder, x, metric or ("eval_return" if is_offline else "episode_return"))
        panels[config.env].setdefault(key, _Group(config, settings, [])).curves.append(curve)
        names.add(name)

    columns, rows = min(len(panels), _PANELS_IN_A_ROW), -(-len(panels) // _PANELS_IN_A_ROW)
    figure = figures.Figure((6.4 * columns, 4.2 * rows), layout="constrained")
    colours: dict[str, str] = {}  # the same in every panel
    for place, (env, groups) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for group in groups.values():
            label = _label(group, list(groups.values()))
            colour = colours.setdefault(label, f"C{len(colours)}")
            count = f" ({len(group.curves)} runs)" if len(group.curves) > 1 else ""
            _draw_band(axes, group.curves, points, label + count, colour)
        axes.set(
            xlabel=_X_AXES[x],
            ylabel=_literal(" or ".join(sorted(names))),
            title=_literal(_shortened(env)),
        )
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    if out is not None:
        path = Path(out).expanduser()
        if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise UsageError(
                f"The plot's name must end in a picture's suffix, such as .png, not {path.name!r}."
            )
        with replacing(path) as partial:
            figure.savefig(partial, dpi=120)
    return figure


def _draw_band(axes: Any, curves: list[np.ndarray], points: int, label: str, colour: str) -> None:
    """`curves` are rows of x and y. Each is averaged over equal stretches of x. The shortest sets the end."""
    end = min(curve[-1, 0] for curve in curves)
    means = []
    for curve in curves:
        stretch = np.ceil(curve[:, 0] / (end or 1) * points)
        means.append(np.array([curve[stretch == index].mean(0) for index in np.unique(stretch)]))
    grid = min(means, key=lambda mean: mean[-1, 0])[:, 0]
    values = np.array([np.interp(grid, *mean.T) for mean in means])
    axes.plot(grid, values.mean(0), label=label, color=colour, marker="o" if len(grid) == 1 else None)
    if len(curves) > 1:
        axes.fill_between(grid, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)


def _run_folders(given: Iterable[StrPath]) -> list[Path]:
    found: list[Path] = []
    for path in (Path(path).expanduser() for path in given):
        inside = (
            [] if (path / CONFIG).exists() else sorted(file.parent for file in path.glob(f"**/{METRICS}"))
        )
        found += inside or [path]
    if not found:
        raise UsageError("Name at least one run folder to plot.")
    return list({path.resolve(): path for path in found}.values())


def _curve(folder: Path, x: str, metric: str) -> tuple[str, np.ndarray]:
    lines = read_lines(folder / METRICS)
    # An evaluation in the background is logged later than the step whose weights it had.
    at = "eval_step" if x == "step" and metric.startswith("eval_") else x
    rows = [(line.get(at, line[x]), line[metric]) for line in lines if line.get(metric) is not None]
    if not rows:
        known = sorted({name for line in lines for name in line})
        hint = nearest(metric, known) or (
            f" It has: {', '.join(known)}." if known else " It has logged nothing yet."
        )
        mend = " That needs training with --eval-every." if metric == "eval_return" else hint
        raise UsageError(f"{folder} has no {metric} to plot.{mend}")
    return metric, np.array(rows, float)


def _label(group: _Group, among: list[_Group]) -> str:
    """The algorithm, and the settings that tell this group from others of that algorithm."""
    alike = [other.settings for other in among if other.config.algorithm == group.config.algorithm]
    differing = [
        f"{name}={_shortened(str(value))}"
        for name, value in group.settings.items()
        if any(o.get(name) != value for o in alike)
    ]
    shown = differing[:_MOST_NAMED_SETTINGS] + ["..."] * (len(differing) > _MOST_NAMED_SETTINGS)
    return _literal(" ".join([_shortened(group.config.algorithm), *shown]))


def _shortened(name: str) -> str:
    return Path(name).name if ".py:" in name else name


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")  # or matplotlib takes it for mathematics
