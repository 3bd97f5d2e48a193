"""Runs every comparison, and writes one table, one chart and all the samples."""

import importlib
import importlib.metadata
import importlib.util
import json
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import table
from harness import Line

SUITES = (
    "spmm",
    "gcn",
    "fusion",
    "edge_networks",
    "pruned",
    "dense_code",
    "embeddings",
    "recommenders",
    "structure",
    "small_calls",
    "solvers",
    "packages",
)
IN_OTHER_PROCESSES = ("distributed", "compile_time")
_PACKAGES = ("sparse_dispatch", "torch", "scipy", "torch_geometric", "fbgemm-gpu-cpu")


def versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for package in _PACKAGES:
        for found in list(importlib.metadata.distributions(name=package))[:1]:
            yield f"{package} {found.version}"


def _lines(options: Any) -> Iterator[Line]:
    for name in options.suites:
        suite = importlib.import_module(name)
        if name in IN_OTHER_PROCESSES:
            yield from (Line(*fields) for fields in suite.lines(options.seconds))
            continue
        for comparison in suite.comparisons(options.files, options.device):
            if re.search(options.only, comparison.name):
                yield harness.measure(comparison, options.seconds)


def write(lines: list[Line], machine: str, bandwidth: float, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    about = f"{machine}, where a copy moves {bandwidth / 1e9:.1f} GB/s. {', '.join(versions())}."
    rows = [table.row_of(line, bandwidth) for line in lines]
    (folder / "performance.md").write_text("\n".join([about, "", *table.HEADER, *rows, ""]))
    samples = {"machine": machine, "bandwidth": bandwidth, "lines": [line._asdict() for line in lines]}
    (folder / "performance.json").write_text(json.dumps(samples))
    if importlib.util.find_spec("matplotlib"):
        table.draw(lines, machine, folder / "performance.svg")
    else:
        print("There is no chart, as matplotlib is not installed.")


def main() -> None:
    parser, suites = harness.parser(__doc__), (*SUITES, *IN_OTHER_PROCESSES)
    parser.add_argument("files", nargs="*", type=Path, help="more graphs, as .npz")
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="the lines to run, of those in this process"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="where to write")
    options = parser.parse_args()
    if missing := [str(path) for path in options.files if not path.is_file()]:
        parser.error(f"there is no file {', '.join(missing)}")
    bandwidth, lines = harness.copy_bandwidth(options.device), []
    print(*table.HEADER, sep="\n")
    for line in _lines(options):
        lines.append(line)
        print(table.row_of(line, bandwidth), flush=True)
    if not lines:
        parser.error(f"no line matches {options.only!r}")
    bandwidth = max(
        bandwidth, harness.copy_bandwidth(options.device)
    )  # a slow spell would flatter the shares
    write(lines, harness.describe_machine(options.device), bandwidth, options.folder)
    print(f"\nThe table and the chart are in {options.folder}.")


if __name__ == "__main__":
    main()
