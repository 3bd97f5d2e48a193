"""Seconds for the first forward and backward of a PyG layer in a new process, with empty and full caches."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
from torch_geometric.nn import GATConv

BACKENDS = {"Inductor": "inductor", "sparse_dispatch": "sparse_dispatch"}
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "SPARSE_DISPATCH_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


def first_step(backend: str) -> float:
    model = GATConv(64, 16, heads=4)
    x, edges = torch.randn(1000, 64, requires_grad=True), torch.randint(1000, (2, 10_000))
    start = time.perf_counter()
    torch.compile(model, backend=backend, fullgraph=True)(x, edges).sum().backward()
    return time.perf_counter() - start


def _cold_and_warm(backend: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, __file__, backend], os.environ | dict.fromkeys(CACHES, folder)
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def lines(seconds: float) -> Iterator[tuple]:
    """The fields of a `harness.Line`. That module imports this package, which is part of what is timed."""
    times = {name: _cold_and_warm(backend) for name, backend in BACKENDS.items()}
    for i, caches in enumerate(("cold", "warm")):
        yield (
            f"Compile GATConv, {caches} caches",
            1 / 1.25,
            {name: [x[i]] for name, x in times.items()},
            {},
            None,
        )


if __name__ == "__main__":
    print(first_step(sys.argv[1]))
