"""Decides what becomes of a weight, and then makes it so."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._modules import in_place_of
from sparse_dispatch._pruning import formats, kept_zeros, semi_structured
from sparse_dispatch._pruning.checkpoints import save_and_load_densely
from sparse_dispatch._pruning.formats import SINGLE, Sides
from sparse_dispatch._pruning.torch_internals import unmask
from sparse_dispatch._pruning.weights import Holder, Weight
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.torch_internals import has_plain_storage

SPARSE, TWO_OF_FOUR, DENSE, UNCHANGED = "sparse", "2:4", "dense", "unchanged"


class Plan(NamedTuple):
    weight: Weight
    kind: str
    zeros: float | None = None  # their share
    reason: str = ""
    sides: Sides = SINGLE


def _masked(parameter: Tensor, holder: Holder) -> tuple[Tensor, Tensor | None]:
    """The values that the holder computes with, and which of them it trains, if not all."""
    dense, kept = wrap_tensor(parameter.detach()), kept_zeros.earlier_mask(holder.module, holder.name)
    if isinstance(stored := dense, SparseTensor):
        dense, kept = stored.to_dense(), formats.stored_positions(stored)
    if (mask := holder.mask) is None:
        return dense, kept
    mask = mask.expand_as(dense)
    return dense * mask.to(dense.dtype), (mask != 0) & (True if kept is None else kept)


def _agreed(weight: Weight) -> tuple[Tensor, Tensor | None] | None:
    """None if tied layers see different values."""
    seen = [_masked(weight.parameter, holder) for holder in weight.holders]
    dense, masks = seen[0][0], [kept for _, kept in seen if kept is not None]
    if not all(torch.allclose(dense, other, 0, 0, equal_nan=True) for other, _ in seen[1:]):
        return None
    return dense, torch.stack(masks).any(0) if masks else None


def _obstacle(weight: Weight) -> str | None:
    others = [holder.path for holder in weight.holders if holder.outputs_dim is None]
    if len(others) == len(weight.holders):
        return "no linear layer is called with it"
    if others:
        return f"tied to {others[0]}"
    if weight.shares_memory:
        return "shares its memory with another parameter"
    return None if weight.parameter.dtype in FLOATS else f"there are no kernels for {weight.parameter.dtype}"


def plan_for(weight: Weight) -> Plan:
    """Changes nothing."""
    parameter, holder = weight.parameter, weight.holders[0]
    if parameter.is_meta:
        raise ValueError(f"sparsify: {holder.path} is on the meta device; load the weights first")
    if not (is_sparse(parameter) or has_plain_storage(parameter)):
        return Plan(weight, UNCHANGED, reason=f"it is a {type(parameter).__name__}")
    if (agreed := _agreed(weight)) is None or (weight.shares_memory and holder.masks):
        return Plan(weight, UNCHANGED, reason="tied layers mask it differently")
    dense, mask = agreed
    kept = dense != 0 if mask is None else mask
    zeros = 1 - int(kept.count_nonzero()) / kept.numel() if kept.numel() else 0.0
    if reason := _obstacle(weight):
        return Plan(weight, UNCHANGED if is_sparse(parameter) else DENSE, zeros, reason)
    if zeros == 1 and mask is None:
        return Plan(weight, DENSE, zeros, "initialised with zeros, not pruned")
    kept, least = kept.t() if holder.outputs_dim else kept, formats.thresholds_for(dense)
    sides = formats.block_sides(kept, least.least_side) if zeros >= least.blocks else SINGLE
    if zeros >= (enough := least.single if sides == SINGLE else least.blocks):
        return Plan(weight, SPARSE, zeros, sides=sides)
    if zeros and all(x.outputs_dim == 0 for x in weight.holders) and semi_structured.suits(kept, dense.dtype):
        if holder.module.training:
            return Plan(weight, DENSE, zeros, "torch's 2:4 kernels cannot train; call eval() first")
        return Plan(weight, TWO_OF_FOUR, zeros, "for inference only")
    return Plan(weight, DENSE, zeros, f"quicker below {enough:.0%} zeros" if zeros else "not pruned")


def _converted(plan: Plan, dense: Tensor, kept: Tensor) -> nn.Parameter:
    (parameter, (holder, *_), _), grad = plan.weight, plan.weight.parameter.grad
    if plan.kind == TWO_OF_FOUR:
        return nn.Parameter(semi_structured.compressed(dense), parameter.requires_grad)

    def convert(x: Tensor) -> Tensor:
        if plan.kind == DENSE:
            return x * kept
        return formats.compressed(x, kept, plan.sides, holder.outputs_dim or 0)

    result = nn.Parameter(convert(dense), parameter.requires_grad)
    result.grad = None if grad is None else convert(grad.to_dense())
    return result


def convert(plan: Plan) -> None:
    parameter, holders, _ = plan.weight
    if plan.kind == UNCHANGED or (agreed := _agreed(plan.weight)) is None:
        return
    dense, mask = agreed
    if plan.kind == DENSE and mask is None:
        return
    result = _converted(plan, dense, dense != 0 if mask is None else mask)
    for holder in holders:
        kept_zeros.release_zeros(holder.module, holder.name)
        if holder.masks:
            unmask(holder.module, holder.name)
    if plan.kind == DENSE and not (is_sparse(parameter) or parameter.is_inference()):
        parameter.data, parameter.grad = result.data, result.grad  # the user's hooks stay on it
    else:
        parameter = in_place_of(parameter, result)
    for holder in holders:
        setattr(holder.module, holder.name, parameter)
        if plan.kind != DENSE:
            save_and_load_densely(holder.module)
    if plan.kind == DENSE and mask is not None and not mask.all():
        kept_zeros.keep_zeros(holders[0].module, holders[0].name, mask)
