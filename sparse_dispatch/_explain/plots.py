"""Pictures, by matplotlib."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.layout import Format, is_sparse
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor


def _axes(name: str, ax: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(f'{name} needs matplotlib: pip install "sparse_dispatch[plot]"') from error
    return pyplot.subplots()[1] if ax is None else ax


def draw_roofline(report: dict[str, Any], ax: Any) -> Any:
    """A kernel stands at its measured rate if it has one, and else at the predicted one."""
    ax, machine, points = _axes("plot", ax), report["machine"], dict[str, list[tuple[float, float]]]()
    for kernel in report["kernels"]:
        moved = kernel["bytes_read"] + kernel["bytes_written"]
        if (
            kernel["flops"]
            and moved
            and (seconds := kernel["measured_seconds"] or kernel["predicted_seconds"])
        ):
            points.setdefault(kernel["name"], []).append(
                (kernel["flops"] / moved, kernel["flops"] / seconds / 1e9)
            )
    ridge = machine["flops"] / machine["bandwidth"]
    intensities = [ridge, *(x for group in points.values() for x, _ in group)]
    corners = [min(intensities) / 4, ridge, max(intensities) * 4]
    ax.loglog(
        corners, [min(machine["flops"], x * machine["bandwidth"]) / 1e9 for x in corners], color="black"
    )
    for name, group in points.items():
        ax.scatter(*zip(*group, strict=True), label=name)
    title = "Measured roofline and times" if machine["measured"] else "Nominal roofline, predicted times"
    ax.set(xlabel="FLOPs for each byte", ylabel="GFLOP/s", title=title)
    if points:
        ax.legend()
    return ax


def _counts(a: SparseTensor, resolution: int) -> Tensor:
    bins = [max(min(size, resolution), 1) for size in a.shape]
    row, col = (
        (ids.cpu().double() * n / size).long().clamp_max(n - 1)
        for ids, n, size in zip(a._pattern.coordinates(), bins, a.shape, strict=True)
    )
    return torch.bincount(row * bins[1] + col, minlength=bins[0] * bins[1]).view(bins)


def draw_pattern(a: Any, ax: Any, resolution: int) -> Any:
    if not isinstance(a, Tensor) or not is_sparse(a):
        kind = "a dense tensor; call to_sparse() first" if isinstance(a, Tensor) else type(a).__name__
        raise TypeError(f"spy: needs a sparse tensor, not {kind}")
    if a.dim() != 2 or a.is_meta:
        raise ValueError(
            f"spy: needs a matrix with indices, not a tensor of shape {tuple(a.shape)} on {a.device}"
        )
    if type(resolution) is not int or resolution < 1:
        raise ValueError(f"spy: resolution must be a positive integer, not {resolution!r}")
    matrix: Any = wrap_tensor(a.detach())
    if matrix.dense_dim():
        matrix = Listing.of(matrix, 2).tensor(Format())
    (rows, columns), counts, ax = matrix.shape, _counts(matrix, resolution), _axes("spy", ax)
    # The lightest shade is kept for empty bins, so that a lone entry shows beside a full bin.
    shades = torch.where(counts > 0, 0.3 + 0.7 * counts.log1p() / counts.max().log1p(), 0)
    extent = (-0.5, max(columns, 1) - 0.5, max(rows, 1) - 0.5, -0.5)
    aspect = "equal" if max(rows, columns) <= 10 * min(rows, columns) else "auto"
    ax.imshow(
        shades.numpy(), cmap="Greys", vmin=0, vmax=1, extent=extent, aspect=aspect, interpolation="nearest"
    )
    ax.set_title(f"{rows:,} x {columns:,}, {int(counts.sum()):,} entries")
    return ax
