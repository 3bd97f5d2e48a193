"""Embedding tables whose rows are spread over the ranks of a mesh."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparse_dispatch._embeddings import functional
from sparse_dispatch.distributed import _halo, _shards
from sparse_dispatch.distributed._messages import INPUT_ERRORS, require_agreement
from sparse_dispatch.distributed._torch_internals import outside_graphs
from sparse_dispatch.lowering.dtypes import INDICES, name_of
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.bags import checked_ids
from sparse_dispatch.lowering.primitives.group import group

_ROWS_PER_SEED = 4096

# Takes the ids as places among the fetched rows, those rows, and the place of the padding row.
Lookup = Callable[[Tensor, Tensor, int | None], Tensor]


class _ShardedTable(nn.Module):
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
        require_agreement(name, self._claim(), ranks, torch.device(mesh.device_type))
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

    def _claim(self) -> str:
        shape, tracks = (self.num_embeddings, self.embedding_dim), self.weight.requires_grad
        return (
            f"a table with shape {shape}, dtype {name_of(self.weight.dtype)}, "
            f"padding_idx {self.padding_idx}, "
            f"{'with' if tracks and torch.is_grad_enabled() else 'without'} a gradient"
        )

    def _look_up(self, input: Tensor, lookup: Lookup) -> Tensor:
        name, sharding = type(self).__name__, self._sharding
        claim: str | Exception = self._claim()
        wanted = self.weight.new_empty(0, dtype=torch.int64)
        try:
            if input.dtype not in INDICES or input.device != wanted.device:
                raise OperandError(
                    f"{name}: the ids must be int32 or int64 on {wanted.device}, not {input.dtype} on "
                    f"{input.device}"
                )
            groups = group([checked_ids(input.flatten(), sharding.rows, name)], [sharding.rows])
            wanted, places = groups.distinct[0], groups.of_each_entry().view(input.shape)
            with torch.no_grad():  # on rows of no width, to find a bad argument while the others can be told
                lookup(places, self.weight.new_empty((len(wanted), 0)), None)
        except INPUT_ERRORS as error:
            claim = error
        asked, route = _halo.request(name, claim, wanted, sharding.bounds, sharding.group)
        rows = functional.embedding(asked, self.weight, self._own_padding)
        rows = _halo.deliver(rows, route, self.mesh.size() if self.average_gradients else 1)
        padding = (
            [] if self.padding_idx is None else (wanted == self.padding_idx).nonzero().flatten().tolist()
        )
        return lookup(places, rows, padding[0] if padding else None)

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


class ShardedEmbedding(_ShardedTable):
    """`nn.Embedding(sparse=True)`, with each rank of a 1-D DeviceMesh holding a range of the rows.

    Every rank calls it together, on ids of its own, and runs backward through the result. `weight` is this
    rank's rows. Its gradient is the average over the ranks, as DDP gives, or without `average_gradients`
    their sum. In a state dict the table is a DTensor.
    """

    @outside_graphs
    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input, functional.embedding)


class ShardedEmbeddingBag(_ShardedTable):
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

    @outside_graphs
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        def pool(places: Tensor, rows: Tensor, padding: int | None) -> Tensor:
            return functional.embedding_bag(
                places,
                rows,
                offsets,
                mode="mean" if self.mode == "max" and not len(rows) else self.mode,  # max would read row 0
                per_sample_weights=per_sample_weights,
                include_last_offset=self.include_last_offset,
                padding_idx=padding,
            )

        return self._look_up(input, pool)
