"""The three all-reduce algorithms of `_traffic`. Several tensors share the messages of the sparse two."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_dispatch._core.entries import to_dense
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.distributed import _overlap, _traffic
from sparse_dispatch.distributed._messages import Group, Part, Transfer, agree, exchange, swap_numbers
from sparse_dispatch.distributed._rows import Form, Rows, merged, rows_of, tensor_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype

# In a header, in place of a number of entries.
_ABSENT, _DENSE = -1, -2


class Term(NamedTuple):
    """This rank's share of one sum. Other ranks may have another kind of `value`."""

    form: Form
    value: Rows | Tensor | None

    @staticmethod
    def of(x: Tensor | None, form: Form) -> "Term":
        return Term(form, rows_of(x, form) if isinstance(x, SparseTensor) else x)

    def header(self, ranks: int) -> list[int]:
        size = _overlap.sketch_size(ranks)
        if isinstance(self.value, Rows):
            return [len(self.value.values), *_overlap.sketch(self.value.keys, size)]
        return [_ABSENT if self.value is None else _DENSE, *_overlap.sketch(None, size)]


class Share(NamedTuple):
    """This rank's rows of a tensor, and how many every rank has."""

    form: Form
    rows: Rows
    counts: Sequence[int]


def _swap_rows(
    outgoing: Sequence[Sequence[Rows]], forms: Sequence[Form], counts: Sequence[Sequence[int]], group: Group
) -> Transfer[list[list[Rows]]]:
    """`outgoing` and `counts` go by rank and then by tensor; the result by tensor and then by rank."""
    incoming = [
        [part for form, n in zip(forms, row, strict=True) for part in form.parts(n)] for row in counts
    ]
    flat = {
        id(lists): list(itertools.chain.from_iterable(lists)) for lists in outgoing
    }  # equal ones stay one
    return exchange(
        [flat[id(lists)] for lists in outgoing], incoming, group, outgoing[0][0].values.device
    ).then(lambda received: [[Rows(*got[2 * i : 2 * i + 2]) for got in received] for i in range(len(forms))])


def _gather(shares: Sequence[Share], group: Group) -> Transfer[list[list[Rows]]]:
    """For each tensor, the rows of every rank."""
    if not shares:
        return Transfer([], list)
    forms, rows, counts = zip(*shares, strict=True)
    return _swap_rows([rows] * group.size(), forms, list(zip(*counts, strict=True)), group)


def _split_by_owner(rows: Rows, ranks: int) -> list[Rows]:
    owners = _overlap.hashes(rows.keys) % ranks  # ranges of keys would leave the popular ones to one rank
    order, counts = owners.argsort(stable=True), owners.bincount(minlength=ranks).tolist()
    return list(map(Rows, rows.keys[:, order].split(counts, 1), rows.values[order].split(counts)))


def _sum_at_owners(shares: Sequence[Share], group: Group, divisor: float) -> list[Share]:
    """Afterwards each key is on one rank, with its total."""
    if not shares:
        return []
    forms, ranks, device = [share.form for share in shares], group.size(), shares[0].rows.values.device
    outgoing = list(zip(*(_split_by_owner(share.rows, ranks) for share in shares), strict=True))
    counts = swap_numbers([[len(rows.values) for rows in lists] for lists in outgoing], group, device)
    totals = []
    for form, lists in zip(forms, _swap_rows(outgoing, forms, counts, group).result(), strict=True):
        keys, values = merged(lists, form, form.wire, divisor)
        totals.append(Rows(keys.to(form.key_dtype), values))
    counts = swap_numbers([[len(rows.values) for rows in totals]] * ranks, group, device)
    return list(map(Share, forms, totals, zip(*counts, strict=True)))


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
    totals = exchange([[mine.to(wire)]] * ranks, parts, group, x.device)
    return totals.then(lambda received: finish(torch.cat([chunk for (chunk,) in received]), 1))


def _sum_at_every_position(share: Share, group: Group, divisor: float) -> Transfer[SparseTensor]:
    """The marks keep the pattern what the sparse algorithms make it: values would lose a stored zero."""
    form, (keys, values), _ = share
    where, device = keys[0].long(), values.device
    marks = torch.zeros(form.positions, dtype=torch.uint8, device=device).index_fill_(0, where, 1)
    marking = dist.all_reduce(marks, dist.ReduceOp.MAX, group, async_op=True)
    spread = values.new_zeros((form.positions, form.width)).index_put_((where,), values)
    summing = sum_dense(spread, form.wire, group, divisor)

    def finish() -> SparseTensor:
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
    header = [number for term in terms for number in term.header(ranks)]
    headers, size = agree(name, claim, [header] * ranks, group, device), 1 + _overlap.sketch_size(ranks)
    alone: dict[int, Transfer[Tensor] | Transfer[SparseTensor]] = {}
    shares: dict[_traffic.Algorithm, dict[int, Share]] = {"all_gather": {}, "by_owner": {}, "dense": {}}
    for i, (form, value) in enumerate(terms):
        counts = [header[i * size] for header in headers]
        value = form.no_rows(device) if value is None else value
        if _DENSE in counts:
            dense = to_dense(tensor_of(value, form)) if isinstance(value, Rows) else value
            alone[i] = sum_dense(dense, form.wire, group, divisor)
        elif max(counts) != _ABSENT:
            assert isinstance(value, Rows)
            counts = [max(count, 0) for count in counts]
            sketches = [header[i * size + 1 : (i + 1) * size] for header in headers]
            shares[_algorithm(form, counts, sketches)][i] = Share(form, value, counts)
    alone |= {i: _sum_at_every_position(share, group, divisor) for i, share in shares["dense"].items()}
    owned = _sum_at_owners(list(shares["by_owner"].values()), group, divisor)
    gathered = shares["all_gather"] | dict(zip(shares["by_owner"], owned, strict=True))
    gathering = _gather(list(gathered.values()), group)

    def finish() -> list[Tensor | None]:
        sums: dict[int, Tensor] = {i: transfer.result() for i, transfer in alone.items()}
        for (i, share), lists in zip(gathered.items(), gathering.result(), strict=True):
            total = merged(lists, share.form, share.form.dtype, 1 if i in shares["by_owner"] else divisor)
            sums[i] = tensor_of(total, share.form)
        return [sums.get(i) for i in range(len(terms))]

    return Transfer([work for transfer in (*alone.values(), gathering) for work in transfer.works], finish)
