"""Programs for a GPU: their values, and the packages that AOTInductor makes of them."""

import pytest
import torch
from torch.export import Dim

import sparse_dispatch as sd
from export_models import arrays
from gpu_models import GAT, GCN, Pruned, Tables, gat_inputs, gcn_inputs, pruned_inputs, table_inputs
from sparse_dispatch._export.on_gpu import DECOMPOSITIONS
from sparse_dispatch.lowering.primitives.library import ON_PATTERNS
from sparse_dispatch.lowering.primitives.prepare import GROUP_IDS
from support import close, dense64, dense_twin, message_of, sparse


def for_a_package(model, inputs, shapes=None):
    program = sd.export(model, inputs, dynamic_shapes=shapes).run_decompositions(DECOMPOSITIONS)
    for node in program.graph.nodes:
        if str(node.target).startswith("sparse_dispatch") and "require_format" not in str(node.target):
            is_schedule = node.target is GROUP_IDS and node.args[1] == "offsets"
            assert is_schedule or (node.target in ON_PATTERNS and node.kwargs["prepared"])
    return program.module()


def densely(model, inputs):
    parameters = {name: dense64(x) for name, x in model.named_parameters()}
    widened = tuple(dense64(x) if x.is_floating_point() else x.cpu() for x in inputs)
    return torch.func.functional_call(model, parameters, widened)


@pytest.mark.parametrize(
    ("kind", "draw"), [(GAT, gat_inputs), (GCN, gcn_inputs), (Pruned, pruned_inputs), (Tables, table_inputs)]
)
def test_only_launches_are_left(interpreted, kind, draw):
    model, inputs = kind(), draw("cpu")
    close(for_a_package(model, draw("cpu"))(*map(arrays, inputs)), densely(model, inputs))


def test_other_sizes_and_bad_indices(interpreted):
    model = GAT()
    run = for_a_package(model, gat_inputs("cpu"), ({1: Dim("edges")}, {0: Dim("nodes")}))
    edges, x = torch.randint(11, (2, 40)), torch.randn(11, 4)
    close(run(edges, x), dense_twin(model)(edges, x.double()))
    edges[0, 3] = 11
    assert "index is out of range" in message_of(RuntimeError, run, edges, x)


def test_a_coalesced_example(interpreted):
    run = for_a_package(lambda a, x: a.abs() @ x, (sparse(5, 4), torch.randn(4, 2)))
    a, x = sparse(5, 4, density=0.8), torch.randn(4, 2)
    close(run(arrays(a), x), dense64(a).abs() @ x.double())
    with pytest.raises(RuntimeError, match=r"invalid sparse indices|out of order"):
        run((a.indices().flip(1), a.values()), x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "draw"), [(GAT, gat_inputs), (GCN, gcn_inputs), (Pruned, pruned_inputs), (Tables, table_inputs)]
)
def test_a_package(tmp_path, kind, draw):
    model, inputs = kind().cuda(), draw("cuda")
    path = sd.package(sd.export(model, draw("cuda")), tmp_path / "model.pt2")
    close(torch._inductor.aoti_load_package(path)(*map(arrays, inputs)), densely(model, inputs))
