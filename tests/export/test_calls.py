import copy

import torch
from torch import nn
from torch.export import Dim

import sparse_dispatch as sd
from export_models import arrays, dlrm
from support import close, dense64, sparse


def targets(program):
    return [str(node.target).split(".")[1] for node in program.graph.nodes if "." in str(node.target)]


def test_tables_are_looked_up_in_one_call():
    case = dlrm()
    assert (
        targets(sd.export(case.model, case.inputs(9), dynamic_shapes=case.dynamic_shapes)).count("look_up")
        == 1
    )


def test_a_masked_product_is_sampled():
    def scores(a, p, q):
        return ((p @ q.T).float().sigmoid() * a) @ q

    program = sd.export(scores, (sparse(30, 20, kind="csr"), torch.randn(30, 4), torch.randn(20, 4)))
    assert "mm" not in targets(program)
    a, p, q = sparse(30, 20, kind="csr", density=0.1), torch.randn(30, 4), torch.randn(20, 4)
    close(
        program.module()(arrays(a), p, q), ((p.double() @ q.double().T).sigmoid() * dense64(a)) @ q.double()
    )


def test_the_narrow_side_of_a_chain_is_aggregated():
    a, x, w = sparse(2000, 2000, kind="csr", density=0.02), torch.randn(2000, 256), torch.randn(256, 4)
    program = sd.export(lambda a, x, w: (a @ x) @ w, (a, x, w))
    (product,) = (node for node in program.graph.nodes if "segment_reduce" in str(node.target))
    assert product.meta["val"].shape == (2000, 4)
    close(program.module()(arrays(a), x, w), dense64(a) @ x.double() @ w.double())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(9, 4, sparse=True) for _ in range(2))
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, ids):
        self.calls.add_(1)
        return torch.cat([table(ids) for table in self.tables], 1) * self.calls


def test_a_write_to_a_buffer_is_not_repeated():
    model, ids = Counting(), torch.randint(9, (5,))
    twin, run = copy.deepcopy(model).double(), sd.export(model, (ids,)).module()
    for _ in range(2):
        close(run(ids), twin(ids))


def test_sizes_that_the_data_decides():
    model = Counting()

    def kept(ids):
        ids = ids[ids > 3]
        return torch.cat([table(ids) for table in model.tables], 1).view(ids.size(0), 2, 4)

    run, ids = (
        sd.export(kept, (torch.arange(9),), dynamic_shapes=({0: Dim("ids")},)).module(),
        torch.randint(9, (20,)),
    )
    close(run(ids), kept(ids))
