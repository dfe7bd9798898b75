"""The chart of docs/performance.md: whole training runs, and below them the parts, group by group."""

import statistics
import textwrap

from benchmarks.harness.figures import times

_COLOURS = {"TorchRL": "#12395b", "SB3": "#8fbcdb", "SBX": "#e69f00"}


def draw(path, whole_runs, parts):
    """`whole_runs` has each row's speed-ups by peer, and `parts` each group's speed-ups over TorchRL."""
    import matplotlib.figure
    import matplotlib.ticker

    panels = [(_draw_whole_runs, whole_runs, 0.6), (_draw_parts, parts, 0.27)]
    panels = [(paint, data, inches * len(data) + 0.8) for paint, data, inches in panels if data]
    if not panels:
        return
    heights = [height for _, _, height in panels]
    chart = matplotlib.figure.Figure((8, sum(heights)), layout="constrained")
    column = chart.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (paint, data, _) in zip(column, panels, strict=True):
        axes.set_xscale("log")
        paint(axes, data)
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.xaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=100)


def _draw_whole_runs(axes, rows):
    for offset, (peer, colour) in enumerate(_COLOURS.items(), -1):
        ratios = {place + 0.28 * offset: own[peer] for place, own in enumerate(rows.values()) if peer in own}
        bars = axes.barh(list(ratios), [x - 1 for x in ratios.values()], 0.28, 1, color=colour, label=peer)
        axes.bar_label(bars, [times(x) for x in ratios.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [textwrap.fill(name, 32) for name in rows], fontsize=9)
    axes.margins(x=0.1)
    axes.set_xlabel("whole training runs: times as fast as each peer")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(_COLOURS), frameon=False)


def _draw_parts(axes, groups):
    for group, values in groups.items():
        mean = statistics.geometric_mean(values)
        label = f"{group}  {times(mean)}"
        axes.barh(label, mean - 1, left=1, color="#b8c4ce")
        axes.plot(values, [label] * len(values), "|", color=_COLOURS["TorchRL"])
    axes.set_xlabel("parts: times as fast as TorchRL, by geometric mean and for each row")
