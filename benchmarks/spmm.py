"""Eager sparse @ dense in float32."""

from collections.abc import Iterator
from functools import partial
from operator import matmul
from pathlib import Path

import torch

import sparse_dispatch as sd
from graphs import POWER_LAW, WIDTHS, adjacency, as_torch, label_of
from harness import OURS, Comparison, Workload


def _make(source: Path | None, width: int, device: torch.device, scale: int, with_peers: bool) -> Workload:
    a = adjacency(source, scale)
    wide, x = as_torch(a, torch.int64, device), torch.randn(a.shape[1], width, device=device)
    contenders = {OURS: partial(matmul, sd.wrap(wide), x)}
    if with_peers:
        contenders["torch, int32"] = partial(matmul, as_torch(a, torch.int32, device), x)
        contenders["torch, int64"] = partial(matmul, wide, x)
        if x.is_cpu:
            contenders["SciPy"] = partial(matmul, a, x.numpy())
    return Workload(contenders, [wide, x])


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    for source in (POWER_LAW, *files):
        for width in WIDTHS:
            target = 1.5 if (source, width) == (POWER_LAW, 64) else None
            yield Comparison(
                f"SpMM, {label_of(source)}, width {width}", partial(_make, source, width, device), target
            )
