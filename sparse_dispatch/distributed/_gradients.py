"""Sums of the gradients of tables and sparse parameters over the ranks."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch._core.layout import Format, is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.distributed._messages import Group
from sparse_dispatch.distributed._rows import Form, shared_form, tensor_of
from sparse_dispatch.distributed._sums import Term, start_sums
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.torch_internals import make_wrapper

Gradients = list[Tensor | None]


def _form_of_gradient(p: Tensor, wire: torch.dtype | None) -> Form:
    if is_sparse(p):
        return Form.of(wrap_tensor(p), wire)
    return shared_form(tuple(p.shape), p.dtype, wire or p.dtype, Format(), 1)


def _is_table_on_gpu(p: Tensor) -> bool:
    return runs_triton(p.device) and not is_sparse(p) and p.dim() == 2 and p.dtype in FLOATS


def summed_gradients(
    parameters: Sequence[Tensor],
    gradients: Gradients,
    group: Group,
    divisor: float,
    wire: torch.dtype | None = None,
) -> Gradients:
    """In shared messages for each device. It may run in any thread."""
    sums: Gradients = []
    with torch.no_grad():
        for device, pairs in itertools.groupby(
            zip(parameters, gradients, strict=True), lambda x: x[0].device
        ):
            terms = [
                Term.of(g if g is None else wrap_tensor(g), _form_of_gradient(p, wire), _is_table_on_gpu(p))
                for p, g in pairs
            ]
            claim = " and ".join(f"a gradient with {term.form}" for term in terms)
            sums += start_sums("gradient all-reduce", claim, terms, group, device, divisor).result()
    return sums


def no_gradient(p: Tensor) -> SparseTensor:
    form = _form_of_gradient(p, None)
    return tensor_of(form.no_rows(p.device), form)


def set_gradient(p: Tensor, gradient: Tensor | None) -> None:
    """As the kind of tensor that backward gives this parameter."""
    if isinstance(gradient, SparseTensor):
        if not is_sparse(p):
            # Autograd adds the next gradient to it, and wants the table's strides.
            contents, gradient = (
                gradient._contents,
                make_wrapper(SparseTensor, p.shape, p.dtype, p.device, p.stride()),
            )
            gradient._contents, contents.is_table_gradient = contents, True
        elif not isinstance(p, SparseTensor):
            gradient = unwrap_tensor(gradient)
    p.grad = gradient
