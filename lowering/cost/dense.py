"""What ATen's operators cost. Arguments and results are Specs, except for lists of sizes."""

import math
from typing import Any

import torch

from sparse_dispatch.lowering.cost.formula import Spec, size_of
from sparse_dispatch.lowering.torch_internals import leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_GATHERS = _names("index _unsafe_index _unsafe_masked_index index_select gather embedding take")
_SCATTERS = _names("index_put _unsafe_index_put scatter scatter_add scatter_reduce index_add index_copy")
_REDUCTIONS = _names(
    "sum mean prod amax amin max min argmax argmin any all var var_mean std cumsum linalg_vector_norm "
    "_softmax _log_softmax prepare_softmax_online"
)
_MOVES = _names(
    "clone copy _to_copy convert_element_type device_put cat stack constant_pad_nd repeat flip fill zero "
    "slice_scatter select_scatter diagonal_scatter as_strided_scatter inductor_force_stride_order"
)
_MAKERS = _names(
    "full zeros ones iota arange scalar_tensor lift_fresh_copy inductor_random inductor_randint "
    "inductor_seeds inductor_seed inductor_lookup_seed"
)
_LIKE = _names("full_like zeros_like ones_like rand_like randn_like new_zeros new_ones new_full")
_FREE = _names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided _unsafe_view sym_size "
    "sym_numel sym_stride _assert_scalar _assert_async _assert_tensor_metadata _local_scalar_dense "
    "sym_constrain_range_for_size is_coalesced _nnz sparse_dim dense_dim is_same_size wait_tensor "
    "_sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor"
)
_FUSED = _GATHERS | _SCATTERS | _REDUCTIONS | _MOVES | _MAKERS | _LIKE | _names("fma")


def name_of(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator).__name__)


def _kind(operator: Any) -> str:
    return name_of(operator).removesuffix("_")


def is_free(operator: Any) -> bool:
    """Views, sizes and assertions."""
    if not hasattr(operator, "overloadpacket") or operator.namespace == "profiler":
        return True
    return bool(operator.is_view) or name_of(operator) in _FREE or torch.Tag.inplace_view in operator.tags


def is_fused(operator: Any) -> bool:
    """Whether Inductor generates its code, together with that of its neighbours."""
    is_stock = operator.namespace in ("aten", "prims")
    return is_stock and (torch.Tag.pointwise in operator.tags or _kind(operator) in _FUSED)


def _specs(x: Any) -> list[Spec]:
    return [leaf for leaf in leaves(x) if isinstance(leaf, Spec)]


def _elements(x: Spec) -> Any:
    return math.prod(x.shape)


def _stored(x: Spec) -> Any:
    """A broadcast is read once."""
    if x.real is None or x.is_native:
        return size_of(x)
    return math.prod(n for n, step in zip(x.shape, x.real.stride(), strict=True) if step) * x.itemsize


def _attention_flops(name: str, specs: list[Spec]) -> Any:
    q, k, v = specs[1:4] if "backward" in name else specs[:3]
    pairs = math.prod(q.shape[:-1]) * k.shape[-2]
    return (
        2 * pairs * (3 * q.shape[-1] + 2 * v.shape[-1] if "backward" in name else q.shape[-1] + v.shape[-1])
    )


def _product_flops(operator: Any, result: Any, args: Any, kwargs: Any) -> Any:
    from torch.utils.flop_counter import flop_registry

    if (formula := flop_registry.get(operator.overloadpacket)) is None:
        return None
    shapes = [tuple(x.shape) if isinstance(x, Spec) else x for x in args]
    outputs = [tuple(x.shape) if isinstance(x, Spec) else x for x in leaves(result)]
    return formula(*shapes, **kwargs, out_val=outputs[0] if len(outputs) == 1 else outputs)


def flops_of(operator: Any, result: Any, args: Any, kwargs: Any) -> Any:
    """Products count as in torch's FLOP counter, and other arithmetic as one for each element."""
    kind, inputs, outputs = _kind(operator), _specs((args, kwargs)), _specs(result)
    floats = [x for x in inputs if x.real is None or x.real.is_floating_point() or x.real.is_complex()]
    if not floats or kind in _GATHERS | _MOVES | _LIKE:
        return 0
    if "scaled_dot_product" in kind:
        return _attention_flops(kind, inputs)
    native = [x for x in inputs if x.is_native]
    if native:
        is_product = kind.endswith(("mm", "mv")) and bool(outputs)
        return _elements(native[0]) * (2 * math.prod(outputs[0].shape[1:]) if is_product else 1)
    if (flops := _product_flops(operator, result, args, kwargs)) is not None:
        return flops
    if kind in _SCATTERS:
        return _elements(inputs[-1])
    return _elements(outputs[0] if torch.Tag.pointwise in operator.tags and outputs else floats[0])


def reads_of(operator: Any, result: Any, args: Any, kwargs: Any) -> list[tuple[Spec, Any]]:
    """Each tensor that it reads, and the bytes."""
    kind, inputs = _kind(operator), _specs((args, kwargs))
    reads = [(x, _stored(x)) for x in inputs]
    if kind in _GATHERS:
        return [(inputs[0], size_of(result)), *reads[1:]]
    if kind in _SCATTERS and kind != name_of(operator):
        return [(inputs[0], size_of(inputs[-1])), *reads[1:]]
    return reads[1:] if kind in _LIKE or kind in ("copy", "fill", "zero") else reads


def written_by(operator: Any, result: Any, args: Any) -> Any:
    if _kind(operator) in _SCATTERS and _kind(operator) != name_of(operator):
        return size_of(_specs(args)[-1])
    return size_of(result)


def lookups_of(operator: Any, result: Any, args: Any) -> Any:
    if _kind(operator) in _SCATTERS:
        return _elements(_specs(args)[-1])
    return _elements(_specs(args)[-1]) if _kind(operator) in _GATHERS else 0
