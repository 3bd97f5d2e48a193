"""Seconds for the first forward and backward of a PyG layer in a new process, with empty and full caches."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

BACKENDS = ("inductor", "sparse_dispatch")
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "SPARSE_DISPATCH_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


def first_step(layer: str, backend: str) -> float:
    import torch
    from torch_geometric import nn

    model = nn.GATConv(64, 16, heads=4) if layer == "GATConv" else getattr(nn, layer)(64, 64)
    x, edges = torch.randn(1000, 64, requires_grad=True), torch.randint(1000, (2, 10_000))
    start = time.perf_counter()
    torch.compile(model, backend=backend, fullgraph=True)(x, edges).sum().backward()
    return time.perf_counter() - start


def cold_and_warm(layer: str, backend: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, layer, "--once", backend]
        environment = os.environ | dict.fromkeys(CACHES, folder)
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=["GATConv", "GCNConv"])
    parser.add_argument("--once", choices=BACKENDS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        return print(first_step(options.layers[0], options.once))
    print("| Layer | Caches | Inductor | sparse_dispatch | Ratio |\n|---|---|---|---|---|")
    for layer in options.layers:
        times = [cold_and_warm(layer, backend) for backend in BACKENDS]
        for caches, theirs, ours in zip(("cold", "warm"), *times, strict=True):
            print(f"| {layer} | {caches} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
