"""A report's dictionary as text for a terminal, and as HTML for a notebook."""

import html
import itertools
import textwrap
from collections import Counter, defaultdict
from typing import Any

from sparse_dispatch._explain.records import EAGER, GENERATED

WIDTH = 100
_MOST_NAME, _MOST_SOURCE = 22, 22
_MOST_UNGROUPED = 24
_TEXT_COLUMNS = 3  # the rest are numbers, and align to the right

_QUESTIONS = {
    "order": "order of products",
    "kernel": "kernel",
    "edges": "edges",
    "zeros": "zeros",
    "mask": "zeros of a mask",
    "product": "matrix product",
    "all-reduce": "all-reduce",
}


def short(number: float, unit: str = "") -> str:
    """Three digits, and a decimal prefix."""
    if not number:
        return f"0 {unit}".strip()
    number, power = float(f"{number:.3g}"), 0
    while number >= 1000 and power < 6:
        number, power = number / 1000, power + 1
    while number < 1 and power > -4:
        number, power = number * 1000, power - 1
    return f"{number:.3g} {'pnum kMGTPE'[power + 4].strip()}{unit}".strip()


def _merged(kernels: list[dict[str, Any]]) -> dict[str, Any]:
    """It is bound by what takes most of their time."""
    times, merged = Counter[str](), {**kernels[0], "name": f"{kernels[0]['name']} x{len(kernels)}"}
    for kernel in kernels:
        times[kernel["bound"]] += kernel["predicted_seconds"] or 0
    merged |= {
        key: sum(x[key] for x in kernels) for key in ("flops", "bytes_read", "bytes_written", "bytes_sent")
    }
    seconds = sum(x["measured_seconds"] or 0 for x in kernels)
    at_roof = sum(x["measured_seconds"] * x["roofline_share"] for x in kernels if x["measured_seconds"])
    return merged | {
        "fused": list(dict.fromkeys(name for kernel in kernels for name in kernel["fused"])),
        "bound": times.most_common(1)[0][0],
        "measured_seconds": seconds,
        "roofline_share": seconds and at_roof / seconds,
    }


