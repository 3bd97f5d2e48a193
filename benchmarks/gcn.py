"""A two-layer GCN, forward and backward, in float32. All three layers of features have the same width."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex

import harness
from graphs import as_torch, graphs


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


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="more graphs, as .npz")
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 64, 256])
    options = parser.parse_args()
    peers = ["torch CSR, int32", "torch CSR, int64", "PyG EdgeIndex"]
    table = harness.Table("Two-layer GCN, forward and backward", options.device, ["Graph", "Width"], peers)
    for name, a in graphs(options.files):
        narrow, wide = (as_torch(a, dtype, options.device) for dtype in (torch.int32, torch.int64))
        ids = wide.to_sparse_coo().indices()
        edges = EdgeIndex(ids, sparse_size=a.shape, sort_order="row").fill_cache_()
        for width in options.widths:
            torch.compiler.reset()
            torch.manual_seed(0)
            model = GCN(width).to(options.device)
            compiled = torch.compile(model, backend="sparse_dispatch", fullgraph=True)
            x, grad = torch.randn(2, a.shape[0], width, device=options.device)
            contenders = {
                peers[0]: partial(step, model, grad, narrow, x),
                peers[1]: partial(step, model, grad, wide, x),
                peers[2]: partial(step, model, grad, edges, x, wide.values()),
                harness.OURS: partial(step, compiled, grad, wide, x),
            }
            # A ReLU whose input is within rounding of zero may go either way, and moves a gradient.
            harness.check_agreement({peer: run() for peer, run in contenders.items()}, tolerance=1e-2)
            table.add([name, width], harness.median_ms(contenders, options.seconds))


if __name__ == "__main__":
    main()
