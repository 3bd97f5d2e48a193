"""Time and peak memory at ten times the size of each benchmark. Neither should grow more than 13 times."""

import gc
import importlib
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

import embeddings
import harness
import table
from harness import OURS, Workload
from report import SUITES

SCALE, MOST = 10, 13
# The others differ from these in a width, a share or an option.
CHOSEN = (
    r"width 64|(GAT|GCN|SAGE)Conv, power law$|softmax|10% of (32 x 32 blocks|weights)(, backward)?$|Adagrad$"
)


def _taller(device: torch.device, scale: int, with_peers: bool) -> Workload:
    return embeddings.make(embeddings.Model(tables=4, rows=500_000 * scale), device, 1, with_peers)


def _cases(only: str | None, device: torch.device) -> Iterator[tuple[str, Callable[[int, bool], Workload]]]:
    for suite in SUITES:
        pattern = only or ("" if suite == "structure" else CHOSEN)
        found = importlib.import_module(suite).comparisons([], device)
        yield from ((name, make) for name, make, _ in found if re.search(pattern, name))
    if re.search(only or "", name := "Four tables ten times as tall, with the same batch"):
        yield name, partial(_taller, device)


def _growth_of_peer(small: Workload, large: Workload, seconds: float) -> str:
    peer = harness.fastest_peer(harness.sample_times(small.contenders, 0, 3))
    calls = {"small": small.contenders[peer], "large": large.contenders[peer]}
    before, after = map(statistics.median, harness.sample_times(calls, seconds).values())
    return f"{after / before:.1f}x, {peer}"


def _growth(make: Callable[[int, bool], Workload], seconds: float, with_peers: bool) -> list[str]:
    works = {str(scale): make(scale, with_peers) for scale in (1, SCALE)}
    calls = {scale: work.contenders[OURS] for scale, work in works.items()}
    sizes = [harness.bytes_moved(work, work.contenders[OURS]()) for work in works.values()]
    times = [statistics.median(x) for x in harness.sample_times(calls, seconds).values()]
    ratios = [large / small for small, large in (sizes, times, map(harness.peak_bytes, calls.values()))]
    cells = [table.digits(1000 * times[1]), *(f"**{x:.1f}x**" if x > MOST else f"{x:.1f}x" for x in ratios)]
    return [*cells, _growth_of_peer(*works.values(), seconds)] if with_peers else cells


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--only", metavar="REGEX", help="the lines of the report to run, instead of a selection"
    )
    parser.add_argument("--peers", action="store_true", help="also the growth of the fastest peer's time")
    options = parser.parse_args()
    print(f"On {harness.describe_machine(options.device)}.\n")
    columns = ["Work", "ms at the larger size", "Operands and results", "Time", "Peak memory"]
    print(*table.header(columns + ["A peer's time"] * options.peers), sep="\n")
    for name, make in _cases(options.only, options.device):
        torch.compiler.reset()
        gc.collect()
        print(table.markdown([name, *_growth(make, options.seconds, options.peers)]), flush=True)


if __name__ == "__main__":
    main()
