"""What the launchers of the kernels on csrc/terms.h share."""

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, TASKS_PER_THREAD, address_of, declarations
from sparse_dispatch.lowering.kernels.indices import DIGIT_BITS


def terms_config(weight: torch.dtype | None, x: torch.dtype, acc: torch.dtype, tile: tuple[int, int]) -> str:
    return declarations(
        **dict.fromkeys(("Offset", "Index", "Key", "Position"), torch.int64),
        Order=weight and torch.int64,
        Weight=weight,
        Input=x,
        Acc=acc,
        kLanes=tile[0],
        kVectors=tile[1],
        kBlock=BLOCK,
        kDigitBits=DIGIT_BITS,
    )


def can_be_sorted(terms: Terms, rows: int) -> bool:
    """An id and its position must fit in one word."""
    return rows.bit_length() + terms.nnz.bit_length() <= 64


def workspace_bytes(nnz: int, width: int, acc: torch.dtype, threads: int) -> tuple[int, int]:
    """Of `scratch` and `buffers`, in whole cache lines."""
    scratch, buffers = (
        4 * nnz + 1 + (threads << DIGIT_BITS),
        (nnz // BLOCK + TASKS_PER_THREAD * threads) * width,
    )
    return 8 * scratch + 63 & -64, acc.itemsize * buffers + 63 & -64


def terms_fields(terms: Terms, rows: int, acc: torch.dtype, threads: int) -> tuple[list[int], list[Tensor]]:
    """And the workspace that they point to. Its first tensor comes to start with the distinct ids."""
    nnz, (x_rows, width), workspace = terms.nnz, terms.x.shape, []
    if terms.ids is not None:
        workspace = [terms.ids.new_empty(size // 8) for size in workspace_bytes(nnz, width, acc, threads)]
    addresses = map(address_of, (*terms, *(workspace or (None, None))))
    return [*addresses, terms.x.stride(0), x_rows, rows, nnz, width], workspace
