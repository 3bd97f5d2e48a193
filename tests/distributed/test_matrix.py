import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import sparse_dispatch as sd
from ranks import bytes_written, counts_bytes, on_ranks
from sparse_dispatch.distributed import ShardedMatrix
from support import KINDS, close, dense64, sparse, stored_mask


def part(x, rows):
    return x[rows.start : rows.stop]


@on_ranks(2, 3, 4)
def test_products_and_gradients(rank, size):
    mesh, heights = init_device_mesh("cpu", (size,)), [6, 4, 0, 8][:size]
    cases = [(kind, torch.float32, (3,)) for kind in KINDS] + [
        ("csr", torch.bfloat16, (3,)),
        ("coo", torch.float32, ()),
    ]
    for (kind, dtype, width), columns in itertools.product(cases, (sum(heights), 9)):
        blocks = [sparse(height, columns, kind=kind if height else "coo", dtype=dtype) for height in heights]
        x, upstream = (torch.randn(rows, *width).to(dtype) for rows in (columns, sum(heights)))
        twins = [dense64(block).requires_grad_() for block in (*blocks, x)]
        (expected := torch.cat(twins[:-1]) @ twins[-1]).backward(upstream.double())

        mine = (sd.wrap(blocks[rank]) if columns == 9 else blocks[rank]).requires_grad_()
        a = ShardedMatrix(mine, mesh)
        assert a.shape == (sum(heights), columns) and (columns == 9 or a.local_columns == a.local_rows)
        x = part(x, a.local_columns).requires_grad_()
        with sd.strict():
            (result := a @ x).backward(part(upstream, a.local_rows))
        close(result, part(expected, a.local_rows), dtype)
        close(x.grad, part(twins[-1].grad, a.local_columns), dtype)
        close(mine.grad, twins[rank].grad * stored_mask(mine), dtype)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 8), nn.Linear(8, 3)

    def forward(self, a, x):
        return a @ self.second((a @ self.first(x)).relu())


@on_ranks(3)
def test_a_gcn_trains_as_in_one_process(rank, size):
    mesh, edges = init_device_mesh("cpu", (size,)), dense64(sparse(20, 20, density=0.2))
    x, labels, model, twin = torch.randn(20, 5), torch.randint(3, (20,)), GCN(), GCN().double()
    twin.load_state_dict(model.state_dict())
    a, parallel = ShardedMatrix(edges.float().chunk(size)[rank].to_sparse_csr(), mesh), DDP(model)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.05) for module in (model, twin)]
    for _ in range(3):
        scores = parallel(a, part(x, a.local_rows))
        (F.cross_entropy(scores, part(labels, a.local_rows), reduction="sum") * size / 20).backward()
        F.cross_entropy(twin(edges, x.double()), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)

    spread = distribute_tensor(x, mesh, [Shard(0)]).requires_grad_()
    (product := a @ spread).sum().backward()
    close(product.full_tensor(), edges @ x.double())
    close(spread.grad.full_tensor(), edges.sum(0)[:, None].expand(-1, 5))


@counts_bytes
@on_ranks(2)
def test_only_the_needed_rows_travel(rank, size):
    row = torch.arange(5000)
    column = torch.where(row < 600, (1 - rank) * 5000 + row % 300, rank * 5000 + row)
    rows = torch.sparse_coo_tensor(torch.stack([row, column]), torch.ones(5000), (5000, 10_000))
    a, x = ShardedMatrix(rows, init_device_mesh("cpu", (size,))), torch.ones(5000, 64, requires_grad=True)
    assert bytes_written(lambda: (a @ x).sum().backward()) / size == pytest.approx(2 * 300 * 256, rel=0.02)


@on_ranks(2)
def test_bad_input_on_one_rank_raises_on_all(rank, size):
    mesh, rows = init_device_mesh("cpu", (size,)), sd.wrap(sparse(3, 6))
    with pytest.raises(ValueError, match=r"rank 0 has 6 columns.*rank 1 has 7 columns"):
        ShardedMatrix(sparse(3, 6 + rank), mesh)
    with pytest.raises(ValueError, match="needs a sparse matrix"):
        ShardedMatrix(rows.to_dense() if rank else rows, mesh)
    a = ShardedMatrix(rows, mesh)
    with pytest.raises(ValueError, match=r"rank 1 has an operand with shape \(6, 3\)"):
        a @ torch.ones(3, 2 + rank)
    with pytest.raises(ValueError, match=r"must give the rows range\(3, 6\) of the operand, not 4"):
        a @ torch.ones(3 + rank, 2)
    with pytest.raises(ValueError, match=r"cannot multiply a torch.float64 operand"):
        a @ torch.ones(3, 2, dtype=torch.float64 if rank else None)
    rows.mul_(2)
    close(a @ torch.ones(3), dense64(rows).sum(1))
    if rank:
        rows.copy_(sparse(3, 6, density=1))
    with pytest.raises(ValueError, match="the indices have changed"):
        a @ torch.ones(3)
