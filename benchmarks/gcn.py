"""A two-layer GCN, forward and backward, in float32. All three layers of features have the same width."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex

from graphs import POWER_LAW, WIDTHS, adjacency, as_torch, label_of
from harness import OURS, Comparison, Workload


class Layer(nn.Linear):
    def forward(self, propagate: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return propagate(x @ self.weight.t()) + self.bias


class GCN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Layer(width, width), Layer(width, width)

    def forward(self, adjacency: Any, x: Tensor, values: Tensor | None = None) -> Tensor:
        def propagate(h: Tensor) -> Tensor:
            return adjacency @ h if values is None else adjacency.matmul(h, values)

        return self.second(propagate, self.first(propagate, x).relu())


def step(model: nn.Module, grad: Tensor, *inputs: Any) -> list[Tensor]:
    output = model(*inputs)
    return [output.detach(), *torch.autograd.grad(output, list(model.parameters()), grad)]


def _make(source: Path | None, width: int, device: torch.device, scale: int, with_peers: bool) -> Workload:
    a, model = adjacency(source, scale), GCN(width).to(device)
    wide, (x, grad) = as_torch(a, torch.int64, device), torch.randn(2, a.shape[0], width, device=device)
    compiled = torch.compile(model, backend="sparse_dispatch", fullgraph=True, dynamic=False)
    contenders = {OURS: partial(step, compiled, grad, wide, x)}
    if with_peers:
        edges = EdgeIndex(wide.to_sparse_coo().indices(), sparse_size=a.shape, sort_order="row").fill_cache_()
        contenders["torch, int32"] = partial(step, model, grad, as_torch(a, torch.int32, device), x)
        contenders["torch, int64"] = partial(step, model, grad, wide, x)
        contenders["PyG EdgeIndex"] = partial(step, model, grad, edges, x, wide.values())
    # A ReLU whose input is within rounding of zero may go either way, and moves a gradient.
    return Workload(contenders, [wide, x, grad], tolerance=1e-2)


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    for source in (POWER_LAW, *files):
        for width in WIDTHS:
            target = 2.2 if (source, width) == (POWER_LAW, 64) else None
            yield Comparison(
                f"GCN, {label_of(source)}, width {width}", partial(_make, source, width, device), target
            )
