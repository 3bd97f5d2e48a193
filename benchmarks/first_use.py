"""Seconds for eager products of thirty pairs of width and dtype, with no kernel built. The target is 6."""

import os
import tempfile
import time
from pathlib import Path

import torch

import sparse_dispatch as sd

WIDTHS, DTYPES = (1, 2, 3, 7, 16, 24, 33, 64, 100, 256), (torch.float32, torch.float64, torch.bfloat16)


def main() -> None:
    matrix = (torch.rand(1000, 1000) < 0.01).float().to_sparse_csr()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SPARSE_DISPATCH_CACHE_DIR"] = folder
        start = time.perf_counter()
        for dtype in DTYPES:
            a = sd.wrap(matrix.to(dtype)).detach().requires_grad_()
            for width in WIDTHS:
                x = torch.randn(1000, width, dtype=dtype, requires_grad=True)
                torch.autograd.grad((a @ x).sum(), (a, x))
        print(f"{time.perf_counter() - start:.1f} s, {len(list(Path(folder).glob('*.so')))} builds")


if __name__ == "__main__":
    main()
