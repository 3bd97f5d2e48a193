"""The parts of a sparse tensor, as native sparse tensors give them."""

from typing import Any

from torch import Tensor

from sparse_dispatch._autograd import tracks_gradient, values_of
from sparse_dispatch._entries import coalesced
from sparse_dispatch._layout import COO
from sparse_dispatch._registry import implements
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import is_traced


def _require_coo(name: str, a: SparseTensor) -> None:
    if a._pattern.layout != COO:
        raise OperandError(
            f"{name}: needs a COO tensor, not {a._pattern.layout}; convert with to_sparse_coo()"
        )


def _require_coalesced(name: str, a: SparseTensor) -> None:
    if not a._pattern.is_coalesced:
        raise OperandError(f"{name}: the tensor is not coalesced; call coalesce() first")


@implements("values")
def values(a: SparseTensor) -> Tensor:
    if a._pattern.layout == COO:
        _require_coalesced("values", a)
    if not tracks_gradient(a):
        return a._stored.detach()
    # A function of single duplicates has no gradient as a sparse tensor; see Note [Gradients of values].
    if not is_traced(a._stored) and coalesced(SparseTensor._holding(a._contents))._nnz() != a._nnz():
        _require_coalesced("values", a)
    return values_of(a)


@implements("_values")
def raw_values(a: SparseTensor) -> Tensor:
    return a._stored.detach()


@implements("indices")
def indices(a: SparseTensor) -> Tensor:
    _require_coo("indices", a)
    _require_coalesced("indices", a)
    return a._pattern.index_matrix()


@implements("_indices")
def raw_indices(a: SparseTensor) -> Tensor:
    _require_coo("_indices", a)
    return a._pattern.index_matrix()


def _register_compressed(name: str, dim: int, compressed_dim: int) -> None:
    @implements(name)
    def accessor(a: SparseTensor) -> Tensor:
        if a._pattern.compressed_dim != compressed_dim:
            needed = ("csr", "csc")[compressed_dim]
            raise OperandError(
                f"{name}: needs a {needed.upper()} tensor, not {a._pattern.layout}; "
                f"convert with to_sparse_{needed}()"
            )
        return a._pattern.indices[dim]


_register_compressed("crow_indices", dim=0, compressed_dim=0)
_register_compressed("col_indices", dim=1, compressed_dim=0)
_register_compressed("row_indices", dim=0, compressed_dim=1)
_register_compressed("ccol_indices", dim=1, compressed_dim=1)

implements("_nnz")(lambda a: a._pattern.nnz)
implements("is_coalesced")(lambda a: a._pattern.is_coalesced)
implements("sparse_dim", "_dimI")(lambda a: len(a._pattern.shape))
implements("dense_dim", "_dimV")(lambda a: a._stored.dim() - 1)


@implements("__repr__")
def describe(a: SparseTensor, **_: Any) -> str:
    fields = [
        f"size={tuple(a.shape)}",
        f"nnz={a._pattern.nnz}",
        f"layout={a._pattern.layout}",
        f"dtype={a.dtype}",
    ]
    if a.device.type != "cpu":
        fields.append(f"device='{a.device}'")
    if a.requires_grad:
        fields.append("requires_grad=True")
    lines = [", ".join(fields)]
    if not (is_traced(a._stored) or a.is_meta):
        shown = {"indices": a._pattern.index_matrix(), "values": a._stored}
        lines += [f"{name}={t}".replace("\n", "\n" + " " * (len(name) + 14)) for name, t in shown.items()]
    return "SparseTensor(" + ",\n             ".join(lines) + ")"