def _grouped(kernels: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A long report has one row for the like kernels of each line of code, where the first of them ran."""
    if len(kernels) <= _MOST_UNGROUPED:
        return kernels
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel["phase"], kernel["name"], kernel["source"]].append(kernel)
    return [_merged(alike) if len(alike) > 1 else alike[0] for alike in groups.values()]


def _table(report: dict[str, Any]) -> tuple[list[str], list[tuple[str, list[list[str]]]], list[str]]:
    """The heading, the rows of each phase, and the totals."""
    columns = {"FLOPs": ("flops", ""), "read": ("bytes_read", "B"), "written": ("bytes_written", "B")}
    columns |= {"sent": ("bytes_sent", "B")} if report["bytes_sent"] else {}
    is_measured = report["machine"]["measured"]

    def numbers(item: dict[str, Any]) -> list[str]:
        return [short(item[key], unit) for key, unit in columns.values()]

    def row(kernel: dict[str, Any]) -> list[str]:
        cells = [
            kernel["name"],
            kernel["source"],
            ", ".join(kernel["fused"]),
            *numbers(kernel),
            kernel["bound"],
        ]
        if seconds := kernel["measured_seconds"]:
            is_bound = kernel["name"].split()[0] == GENERATED
            return [
                *cells,
                "<" * is_bound + short(seconds, "s"),
                f"{'>' * is_bound}{kernel['roofline_share']:.0%}",
            ]
        return cells + ["", ""] * is_measured

    phases = itertools.groupby(_grouped(report["kernels"]), lambda kernel: kernel["phase"])
    time = short(sum(kernel["measured_seconds"] or 0 for kernel in report["kernels"]), "s")
    return (
        ["kernel", "source", "fused", *columns, "bound", *["time", "roof"] * is_measured],
        [(phase, [*map(row, kernels)]) for phase, kernels in phases],
        ["total", "", "", *numbers(report), "", *[time, ""] * is_measured],
    )


def _choice(choice: dict[str, Any]) -> str:
    chosen, costs, unit = choice["chosen"], choice["costs"], choice["unit"]
    reasons = [choice["remark"]] if choice["remark"] else []
    if costs:
        others = " and ".join(
            f"{short(cost, unit)} for {name}" for name, cost in costs.items() if name != chosen
        )
        reasons.insert(0, f"{short(costs[chosen], unit)} against {others}")
    return f"{_QUESTIONS[choice['question']]}: {chosen}; {'; '.join(reasons)}"


def _sections(report: dict[str, Any]) -> dict[str, list[str]]:
    def at(item: dict[str, Any], text: str) -> str:
        return f"{item['source']}: {text}" if item["source"] else text

    sections = {"Choices": [at(choice, _choice(choice)) for choice in report["choices"]]}
    for title, key in (("Fallbacks", "fallbacks"), ("Graph breaks", "graph_breaks")):
        sections[title] = [
            at(note, f"{note['cause'].rstrip('.')}. Remedy: {note['remedy']}") for note in report[key]
        ]
    return sections


def _summary(report: dict[str, Any]) -> str:
    machine, names = report["machine"], {kernel["name"] for kernel in report["kernels"]}
    calls, overhead = (sum(x[key] for x in report["kernels"]) for key in ("calls", "overhead_seconds"))
    kind = "Measured" if machine["measured"] else "Nominal"
    return (
        f"Parameters: {short(report['parameter_bytes'], 'B')}. {kind} "
        f"roofline: {short(machine['flops'], 'FLOP/s')}, {short(machine['bandwidth'], 'B/s')}. "
        f"Call overhead: {short(overhead, 's')} in {calls} call{'s' * (calls != 1)}."
        + " Eager rows run one operator at a time."
        * (EAGER in names)
    )


def _cut(text: str, width: int) -> str:
    """Its end tells most, for a file and line as for a parameter."""
    return text if len(text) <= width else ".." + text[2 - width :]


def as_text(report: dict[str, Any]) -> str:
    heading, phases, totals = _table(report)
    rows = [heading, totals, *(row for _, rows in phases for row in rows)]
    widths = [max(len(row[i]) for row in rows) for i in range(len(heading))]
    room = WIDTH - sum(widths[_TEXT_COLUMNS:]) - 2 * len(widths) + 2
    widths[0] = min(widths[0], _MOST_NAME, room * 2 // 5)
    widths[1] = min(widths[1], _MOST_SOURCE, room * 2 // 5)
    widths[2] = min(widths[2], room - widths[0] - widths[1])

    def lines(row: list[str]) -> list[str]:
        name, fused = (textwrap.wrap(row[i], widths[i]) or [""] for i in (0, 2))
        columns = [name, [_cut(row[1], widths[1])], fused, *([cell] for cell in row[_TEXT_COLUMNS:])]
        return [
            "  ".join(
                cell.ljust(width) if i < _TEXT_COLUMNS else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(cells, widths, strict=True))
            ).rstrip()
            for cells in itertools.zip_longest(*columns, fillvalue="")
        ]

    length, out = sum(widths) + 2 * len(widths) - 2, lines(heading)
    for phase, members in phases:
        out += [f"-- {phase} ".ljust(length, "-"), *(line for row in members for line in lines(row))]
    out += ["-" * length, *lines(totals), "", *textwrap.wrap(_summary(report), WIDTH)]
    for title, items in _sections(report).items():
        out.append(f"{title}:" if items else f"{title}: none")
        for item in items:
            out += textwrap.wrap(item, WIDTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(out)


def as_html(report: dict[str, Any]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        sides = ("left" if i < _TEXT_COLUMNS else "right" for i in itertools.count())
        parts = (
            f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>'
            for c, s in zip(cells, sides, strict=False)
        )
        return f"<tr>{''.join(parts)}</tr>"

    heading, phases, totals = _table(report)
    out = ["<table>", line("th", heading)]
    for phase, rows in phases:
        out += [f'<tr><th colspan="{len(heading)}" style="text-align:left">{phase}</th></tr>']
        out += [line("td", row) for row in rows]
    out += [line("th", totals), "</table>", f"<p>{html.escape(_summary(report))}</p>"]
    for title, items in _sections(report).items():
        entries = "".join(f"<li>{html.escape(item)}</li>" for item in items)
        out.append(f"<p><b>{title}</b></p><ul>{entries}</ul>" if items else f"<p><b>{title}</b>: none</p>")
    return "\n".join(out)
