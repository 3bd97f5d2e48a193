"""masked_mm: a @ b + bias, where a mask tells an operand's zeros, or the part of the result that is read.

It takes the results of `tile_mask`. If at most `most_share` of the mask is set, it lists the entries and
calls `block_linear` or `sampled_blocks`. Otherwise it is ATen's product. It has no derivative: the compiler
emits it after differentiation.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, counted, size_of
from sparse_dispatch.lowering.kernels.cpu.spread_rows import csr_to_dense
from sparse_dispatch.lowering.kernels.cpu.tile_mask import list_mask
from sparse_dispatch.lowering.kernels.indices import same_indices
from sparse_dispatch.lowering.kernels.ownership import notes_on, own
from sparse_dispatch.lowering.primitives.block_linear import block_linear
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_blocks import sampled_blocks
from sparse_dispatch.lowering.primitives.tile_mask import count_or

LEFT, RIGHT, RESULT = "left", "right", "result"  # the matrix that the mask, or its transpose, belongs to


class _Listed(NamedTuple):
    words: Tensor
    entries: Entries
    flat: Tensor


def _listed(mask: Tensor, words: Tensor, nnz: int) -> _Listed | None:
    """A list serves for as long as the mask's contents stay, and keeps its transpose."""
    notes, key, words = notes_on(mask), ("mask", mask.data_ptr(), mask.shape), words.contiguous()
    if (known := notes.get(key)) and same_indices(words.view(-1), known.words):
        return known  # type: ignore[no-any-return]
    if (arrays := list_mask(words, mask.size(0), nnz)) is None:
        return None
    for indices in arrays[:2]:
        own(indices)
    notes[key] = listed = _Listed(words.flatten().clone(), Entries(*arrays[:2], "csr"), arrays[2].long())
    return listed


def _sampled(a: Tensor, b: Tensor, listed: _Listed, is_transposed: bool) -> Tensor:
    if is_transposed:
        values = sampled_blocks(listed.entries.transposed(), a.t(), b, 1, 1)
        result = a.new_zeros((a.size(0), b.size(1)))
        result.t().put_(listed.flat, values)
        return result
    values, shape = sampled_blocks(listed.entries, a.t(), b, 1, 1).view(-1), (a.size(0), b.size(1))
    if (dense := csr_to_dense(*listed.entries[:2], values, *shape)) is not None:  # type: ignore[arg-type]
        return dense
    return a.new_zeros(shape).put_(listed.flat, values)


def _product(
    a: Tensor, b: Tensor, bias: Tensor | None, listed: _Listed, is_left: bool, is_transposed: bool
) -> Tensor:
    """A bias is for the right operand's columns."""
    matrix = a if is_left else b
    weights = (matrix.t() if is_transposed else matrix).take(listed.flat)[:, None, None]
    entries = listed.entries if is_left != is_transposed else listed.entries.transposed()
    if is_left:
        return block_linear(entries, weights, b.t(), None, a.size(0), by_column=True).t()
    return block_linear(entries, weights, a, bias, b.size(1))


def _implementation(a: Tensor, b: Tensor, bias: Tensor | None, *masking: Any) -> Tensor:
    mask, words, counts, role, is_transposed, most_share = masking
    nnz = counts.tolist()[0]
    pays = 0 <= nnz <= most_share * mask.numel() and mask.numel() < 2**31 and mask.size(0) > 1
    if not (pays and (listed := _listed(mask, words, nnz))):
        out = a.new_empty((a.size(0), b.size(1)))  # which also keeps autocast out
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    if role == RIGHT and (bias is None or bias.shape == b.shape[1:]):
        return _product(a, b, bias, listed, False, is_transposed)
    if role == RESULT:
        result = _sampled(a, b, listed, is_transposed)
    else:
        result = _product(a, b, None, listed, role == LEFT, is_transposed)
    return result if bias is None else result.add_(bias)


OPERATOR = define(
    "masked_mm(Tensor a, Tensor b, Tensor? bias, Tensor mask, Tensor words, Tensor counts, str role, "
    "bool is_transposed, float most_share) -> Tensor",
    _implementation,
    lambda a, b, *_: a.new_empty((a.size(0), b.size(1))),
    needs_host=True,
)


@cost_of(OPERATOR)
def _cost(
    result: Any, a: Any, b: Any, bias: Any, mask: Any, words: Any, counts: Any, role: str, *_: Any
) -> Cost:
    nnz = counted("kept", lambda mask, counts: count_or(mask.numel(), counts, 0), mask, counts)
    other_side = {LEFT: b.shape[1], RIGHT: a.shape[0], RESULT: a.shape[1]}[role]
    return Cost(2 * nnz * other_side, size_of(a, b, bias, words), size_of(result))
