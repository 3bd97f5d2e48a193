"""The benchmarks for a GPU, on generated data. They need only torch and Triton; PyG joins in if present."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import matmul
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
import sparse_dispatch as sd
import table
from sparse_dispatch.lowering.kernels.indices import sort_keys
from sparse_dispatch.lowering.primitives import scatter_add
from sparse_dispatch.lowering.primitives.block_linear import block_linear
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_blocks import sampled_blocks
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.primitives.segment_argmax import segment_argmax
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.primitives.segments import repeat_indices, take_segments

TORCH, PYG, GRAPHS = "torch", "PyG", "sparse_dispatch, CUDA graphs"
WIDTH, HEADS = 64, 4

Contenders = dict[str, Callable[[], Any]]


def power_law(nodes: int, edges: int, device: torch.device) -> Tensor:
    """A CSR matrix whose rows sum to 1. Chung-Lu, as in graphs.py, which needs SciPy."""
    torch.manual_seed(0)
    weights = (torch.randperm(nodes, device=device) + 1).double() ** (-2 / 3)
    draws = torch.rand(2, (edges - nodes) // 2, device=device, dtype=torch.float64) * weights.sum()
    pairs = torch.searchsorted(weights.cumsum(0), draws).clamp_max(nodes - 1)
    row, col = torch.cat([pairs, pairs.flip(0), torch.arange(nodes, device=device).expand(2, -1)], 1)
    keys = (row * nodes + col).unique()
    lengths = (keys // nodes).bincount()
    offsets, values = F.pad(lengths.cumsum(0), (1, 0)), lengths.reciprocal()[keys // nodes]
    return torch.sparse_csr_tensor(offsets, keys % nodes, values, (nodes, nodes), device=device)


def _replayed(function: Callable[[], Any]) -> Callable[[], Any]:
    """So that the time is the device's, and not Python's."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph.replay


