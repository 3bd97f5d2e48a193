"""The parts of a sparse tensor, as native sparse tensors give them."""

from typing import Any

from torch import Tensor

from sparse_dispatch._core import compressed
from sparse_dispatch._core.autograd import lent, values_of
from sparse_dispatch._core.entries import coalesced, to_dense
from sparse_dispatch._core.fallback import NotTraceable
from sparse_dispatch._core.layout import COO
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.results import hand_out
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import is_readable, is_traced


def _require_coo(name: str, a: SparseTensor) -> None:
    if a._pattern.layout != COO:
        raise OperandError(
            f"{name}: needs a COO tensor, not {a._pattern.layout}; convert with to_sparse_coo()"
        )


def _require_coalesced(name: str, a: SparseTensor) -> None:
    if not a._pattern.was_coalesced:
        raise OperandError(f"{name}: the tensor is not coalesced; call coalesce() first")


def _evened(name: str, a: SparseTensor) -> SparseTensor:
    if is_traced(a._stored) and a._pattern.batch_shape and not a._pattern.even:
        raise NotTraceable(f"{name} of a batch whose matrices may differ in their number of entries")
    return compressed.evened(a)


@implements("values")
def values(a: SparseTensor) -> Tensor:
    if a._pattern.layout == COO:
        _require_coalesced("values", a)
    a = _evened("values", a)
    stored = values_of(a)
    if stored is a._stored:
        return raw_values(a)
    # A function of single duplicates has no gradient as a sparse tensor; see Note [Gradients of values].
    if not is_traced(stored) and coalesced(SparseTensor._holding(a._contents))._pattern.nnz != a._pattern.nnz:
        _require_coalesced("values", a)
    return compressed.native_values(a._pattern, lent(a, stored))


@implements("_values")
def raw_values(a: SparseTensor) -> Tensor:
    a = _evened("values", a)
    return compressed.native_values(a._pattern, lent(a, a._stored.detach()))


@implements("indices")
def indices(a: SparseTensor) -> Tensor:
    _require_coo("indices", a)
    _require_coalesced("indices", a)
    return raw_indices(a)


@implements("_indices")
def raw_indices(a: SparseTensor) -> Tensor:
    _require_coo("_indices", a)
    pattern = hand_out(a)
    return pattern.index_matrix() if pattern.matrix is None else pattern.matrix


def _register_compressed(name: str, compressed_dim: int, part: Any) -> None:
    @implements(name)
    def accessor(a: SparseTensor) -> Tensor:
        if a._pattern.compressed_dim != compressed_dim:
            needed = ("csr", "csc")[compressed_dim]
            raise OperandError(
                f"{name}: needs a {needed.upper()} tensor, not {a._pattern.layout}; "
                f"convert with to_sparse_{needed}()"
            )
        indices: Tensor = part(hand_out(_evened(name, a)))
        return indices


_register_compressed("crow_indices", 0, compressed.native_offsets)
_register_compressed("col_indices", 0, compressed.native_ids)
_register_compressed("ccol_indices", 1, compressed.native_offsets)
_register_compressed("row_indices", 1, compressed.native_ids)

implements("_nnz")(lambda a: compressed.count_in_each(_evened("_nnz", a)._pattern))
implements("is_coalesced")(lambda a: a._pattern.is_coalesced)
implements("sparse_dim", "_dimI")(lambda a: a._sparse_dims - len(a._pattern.batch_shape))
implements("dense_dim", "_dimV")(lambda a: a._stored.dim() - 1)


def _register_number(name: str) -> None:
    @implements(name)
    def number(a: SparseTensor) -> Any:
        if a.numel() != 1:
            raise OperandError(f"{name.strip('_')}: a tensor with {a.numel()} elements is not one number")
        return getattr(to_dense(a), name)()


for _name in ("item", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__"):
    _register_number(_name)


implements("tolist")(lambda a: to_dense(a).tolist())


@implements("__repr__")
def describe(a: SparseTensor, **_: Any) -> str:
    pattern = a._pattern
    fields = [f"size={tuple(a.shape)}", f"nnz={pattern.nnz}", f"layout={pattern.layout}"]
    if pattern.block:
        fields.append(f"blocksize={pattern.format.blocksize}")
    fields.append(f"dtype={a.dtype}")
    if a.device.type != "cpu":
        fields.append(f"device='{a.device}'")
    if a.requires_grad:
        fields.append("requires_grad=True")
    lines = [", ".join(fields)]
    if is_readable(a._stored):
        shown = {"indices": pattern.index_matrix(), "values": a._stored}
        lines += [f"{name}={t}".replace("\n", "\n" + " " * (len(name) + 14)) for name, t in shown.items()]
    return "SparseTensor(" + ",\n             ".join(lines) + ")"


implements("__format__")(lambda a, spec: format(describe(a) if a.dim() else a.item(), spec))
