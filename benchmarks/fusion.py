"""Unchanged PyG layers, forward and backward, and the sparse softmax and SDDMM, in float32."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import nn as layers

import harness
import sparse_dispatch as sd
from graphs import as_torch, power_law

WIDTH = 64
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "GATConv": lambda: layers.GATConv(WIDTH, 16, heads=4),
    "GCNConv": lambda: layers.GCNConv(WIDTH, WIDTH),
    "SAGEConv": lambda: layers.SAGEConv(WIDTH, WIDTH),
    "GATv2Conv": lambda: layers.GATv2Conv(WIDTH, 16, heads=4),
    "TransformerConv": lambda: layers.TransformerConv(WIDTH, 16, heads=4),
}
PEERS = ["PyG eager", "PyG with Inductor"]


def edge_lists(files: list[Path]) -> Iterator[tuple[str, int, Tensor]]:
    """The generated edges are in no order."""
    a = power_law(60_000, 975_000).tocoo()
    edges = torch.from_numpy(np.stack(a.coords)[:, a.row != a.col]).long()
    yield "power law", a.shape[0], edges[:, torch.randperm(edges.size(1))[:900_000]].contiguous()
    for path in files:
        data = np.load(path)
        if "edge_index" in data:
            yield path.stem, len(data["labels"]), torch.from_numpy(data["edge_index"])


def step(model: nn.Module, x: Tensor, edges: Iterator[Tensor], grad: Tensor) -> list[Tensor]:
    output = model(x, next(edges))
    return [output.detach(), *torch.autograd.grad(output, [x, *model.parameters()], grad)]


def time_layers(options: Any) -> None:
    labels = ["Layer", "Graph", "Edges", "Peak memory over the least peer's"]
    table = harness.Table("PyG layers, forward and backward", options.device, labels, PEERS)
    for (graph, nodes, edges), name in itertools.product(edge_lists(options.files), options.layers):
        torch.compiler.reset()
        model, edges = LAYERS[name]().to(options.device), edges.to(options.device)
        x, grad = torch.randn(2, nodes, WIDTH, device=options.device).unbind()
        models = {
            PEERS[0]: model,
            PEERS[1]: torch.compile(model, fullgraph=True),
            harness.OURS: torch.compile(model, backend="sparse_dispatch", fullgraph=True),
        }
        # More lists than any cache holds stand for edges that are new in each step.
        orders = [torch.randperm(edges.size(1)) for _ in range(12 * options.new_edges)]
        lists = [edges[:, order] for order in orders] or [edges]
        x.requires_grad_()
        contenders = {peer: partial(step, m, x, itertools.cycle(lists), grad) for peer, m in models.items()}
        results = {peer: run() for peer, run in contenders.items()}
        harness.check_agreement(
            {peer: [y, torch.cat([g.flatten() for g in rest])] for peer, (y, *rest) in results.items()}
        )
        del results
        peaks = {peer: harness.allocations(run).peak for peer, run in contenders.items()}
        memory = f"{peaks[harness.OURS] / min(peaks[peer] for peer in PEERS):.2f}x"
        times = harness.median_ms(contenders, options.seconds, options.rounds)
        table.add([name, graph, "new" if options.new_edges else "fixed", memory], times)


def time_operators(options: Any) -> None:
    a = as_torch(power_law(), torch.int64, options.device)
    coo, (p, q) = a.to_sparse_coo(), torch.randn(2, a.size(0), WIDTH, device=options.device)
    table = harness.Table(f"Eager operators on {a._nnz():,} entries", options.device, ["Work"], ["torch"])
    for name, matrix, function in [
        ("Sparse softmax", coo, lambda a: torch.sparse.softmax(a, 1)),
        (f"SDDMM, width {WIDTH}", a, lambda a: torch.sparse.sampled_addmm(a, p, q.t(), beta=0)),
    ]:
        contenders = {"torch": partial(function, matrix), harness.OURS: partial(function, sd.wrap(matrix))}
        harness.check_agreement({peer: [run().values()] for peer, run in contenders.items()})
        table.add([name], harness.median_ms(contenders, options.seconds, options.rounds))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="more graphs, as .npz")
    parser.add_argument("--layers", nargs="*", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--new-edges", action="store_true", help="give each step edges in a new order")
    parser.add_argument("--no-operators", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.layers:
        time_layers(options)
    if not options.no_operators:
        time_operators(options)


if __name__ == "__main__":
    main()
