"""The three all-reduce algorithms of `_traffic`. Several tensors share the messages of the sparse two."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_dispatch._core import table_gradient
from sparse_dispatch._core.entries import to_dense
from sparse_dispatch._core.table_gradient import Pending, pending_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.distributed import _overlap, _traffic
from sparse_dispatch.distributed._messages import (
    Group,
    Part,
    Transfer,
    Unread,
    agree,
    exchange,
    gather,
    swap_numbers,
)
from sparse_dispatch.distributed._rows import (
    Form,
    Rows,
    merged,
    merged_on_gpu,
    padded_rows,
    rows_of,
    tensor_of,
)
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.kernels.indices import offsets_of
from sparse_dispatch.lowering.kernels.spans import PaddedTerms

# In a header, in place of a number of entries.
_ABSENT, _DENSE = -1, -2


class Term(NamedTuple):
    """This rank's share of one sum. Other ranks may have another kind of `value`."""

    form: Form
    value: Rows | Tensor | None
    # The gradient of a table on a GPU is summed with no wait but for the headers, and stays pending.
    is_padded: bool = False
    length: Tensor | None = None  # the number of its rows that are no padding

    @staticmethod
    def of(x: Tensor | None, form: Form, is_padded: bool = False) -> "Term":
        if is_padded and (pending := pending_of(x)):
            rows, count = padded_rows(pending.padded_sums(), form)
            return Term(form, rows, True, count)
        return Term(form, rows_of(x, form) if isinstance(x, SparseTensor) else x, is_padded)


def _header(terms: Sequence[Term], ranks: int) -> tuple[list[int], Unread]:
    """For each term, its number of rows and its sketch."""
    numbers, unread, size = list[int](), [], _overlap.sketch_size(ranks)
    for _, value, _, count in terms:
        if count is not None:
            unread.append((len(numbers), count))
        if isinstance(value, Rows) and size:
            unread.append((len(numbers) + 1, _overlap.sketch(value.keys, size, count)))
        numbers.append(len(value.values) if isinstance(value, Rows) else _ABSENT if value is None else _DENSE)
        numbers += _overlap.empty_sketch(size)
    return numbers, unread


class Share(NamedTuple):
    """This rank's rows of a tensor, and how many every rank has."""

    form: Form
    rows: Rows
    counts: Sequence[int]
    is_padded: bool  # as its sum is to be


def _parts(forms: Sequence[Form], counts: Sequence[Sequence[int]]) -> list[list[Part]]:
    """Of each rank's message. `counts` go by rank and then by tensor."""
    return [[part for form, n in zip(forms, row, strict=True) for part in form.parts(n)] for row in counts]


def _by_tensor(messages: list[list[Tensor]]) -> list[list[Rows]]:
    return [[Rows(*message[i : i + 2]) for message in messages] for i in range(0, len(messages[0]), 2)]


def _gather(shares: Sequence[Share], group: Group, device: torch.device) -> Transfer[list[list[Rows]]]:
    """For each tensor, the rows of every rank."""
    if not shares:
        return Transfer([], list)
    forms, rows, counts, _ = zip(*shares, strict=True)
    incoming = _parts(forms, list(zip(*counts, strict=True)))
    return gather(list(itertools.chain(*rows)), incoming, group, device).then(_by_tensor)


def _sorted_by_owner(rows: Rows, ranks: int) -> tuple[Rows, Tensor]:
    """And how many each rank owns. Ranges of keys would leave the popular ones to one rank."""
    owners, order = (_overlap.hashes(rows.keys) % ranks).sort(stable=True)
    return Rows(rows.keys[:, order], rows.values[order]), offsets_of(owners, ranks, torch.int64).diff()


def _sum_at_owners(
    shares: Sequence[Share], group: Group, device: torch.device, divisor: float
) -> list[Share]:
    """Afterwards each key is on one rank, with its total."""
    if not shares:
        return []
    forms, ranks, me = [share.form for share in shares], group.size(), group.rank()
    ordered, sizes = zip(*(_sorted_by_owner(share.rows, ranks) for share in shares), strict=True)
    counts = swap_numbers([[0] * (len(shares) * ranks)] * ranks, group, device, [(0, torch.cat(sizes))])
    pieces = []
    for i, (keys, values) in enumerate(ordered):
        mine = counts[me][i * ranks : (i + 1) * ranks]
        pieces += [keys.split(mine, 1), values.split(mine)]
    incoming = _parts(forms, [row[me::ranks] for row in counts])
    received = exchange(list(zip(*pieces, strict=True)), incoming, group, device).result()
    totals, unread = list[Rows](), []
    for (form, *_, is_padded), lists in zip(shares, _by_tensor(received), strict=True):
        if is_padded:
            total, count = padded_rows(merged_on_gpu(lists, form, divisor), form)
            unread.append((len(totals), count))
        else:
            total = merged(lists, form, form.wire, divisor)
        totals.append(Rows(total.keys.to(form.key_dtype), total.values))
    counts = swap_numbers([[len(rows.values) for rows in totals]] * ranks, group, device, unread)
    return [
        share._replace(rows=total.first(of_each[me]), counts=of_each)
        for share, total, of_each in zip(shares, totals, zip(*counts, strict=True), strict=True)
    ]


