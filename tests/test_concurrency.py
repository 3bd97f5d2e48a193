"""Threads, forked workers, and growth over a long run."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from sparse_dispatch.lowering import axis
from sparse_dispatch.lowering.kernels import build
from support import agree, close, dense64, sparse


def test_threads_share_patterns_and_caches():
    shared, x = sparse(60, 60, kind="messy_coo"), torch.randn(60, 8)

    def work(n):
        for _ in range(20):
            a = shared if n % 2 else sparse(60, 60, kind="csr")
            agree(lambda a, x: a.t() @ (a @ x), a, x)
        return n

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == list(range(6))


class Products(torch.utils.data.Dataset):
    def __init__(self):
        self.a, self.x = sd.wrap(sparse(400, 400, kind="csr")), torch.randn(400, 8)

    def __len__(self):
        return 4

    def __getitem__(self, n):
        return self.a @ self.x * n, self.a[:6, :6] * n


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded.*fork")
def test_workers_forked_after_the_kernels_ran_on_threads():
    data = Products()
    product, corner = data[1]
    loader = torch.utils.data.DataLoader(data, 2, num_workers=2, multiprocessing_context="fork", timeout=120)
    batches = list(loader)
    close(torch.cat([products for products, _ in batches]), product * torch.arange(4).view(4, 1, 1))
    close(batches[1][1], dense64(corner) * torch.tensor([2, 3]).view(2, 1, 1))


def test_new_patterns_in_every_step_leave_nothing_behind(request, monkeypatch):
    table = sd.wrap(torch.nn.Embedding(100, 8, sparse=True))
    optimizer = sd.optim.Adagrad(table.parameters())

    def objects_after(steps):
        for nnz in itertools.islice(itertools.cycle(range(20, 70)), steps):
            a = sd.wrap(torch.sparse_coo_tensor(torch.randint(30, (2, nnz)), torch.randn(nnz), (30, 30)))
            optimizer.zero_grad()
            F.mse_loss(a @ table(torch.randint(100, (30,))), torch.ones(30, 8)).backward()
            optimizer.step()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(100)
    monkeypatch.setattr(build, "_load", lambda *_: pytest.fail("a kernel was built"))
    assert objects_after(10_000 if request.config.getoption("--every-sample") else 500) - before < 50
    assert len(axis._by_address) <= axis._MOST_BY_ADDRESS and len(axis._recent) <= axis._MOST_RECENT
