"""The tables and the chart of docs/performance.md."""

import statistics

from benchmarks.harness.bench import OURS
from benchmarks.harness.figures import duration, figure, fill, table, times
from benchmarks.harness.server import ROOT

PAGE = ROOT / "docs/performance.md"
SUITE = (
    "envs",
    "bookkeeping",
    "non-tensor",
    "collectors",
    "into-replay",
    "estimators",
    "losses",
    "replay-sample",
    "replay-populate",
    "replay-extend",
    "storage-writes",
    "serialisation",
    "modules",
    "dreamer",
)
"""The workloads that TorchRL tracks for itself. The headline figure is over these groups alone."""


def fastest(row, wanted):
    sides = {name: side for name, side in row["sides"].items() if wanted(name, side)}
    return min(sides.items(), key=lambda item: item[1]["seconds"], default=None)


def torchrl(row):
    return fastest(row, lambda name, side: side["kind"] == "peer" and name.startswith("TorchRL"))


def is_missed(side):
    return bool(side["target"]) and side["speed_up"] < side["target"]


def beside(name, side):
    """A side's time; then our speed-up over it, or our multiple of a floor; then any target."""
    flip = (lambda x: 1 / x) if side["kind"] == "floor" else (lambda x: x)
    ratio = times(flip(side["speed_up"])) + (
        f" (target {flip(side['target']):.3g}x)" if side["target"] else ""
    )
    return f"{name} {duration(side['seconds'])}, {f'**{ratio}**' if is_missed(side) else ratio}".strip()


def our_cell(row):
    ours = row["sides"][OURS]
    rate = f", {figure(row['work'] / ours['seconds'])} steps/s" if row["work"] else ""
    first = (
        f" (first call {ours['first_call']:.0f} s)" if ours["first_call"] > 2 * ours["seconds"] + 1 else ""
    )
    return duration(ours["seconds"]) + rate + first


def write(results):
    rows = results["rows"]
    groups = {group: {} for group in (*SUITE, *(row["group"] for row in rows.values()))}
    for name, row in rows.items():
        groups[row["group"]][name.partition(": ")[2]] = row
    speed_ups = {
        group: [best[1]["speed_up"] for row in groups[group].values() if (best := torchrl(row))]
        for group in SUITE
    }
    fill(PAGE, "summary", _summary(results["machine"], speed_ups))
    fill(PAGE, "rows", "\n\n".join(f"### {group}\n\n{_group_table(own)}" for group, own in groups.items()))
    _draw(speed_ups)


def _summary(machine, speed_ups):
    means = {group: statistics.geometric_mean(values) for group, values in speed_ups.items()}
    rows = [
        [
            f"[{group}](#{group})",
            str(len(values)),
            times(means[group]),
            times(min(values)),
            times(max(values)),
        ]
        for group, values in speed_ups.items()
    ]
    rows.append(
        ["**over the groups**", "", f"**{times(statistics.geometric_mean(means.values()))}**", "", ""]
    )
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        table(["group", "rows with TorchRL", "geometric mean", "lowest", "highest"], rows)
        + f"\n\nMeasured on {machine['cores']} cores ({machine['processor']}) "
        + f"and {machine['gpu'] or 'no GPU'}, "
        + f"with {versions}."
    )


def _group_table(rows):
    lines = []
    for name, row in rows.items():
        best = torchrl(row)
        other = fastest(row, lambda name, side: side["kind"] == "peer" and not name.startswith("TorchRL"))
        floor = fastest(row, lambda _, side: side["kind"] == "floor")
        shown = {OURS, *(side[0] for side in (best, other, floor) if side)}
        more = [
            beside(name, side)
            for name, side in row["sides"].items()
            if name not in shown
            and (side["kind"] == "reference" or (side["target"] and "TorchRL" not in name))
        ]
        cells = [
            beside("", best[1]) if best else "",
            *(beside(*side) if side else "" for side in (other, floor)),
        ]
        lines.append([name, our_cell(row), *cells, "; ".join(filter(None, [*more, row["note"]]))])
    head = ["row", OURS, "TorchRL", "fastest other peer", "floor", "also"]
    used = [place for place in range(len(head)) if any(line[place] for line in lines)]
    return table([head[place] for place in used], [[line[place] for place in used] for line in lines])


def _draw(speed_ups):
    import matplotlib.figure

    chart = matplotlib.figure.Figure((8, 4.6), layout="constrained")
    axes = chart.add_subplot(xscale="log", xlabel="times as fast as TorchRL: geometric mean, and each row")
    for group, values in sorted(speed_ups.items(), key=lambda item: statistics.geometric_mean(item[1])):
        mean = statistics.geometric_mean(values)
        label = f"{group}  {times(mean)}"
        axes.barh(label, mean - 1, left=1, color="#8fbcdb")
        axes.plot(values, [label] * len(values), "|", color="#12395b")
    axes.axvline(1, color="black", linewidth=1)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(PAGE.with_suffix(".png"), dpi=100)
