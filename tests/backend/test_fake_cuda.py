"""Models on fake CUDA tensors: their lowered graphs, and the code that Inductor generates from them.

Without `fake_cuda`, torch can neither index nor differentiate such a tensor. So the graphs are traced on `meta`.
"""

from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import sparse_dispatch as sd
from gpu_models import EDGES, GAT, GCN, WIDTH, Tables, gat_inputs, gcn_inputs, table_inputs
from sparse_dispatch.lowering.passes import run_joint_passes, run_post_grad_passes
from support import run_python

META, CUDA = torch.device("meta"), torch.device("cuda:0")


class Lowered(Exception):
    pass


def lowered_graphs(monkeypatch, model, inputs):
    graphs = []

    def keep(module, _):
        run_post_grad_passes(module.graph)
        graphs.append(module.graph)
        return module

    def stop(*_):
        raise Lowered

    def partition(joint, *args, **kwargs):
        run_joint_passes(joint.graph)
        joint.recompile()
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def lower(module, inputs, *_):
        compilers = {"fw_compiler": keep, "bw_compiler": keep, "partition_fn": partition}
        aot_autograd(**compilers, decompositions=select_decomp_table())(module, inputs)
        return stop

    monkeypatch.setattr("sparse_dispatch._backend.inductor.compile_with_passes", lower)
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True), pytest.raises(Lowered):
        sd.compile(model.to(META), fullgraph=True)(*(sd.wrap(x).to(META) for x in inputs))
    return graphs


def on_cuda(x):
    if isinstance(x, torch.SymInt):  # only the number of entries is symbolic
        return EDGES
    if isinstance(x, int):
        return x
    return torch.empty([*map(on_cuda, x.shape)], dtype=x.dtype, device=CUDA if x.device == META else x.device)


def run_on_fake_cuda(graph):
    """Returns the operators that a CUDA graph would leave out."""
    values, left_out = {}, []
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = on_cuda(node.meta["val"])
        elif node.op == "call_function":
            arguments = torch.fx.map_arg((node.args, node.kwargs), values.get)
            args, kwargs = tree_map_only(torch.device, lambda d: CUDA if d == META else d, arguments)
            values[node] = result = node.target(*args, **dict(kwargs))
            if is_cudagraph_unsafe_fx_node(node) or (torch.is_tensor(result) and result.device != CUDA):
                left_out.append(node.target.__name__.partition(".")[0])
    return left_out


@pytest.mark.parametrize(
    ("kind", "draw", "left_out"),
    [(GCN, gcn_inputs, []), (GAT, gat_inputs, []), (Tables, table_inputs, ["deposit_gradients"])],
)
def test_all_but_the_tokens_stays_on_the_device(fresh_compiler, monkeypatch, kind, draw, left_out):
    forward, backward = lowered_graphs(monkeypatch, kind(), draw("cpu"))
    with FakeTensorMode():
        assert (run_on_fake_cuda(forward), run_on_fake_cuda(backward)) == ([], left_out)


def launches_of(*arguments):
    """Under reduce-overhead. Brackets enclose a CUDA graph, and "triton" is a kernel of Inductor's own."""
    pytest.importorskip("triton")
    if torch.backends.cuda.is_built() or not torch.__version__.startswith("2.13"):
        pytest.skip("needs torch 2.13, built without CUDA")
    script = f"""
        import runpy, sys
        sys.path.append({str(Path(__file__).parent.parent)!r})
        sys.argv[1:] = {list(arguments)!r}
        runpy.run_module("fake_cuda")
    """
    return run_python(script, TRITON_INTERPRET=None)


def test_inductors_code_for_a_gcn():
    assert_expected_inline(
        launches_of("gcn"),
        """\
float32 forward: [mm prepare prepare group_ids segment_reduce_0 segment_reduce_1 mm segment_reduce_0
  segment_reduce_2]
float32 backward: [triton group_ids list_ids segment_reduce_0 segment_reduce_1 mm mm triton triton segment_reduce_0
  segment_reduce_1 mm]
autocast forward: [triton triton mm prepare prepare group_ids triton edge_program_0 edge_program_1 mm edge_program_2
  edge_program_3]
autocast backward: [triton group_ids list_ids triton edge_program_0 edge_program_1 mm mm triton triton triton
  edge_program_0 edge_program_1 mm triton]
""",
    )


def test_inductors_code_for_a_gat():
    assert_expected_inline(
        launches_of("gat"),
        """\
float32 forward: [mm mm mm prepare prepare group_ids list_ids edge_program_0]
float32 backward: [edge_program_0 edge_program_1 mm group_ids list_ids edge_program_2 mm mm]
autocast forward: [triton triton mm triton mm triton mm prepare prepare group_ids list_ids edge_program_0]
autocast backward: [edge_program_0 edge_program_1 mm triton group_ids list_ids edge_program_2 triton mm triton mm
  triton]
""",
    )


def test_inductors_code_for_tables():
    assert_expected_inline(
        launches_of("tables"),
        """\
float32 forward: [look_up triton]
float32 backward: [triton] sparse_dispatch_deposit_gradients
autocast forward: [look_up triton]
autocast backward: [triton] sparse_dispatch_deposit_gradients
""",
    )


def test_inductors_code_for_pruned_layers():
    assert_expected_inline(
        launches_of("pruned"),
        """\
float32 forward: [prepare prepare block_linear_0 triton prepare prepare entry_linear_1]
float32 backward: [list_ids triton group_ids list_ids entry_linear_0 triton sampled_entries_1 triton list_ids
  sampled_blocks_2 triton]
autocast forward: [triton prepare prepare triton triton block_linear_0 triton prepare prepare triton triton
  entry_linear_1]
autocast backward: [list_ids triton group_ids list_ids entry_linear_0 triton sampled_entries_1 triton triton list_ids
  sampled_blocks_2 triton triton]
""",
    )


def test_a_number_on_the_cpu_does_not_stop_fusion(fresh_compiler, monkeypatch):
    class Cooled(torch.nn.Module):
        temperature = torch.tensor(2.0)

        def forward(self, edges, x):
            messages = ((x[edges[0]] - x[edges[1]]) / self.temperature).sigmoid()
            return torch.zeros_like(x).index_add(0, edges[1], messages)

    edges, x = gat_inputs("cpu")
    for graph in lowered_graphs(monkeypatch, Cooled(), (edges, x.requires_grad_())):
        values = [node.meta["val"] for node in graph.nodes if torch.is_tensor(node.meta.get("val"))]
        assert not [x for x in values if x.shape == (EDGES, WIDTH)]
        programs = [node for node in graph.nodes if "edge_program" in str(node.target)]
        assert {x.meta["val"].device for node in programs for x in node.args[6]} == {META}


def test_aotinductor_launches_our_kernels_in_a_package():
    assert_expected_inline(
        "".join(launches_of(model, "--package") for model in ("gcn", "gat")),
        """\
schedule aten.mm.out segment_reduce segment_reduce aten.mm.out segment_reduce segment_reduce
aten.sort.stable schedule aten.mm.out aten.mm.out aten.mm.out edge_program edge_program
""",
    )
