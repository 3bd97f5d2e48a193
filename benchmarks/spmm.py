"""Eager sparse @ dense in float32."""

from functools import partial
from operator import matmul
from pathlib import Path

import torch

import harness
import sparse_dispatch as sd
from graphs import as_torch, graphs


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="more graphs, as .npz")
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 64, 256])
    options = parser.parse_args()
    peers = ["torch CSR, int32", "torch CSR, int64", "SciPy"]
    table = harness.Table("Eager SpMM", options.device, ["Graph", "Entries", "Width"], peers)
    for name, a in graphs(options.files):
        narrow, wide = (as_torch(a, dtype, options.device) for dtype in (torch.int32, torch.int64))
        for width in options.widths:
            x = torch.randn(a.shape[1], width, device=options.device)
            contenders = {
                peers[0]: partial(matmul, narrow, x),
                peers[1]: partial(matmul, wide, x),
                harness.OURS: partial(matmul, sd.wrap(wide), x),
            }
            if x.is_cpu:
                contenders["SciPy"] = partial(matmul, a, x.numpy())
            harness.check_agreement({peer: [run()] for peer, run in contenders.items()})
            table.add([name, f"{a.nnz:,}", width], harness.median_ms(contenders, options.seconds))


if __name__ == "__main__":
    main()
