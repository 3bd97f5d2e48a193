"""The backend without Inductor's code generation."""

import contextlib
import math
import re
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from sparse_dispatch._backend import inductor
from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch.lowering import passes


def listing(graph):
    lines = [
        re.sub(r";  .*|torch\.(ops\.)?|\.default", "", line.strip())
        for line in graph.python_code("self").src.splitlines()
    ]
    return "\n".join(line for line in lines if line and not line.startswith("def "))


class Lowered:
    """Runs the joint passes, and then the graphs as they are, which is many times quicker than Inductor."""

    def __init__(self):
        self.before, self.after, self.graphs = [], [], []

    def _rewrite(self, module, *_):
        self.before.append(listing(module.graph))
        passes.run_joint_passes(module.graph)
        self.after.append(listing(module.graph))
        self.graphs.append(module.graph)
        module.recompile()
        return module

    def __call__(self, graph, inputs, *_):
        def partition(module, *args, **options):
            return min_cut_rematerialization_partition(self._rewrite(module), *args, **options)

        table = select_decomp_table()
        if graphs.has_complex_tensors(graph):  # as the backend does
            table = {op: rule for op, rule in table.items() if op not in inductor._ADDITIONS}
        return aot_autograd(
            fw_compiler=lambda module, _: make_boxed_func(module),
            inference_compiler=lambda module, _: make_boxed_func(self._rewrite(module)),
            partition_fn=partition,
            decompositions=table,
            keep_inference_input_mutations=True,
        )(graph, inputs)

    @property
    def nodes(self):
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def programs(self):
        return [node.args[0] for node in self.nodes if "edge_program" in str(node.target)]

    @property
    def tiles(self):
        return [node.args[0] for node in self.nodes if "edge_tiles" in str(node.target)]

    def wide_tensors(self, *edges, columns=4):
        """Those with one of these numbers of rows, or one that depends on the data, and more columns."""
        values = {node.name: node.meta.get("val") for node in self.nodes if "expand" not in node.name}
        return [
            name
            for name, x in values.items()
            if isinstance(x, torch.Tensor) and x.dim() > 1 and x.is_floating_point()
            if free_unbacked_symbols(x.size(0)) or x.size(0) in edges
            if math.prod(x.shape[1:]) > columns
        ]


@contextlib.contextmanager
def without_inductor():
    with (
        mock.patch("sparse_dispatch._backend.inductor.compile_with_passes", found := Lowered()),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield found
