"""Inductor launches the kernels itself, on arrays that are derived once."""

import importlib
from unittest import mock

import pytest
import torch

import gpu_models
import sparse_dispatch as sd
from gpu_models import GAT, GCN, Pruned, gat_inputs, gcn_inputs, pruned_inputs
from ptx import driver
from sparse_dispatch.lowering.kernels import axis
from support import close, dense64, stored_mask

pytestmark = pytest.mark.usefixtures("interpreted", "fresh_compiler")
PREPARING = {"copy_indices_kernel", "check_order_kernel", "schedule_kernel", "expand_offsets_kernel"}


def checked_step(model, compiled, inputs):
    """Returns the kernels that Python launched, and the number of sorts."""
    twin = type(model)()
    for name, p in model.named_parameters():
        module, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(module), attribute, torch.nn.Parameter(dense64(p)))
    model.zero_grad()
    with (
        driver.launched_kernels() as kernels,
        mock.patch.object(axis, "sort_keys", wraps=axis.sort_keys) as sort,
    ):
        (output := compiled(*inputs)).square().sum().backward()
    # Cloned, as the oracle has the indices handed out, after which they count as borrowed.
    expected = twin(*(dense64(x.clone()) if x.is_floating_point() else x for x in inputs))
    expected.square().sum().backward()
    close(output, expected)
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p.grad, q.grad * stored_mask(p) if sd.is_sparse(p) else q.grad)
    return {name for name in kernels if name.endswith("_kernel")}, sort.call_count


@pytest.mark.parametrize(
    ("kind", "draw", "sorts"), [(GCN, gcn_inputs, 1), (GAT, gat_inputs, 2), (Pruned, pruned_inputs, 1)]
)
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_python_launches_only_what_prepares_indices(
    monkeypatch, short_pieces, kind, draw, sorts, cuda_graphs
):
    module = importlib.import_module("sparse_dispatch.lowering.passes.prepare_indices")
    monkeypatch.setattr(module, "uses_cuda_graphs", lambda: cuda_graphs)
    with torch.compiler.config.patch(cache_key_tag=f"short pieces, {cuda_graphs}"):
        compiled = sd.compile(model := sd.wrap(kind()), fullgraph=True)
        for _ in range(2):
            launched, found = checked_step(model, compiled, draw("cpu"))
            assert launched <= PREPARING and found == sorts


@torch.no_grad()
def test_a_pruned_layer_is_launched_with_its_activation():
    model, inputs = sd.wrap(Pruned()), pruned_inputs("cpu")
    compiled = sd.compile(model, fullgraph=True)
    compiled(*inputs)
    with driver.launched_kernels() as kernels:
        result = compiled(*inputs)
    assert not any("linear_kernel" in name for name in kernels)
    close(result, model(*inputs))


def test_one_graph_serves_sizes_that_vary(monkeypatch, fresh_compiler):
    compiled = sd.compile(model := GAT(), fullgraph=True, dynamic=True)
    for nodes, edges in [(9, 24), (5, 700), (300, 130)]:
        monkeypatch.setattr(gpu_models, "NODES", nodes)
        monkeypatch.setattr(gpu_models, "EDGES", edges)
        assert checked_step(model, compiled, gat_inputs("cpu"))[0] <= PREPARING
    assert fresh_compiler["stats"]["unique_graphs"] == 1


def test_a_width_that_varies_is_left_to_the_operator(fresh_compiler):
    compiled, (a, _) = sd.compile(lambda a, x: (a @ x).relu(), dynamic=True), gcn_inputs("cpu")
    for width in (3, 40):
        close(compiled(a, x := torch.randn(a.size(1), width)), (dense64(a) @ x.double()).relu())
    assert fresh_compiler["stats"]["unique_graphs"] == 1


def test_an_owned_pattern_is_prepared_once():
    compiled, (a, x) = sd.compile(model := GCN(), fullgraph=True), gcn_inputs("cpu")
    owned = sd.wrap(a).clone()
    assert checked_step(model, compiled, (owned, x))[1] == 1
    for _ in range(2):
        assert checked_step(model, compiled, (owned, x)) == (set(), 0)


def test_sorted_coo_is_sorted_only_for_its_transpose():
    compiled, (a, x) = sd.compile(model := GCN(), fullgraph=True), gcn_inputs("cpu")
    assert checked_step(model, compiled, (sd.wrap(a.to_sparse_coo()), x))[1] == 1
