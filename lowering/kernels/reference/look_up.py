"""look_up in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.updates import SKIPPED
from sparse_dispatch.lowering.kernels.features import ROWS, Place, Plan, Results, check


def _maxima(rows: Tensor, bags: Tensor, positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    index, zeros = bags[:, None].expand_as(rows), rows.new_zeros((count, rows.size(1)))
    best, none = (
        zeros.scatter_reduce(0, index, rows, "amax", include_self=False),
        torch.iinfo(torch.int64).max,
    )
    winners = positions[:, None].where((rows == best[bags]) | rows.isnan(), none)
    return best, (zeros.long() - 1).scatter_reduce(0, index, winners, "amin", include_self=False)


def look_up(plan: Plan, tensors: Sequence[Tensor], places: dict[int, Place], results: Results) -> None:
    first = 0
    for number, feature in enumerate(plan.features):
        (ids, offsets), place, table = check(feature, tensors), places[number], tensors[feature.table]
        acc, positions = accumulation_dtype(table.dtype), torch.arange(place.nnz, device=ids.device)
        if offsets is None:
            bags = positions // max(place.nnz // max(place.bags, 1), 1)
        else:
            bags = torch.searchsorted(offsets, positions, right=True) - 1
        kept = bags < place.bags
        bags = bags.where(kept, 0)
        kept &= ids != (-1 if feature.padding is None else feature.padding % len(table))
        scales = table.new_ones(place.nnz, dtype=acc) if feature.weights is None else tensors[feature.weights]
        if feature.mode == ROWS:
            pooled = table[ids]
        elif feature.mode == "max":
            pooled, winners = _maxima(table[ids[kept]].to(acc), bags[kept], positions[kept], place.bags)
            if number in results.winners:
                results.winners[number].copy_(winners)
        else:
            pooled = table.new_zeros((place.bags, place.width), dtype=acc)
            pooled.index_add_(0, bags[kept], table[ids[kept]].to(acc) * scales[kept, None])
            if feature.mode == "mean":
                sizes = bags[kept].bincount(minlength=place.bags + 1).clamp_min(1)
                pooled, scales = pooled / sizes[:-1, None], scales / sizes[bags]
        place.within(results.outputs).copy_(pooled)
        if results.entries is not None:
            results.entries[:, first : first + place.nnz] = torch.stack([ids.where(kept, SKIPPED), bags])
        if results.scales is not None:
            results.scales[first : first + place.nnz] = scales
        first += place.nnz
