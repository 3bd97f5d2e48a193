"""all_reduce, all_gather and broadcast."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.registry import COLLECTIVES, implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.distributed._messages import INPUT_ERRORS, Group, Part, Transfer, agree, gather
from sparse_dispatch.distributed._rows import Form, Rows, assign, tensor_of
from sparse_dispatch.distributed._sums import Term, start_sums
from sparse_dispatch.lowering.dtypes import FLOATS, is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import never_compiled

_SUM: Any = dist.ReduceOp.SUM if dist.is_available() else None
_NO_TERM = Term(Form((), torch.float32, torch.float32, None, 0), None)

Work = Transfer[list[Tensor]] | None


def _own_group(name: str, tensor: object, group: Group) -> Group:
    """None on a rank that is not in it."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: needs a tensor, not {type(tensor).__name__}")
    if dist.get_rank(group) < 0:
        warnings.warn(f"{name}: rank {dist.get_rank()} is not in the group, so it does nothing", stacklevel=3)
        return None
    return dist.group.WORLD if group is None else group


def _wrapped(name: str, tensor: Tensor, wire: torch.dtype | None) -> tuple[Tensor, Form]:
    if wire not in (None, tensor.dtype) and not (wire in FLOATS and tensor.dtype in FLOATS):
        raise OperandError(
            f"{name}: a {tensor.dtype} tensor cannot travel as {wire}; both must be float types"
        )
    x = wrap_tensor(tensor)
    return x, Form.of(x, wire)


def _write(target: Tensor, result: Any) -> Tensor:
    if isinstance(result, SparseTensor):
        assign(target, result)
    elif result is not target:
        target.copy_(result)
    return target


def _finished(transfer: Transfer[list[Tensor]], async_op: bool) -> Work:
    if async_op:
        return transfer
    transfer.wait()
    return None


@implements("all_reduce", table=COLLECTIVES)
@never_compiled
def all_reduce(
    tensor: Tensor,
    op: Any = _SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    communication_dtype: torch.dtype | None = None,
) -> Work:
    """Replaces `tensor` by its sum or average over the ranks, coalesced, with the same bits on each.

    It may be native, wrapped or dense, and each rank may store other entries. Values travel in
    `communication_dtype`, by default their own, and are added in float32 or wider.
    """
    if (group := _own_group("all_reduce", tensor, group)) is None:
        return None
    averages = op == dist.ReduceOp.AVG
    claim: str | Exception
    with torch.no_grad():
        try:
            if not (op == _SUM or (averages and is_inexact(tensor.dtype))):
                raise OperandError(f"all_reduce: the op must be SUM, or AVG for a float type, not {op}")
            term = Term.of(*_wrapped("all_reduce", tensor, communication_dtype))
            claim = f"{term.form}, op {'AVG' if averages else 'SUM'}"
        except INPUT_ERRORS as error:
            term, claim = _NO_TERM, error
        sums = start_sums("all_reduce", claim, [term], group, tensor.device, group.size() if averages else 1)
    return _finished(sums.then(lambda totals: [_write(tensor, totals[0])]), async_op)


def _announce(
    name: str, claim: str | Exception, term: Term, group: Group, device: torch.device
) -> tuple[list[Tensor], list[list[Part]]]:
    """The tensors of this rank's message, and the parts of every rank's."""
    form, value = term.form, term.value
    counts = agree(
        name, claim, [[len(value.values) if isinstance(value, Rows) else 0]] * group.size(), group, device
    )
    mine = [] if value is None else list(value) if isinstance(value, Rows) else [value.to(form.wire)]
    return mine, [form.parts(count) if form.format else [Part(form.shape, form.wire)] for (count,) in counts]


def _unpacked(message: Sequence[Tensor], form: Form) -> Tensor:
    return tensor_of(Rows(*message), form) if form.format else message[0].to(form.dtype)


@implements("all_gather", table=COLLECTIVES)
@never_compiled
def all_gather(
    tensor_list: list[Any],
    tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    *,
    communication_dtype: torch.dtype | None = None,
) -> Work:
    """Fills `tensor_list` with each rank's `tensor`, coalesced.

    A tensor in the list is overwritten, whatever entries it had. None is replaced by a new tensor.
    """
    if (group := _own_group("all_gather", tensor, group)) is None:
        return None
    claim: str | Exception
    with torch.no_grad():
        try:
            term = Term.of(*_wrapped("all_gather", tensor, communication_dtype))
            claim = str(term.form)
            _check_outputs(tensor_list, term.form, group.size())
        except INPUT_ERRORS as error:
            term, claim = _NO_TERM, error
        mine, parts = _announce("all_gather", claim, term, group, tensor.device)
        gathering = gather(mine, parts, group, tensor.device)

    def finish(messages: list[list[Tensor]]) -> list[Tensor]:
        # Copied, as they are views of one buffer, or of the input.
        results: list[Any] = [_unpacked([x.clone() for x in message], term.form) for message in messages]
        is_native = is_sparse(tensor) and not isinstance(tensor, SparseTensor)
        for rank, result in enumerate(results):
            if tensor_list[rank] is not None:
                _write(tensor_list[rank], result)
            else:
                tensor_list[rank] = unwrap_tensor(result) if is_native else result
        return tensor_list

    return _finished(gathering.then(finish), async_op)


def _check_outputs(outputs: Sequence[Tensor | None], form: Form, ranks: int) -> None:
    if len(outputs) != ranks:
        raise OperandError(f"all_gather: the list has {len(outputs)} places for {ranks} ranks")
    tensors = [x for x in outputs if x is not None]
    if len(set(map(id, tensors))) < len(tensors):
        raise OperandError("all_gather: the list holds one tensor in several places")
    for x in tensors:
        if (other := Form.of(wrap_tensor(x), form.wire)) != form:
            raise OperandError(f"all_gather: the list has a tensor with {other}, but the input has {form}")


@implements("broadcast", table=COLLECTIVES)
@never_compiled
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    communication_dtype: torch.dtype | None = None,
) -> Work:
    """Replaces `tensor` by that of one rank, coalesced, whatever entries it had."""
    if (group := _own_group("broadcast", tensor, group)) is None:
        return None
    claim: str | Exception
    with torch.no_grad():
        try:
            source = _source(group, src, group_src)
            x, form = _wrapped("broadcast", tensor, communication_dtype)
            term, claim = Term.of(x if source == group.rank() else None, form), f"{form}, source {source}"
        except INPUT_ERRORS as error:
            source, term, claim = 0, _NO_TERM, error
        mine, parts = _announce("broadcast", claim, term, group, tensor.device)
        message = [torch.empty(part.shape, dtype=part.dtype, device=tensor.device) for part in parts[source]]
        for slot, x in zip(message, mine, strict=False):
            slot.copy_(x)
    works = [dist.broadcast(x, group=group, async_op=True, group_src=source) for x in message if x.numel()]
    return _finished(Transfer(works, lambda: [_write(tensor, _unpacked(message, term.form))]), async_op)


def _source(group: Group, src: int | None, group_src: int | None) -> int:
    if (src is None) == (group_src is None):
        raise OperandError("broadcast: needs one of src and group_src")
    source = group_src if src is None else dist.get_group_rank(group, src)
    if source is None or not 0 <= source < group.size():
        raise OperandError(f"broadcast: there is no rank {source} in a group of {group.size()}")
    return source
