import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from sparse_dispatch.lowering.passes.workarounds.pick_by_aten import pick_by_aten
from sparse_dispatch.lowering.primitives import look_up
from sparse_dispatch.lowering.torch_internals import CALLS_ATEN
from support import close, compiled, dense_twin

PLAN = "(((0, 1, None, None, 'rows', None, False, False),), ((0, (0,)),))"


@pytest.mark.parametrize("has_table", [False, True])
def test_what_goes_to_aten(has_table):
    def function(x, i, j):
        picked = x[:, i, j]
        results = [picked, torch.ops.aten.index_put(x, [None, i, j], picked, True), x[:2, i, j], x[i, j]]
        results += [picked.sum(0), picked @ picked[:64].t(), (picked + 1).sum(0)]
        return results + (look_up.OPERATOR([x[0], i.abs()], PLAN, False) if has_table else [])

    inputs = torch.randn(512, 5, 7), torch.randint(-4, 5, (64,)), torch.randint(-5, 5, (64,))
    module = make_fx(function, tracing_mode="fake")(*inputs)
    pick_by_aten(module.graph)
    module.recompile()
    marked = [node.target.__name__.split(".")[0] for node in module.graph.nodes if CALLS_ATEN in node.meta]
    assert marked == ["index", "gather", "index", "scatter_add", "sum"] * has_table
    torch.testing.assert_close(module(*inputs), function(*inputs))


class Interaction(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.top = nn.Embedding(50, 4, sparse=True), nn.Linear(66, 64)
        self.pairs = nn.Buffer(torch.triu_indices(12, 12, 1))

    def forward(self, ids):
        z = self.table(ids)
        return self.top((z @ z.mT)[:, self.pairs[0], self.pairs[1]]).sin().mean()


def test_an_interaction_through_inductor():
    twin = dense_twin(model := Interaction())
    run = compiled(model)
    for size in (512, 600, 7):
        ids = torch.randint(50, (size, 12))
        for call in (run, twin):
            call(ids).backward()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p.grad, q.grad)
