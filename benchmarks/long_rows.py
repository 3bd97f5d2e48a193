"""How eight threads share a matrix whose one row holds half of its entries.

If that row went to one thread, the busiest would have half of the work. It needs Linux, but not eight cores.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["OMP_WAIT_POLICY"] = "passive"  # or waiting would count as work

import torch
import torch.nn.functional as F

import harness
import sparse_dispatch as sd
import table

THREADS, SIZE, ENTRIES, WIDTH = 8, 2_000_000, 4_000_000, 16


def _nanoseconds() -> dict[str, int]:
    return {
        task.name: int((task / "schedstat").read_text().split()[0])
        for task in Path("/proc/self/task").iterdir()
    }


def shares(function: Callable[[], Any], seconds: float) -> list[float]:
    """Of the CPU's time, in the median call, from the busiest thread down."""
    function()
    calls, deadline = [], time.perf_counter() + seconds
    while len(calls) < 5 or time.perf_counter() < deadline:
        before = _nanoseconds()
        function()
        spent = sorted((now - before.get(task, 0) for task, now in _nanoseconds().items()), reverse=True)
        calls.append([x / sum(spent) for x in spent])
    return sorted(calls)[len(calls) // 2]


def _matrix() -> Any:
    """COO in no order. Every row is a run of columns, so that all entries cost the same."""
    row = torch.cat([torch.full((ENTRIES // 2,), 777), torch.arange(ENTRIES // 2) // 100])
    col = torch.arange(SIZE).repeat(2)
    ids = torch.stack([row, col])[:, torch.randperm(ENTRIES)]
    return sd.wrap(torch.sparse_coo_tensor(ids, torch.randn(ENTRIES), (20_000, SIZE)))


def workloads() -> dict[str, Callable[[], Any]]:
    messy, b = _matrix(), _matrix().roll(50, 1).to_sparse_csr()
    a, p, x = messy.to_sparse_csr(), torch.randn(20_000, WIDTH), torch.randn(SIZE, WIDTH)
    mask, rows, vector = a != 0, torch.arange(1, 20_000, 2), x[:, 0].clone()
    hot = sd.wrap(torch.nn.EmbeddingBag(20_000, WIDTH, mode="sum", sparse=True))
    optimizer = sd.optim.Adagrad(hot.parameters())
    hot(messy._indices()[0].view(-1, 100)).sum().backward()
    ids = torch.stack([torch.arange(SIZE), torch.randint(50_000, (SIZE,))])
    narrowing = sd.wrap(torch.sparse_coo_tensor(ids, vector, (SIZE, 50_000))).to_sparse_csr()
    return {
        "SpMM": lambda: a @ x,
        "Sparse @ vector": lambda: a @ vector,
        "SDDMM": lambda: torch.sparse.sampled_addmm(a, p, x.t(), beta=0),
        "Softmax": lambda: torch.sparse.softmax(a, 1),
        "Attention": lambda: F.scaled_dot_product_attention(p, x, x, mask),
        "SpMM with max": lambda: torch.sparse.mm(a, x, "amax"),
        "Adagrad on a table": optimizer.step,
        "Coalesce": messy.coalesce,
        "Transpose to CSR": lambda: a.t().to_sparse_csr(),
        "Sparse + sparse": lambda: a + b,
        "Select half the rows": lambda: a[rows],
        "Sparse @ sparse": lambda: a @ narrowing,
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=1)
    seconds = parser.parse_args().seconds
    torch.set_num_threads(THREADS)
    print(*table.header(["Work", "Threads at work", "The busiest one's share"]), sep="\n")
    for name, function in workloads().items():
        found = shares(function, seconds)
        print(table.markdown([name, sum(x > 0.01 for x in found), f"{found[0]:.0%}"]), flush=True)


if __name__ == "__main__":
    main()
