"""Threads, forked workers, and growth over a long run."""

import gc
import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sparse_dispatch as sd
from sparse_dispatch.lowering.kernels import build, ownership
from support import agree, close, compiled, dense64, sparse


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


def _resident_bytes():
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_new_patterns_in_every_step_leave_nothing_behind(mode, request, monkeypatch, fresh_compiler):
    table = sd.wrap(torch.nn.Embedding(1000, 8, sparse=True))
    optimizer, steps = (
        sd.optim.Adagrad(table.parameters()),
        300 if request.config.getoption("--quick") else 10_000,
    )

    def loss(a, ids):
        x = (a @ table(ids)).relu()
        source, target = a._indices()
        return torch.zeros_like(x).index_add(0, target, x[source]).square().mean()

    run, counts = compiled(loss) if mode == "compiled" else loss, itertools.cycle(range(500, 1500, 11))

    def held_after(steps):
        for nnz in itertools.islice(counts, steps):
            a = torch.sparse_coo_tensor(torch.randint(300, (2, nnz)), torch.randn(nnz), (300, 300))
            optimizer.zero_grad()
            run(a if mode == "compiled" else sd.wrap(a), torch.randint(1000, (300,))).backward()
            optimizer.step()
        gc.collect()
        return len(gc.get_objects()), _resident_bytes()

    objects, resident = held_after(100)
    monkeypatch.setattr(build, "_load", lambda *_: pytest.fail("a kernel was built"))
    now = held_after(steps)
    assert now[0] - objects < 50 and now[1] - resident < 4 << 20  # one step's indices take 16 kB
    assert fresh_compiler["stats"]["unique_graphs"] == (mode == "compiled")
    assert len(ownership._recent) <= ownership._MOST_RECENT
