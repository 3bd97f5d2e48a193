"""Every PyG convolution on an edge_index, against eager mode. EXPECTTEST_ACCEPT=1 rewrites docs/pyg.md."""

import copy
import inspect
import math
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from support import close, compiled

G = pytest.importorskip("torch_geometric.nn")

PAGE = Path(__file__).parents[3] / "docs" / "pyg.md"
INTRODUCTION = """# PyG's convolutions

This page is generated. Each layer runs unchanged, without `fullgraph`, at width 16 on a graph of mean degree 10.
Its result and all gradients are checked against eager mode. [Graph models](graphs.md) explains the kernels, and
`sd.explain` shows what your own model gets.

Left out are those that need another package, such as `SplineConv`.

A layer is *fused* if neither forward nor backward stores a tensor with a full row for each edge. With *partly*,
some work on the edges runs in our kernels and such a tensor remains.

| Layer | Fused | Kernels | One graph |
|---|---|---|---|
"""
NODES, EDGES, WIDTH, EDGE_WIDTH, TYPES = 31, 310, 16, 3, 3
EDGE_COUNTS = (EDGES, EDGES + NODES, 2 * EDGES, 4 * NODES)
RELATIONS = [("a", "to", "a"), ("a", "from", "a")]
NEED_OTHER_PACKAGES = {"CuGraphSAGEConv", "CuGraphGATConv", "CuGraphRGCNConv", "SplineConv"}
KERNELS = {
    "edge_program": "edge program",
    "segment_reduce": "edge program",
    "edge_tiles": "tiles",
    "grouped_product": "grouped product",
}


def mlp(first, last=WIDTH):
    return nn.Sequential(nn.Linear(first, WIDTH), nn.SiLU(), nn.Linear(WIDTH, last))


# By the names of the constructors' required parameters, and then what single layers need.
SETTINGS = {
    **dict.fromkeys(("in_channels", "out_channels", "channels", "hidden_channels"), WIDTH),
    **dict.fromkeys(("edge_dim", "dim", "edge_type_emb_dim", "edge_attr_emb_dim"), EDGE_WIDTH),
    **dict.fromkeys(("num_relations", "num_node_types", "num_edge_types"), TYPES),
    **dict.fromkeys(("K", "num_layers", "kernel_size", "filter_size"), 2),
    "alpha": 0.1,
    "first_aggr": True,
    "metadata": (["a"], RELATIONS),
}
OWN_SETTINGS = {
    "GINConv": lambda: {"nn": mlp(WIDTH)},
    "GINEConv": lambda: {"nn": mlp(WIDTH), "edge_dim": EDGE_WIDTH},
    "NNConv": lambda: {"nn": nn.Linear(EDGE_WIDTH, WIDTH**2)},
    "EdgeConv": lambda: {"nn": mlp(2 * WIDTH)},
    "CGConv": lambda: {"dim": EDGE_WIDTH},
    "PointNetConv": lambda: {"local_nn": mlp(WIDTH + 3)},
    "PPFConv": lambda: {"local_nn": mlp(WIDTH + 4)},
    "PointGNNConv": lambda: {"mlp_h": mlp(WIDTH, 3), "mlp_f": mlp(WIDTH + 3), "mlp_g": mlp(WIDTH)},
    "PNAConv": lambda: {
        "aggregators": ["mean", "min", "max", "std"],
        "scalers": ["identity", "amplification"],
        "deg": torch.ones(20),
    },
    "GPSConv": lambda: {"conv": G.GCNConv(WIDTH, WIDTH)},
    "DirGNNConv": lambda: {"conv": G.SAGEConv(WIDTH, WIDTH)},
    "FeaStConv": lambda: {"heads": 2},
    "FiLMConv": lambda: {"num_relations": TYPES},
}
WITH_EDGE_FEATURES = {"GINEConv", "GMMConv", "NNConv", "CGConv", "PDNConv", "HEATConv"}
LAYERS = sorted(
    name
    for name in set(G.conv.classes) - NEED_OTHER_PACKAGES
    if any("edge_index" in x for x in inspect.signature(getattr(G, name).forward).parameters)
)


def required(function):
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]


