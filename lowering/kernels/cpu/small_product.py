"""The launcher of csrc/small_product.h, with the arguments of `torch.mm` and `torch.addmm`."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build, instruction_set
from sparse_dispatch.lowering.kernels.cpu.config import declarations, lanes_for
from sparse_dispatch.lowering.torch_internals import operators_are_watched

MOST_SHORT, MOST_LONG = 128, 8192
COLUMNS = range(16, MOST_SHORT + 1)


@functools.cache
def _kernel(columns: int) -> Kernel | None:
    lanes = lanes_for(columns, torch.float32)
    most = 4 if instruction_set()[0] == 64 else 2  # six rows of them fit in the registers
    # The last tile repeats work, and a narrow one loads more for each multiplication.
    fitting = range(1, min(columns // lanes, most) + 1)
    vectors = min(fitting, key=lambda n: -(-columns // (n * lanes)) * (n + 0.5))
    config = declarations(kLanes=lanes, kVectors=vectors, kMostShort=MOST_SHORT, kMostLong=MOST_LONG)
    return build("small_product", config, fields=12, returns=True)


def _has_run(bias: int, a: Tensor, b: Tensor, out: Tensor) -> bool:
    inner, columns = b.shape
    rows = a.shape[0]
    if rows > MOST_LONG or inner > MOST_LONG or operators_are_watched() or not (kernel := _kernel(columns)):
        return False
    pointers = a.data_ptr(), b.data_ptr(), bias, out.data_ptr()
    return bool(kernel(*pointers, *a.stride(), *b.stride(), rows, inner, columns, torch.get_num_threads()))


def mm(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """For float32 on the CPU, with a contiguous `out`."""
    if not _has_run(0, a, b, out):
        torch.mm(a, b, out=out)


def addmm(bias: Tensor, a: Tensor, b: Tensor, *, out: Tensor, alpha: int = 1, beta: int = 1) -> None:
    """Likewise, with a contiguous vector for `bias`."""
    if alpha != 1 or beta != 1 or not _has_run(bias.data_ptr(), a, b, out):
        torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)
