"""The state dict of a sparsified layer is that of the dense one. Pickled models name these hooks by path."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._pruning import formats, semi_structured
from sparse_dispatch._pruning.weights import outputs_dim_of
from sparse_dispatch.lowering.torch_internals import state_dict_hooks, tensor_slots

# By the ids of a state dict and of a weight, so that tied weights share memory there too.
_copies: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()


def _save_densely(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    weight, saved = tensor_slots(module)[0].get("weight"), state.get(f"{prefix}weight")
    if (
        saved is None
        or saved is weight
        or not (isinstance(saved, SparseTensor) or semi_structured.holds(saved))
    ):
        return  # with `keep_vars`, the parameter itself is asked for
    dense = _copies.get(key := (id(state), id(weight)))
    if dense is not None and any(x is dense for x in state.values()):
        state[f"{prefix}weight"] = dense.detach()
    else:
        state[f"{prefix}weight"] = _copies[key] = saved.to_dense().contiguous()


def _has_same_entries(a: SparseTensor, b: SparseTensor) -> bool:
    is_alike = (a._pattern.layout, a._pattern.block) == (b._pattern.layout, b._pattern.block)
    return is_alike and all(map(torch.equal, a._pattern.indices, b._pattern.indices))


@torch.inference_mode(False)  # new values must stay trainable, as those of a dense weight do
@torch.no_grad()
def _load_densely(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    weight, loaded = tensor_slots(module)[0].get("weight"), state.get(key := f"{prefix}weight")
    if weight is None or not isinstance(loaded, Tensor) or is_sparse(loaded) or loaded.shape != weight.shape:
        return  # torch says what does not fit
    assigns = metadata.get("assign_to_params_buffers", False)
    loaded = loaded if assigns else loaded.to(weight.device, weight.dtype)
    if isinstance(weight, SparseTensor):
        kept, dim = loaded != 0, outputs_dim_of(module, "weight", weight) or 0
        sides = formats.block_sides(kept.t() if dim else kept, formats.thresholds_for(loaded).least_side)
        state[key] = formats.compressed(loaded, kept, sides, dim)
        if not (assigns or _has_same_entries(weight, state[key])):
            weight.data = state[key].clone()  # a copy into it would keep the old blocks
        if not assigns:  # then torch copies only values
            state[key] = from_values(weight._pattern, state[key]._stored)
    elif semi_structured.holds(weight):
        raise RuntimeError(
            f"load_state_dict: {key} is in torch's 2:4 format, which cannot be written to; load the "
            "checkpoint before calling sparsify"
        )


def save_and_load_densely(module: nn.Module) -> None:
    if _save_densely not in state_dict_hooks(module).values():
        module.register_state_dict_post_hook(_save_densely)
        module.register_load_state_dict_pre_hook(_load_densely)
