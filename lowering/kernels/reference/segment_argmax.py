"""segment_argmax in plain torch."""

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference.chunks import chunks


def segment_argmax(
    row: Axis, col: Axis, weights: Tensor | None, x: Tensor, sign: int, acc: torch.dtype, output: Tensor
) -> None:
    ids, entries = row.ids.long()[:, None], torch.arange(row.nnz, device=x.device)[:, None]
    output.fill_(row.nnz)
    for columns in chunks(x.size(1), max(row.nnz, 1)):
        terms = x[:, columns][col.ids].to(acc)
        terms = terms if weights is None else terms * weights[:, None]
        where, found = ids.expand_as(terms), output[:, columns]
        best = terms.new_zeros(found.shape)
        best.scatter_reduce_(0, where, terms, "amax" if sign > 0 else "amin", include_self=False)
        wins = (terms == best.gather(0, where)) | terms.isnan()
        found.scatter_reduce_(0, where, entries.where(wins, row.nnz), "amin")
