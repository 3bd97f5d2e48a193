import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import sparse_dispatch as sd
from support import close, dense64, needs_torchscript

IDS = torch.tensor([[3, 1, 3], [0, 3, 2]])
LOOKUPS = {
    "embedding": lambda w, sparse: F.embedding(input=IDS, weight=w, sparse=sparse),
    "bag": lambda w, sparse: F.embedding_bag(IDS, w, sparse=sparse),
    "raw": lambda w, sparse: torch.embedding(w, IDS.int(), 1, False, sparse),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_only_the_tables_of_wrapped_modules_get_our_gradient(lookup):
    ours = sd.wrap(nn.Linear(4, 5)).weight
    theirs, twin = nn.Parameter(ours.detach().clone()), dense64(ours).requires_grad_()
    for table in (ours, theirs, twin):
        lookup(table, table is not twin).sin().sum().backward()
    assert type(ours.grad) is sd.SparseTensor and ours.grad.is_coalesced()
    assert type(theirs.grad) is torch.Tensor and theirs.grad.is_sparse
    close(ours.grad, twin.grad)
    close(theirs.grad, twin.grad)


def test_gradients_of_gradients_of_the_builtin():
    table = sd.wrap(nn.Embedding(5, 4).double()).weight
    results = []
    for sparse in (True, False):
        loss = torch.embedding(table, IDS, -1, False, sparse).sin().sum()
        (first,) = torch.autograd.grad(loss, table, create_graph=True)
        results += torch.autograd.grad(first.square().sum(), table)
    close(*results)


def test_ids_without_storage_reach_no_kernel():
    model = sd.wrap(nn.Embedding(5, 4, sparse=True))
    close(model(TwoTensor(IDS, IDS.flip(0))).b, model.weight[IDS.flip(0)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [pytest.param(getattr(torch.jit, "script", None), marks=needs_torchscript), torch.fx.symbolic_trace],
    ids=["script", "fx"],
)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_other_tools_still_read_the_patched_functions(convert, kind):
    model = nn.Sequential(kind(5, 4, sparse=True))
    expected = model(IDS)
    sd.wrap(nn.Embedding(1, 1))
    close(convert(model)(IDS), expected)
    close(convert(sd.wrap(model))(IDS), expected)
