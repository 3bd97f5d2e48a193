"""Aliases, copies and new tensors like a sparse one."""

import copy
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.inplace import overwrite
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import RULES_BELOW_AUTOGRAD, implements
from sparse_dispatch._core.table_gradient import are_alike_and_pending, hold, pending_of, tensor_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import without_torch_function


@implements("detach", "data.__get__")
def detach(a: SparseTensor) -> SparseTensor:
    alias = tensor_of(pending) if (pending := pending_of(a)) else SparseTensor._holding(a._contents)
    alias._contents = a._contents
    return alias


@implements("detach", "alias", table=RULES_BELOW_AUTOGRAD)
def view_of_whole(a: SparseTensor) -> SparseTensor:
    # Autograd gives a view its base's version counter, which an inference tensor cannot take.
    with torch.inference_mode(a.is_inference()):
        return detach(a)


@implements("view", table=RULES_BELOW_AUTOGRAD)
def view_as_itself(a: SparseTensor, shape: list[int]) -> SparseTensor:
    """What autograd makes of a Function that returns its input."""
    if tuple(shape) != a.shape:
        raise NotImplementedError(
            f"view: a sparse tensor of shape {tuple(a.shape)} has no view {tuple(shape)}"
        )
    return view_of_whole(a)


@implements("detach_")
def detach_in_place(a: SparseTensor) -> Tensor:
    a._link = None
    with without_torch_function():
        return a.detach_()


@implements("data.__set__")
def set_data(a: Tensor, data: Tensor) -> None:
    if not (isinstance(a, SparseTensor) and isinstance(data, SparseTensor)):
        raise OperandError("data: a sparse and a dense tensor cannot take each other's data")
    with without_torch_function():
        a.data = data
    a._contents = data._contents


# What setting `data` asks in inference mode.
implements("_has_compatible_shallow_copy_type", table=RULES_BELOW_AUTOGRAD)(lambda a, b: type(a) is type(b))
implements("is_same_size", table=RULES_BELOW_AUTOGRAD)(lambda a, b: a.shape == b.shape)

implements("is_shared")(lambda a: a._stored.is_shared())
implements("is_pinned")(lambda a: a._stored.is_pinned())


@implements("share_memory_")
def share_memory_(a: SparseTensor) -> Tensor:
    for t in (a._stored, *a._pattern.index_parts):
        t.share_memory_()
    return a


@implements("pin_memory")
def pin_memory(a: SparseTensor) -> Tensor:
    return from_values(a._pattern.owned().mapped(Tensor.pin_memory), values_of(a).pin_memory())


@implements("backward")
def backward(a: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
    """Has a rule only so that a native sparse gradient is wrapped."""
    with without_torch_function():
        a.backward(gradient, **options)


@implements("clone")
def clone(input: SparseTensor, memory_format: Any = None) -> SparseTensor:
    if (pending := pending_of(input)) and not tracks_gradient(input):
        return tensor_of(pending)
    return from_values(input._pattern, values_of(input).clone())


implements("contiguous")(lambda a, memory_format=None: a)


@implements("copy_")
def copy_(target: Tensor, other: Tensor, non_blocking: bool = False) -> Tensor:
    if (pending := pending_of(other)) and are_alike_and_pending(target, other):
        return hold(target, pending)
    return overwrite("copy_", target, other)


@implements("__deepcopy__")
def deepcopy(a: SparseTensor, memo: dict[int, Any]) -> Tensor:
    if not a.is_leaf:
        raise RuntimeError("deepcopy: only a leaf tensor can be copied; call detach() first")
    result = from_values(a._pattern, a._stored.clone()).requires_grad_(a.requires_grad)
    result.grad = copy.deepcopy(a.grad, memo)
    vars(result).update(copy.deepcopy({k: v for k, v in vars(a).items() if k != "_contents"}, memo))
    return result


@implements("zero_")
def zero_(a: SparseTensor) -> Tensor:
    """Drops the entries, as on a native tensor: a zeroed gradient touches no row."""
    if pending := pending_of(a):
        return hold(a, pending.emptied())
    pattern, values = a._pattern, values_of(a)[:0]
    nowhere = Pattern.coo(values.new_empty((a._sparse_dims, 0), dtype=torch.int64), pattern.shape, True)
    return overwrite("zero_", a, from_values(nowhere, values))


@implements("zeros_like", "empty_like")
def zeros_like(
    input: SparseTensor, *, layout: Any = None, requires_grad: bool = False, **options: Any
) -> Any:
    """Keeps the pattern, so that adding the original to it is quick."""
    options.pop("memory_format", None)
    if layout == torch.strided:
        return input._stored.new_zeros(input.shape, **options).requires_grad_(requires_grad)
    if layout not in (None, input._pattern.layout):
        input = input.detach().to_sparse(layout=layout)  # type: ignore[assignment]
    values = torch.zeros_like(input._stored, **options)
    return from_values(input._pattern.to(values.device), values).requires_grad_(requires_grad)


def _register_random(name: str) -> None:
    @implements(name)
    def random_like(
        input: SparseTensor, *, memory_format: Any = None, requires_grad: bool = False, **options: Any
    ) -> Tensor:
        """On the pattern, as for a native tensor."""
        a = coalesced(detach(input))
        values = getattr(torch, name)(a._stored, **options)
        return from_values(a._pattern.to(values.device), values).requires_grad_(requires_grad)


_register_random("rand_like")
_register_random("randn_like")


def _register_dense_factory(name: str) -> None:
    implements(name)(lambda a, *args, **options: getattr(a._stored, name)(*args, **options))


for _name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
    _register_dense_factory(_name)


@implements("new_empty_strided", table=RULES_BELOW_AUTOGRAD)
def gradient_buffer(a: SparseTensor, size: list[int], stride: list[int], **_: Any) -> Any:
    """Autograd makes a leaf's first gradient with this, then copy_."""
    return tensor_of(pending.emptied()) if (pending := pending_of(a)) else zeros_like(a)


@implements("full_like")
def full_like(input: SparseTensor, fill_value: Any, *, memory_format: Any = None, **options: Any) -> Any:
    if isinstance(fill_value, Tensor) or fill_value != 0:
        return input._stored.new_full(input.shape, fill_value, **options)
    return zeros_like(input, **options)


@implements("ones_like")
def ones_like(input: SparseTensor, *, memory_format: Any = None, **options: Any) -> Tensor:
    return input._stored.new_ones(input.shape, **options)