def sum_dense(x: Tensor, wire: torch.dtype, group: Group, divisor: float) -> Transfer[Tensor]:
    """In place."""

    def finish(total: Tensor, divisor: float) -> Tensor:
        total = total if divisor == 1 else total.div_(divisor)
        return x if total is x else x.copy_(total.view(x.shape))

    sent, wide, ranks = x.to(wire).contiguous(), accumulation_dtype(wire), group.size()
    if wire == wide:
        return Transfer([dist.all_reduce(sent, group=group, async_op=True)], lambda: finish(sent, divisor))
    # A backend would round to half precision after each rank's term.
    chunks = sent.view(-1).tensor_split(ranks)
    parts = [[Part(chunk.shape, wire)] for chunk in chunks]
    terms = exchange([[chunk] for chunk in chunks], [parts[group.rank()]] * ranks, group, x.device).result()
    mine = functools.reduce(Tensor.add_, (term for (term,) in terms[1:]), terms[0][0].to(wide)).div_(divisor)
    totals = gather([mine.to(wire)], parts, group, x.device)
    return totals.then(lambda received: finish(torch.cat([chunk for (chunk,) in received]), 1))


def _pending(terms: Terms, form: Form) -> SparseTensor:
    return table_gradient.tensor_of(Pending(form.positions, form.dtype, (terms,)))


def _sum_at_every_position(share: Share, group: Group, divisor: float) -> Transfer[SparseTensor]:
    """The marks keep the pattern what the sparse algorithms make it: values would lose a stored zero."""
    form, (keys, values), _, is_padded = share
    where, device = keys[0].long(), values.device
    marks = torch.zeros(form.positions, dtype=torch.uint8, device=device).index_fill_(0, where, 1)
    marking = dist.all_reduce(marks, dist.ReduceOp.MAX, group, async_op=True)
    spread = values.new_zeros((form.positions, form.width)).index_put_((where,), values)
    summing = sum_dense(spread, form.wire, group, divisor)

    def finish() -> SparseTensor:
        if is_padded:
            ids = torch.arange(form.positions, device=device).where(marks != 0, SKIPPED)
            return _pending(PaddedTerms(ids, None, None, summing.result()), form)
        stored, total = marks.nonzero().t(), summing.result()
        return tensor_of(Rows(stored, total if stored.size(1) == len(total) else total[stored[0]]), form)

    return Transfer([marking, *summing.works], finish)


def _algorithm(form: Form, counts: Sequence[int], sketches: Sequence[Sequence[int]]) -> _traffic.Algorithm:
    union, index_bytes = _overlap.union_size(sketches, counts), len(form.key_sizes) * form.key_dtype.itemsize
    ranks, value_bytes = len(counts), form.width * form.wire.itemsize
    return _traffic.choose(
        _traffic.Sizes(ranks, sum(counts) / ranks, union, form.positions, value_bytes, index_bytes)
    )


def start_sums(
    name: str,
    claim: str | Exception,
    terms: Sequence[Term],
    group: Group,
    device: torch.device,
    divisor: float,
) -> Transfer[list[Tensor | None]]:
    """Each sum over the ranks: None if no rank has a term, and dense, in place, if any rank's term is.

    Every collective is issued before this returns, so that they keep their order among the caller's own.
    """
    ranks = group.size()
    (header, unread), size = _header(terms, ranks), 1 + _overlap.sketch_size(ranks)
    headers = agree(name, claim, [header] * ranks, group, device, unread)
    alone: dict[int, Transfer[Tensor] | Transfer[SparseTensor]] = {}
    shares: dict[_traffic.Algorithm, dict[int, Share]] = {"all_gather": {}, "by_owner": {}, "dense": {}}
    for i, (form, value, is_padded, _) in enumerate(terms):
        counts = [header[i * size] for header in headers]
        value = value.first(counts[group.rank()]) if isinstance(value, Rows) else value
        value = form.no_rows(device) if value is None else value
        if _DENSE in counts:
            dense = to_dense(tensor_of(value, form)) if isinstance(value, Rows) else value
            alone[i] = sum_dense(dense, form.wire, group, divisor)
        elif max(counts) != _ABSENT:
            assert isinstance(value, Rows)
            counts = [max(count, 0) for count in counts]
            sketches = [header[i * size + 1 : (i + 1) * size] for header in headers]
            shares[_algorithm(form, counts, sketches)][i] = Share(form, value, counts, is_padded)
    alone |= {i: _sum_at_every_position(share, group, divisor) for i, share in shares["dense"].items()}
    owned = _sum_at_owners(list(shares["by_owner"].values()), group, device, divisor)
    gathered = shares["all_gather"] | dict(zip(shares["by_owner"], owned, strict=True))
    gathering = _gather(list(gathered.values()), group, device)

    def finish() -> list[Tensor | None]:
        sums: dict[int, Tensor] = {i: transfer.result() for i, transfer in alone.items()}
        for (i, share), lists in zip(gathered.items(), gathering.result(), strict=True):
            form, by = share.form, 1 if i in shares["by_owner"] else divisor
            if share.is_padded:
                sums[i] = _pending(merged_on_gpu(lists, form, by), form)
            else:
                sums[i] = tensor_of(merged(lists, form, form.dtype, by), form)
        return [sums.get(i) for i in range(len(terms))]

    return Transfer([work for transfer in (*alone.values(), gathering) for work in transfer.works], finish)
