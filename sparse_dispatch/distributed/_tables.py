"""Embedding tables whose rows are spread over the ranks of a mesh."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparse_dispatch.distributed import _shards
from sparse_dispatch.distributed._lookups import Lookup, Options, claim_of, look_up_all, traced_lookup
from sparse_dispatch.distributed._messages import require_agreement
from sparse_dispatch.distributed._torch_internals import outside_graphs
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.features import ROWS
from sparse_dispatch.lowering.torch_internals import never_compiled

_ROWS_PER_SEED = 4096


class ShardedTable(nn.Module):
    mode, include_last_offset = ROWS, False
    _lookup_dtype: torch.dtype | None = None  # FSDP's mixed precision sets it

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        mesh: Any,
        padding_idx: int | None = None,
        *,
        average_gradients: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        ranks = _shards.group_of(name, mesh)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise OperandError(
                f"{name}: padding_idx {padding_idx} is out of range for a table of {num_embeddings} rows"
            )
        self.num_embeddings, self.embedding_dim, self.mesh = num_embeddings, embedding_dim, mesh
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.average_gradients = average_gradients
        shape = (len(self.local_rows), embedding_dim)
        self.weight = nn.Parameter(torch.empty(shape, device=device or mesh.device_type, dtype=dtype))
        require_agreement(
            name, claim_of(self.weight, Options(*self._options())), ranks, torch.device(mesh.device_type)
        )
        self._mark()
        self.reset_parameters()

    @property
    def _sharding(self) -> _shards.Sharding:
        return _shards.Sharding(self.mesh, self.num_embeddings)

    @property
    def local_rows(self) -> range:
        """The rows of the table that `weight` holds on this rank."""
        return self._sharding.own_rows

    @property
    def _own_padding(self) -> int | None:
        rows, padding = self.local_rows, self.padding_idx
        return padding - rows.start if padding is not None and padding in rows else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Standard normal. Ranks with equal seeds draw the same table, however many they are."""
        if self.weight.is_meta:
            return
        seed, rows = int(torch.randint(2**31, (), device="cpu")), self.local_rows
        generator = torch.Generator(self.weight.device)
        for first in range(rows.start - rows.start % _ROWS_PER_SEED, rows.stop, _ROWS_PER_SEED):
            block = self.weight.new_empty(
                (min(_ROWS_PER_SEED, self.num_embeddings - first), self.embedding_dim)
            )
            block.normal_(generator=generator.manual_seed(seed + first // _ROWS_PER_SEED))
            start, stop = max(first, rows.start), min(first + len(block), rows.stop)
            self.weight[start - rows.start : stop - rows.start] = block[start - first : stop - first]
        if self._own_padding is not None:
            self.weight[self._own_padding] = 0

    def _options(self) -> tuple[Any, ...]:
        pooling = self.mode, self.padding_idx, self.include_last_offset
        return self.num_embeddings, *pooling, self.average_gradients, self._lookup_dtype or self.weight.dtype

    def _lookup(self, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None) -> Lookup:
        return Lookup(self.mesh, self.weight, ids, offsets, weights, Options(*self._options()))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, local_rows={self.local_rows}"

    def _mark(self) -> None:
        _shards.mark(self.weight, self._sharding)

    # Each of the next three may leave another parameter in `weight`.
    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark()
        return self

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._mark()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (key := prefix + "weight") in state_dict:  # the dict is a copy
            state_dict[key] = self._sharding.shard(f"load_state_dict: {key}", state_dict[key].detach())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._mark()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self._sharding.whole(self.weight.detach())


class ShardedEmbedding(ShardedTable):
    """`nn.Embedding(sparse=True)`, with each rank of a 1-D DeviceMesh holding a range of the rows.

    Every rank calls it together, on ids of its own, and runs backward through the result. `weight` is this
    rank's rows. Its gradient is the average over the ranks, as DDP gives, or without `average_gradients`
    their sum. In a state dict the table is a DTensor.
    """

    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return traced_lookup(self.weight, input, None, None, self._options())
        return look_up_all([self._lookup(input)])[0]


class ShardedEmbeddingBag(ShardedTable):
    """`nn.EmbeddingBag(sparse=True)`, sharded as a ShardedEmbedding is."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        mesh: Any,
        padding_idx: int | None = None,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        average_gradients: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"average_gradients": average_gradients, "device": device, "dtype": dtype}
        super().__init__(num_embeddings, embedding_dim, mesh, padding_idx, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    @never_compiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return traced_lookup(self.weight, input, offsets, per_sample_weights, self._options())
        return look_up_all([self._lookup(input, offsets, per_sample_weights)])[0]


@outside_graphs
def look_up(tables: Sequence[ShardedTable], inputs: Sequence[Tensor | Sequence[Any]]) -> list[Tensor]:
    """`[table(*arguments) for table, arguments in zip(tables, inputs)]`, in the messages of one lookup.

    An input is a tensor of ids, or a tuple of the table's arguments. The tables' hooks do not run. A model
    that `sparse_dispatch.compile` compiles needs no such call: its lookups share messages as they are.
    """
    if len(tables := list(tables)) != len(inputs):
        raise OperandError(f"look_up: there are {len(tables)} tables, but {len(inputs)} inputs")
    if others := [type(table).__name__ for table in tables if not isinstance(table, ShardedTable)]:
        raise TypeError(f"look_up: needs sharded tables, not a {others[0]}; call that one itself")
    arguments = [(x,) if isinstance(x, Tensor) else x for x in inputs]
    return look_up_all([table._lookup(*x) for table, x in zip(tables, arguments, strict=True)])
