"""Checks the cost model: predicted against measured time, and the chosen plan against the best.

Each point is a square CSR matrix with about the same number of entries, a width, and even or skewed degrees.
It is used for A @ X, by the sparse and the dense kernel, and for A @ X @ W, in both orders.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import harness
import sparse_dispatch as sd
from sparse_dispatch._backend import ordering
from sparse_dispatch._explain import calibration
from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.cost.machine import Machine
from sparse_dispatch.lowering.kernels.cpu.dense_linear import MOST_COLUMNS, dense_linear
from sparse_dispatch.lowering.primitives import density, segment_reduce

DENSITIES = (0.0001, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5)
WIDTHS = (4, 16, 64, 256)
OUTPUTS = 32  # the width of A @ X @ W
NO_GRADIENTS = (False, False, False)


class Point(NamedTuple):
    chosen: str
    predicted: float  # ms, of the chosen plan
    measured: dict[str, float]

    @property
    def error(self) -> float:
        return self.predicted / self.measured[self.chosen]

    @property
    def regret(self) -> float:
        return self.measured[self.chosen] / min(self.measured.values())


def matrix(share: float, nnz: int, skewed: bool) -> Tensor:
    """Skewed degrees follow a power law of exponent 2.5, as far as the density allows."""
    size = round((nnz / share) ** 0.5)
    weights = torch.arange(1.0, size + 1)[torch.randperm(size)] ** (-2 / 3 if skewed else 0)
    if share >= 0.05:
        keys = torch.multinomial(torch.outer(weights, weights).flatten(), nnz)
    else:
        row, col = torch.multinomial(weights, 4 * nnz, replacement=True).view(2, -1)
        keys = (row * size + col).unique()
        keys = keys[torch.randperm(len(keys))[:nnz]]
    ids = torch.stack([keys // size, keys % size])
    return sd.wrap(torch.sparse_coo_tensor(ids, torch.randn(len(keys)), (size, size)).to_sparse_csr())


def timed(plans: dict[str, Callable[[], Tensor]], seconds: float) -> dict[str, float]:
    first, *others = (plan() for plan in plans.values())
    harness.check_agreement({harness.OURS: [first], **{str(n): [y] for n, y in enumerate(others)}})
    return harness.median_ms(plans, seconds)


def product(a: Tensor, x: Tensor, machine: Machine, seconds: float) -> Point:
    size, nnz, width = a.size(0), a._nnz(), x.size(1)

    def sparse() -> Tensor:
        segment_reduce.is_dense_enough = lambda *_: False
        try:
            return a @ x
        finally:
            segment_reduce.is_dense_enough = density.is_dense_enough

    def dense() -> Tensor:
        axes, y = a._pattern.entries.axes(size, size, x.device), torch.empty_like(x)
        assert dense_linear(*axes, a.values(), x.t(), x.dtype, y.t())
        return y

    sizes, plans = (size, size, nnz, width, x.itemsize), {choices.SPARSE: sparse}
    if size <= MOST_COLUMNS and nnz >= 0.009 * size**2:  # below, it does over 100 times the arithmetic
        plans[choices.DENSE] = dense
    chosen = (
        density.choose_kernel(*sizes).chosen if density.is_dense_enough(size, size, nnz) else choices.SPARSE
    )
    return Point(chosen, 1000 * density.choose_kernel(*sizes, machine).costs[chosen], timed(plans, seconds))


def chain(a: Tensor, x: Tensor, machine: Machine, seconds: float) -> Point:
    w, written = torch.randn(x.size(1), OUTPUTS), ordering.SPARSE_FIRST
    sizes = ordering.Sizes(*a.shape, a._nnz(), *w.shape, x.itemsize)
    plans = {written: lambda: (a @ x) @ w, ordering.DENSE_FIRST: lambda: ordering.dense_first(a, x, w, None)}
    chosen = ordering.choose_order(written, sizes, NO_GRADIENTS).chosen
    predicted = ordering.seconds_of(chosen, written, sizes, NO_GRADIENTS, machine)
    return Point(chosen, 1000 * predicted, timed(plans, seconds))


def summary(name: str, points: list[Point]) -> str:
    close = sum(0.5 <= point.error <= 2 for point in points) / len(points)
    good = sum(point.regret <= 1.1 for point in points) / len(points)
    worst = max(point.regret for point in points)
    return f"| {name} | {len(points)} | {close:.0%} | {good:.0%} | {worst:.2f}x |"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=0.1)
    parser.add_argument("--nnz", type=int, default=400_000)
    parser.add_argument("--densities", type=float, nargs="+", default=DENSITIES)
    options = parser.parse_args()
    if options.device.type != "cpu":
        parser.error("the choice of kernel is made only on the CPU")
    torch.manual_seed(0)
    machine = calibration.measured(options.device)
    print(f"Median ms on {harness.describe_machine(options.device)}.\nMeasured rates:", end=" ")
    print(", ".join(f"{name} {rate:.3g}" for name, rate in machine._asdict().items()))
    print(
        "\n| Work | Density | Skew | Width | Chosen | Predicted | Measured | Other plan |\n"
        + "|---" * 8
        + "|"
    )
    points: dict[str, list[Point]] = {"A @ X": [], "A @ X @ W": []}
    for share, skewed in itertools.product(options.densities, (False, True)):
        a = matrix(share, options.nnz, skewed)
        for width, (name, run) in itertools.product(WIDTHS, zip(points, (product, chain), strict=True)):
            points[name].append(point := run(a, torch.randn(a.size(1), width), machine, options.seconds))
            others = "".join(f"{ms:.3g}" for plan, ms in point.measured.items() if plan != point.chosen)
            cells = [name, f"{share:.2%}", "power law" if skewed else "even", width, point.chosen]
            cells += [f"{point.predicted:.3g}", f"{point.measured[point.chosen]:.3g}", others]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(
        "\n| Work | Points | Predicted within 2x | Within 10% of the best plan | Worst choice |\n"
        + "|---" * 5
        + "|"
    )
    for name, group in (*points.items(), ("All", [*itertools.chain(*points.values())])):
        print(summary(name, group))


if __name__ == "__main__":
    main()
