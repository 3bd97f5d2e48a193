"""From the gradient of a lookup's result to that of its table and its weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.table_gradient import Pending, concatenated, selected, summed, tensor_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.kernels.features import ROWS, Feature, Place, Results
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.kernels.spans import PaddedTerms
from sparse_dispatch.lowering.primitives import scatter_add
from sparse_dispatch.lowering.primitives.bags import occurrences
from sparse_dispatch.lowering.primitives.library import needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.torch_internals import is_traced, surely


def may_skip(feature: Feature, bags: int) -> bool:
    has_no_bags = feature.offsets is not None and surely(bags == 0)
    return feature.padding is not None or feature.closed or has_no_bags


def _by_frequency(terms: Terms) -> Terms:
    counts = occurrences(terms.ids).to(accumulation_dtype(terms.x.dtype))
    return terms._replace(weights=counts.reciprocal() if terms.weights is None else terms.weights / counts)


def terms_of(
    feature: Feature,
    number: int,
    place: Place,
    first: int,
    kept: Results,
    grad: Tensor,
    weights: Tensor | None,
) -> Terms:
    """`grad` is that of the feature's bags, and its ids start at `first`. Differentiable in `weights` too."""
    assert kept.entries is not None
    (ids, sources), nnz = kept.entries.narrow(1, first, place.nnz).unbind(), place.nnz
    if weights is None and feature.is_scaled and kept.scales is not None:
        weights = kept.scales.narrow(0, first, nnz)
    if feature.mode == "max":
        is_empty = kept.winners[number] < 0  # such bags share a spare row, in which they would race
        winners, grad = kept.winners[number].masked_fill(is_empty, nnz), grad.masked_fill(is_empty, 0)
        grad = grad.new_zeros((nnz + 1, grad.size(1))).scatter(0, winners, grad).narrow(0, 0, nnz)
    kind = PaddedTerms if may_skip(feature, place.bags) else Terms
    terms = kind(ids, None if feature.mode in (ROWS, "max") else sources, weights, grad)
    return _by_frequency(terms) if feature.by_frequency else terms


def own_terms(terms: Terms) -> Terms:
    """With a copy of x; see Note [Pending gradients]. Only a GPU keeps the terms that are skipped."""
    kind, x = type(terms), terms.x
    if kind is PaddedTerms and not runs_triton(x.device):
        assert terms.ids is not None
        if not x.is_meta and not (kept := terms.ids != SKIPPED).all():
            terms = selected(terms, kept)
        kind = Terms
    x = terms.x.clone(memory_format=torch.contiguous_format) if terms.x is x else terms.x
    return kind(*terms[:3], x)


def _unskipped(terms: Terms) -> Terms:
    """Of the same sizes: each skipped term adds zero to the first row."""
    ids, sources, weights, x = terms
    if not isinstance(terms, PaddedTerms) or ids is None:
        return terms
    kept = ids != SKIPPED
    weights = None if weights is None else weights.where(kept, 0)
    if sources is None:
        return Terms(ids.where(kept, 0), None, weights, x.where(kept.unsqueeze(1), 0))
    return Terms(ids.where(kept, 0), sources.where(kept, x.size(0)), weights, F.pad(x, (0, 0, 0, 1)))


def gradient_of_weights(terms: Terms, table: Tensor, dtype: torch.dtype) -> Tensor:
    ids, sources, _, x = _unskipped(terms)
    dots = sampled_dot(Entries(sources, ids, "coo"), x, table, dtype)
    return dots.where(terms.ids != SKIPPED, 0) if isinstance(terms, PaddedTerms) else dots  # type: ignore[arg-type]


def gradient_of_table(terms: Terms, rows: int, dtype: torch.dtype) -> Tensor:
    if is_traced(terms.x):
        # The graph also uses the table densely. An Inductor pass adds this in place to that gradient.
        ids, sources, weights, x = _unskipped(terms)
        zeros = x.new_zeros((rows, x.size(1)), dtype=dtype)
        gradient: Tensor = scatter_add.OPERATOR(zeros, [ids], sources, weights, x, 1)
        return gradient
    if needs_autograd(terms.x, terms.weights):
        return from_values(*summed(concatenated([terms]), rows, dtype))
    return tensor_of(Pending(rows, dtype, (own_terms(terms),)))


def gradient_of_rows(grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    """The table's gradient after a stock lookup, which has checked the ids."""
    ids = ids.flatten().to(torch.int64, copy=True)
    terms = Terms(ids, None, None, grad.reshape(len(ids), grad.size(-1)))
    if padding >= 0:
        terms = PaddedTerms(ids.masked_fill_(ids == padding, SKIPPED), *terms[1:])
    return gradient_of_table(_by_frequency(terms) if by_frequency else terms, rows, grad.dtype)
