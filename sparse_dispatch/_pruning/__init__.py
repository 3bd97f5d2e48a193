"""`sparsify`: from a pruned model to one that pays only for the weights that it kept."""

from typing import TypeVar

import torch
from torch import nn

from sparse_dispatch._core.activation import first_use
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._modules import wrap_module
from sparse_dispatch._pruning.conversion import convert, plan_for
from sparse_dispatch._pruning.report import table_of
from sparse_dispatch._pruning.weights import weights_of
from sparse_dispatch.lowering.torch_internals import never_compiled

M = TypeVar("M", bound=nn.Module)


def _call_sparse_layers(model: nn.Module) -> None:
    """For inference, torch's encoders would hand their weights to one dense operator instead."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and any(map(is_sparse, module.parameters())):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and any(map(is_sparse, module.parameters())):
            module.use_nested_tensor = False


@never_compiled
def sparsify(model: M, *, report: bool = True) -> M:
    """Converts a pruned model in place, and returns it, wrapped.

    It takes the hooks of `torch.nn.utils.prune`, the masks of `torch.ao.pruning`, and weights that merely
    hold zeros. Each weight of a linear layer gets the quickest format, which may be dense. With `report`,
    the choices are printed. The `state_dict` has dense weights, under the names of the unpruned model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"sparsify: needs a module, not {type(model).__name__}")
    first_use()
    with torch.inference_mode(False), torch.no_grad():
        plans = [plan_for(weight) for weight in weights_of(model)]
        for plan in plans:
            convert(plan)
    _call_sparse_layers(model)
    if report:
        print(table_of(plans))
    return wrap_module(model)
