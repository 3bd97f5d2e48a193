"""Nothing allocates rows x columns, forward or backward."""

import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from support import BSC, every_layout, in_layout, largest_allocation

SIDE = 1_000_000
IDS = torch.tensor([0, 5, SIDE - 1])

OPERATIONS = {
    "convert": lambda a: in_layout(a.to_sparse_csc().to_sparse_coo(), BSC).to_sparse_csr(),
    "arithmetic": lambda a: (a + a.t()) * a - a / torch.ones(SIDE) + a * a[:1],
    "pointwise": lambda a: F.dropout(torch.maximum(a.sin(), a.t())).where(a > 0, 0),
    "in place": lambda a: a.clone().mul_(2).add_(a.t()).relu_().copy_(a),
    "broadcast": lambda a: a.expand(2, -1, -1) + a,
    "index": lambda a: (
        a[IDS].sum() + a[:, IDS.view(3, 1)].sum() + a[5:-1:2, 3].sum() + a[IDS, IDS].sum() + a[a > 0].sum()
    ),
    "join": lambda a: torch.block_diag(torch.cat([a, a], 1), torch.stack([a, a], 1).flatten(1)).chunk(2)[1],
    "reshape": lambda a: (
        a.flatten().view(-1, 4).unsqueeze(-1).permute(2, 1, 0).reshape(1000, -1, 1000).flip(1)
    ),
    "triangles": lambda a: a.tril() + a.diagonal().diag(),
    "reduce": lambda a: (
        a.sum(0)
        + a.mean()
        + a.amax(1)
        + a.norm(dim=0)
        + a.count_nonzero(1)
        + a.var(0)
        + a.max(1).values
        + a.argmin()
    ),
    "reduce a batch": lambda a: torch.stack([a, a.t()]).amin(0) + a.unsqueeze(-1).sum(-1),
    "softmax": lambda a: (
        torch.sparse.softmax(a, 0) + torch.sparse.log_softmax(a.flatten(), 0).view_as(a) + F.normalize(a)
    ),
    "products": lambda a: torch.stack([a @ a, a.t()]) @ a @ torch.ones(SIDE),
    "long products": lambda a: a.reshape(1, -1) @ a.reshape(-1, 1),
    "einsum": lambda a: torch.einsum("ij,j->ji", a, torch.ones(SIDE)) * torch.einsum("ij,ij", a, a),
    "sampled": lambda a: torch.sparse.mm(
        torch.sparse.sampled_addmm(a, x := torch.ones(SIDE, 1), x.t()), x, "amax"
    ),
    "solve": lambda a: torch.linalg.solve_triangular(a, torch.ones(SIDE, 1), upper=True, unitriangular=True),
    "compare": lambda a: a * torch.equal(a, a.t().t()) * len(repr(a)),
}


@every_layout
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_million_squared(layout, name):
    ids = torch.cat([torch.randint(SIDE, (2, 100)), torch.cartesian_prod(IDS, IDS).t()], 1)
    a = in_layout(torch.sparse_coo_tensor(ids, torch.randn(109) / 9, (SIDE, SIDE)), layout).requires_grad_()
    with sd.strict(), largest_allocation() as largest:
        OPERATIONS[name](a).sum().backward()
    assert a.grad.layout == layout and a.grad._nnz() <= a._nnz()
    assert largest[0] < 40 * SIDE
