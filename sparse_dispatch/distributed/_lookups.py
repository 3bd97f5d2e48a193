"""Lookups in sharded tables. Any number of them take one header, and one message each of ids and of rows.

Each id becomes a key that sorts by its owner, then its table, then its row, with the tables in the order of
their widths. The rows of one width that arrive form one matrix, in which the bags are then pooled.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._embeddings.functional import REQUESTS
from sparse_dispatch._embeddings.lookup import Join, Request, look_up, look_up_together
from sparse_dispatch.distributed import _halo
from sparse_dispatch.distributed._messages import INPUT_ERRORS
from sparse_dispatch.distributed._shards import Sharding, sharding_of
from sparse_dispatch.distributed._torch_internals import outside_graphs
from sparse_dispatch.lowering.dtypes import INDICES, name_of
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.features import ROWS
from sparse_dispatch.lowering.primitives.group import group


class Options(NamedTuple):
    rows: int  # of the whole table
    mode: str
    padding: int | None
    closed: bool  # `include_last_offset`
    averages: bool
    dtype: torch.dtype  # in which rows travel and are pooled

    @property
    def name(self) -> str:
        return "ShardedEmbedding" if self.mode == ROWS else "ShardedEmbeddingBag"


class Lookup(NamedTuple):
    mesh: Any
    shard: Tensor
    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    options: Options


def claim_of(shard: Tensor, options: Options) -> str:
    return (
        f"a table with shape {(options.rows, shard.size(1))}, dtype {name_of(shard.dtype)}, "
        f"padding_idx {options.padding}, "
        f"{'with' if shard.requires_grad and torch.is_grad_enabled() else 'without'} a gradient"
    )


def request_of(lookup: Lookup) -> Request:
    """In a table of all the rows and no columns."""
    _, shard, ids, offsets, weights, options = lookup
    if ids.dtype not in INDICES or ids.device != shard.device:
        problem = f"the ids must be int32 or int64 on {shard.device}, not {ids.dtype} on {ids.device}"
        raise OperandError(f"{options.name}: {problem}")
    table = shard.new_empty((options.rows, 0), dtype=options.dtype)
    if options.mode == ROWS:
        return REQUESTS["embedding"](ids, table)
    given = {"per_sample_weights": weights, "include_last_offset": options.closed}
    return REQUESTS["embedding_bag"](ids, table, offsets, mode=options.mode, **given)


def _each(requests: Sequence[Request]) -> tuple[Tensor, ...]:
    if len(requests) == 1:
        return (look_up(requests[0]),)
    return look_up_together(requests, [Join(0, (n,), None) for n in range(len(requests))], [])


def _as_dense(gradient: Tensor | None) -> Tensor | None:
    """A lookup in the fetched rows gives them a sparse gradient, which stores just about all of them."""
    return gradient if gradient is None else wrap_tensor(gradient).to_dense()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class _Batch:
    """Of lookups on one mesh, in the order of their widths. A *segment* has one rank's keys of one width."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self.lookups, self.ranks, self.device = lookups, lookups[0].mesh.size(), lookups[0].shard.device
        self.chunks = [max(-(-x.options.rows // self.ranks), 1) for x in lookups]
        *self.starts, self.span = itertools.accumulate(self.chunks, initial=0)
        self.members: dict[int, list[int]] = defaultdict(list)  # by their width
        for number, lookup in enumerate(lookups):
            self.members[lookup.shard.size(1)].append(number)
        self.widths, self.firsts = list(self.members), [self.starts[n[0]] for n in self.members.values()]

    def _listed(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self.device)

    def _segments(self, keys: Tensor) -> Tensor:
        firsts = [rank * self.span + first for rank in range(self.ranks) for first in self.firsts]
        return torch.searchsorted(self._listed(firsts), keys, right=True) - 1

    def _counts(self, segments: Tensor) -> Tensor:
        """Ranks x widths, of sorted segments."""
        bounds = torch.arange(self.ranks * len(self.widths) + 1, device=self.device)
        return torch.searchsorted(segments, bounds).diff().view(self.ranks, -1)

    def keys(self, requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
        """The distinct ones, and the place of each id among them."""
        ids, counts = _joined([x.ids.flatten().long() for x in requests]), [x.ids.numel() for x in requests]
        if len(requests) > 1:  # those of one table are its ids
            numbers = self._listed([self.chunks, self.starts])  # type: ignore[list-item]
            chunks, starts = numbers.repeat_interleave(self._listed(counts), 1, output_size=len(ids))
            ids = ids + ids // chunks * (self.span - chunks) + starts
        groups = group([ids], [self.ranks * self.span])
        return groups.distinct[0], groups.of_each_entry()

    def _own_rows(self, number: int, ids: Tensor) -> Request:
        mesh, shard, *_, options = self.lookups[number]
        rows, padding = Sharding(mesh, options.rows).own_rows, options.padding
        padding = padding - rows.start if padding is not None and padding in rows else None
        return REQUESTS["embedding"](ids, shard, padding)

    def answer(self, asked: Tensor, counts: Sequence[int]) -> tuple[Tensor, list[int]]:
        """The rows for these keys, of which each rank sent so many; and how many elements go to each."""
        if len(self.lookups) == 1:
            rows = look_up(self._own_rows(0, asked)).to(self.lookups[0].options.dtype)
            return rows.flatten(), [count * rows.size(1) for count in counts]
        asked, starts = asked.long(), self._listed(self.starts)
        tables, order = (torch.searchsorted(starts, asked, right=True) - 1).sort(stable=True)
        sizes = torch.searchsorted(tables, torch.arange(len(starts) + 1, device=self.device)).diff().tolist()
        requests = list(
            itertools.starmap(self._own_rows, enumerate((asked[order] - starts[tables]).split(sizes)))
        )
        joins = [Join(0, n, (sum(sizes[i] for i in n), width)) for width, n in self.members.items()]
        matrices, pieces = look_up_together(requests, joins, []), []
        senders = torch.repeat_interleave(self._listed(counts), output_size=len(asked))
        lengths = self._counts(self._segments(asked + senders * self.span))
        orders = order.split([len(matrix) for matrix in matrices])
        for join, matrix, places, split in zip(joins, matrices, orders, lengths.t().tolist(), strict=True):
            matrix = matrix.index_select(0, places.argsort()) if len(join.pieces) > 1 else matrix
            pieces.append(
                matrix.to(self.lookups[0].options.dtype).flatten().split([n * matrix.size(1) for n in split])
            )
        by_rank = list(zip(*pieces, strict=True))
        return torch.cat([x for own in by_rank for x in own]), [sum(map(len, own)) for own in by_rank]

    def fetch(self, message: Tensor, route: _halo.Route, wanted: Tensor) -> tuple[list[Tensor], Tensor]:
        """A matrix for each width, and the row in it for each wanted key. Padding gets a spare first row."""
        divisor, widths = self.ranks if self.lookups[0].options.averages else 1, self.widths
        spare = int(any(x.options.mode != ROWS and x.options.padding is not None for x in self.lookups))
        rows = torch.arange(spare, spare + len(wanted), device=self.device)
        if len(widths) == 1:
            counts = [[count] for count in route.received]
        else:
            found = self._counts(segments := self._segments(wanted))
            counts, rows = (
                found.tolist(),
                rows + (found.cumsum(0).flatten() - found.flatten().cumsum(0))[segments],
            )
        sizes = [list(map(operator.mul, own, widths)) for own in counts]
        arrived = _halo.deliver(message, route._replace(received=list(map(sum, sizes))), divisor)
        pieces, matrices = arrived.split([n for own in sizes for n in own]) if widths[1:] else [arrived], []
        for i, width in enumerate(widths):
            matrix = _joined([*[arrived.new_zeros(width)] * spare, *pieces[i :: len(widths)]])
            matrices.append(matrix.view(spare + sum(own[i] for own in counts), width))
            if matrix.requires_grad:
                matrices[-1].register_hook(_as_dense)
        return matrices, rows


def _pooling(request: Request, padding: int | None, matrix: Tensor, places: Tensor) -> Request:
    (mode, _, *options), places = request.options, places.view(request.ids.shape)
    if mode == ROWS or padding is None:  # the owner drops the gradient of the padding row
        return request._replace(table=matrix, ids=places)
    return request._replace(table=matrix, ids=places * (request.ids != padding), options=(mode, 0, *options))


def _look_up_alike(lookups: Sequence[Lookup]) -> tuple[Tensor, ...]:
    batch, first = _Batch(lookups), lookups[0]
    claim: str | Exception = " and ".join(claim_of(x.shard, x.options) for x in lookups)
    wanted = first.shard.new_empty(0, dtype=torch.int64)
    try:
        requests = list(map(request_of, lookups))
        with torch.no_grad():  # to find a bad index while the others can be told
            _each(requests)
        wanted, places = batch.keys(requests)
    except INPUT_ERRORS as error:
        claim = error
    bounds = [rank * batch.span for rank in range(batch.ranks + 1)]
    asked, route = _halo.request(first.options.name, claim, wanted, bounds, first.mesh.get_group())
    message, sent = batch.answer(asked, route.sent)
    matrices, rows = batch.fetch(message, route._replace(sent=sent), wanted)
    by_width, lists = dict(zip(batch.widths, matrices, strict=True)), [x.ids.numel() for x in requests]
    return _each(
        [
            _pooling(request, x.options.padding, by_width[x.shard.size(1)], own)
            for x, request, own in zip(lookups, requests, rows[places].split(lists), strict=True)
        ]
    )


def look_up_all(lookups: Sequence[Lookup]) -> list[Tensor]:
    kinds: dict[Any, list[int]] = defaultdict(list)
    for number, (mesh, shard, *_, options) in enumerate(lookups):
        kinds[mesh.get_group(), shard.device, shard.dtype, options.dtype, options.averages].append(number)
    results: dict[int, Tensor] = {}
    for numbers in kinds.values():
        numbers.sort(key=lambda number: lookups[number].shard.size(1))
        results |= zip(numbers, _look_up_alike([lookups[number] for number in numbers]), strict=True)
    return [results[number] for number in range(len(lookups))]


def look_up_marked(calls: Sequence[Any]) -> list[Tensor]:
    """Each has the arguments of `traced_lookup`."""
    lookups = []
    for shard, *arguments, options in calls:
        if (sharding := sharding_of(shard)) is None:
            raise OperandError(f"{Options(*options).name}: a compiled lookup needs the table's own weight")
        lookups.append(Lookup(sharding.mesh, shard, *arguments, Options(*options)))  # type: ignore[call-arg]
    return look_up_all(lookups)


@outside_graphs
def traced_lookup(shard: Tensor, ids: Tensor, offsets: Any, weights: Any, options: Any) -> Tensor:
    """What Dynamo sees of a lookup. Our backend takes it out of the graph, and any other breaks there."""
    return look_up_marked([(shard, ids, offsets, weights, options)])[0]