def layer_and_arguments(name):
    kind = getattr(G, name)
    settings = {key: SETTINGS.get(key) for key in required(kind)} | OWN_SETTINGS.get(name, dict)()
    # SuperGATConv draws random edges when it trains.
    layer = kind(**settings).train(name != "SuperGATConv")
    x, (edges, others) = torch.randn(NODES, WIDTH), torch.randint(NODES - 2, (2, 2, EDGES))
    if name == "MeshCNNConv":  # four neighbours each
        edges = torch.stack([torch.randint(NODES, (4 * NODES,)), torch.arange(NODES).repeat_interleave(4)])
    given = {
        "x": {"DNAConv": torch.randn(NODES, 2, WIDTH), "WLConv": torch.randint(3, (NODES,))}.get(name, x),
        "x_0": torch.randn(NODES, WIDTH),
        "x_dict": {"a": x},
        "edge_index_dict": dict(zip(RELATIONS, (edges, others), strict=True)),
        **dict.fromkeys(("edge_index", "hyperedge_index", "pos_edge_index"), edges),
        "neg_edge_index": others,
        "pos": torch.randn(NODES, 3),
        "normal": torch.randn(NODES, 3),
        "node_type": torch.randint(TYPES, (NODES,)),
        "edge_type": torch.randint(TYPES, (EDGES,)),
        "edge_attr": torch.rand(EDGES, EDGE_WIDTH),
    }
    optional = {"edge_type", *["edge_attr"] * (name in WITH_EDGE_FEATURES)}
    taken = optional & set(inspect.signature(layer.forward).parameters) | set(required(layer.forward))
    return layer.double(), tree_map_only(torch.Tensor, as_double, {key: given[key] for key in sorted(taken)})


def as_double(x):
    return x.double().requires_grad_(x.size(-1) == WIDTH) if x.is_floating_point() else x


def result_and_gradients(layer, arguments):
    [y, *_] = tree_leaves(layer(**arguments))
    leaves = [x for x in (*tree_leaves(arguments), *layer.parameters()) if x.requires_grad]
    if not y.requires_grad:
        return [y]
    gradients = torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)
    return y, torch.cat([grad.flatten() for grad in gradients])


def row_of(name, lowered, breaks):
    kernels = sorted({x for key, x in KERNELS.items() for node in lowered.nodes if key in str(node.target)})
    values = [x for node in lowered.nodes if isinstance(x := node.meta.get("val"), torch.Tensor)]
    edges = {
        str(x.size(1)) for x in values if x.dtype == torch.int64 and x.dim() == 2 and str(x.size(0)) == "2"
    }
    edges = (edges | set(map(str, EDGE_COUNTS))) - {str(NODES)}  # self loops are an edge_index too
    on_edges = [x for x in values if x.is_floating_point() and x.dim() > 1 and str(x.size(0)) in edges]
    stored = any(0 not in x.stride() and math.prod(x.shape[1:]) >= WIDTH for x in on_edges)
    fused = "no" if not kernels else "partly" if stored else "yes"
    return f"| `{name}` | {fused} | {', '.join(kernels)} | {'no' if breaks else 'yes'} |"


def rows_on_the_page():
    return {row[1]: row[0] for row in re.finditer(r"(?m)^\| `(\w+)` .*", PAGE.read_text(encoding="utf-8"))}


def page(rows):
    return INTRODUCTION + "".join(f"{rows[name]}\n" for name in LAYERS if name in rows)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(lowered, fresh_compiler, name):
    layer, arguments = layer_and_arguments(name)
    try:
        expected = result_and_gradients(copy.deepcopy(layer), arguments)
    except ImportError as error:
        pytest.skip(str(error))
    actual = result_and_gradients(compiled(layer, fullgraph=False), arguments)
    for mine, theirs in zip(actual, expected, strict=True):
        close(mine, theirs)
    row = row_of(name, lowered, len(lowered.graphs) != 1)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        PAGE.write_text(page(rows_on_the_page() | {name: row}), encoding="utf-8")
    if torch.__version__.startswith("2.13."):  # other versions trace other graphs
        assert rows_on_the_page().get(name) == row, "stale; run this file with EXPECTTEST_ACCEPT=1"


def test_the_rest_of_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(rows_on_the_page())


def test_a_layer_that_branches_on_its_data_names_the_line_under_fullgraph(lowered):
    layer, arguments = layer_and_arguments("RGCNConv")
    with pytest.raises(Exception, match=r'rgcn_conv.py", line \d+, in forward'):
        compiled(layer, fullgraph=True)(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_layers_through_inductor_on_a_gpu(fresh_compiler, name):
    layer, arguments = layer_and_arguments(name)
    try:
        expected = result_and_gradients(copy.deepcopy(layer), arguments)
    except ImportError as error:
        pytest.skip(str(error))
    moved = tree_map_only(
        torch.Tensor, lambda x: (x.float() if x.is_floating_point() else x).cuda(), arguments
    )
    actual = result_and_gradients(compiled(layer.float().cuda(), fullgraph=False), moved)
    for mine, theirs in zip(actual, expected, strict=True):
        close(mine, theirs)
