"""The lines of the report, as a table in Markdown and as a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from harness import OURS, Line, fastest_peer

_COLUMNS = ("Work", "Fastest peer", "Its ms", "Our ms", "Speed-up", "Target", "Its MB", "Our MB", "Bandwidth")


def markdown(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(columns: Sequence[str]) -> tuple[str, str]:
    return markdown(columns), "|---" * len(columns) + "|"


HEADER = header(_COLUMNS)


def digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _quartiles(samples: Sequence[float]) -> list[float]:
    return statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [samples[0]] * 3


def _time(samples: Sequence[float]) -> str:
    low, median, high = _quartiles(samples)
    return digits(1000 * median) + f" ±{(high - low) / 2 / median:.0%}" * (len(samples) > 1)


def speed_up(line: Line) -> float:
    return statistics.median(line.times[fastest_peer(line.times)]) / statistics.median(line.times[OURS])


def row_of(line: Line, bandwidth: float | None = None) -> str:
    peer, ratio = fastest_peer(line.times), speed_up(line)
    cells = [line.name, peer, _time(line.times[peer]), _time(line.times[OURS])]
    cells.append(f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x, a loss**")
    target = f"{line.target:.3g}x" if line.target else ""
    cells.append(f"**{target}, missed**" if line.target and ratio < line.target else target)
    cells += [digits(round(line.peaks[name] / 1e6, 2)) if line.peaks else "" for name in (peer, OURS)]
    rate = line.moved and bandwidth and line.moved / statistics.median(line.times[OURS]) / bandwidth
    return markdown([*cells, f"{rate:.0%}" if rate else ""])


def draw(lines: Sequence[Line], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure  # a GPU's machine may lack it

    figure = Figure((9, 1.4 + 0.17 * len(lines)), layout="constrained")
    axes, places, ratios = figure.subplots(), range(len(lines)), list(map(speed_up, lines))
    colours = ["#0072b2" if ratio >= 1 else "#d55e00" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.7)
    for place, line, ratio in zip(places, lines, ratios, strict=True):
        theirs, ours = _quartiles(line.times[fastest_peer(line.times)]), _quartiles(line.times[OURS])
        axes.plot(
            ends := [theirs[0] / ours[2], theirs[2] / ours[0]], [place] * 2, color="black", linewidth=0.7
        )
        axes.text(max(ends[1], 1, line.target or 0) * 1.05, place, f"{ratio:.2f}", fontsize=7, va="center")
    targets = [(line.target, place) for place, line in enumerate(lines) if line.target]
    axes.scatter(
        [x for x, _ in targets], [y for _, y in targets], 18, "#f0e442", "D", edgecolors="black", zorder=3
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.set(xscale="log", ylim=(len(lines) - 0.4, -0.6))
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32], [f"{tick}x" for tick in ticks])
    axes.set_yticks(places, [line.name for line in lines], fontsize=7.5)
    axes.minorticks_off()
    axes.set_xlabel(
        "Speed-up over the fastest peer. Lines span the quartiles, diamonds are targets, losses are orange",
        fontsize=8,
    )
    figure.suptitle(title, fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
