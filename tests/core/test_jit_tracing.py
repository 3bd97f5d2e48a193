import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparse_dispatch as sd
from support import close, dense64, message_of, needs_torchscript, sparse

pytestmark = [needs_torchscript, pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")]

FUNCTIONS = {
    "matmul": lambda a, x: (a @ x).relu(),
    "sparse_mm": lambda a, x: torch.sparse.mm(a, x),
    "scaled": lambda a, x: torch.mm(a * 2, x),
    "to_dense": lambda a, x: a.to_dense() + x.T[:1],
}


@pytest.mark.parametrize("kind", ["coo", "csr"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_uses_the_matrix_that_it_is_given(name, kind):
    function, x, other = FUNCTIONS[name], torch.randn(8, 3), sparse(6, 8, kind=kind, density=0.7)
    traced = torch.jit.trace(function, (sd.wrap(sparse(6, 8, kind=kind)), x))
    for given in (sd.wrap(other), other):
        result = traced(given, x)
        assert result.layout == torch.strided
        close(result, function(dense64(other), x.double()))


class Model(nn.Module):
    def __init__(self, adjacency, weight):
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.weight, self.bags = nn.Parameter(weight), nn.EmbeddingBag(20, 8, sparse=True)

    def forward(self, ids, offsets):
        return self.adjacency @ F.linear(self.bags(ids, offsets), self.weight)


def saved_and_loaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("convert", ["trace", "script"])
def test_a_wrapped_module_is_converted_and_saved(convert):
    adjacency, weight = sparse(5, 3), sparse(4, 8, kind="csr")
    model, offsets = sd.wrap(Model(adjacency, weight)), torch.tensor([0, 2, 5])
    example, ids = (torch.randint(20, (7,)), offsets), torch.randint(20, (9,))
    converted = torch.jit.trace(model, example) if convert == "trace" else torch.jit.script(model)
    pooled = F.embedding_bag(ids, model.bags.weight.double(), offsets)
    expected = dense64(adjacency) @ pooled @ dense64(weight).T
    loaded = saved_and_loaded(converted)
    close(converted(ids, offsets), expected)
    close(loaded(ids, offsets), expected)
    assert type(loaded.adjacency) is torch.Tensor and isinstance(converted.adjacency, sd.SparseTensor)


def test_a_captured_matrix_becomes_a_native_constant():
    a, x = sd.wrap(sparse(6, 8)), torch.randn(8, 3)
    traced = torch.jit.trace(lambda x: a @ x, torch.randn(8, 3))
    close(traced(x), dense64(a) @ x.double())
    assert [type(node.t("value")) for node in traced.graph.findAllNodes("prim::Constant")] == [torch.Tensor]


def test_what_a_trace_cannot_hold():
    a = sd.wrap(sparse(6, 8, kind="csr"))
    assert "trace the unwrapped model" in message_of(
        NotImplementedError, torch.jit.trace, lambda a: a.mul_(2), a
    )
    with pytest.raises(RuntimeError, match=r"sparse_dispatch\.export"):
        torch.jit.trace(lambda a: a[:, 1:3].to_dense(), a)