def kernels(a: Tensor) -> Iterator[tuple[str, Callable[[], Any], list[Tensor], bool]]:
    """A name, a call, what it must read at least once, and whether a graph can hold it."""
    parts = offsets, col, values = a.crow_indices(), a.col_indices(), a.values()
    entries, nodes, nnz = Entries(offsets, col, "csr"), a.size(0), len(col)
    for dtype, width in ((torch.float32, 1), (torch.float32, 16), (torch.float32, 256), (torch.bfloat16, 64)):
        x, weights = torch.randn(nodes, width, device=a.device, dtype=dtype), values.to(dtype)
        name = f"segment_reduce, width {width}, {str(dtype).removeprefix('torch.')}"
        yield name, partial(segment_reduce, entries, weights, x, nodes), [offsets, col, weights, x], True
    x, y = torch.randn(2, nodes, WIDTH, device=a.device)
    yield "segment_reduce", partial(segment_reduce, entries, values, x, nodes), [*parts, x], True
    transposed = partial(segment_reduce, entries.transposed(), values, x, nodes)
    yield "segment_reduce, transposed", transposed, [*parts, x], True
    yield "sampled_dot", partial(sampled_dot, entries, x, y), [offsets, col, x, y], True
    yield "segment_argmax", partial(segment_argmax, entries, values, x, nodes), [*parts, x], True
    heads, mask = x.unflatten(1, (HEADS, -1)).transpose(0, 1), sd.wrap(a) != 0
    attend = partial(F.scaled_dot_product_attention, heads, heads, heads, mask)
    yield "edge_program, as attention", attend, [offsets, col, x], True
    ids = torch.randperm(nodes, device=a.device)
    yield "update_rows", partial(scatter_add.scatter_add, y, [ids], x, in_place=True), [ids, x, y], True
    yield "sort_keys", partial(sort_keys, col, nodes), [col], True
    yield (
        "repeat_indices",
        partial(repeat_indices, col, [None, col], [nnz, 1], [4, nnz], 4 * nnz),
        [col],
        True,
    )
    yield "take_segments", partial(take_segments, offsets, ids, [col, values], None), [ids, *parts], False
    stored = (torch.rand(128, 128, device=a.device) < 0.1).to_sparse_csr()
    pruned = Entries(stored.crow_indices(), stored.col_indices(), "csr")
    blocks, samples, grad = (
        torch.randn(shape, device=a.device, dtype=torch.bfloat16)
        for shape in [(stored._nnz(), 32, 32), *[(nodes // 128 + 1, 4096)] * 2]
    )
    yield (
        "block_linear, bfloat16",
        partial(block_linear, pruned, blocks, samples, None, 4096),
        [blocks, samples],
        True,
    )
    yield (
        "sampled_blocks, bfloat16",
        partial(sampled_blocks, pruned, grad, samples, 32, 32),
        [grad, samples],
        True,
    )


def report_bandwidth(a: Tensor, seconds: float) -> None:
    ceiling = harness.copy_bandwidth(a.device) / 1e9
    print(f"\nKernels on {harness.describe_machine(a.device)}, where a copy moves {ceiling:,.0f} GB/s.")
    print(f"Each input and output counts once. Times include checking the indices; the width is {WIDTH}.\n")
    print("| Kernel | Median ms | GB/s | Share of a copy's |\n|---|---|---|---|")
    for name, call, inputs, is_capturable in kernels(a):
        outputs = result if isinstance(result := call(), list | tuple) else [result]
        ms = harness.median_ms({name: _replayed(call) if is_capturable and a.is_cuda else call}, seconds)[
            name
        ]
        rate = sum(t.nbytes for t in (*inputs, *outputs)) / ms / 1e6
        print(f"| {name} | {ms:.3g} | {rate:,.0f} | {rate / ceiling:.0%} |", flush=True)


def operators(a: Tensor) -> Iterator[tuple[str, Contenders]]:
    narrow = torch.sparse_csr_tensor(
        a.crow_indices().int(), a.col_indices().int(), a.values(), a.shape, device=a.device
    )
    wrapped = sd.wrap(narrow)
    for width in (16, 64, 256):
        x = torch.randn(a.size(0), width, device=a.device)
        yield (
            f"SpMM, width {width}",
            {TORCH: partial(matmul, narrow, x), harness.OURS: partial(matmul, wrapped, x)},
        )
    p, q = torch.randn(2, a.size(0), WIDTH, device=a.device)
    dots = partial(torch.sparse.sampled_addmm, mat1=p, mat2=q.t(), beta=0)
    yield f"SDDMM, width {WIDTH}", {TORCH: partial(dots, narrow), harness.OURS: partial(dots, wrapped)}
    coo, chosen = a.to_sparse_coo(), torch.randint(a._nnz(), (a._nnz(),), device=a.device)
    messy = torch.sparse_coo_tensor(coo.indices()[:, chosen], coo.values()[chosen], a.shape, device=a.device)
    yield "Coalesce", {TORCH: messy.coalesce, harness.OURS: sd.wrap(messy).coalesce}
    shape = (4, *a.shape)
    ours = partial(sd.wrap(coo).expand, shape)
    yield "Broadcast 4 times", {TORCH: partial(torch._sparse_broadcast_to, coo, shape), harness.OURS: ours}


def _fingerprint(result: Tensor) -> list[Tensor]:
    if not sd.is_sparse(result):
        return [result[:: math.isqrt(len(result))]]
    coo = sd.unwrap(result).to_sparse_coo()
    row, col = coo._indices()[-2:]
    return [coo._values().new_zeros(coo.size(-2)).index_add_(0, row, coo._values() * col.sin())]


class GCN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x: Tensor, adjacency: Any, values: Tensor | None = None) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = (x.relu() if depth else x) @ layer.weight.t()
            x = (adjacency @ x if values is None else adjacency.matmul(x, values)) + layer.bias
        return x


class GAT(nn.Module):
    """What PyG's GATConv computes, without a bias or added self-loops."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        self.left, self.right = (nn.Parameter(torch.randn(HEADS, WIDTH // HEADS) / 4) for _ in range(2))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        (source, target), h = edges, self.project(x).unflatten(1, (HEADS, -1))
        scores = F.leaky_relu((h * self.left).sum(2)[source] + (h * self.right).sum(2)[target], 0.2)
        zeros, index = h.new_zeros(h.shape[:2]), target[:, None].expand_as(scores)
        powers = (
            scores - zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)[target]
        ).exp()
        shares = powers / zeros.index_add(0, target, powers)[target]
        return torch.zeros_like(h).index_add(0, target, shares[:, :, None] * h[source]).flatten(1)


def _step(model: nn.Module, grad: Tensor, *inputs: Any) -> list[Tensor]:
    torch.compiler.cudagraph_mark_step_begin()
    output = model(*inputs)
    torch.autograd.grad(output, list(model.parameters()), grad)
    return [output.detach()]


def _compiled(model: nn.Module, grad: Tensor, *inputs: Tensor) -> Contenders:
    modes = {harness.OURS: None, GRAPHS: "reduce-overhead"} if grad.is_cuda else {harness.OURS: None}
    return {
        name: partial(_step, sd.compile(model, fullgraph=True, mode=mode), grad, *inputs)
        for name, mode in modes.items()
    }


def models(a: Tensor) -> Iterator[tuple[str, Contenders]]:
    x, grad = torch.randn(2, a.size(0), WIDTH, device=a.device)
    edges, has_pyg = a.to_sparse_coo().indices(), importlib.util.find_spec("torch_geometric")
    gcn, gat, pyg = GCN().to(a.device), GAT().to(a.device), [{}, {}]
    if has_pyg:
        from torch_geometric import EdgeIndex
        from torch_geometric.nn import GATConv

        index = EdgeIndex(edges, sparse_size=a.shape, sort_order="row").fill_cache_()
        conv = GATConv(WIDTH, WIDTH // HEADS, HEADS, add_self_loops=False, bias=False).to(a.device)
        conv.load_state_dict(
            {"lin.weight": gat.project.weight, "att_src": gat.left[None], "att_dst": gat.right[None]}
        )
        pyg = [
            {PYG: partial(_step, gcn, grad, x, index, a.values())},
            {PYG: partial(_step, conv, grad, x, edges)},
        ]
    for name, model, graph, peer in (("GCN", gcn, a, pyg[0]), ("GAT", gat, edges, pyg[1])):
        stock = {TORCH: partial(_step, model, grad, x, graph), **peer}
        yield f"{name}, forward and backward", stock | _compiled(model, grad, x, graph)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--nodes", type=int, default=500_000)
    parser.add_argument("--edges", type=int, default=8_000_000)
    parser.set_defaults(device=torch.device("cuda"), seconds=1)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    a = power_law(options.nodes, options.edges, options.device)
    report_bandwidth(a, options.seconds)
    print(f"\nA power-law graph of {a.size(0):,} nodes and {a._nnz():,} edges, in float32.\n")
    print(*table.HEADER, sep="\n")

    def report(name: str, contenders: Contenders) -> None:
        times = harness.sample_times(contenders, options.seconds)
        for ours in (key for key in times if key.startswith(harness.OURS)):
            line = harness.Line(
                name + ours.removeprefix(harness.OURS), None, times | {harness.OURS: times[ours]}, {}, None
            )
            print(table.row_of(line), flush=True)

    for name, contenders in operators(a):
        harness.check_agreement({peer: _fingerprint(run()) for peer, run in contenders.items()})
        report(name, contenders)
    for name, contenders in models(a):
        for _ in range(3):  # a CUDA graph is captured in the third call
            harness.check_agreement({peer: [run()[0].clone()] for peer, run in contenders.items()})
        report(name, contenders)


if __name__ == "__main__":
    main()
