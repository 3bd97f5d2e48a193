"""The launcher of csrc/small_product.h, with the arguments of `torch.mm` and `torch.addmm`."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build, instruction_set
from sparse_dispatch.lowering.kernels.cpu.config import declarations, lanes_for

MOST_SHORT, MOST_LONG = 128, 8192
COLUMNS = range(16, MOST_SHORT + 1)


@functools.cache
def _kernel(columns: int) -> Kernel | None:
    lanes = lanes_for(columns, torch.float32)
    most = 4 if instruction_set()[0] == 64 else 2  # six rows of them fit in the registers
    # The last tile repeats work, and a narrow one loads more for each multiplication.
    fitting = range(1, min(columns // lanes, most) + 1)
    vectors = min(fitting, key=lambda n: -(-columns // (n * lanes)) * (n + 0.5))
    config = declarations(kLanes=lanes, kVectors=vectors, kMostShort=MOST_SHORT)
    return build("small_product", config, fields=12, returns=True)


def mm(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """For float32 on the CPU, with a contiguous `out`."""
    addmm(None, a, b, out=out)


def addmm(bias: Tensor | None, a: Tensor, b: Tensor, *, out: Tensor, alpha: int = 1, beta: int = 1) -> None:
    """Likewise, with a contiguous vector for `bias`."""
    (inner, columns), rows = b.shape, a.shape[0]
    if rows <= MOST_LONG and inner <= MOST_LONG and alpha == 1 == beta and (kernel := _kernel(columns)):
        pointers = a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
        if kernel(*pointers, *a.stride(), *b.stride(), rows, inner, columns, torch.get_num_threads()):
            return
    if bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)
