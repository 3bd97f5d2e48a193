"""The backward of the Functions in `autograd.py`, which is computed by what is built on them."""

from typing import Any

from torch import Tensor

from sparse_dispatch._core.autograd import FromValues, Overwrite, ValuesOf
from sparse_dispatch._core.entries import without_repeats
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.sampling import sample
from sparse_dispatch.lowering.primitives.library import backward_of


@backward_of(ValuesOf)
def _as_sparse(ctx: Any, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else without_repeats(ctx.pattern, grad)


@backward_of(FromValues, Overwrite)
def _at_entries(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
    return None, None if grad is None else sample(wrap_tensor(grad), ctx.pattern)
