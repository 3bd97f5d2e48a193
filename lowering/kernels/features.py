"""A batch of embedding lookups, as the kernels are told of it. Each lookup is a *feature*."""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.kernels.index_checks import checked_offsets, ids_or_error

ROWS = "rows"  # the mode of `nn.Embedding`, in which each id is a bag
MODES = {ROWS: 0, "sum": 1, "mean": 2, "max": 3}  # as in csrc/look_up.h
FIELDS = 23  # of a feature in csrc/look_up.h


class Feature(NamedTuple):
    """The first four are positions in the batch's tensors. Without offsets, each row of 2-D ids is a bag."""

    table: int
    ids: int
    offsets: int | None
    weights: int | None
    mode: str
    padding: int | None
    closed: bool  # whether the last offset ends the last bag
    by_frequency: bool  # `scale_grad_by_freq`, which only backward heeds

    @property
    def name(self) -> str:
        return "embedding" if self.mode == ROWS else "embedding_bag"

    @property
    def is_scaled(self) -> bool:
        return self.weights is not None or self.mode == "mean"


class Output(NamedTuple):
    """Matrices joined along `dim`. A piece is the number of a feature, or ~position of a tensor to copy."""

    dim: int
    pieces: tuple[int, ...]


class Plan(NamedTuple):
    features: tuple[Feature, ...]
    outputs: tuple[Output, ...]

    def __str__(self) -> str:
        return repr(tuple(tuple(map(tuple, part)) for part in self))


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Plan:
    features, outputs = ast.literal_eval(text)
    return Plan(tuple(Feature(*x) for x in features), tuple(Output(*x) for x in outputs))


class Place(NamedTuple):
    """Where a piece lies in the outputs, and its number of ids."""

    output: int
    row: Any
    column: Any
    bags: Any
    width: Any
    nnz: Any

    def within(self, outputs: Sequence[Any]) -> Tensor:
        matrix: Tensor = outputs[self.output].narrow(0, self.row, self.bags)
        return matrix.narrow(1, self.column, self.width)


def arrange(plan: Plan, tensors: Sequence[Any]) -> tuple[list[tuple[Any, Any]], dict[int, Place]]:
    """The shape of each output, and the place of each piece. It reads shapes alone, which may be symbols."""
    shapes, places, features = [], {}, plan.features
    for output, (dim, pieces) in enumerate(plan.outputs):
        row = column = bags = width = 0
        for piece in pieces:
            if piece < 0:
                (bags, width), nnz = tensors[~piece].shape, 0
            else:
                table, ids, offsets, _, _, _, closed, _ = features[piece]
                shape, width = tensors[ids].shape, tensors[table].shape[1]
                bags, nnz = shape[0] if offsets is None else tensors[offsets].shape[0], math.prod(shape)
                bags = bags - 1 if closed else bags
            places[piece] = Place(output, row, column, bags, width, nnz)
            if dim:
                column = column + width
            else:
                row = row + bags
        shapes.append((bags, column) if dim else (row, width))
    return shapes, places


class Results(NamedTuple):
    """All but the outputs are for backward, and list the ids of one feature after another."""

    outputs: Sequence[Tensor]
    entries: Tensor | None  # 2 x ids: a copy of each, or SKIPPED if it is padding or in no bag, and its bag
    scales: Tensor | None  # of each id's row in its bag, if any feature is scaled
    winners: dict[int, Tensor]  # for a feature of the mode max, the id that gave each element, or -1


# Gives the outputs and the other Results in one list. None if the tensors do not suit it, or an index is bad.
PreparedLookUp = Callable[[Sequence[Tensor]], list[Tensor] | None]


def fields_of(plan: Plan, tensors: Sequence[Tensor], places: dict[int, Place], results: Results) -> list[int]:
    """The features of csrc/look_up.h, end to end. Tables have whole rows, and weights are 1-D."""
    outputs = [(x.data_ptr(), x.size(1)) for x in results.outputs]
    fields, first, itemsize, winners = list[int](), 0, results.outputs[0].itemsize, results.winners
    for number, feature in enumerate(plan.features):
        at_table, at_ids, at_offsets, at_weights, mode, padding, closed, _ = feature
        output, row, column, bags, width, nnz = places[number]
        table, ids, (out, out_stride) = tensors[at_table], tensors[at_ids], outputs[output]
        rows, strides, bag_size = table.size(0), ids.stride(), nnz // bags if bags else 0
        fields += table.data_ptr(), table.stride(0), rows, width
        if len(strides) == 1 or bag_size == 1:
            fields += ids.data_ptr(), strides[0], 0, ids.itemsize
        else:
            fields += ids.data_ptr(), strides[1], strides[0] - bag_size * strides[1], ids.itemsize
        if at_offsets is None:
            fields += 0, 0, 0
        else:
            offsets = tensors[at_offsets]
            fields += offsets.data_ptr(), offsets.stride(0), offsets.itemsize
        fields += (
            (0, 0) if at_weights is None else (tensors[at_weights].data_ptr(), *tensors[at_weights].stride())
        )
        fields += bags + closed, bag_size, bags, nnz, first, MODES[mode]
        fields += (
            -1 if padding is None else padding % rows,
            out + (row * out_stride + column) * itemsize,
            out_stride,
            winners[number].data_ptr() if number in winners else 0,
        )
        first += nnz
    return fields


def checked_ids(ids: Tensor, rows: int, name: str) -> Tensor:
    """An int64 copy. The host waits for it."""
    problem = f"{name}: id {{}} (at position {{}}) is out of range for a table of {rows} rows".format
    return ids_or_error(ids, rows, torch.int64, problem)


def checked_bags(offsets: Tensor, nnz: int) -> Tensor:
    """The start of each bag, and then the number of ids. The host waits for it."""
    if not offsets.numel():
        return offsets.new_zeros(1, dtype=torch.int64)
    if int(offsets[-1]) > nnz:
        raise PatternError(f"embedding_bag: the last offset, {int(offsets[-1])}, is past the {nnz} ids")
    closed = torch.cat([offsets.long(), offsets.new_full((1,), nnz, dtype=torch.int64)])
    try:
        return checked_offsets(closed, offsets.numel(), nnz, "bag", torch.int64, wait=True)
    except PatternError as error:
        raise PatternError(f"embedding_bag: {error}") from None


def check(feature: Feature, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Its ids and its offsets, as the two functions above give them."""
    ids = checked_ids(tensors[feature.ids].flatten(), tensors[feature.table].size(0), feature.name)
    return ids, None if feature.offsets is None else checked_bags(tensors[feature.offsets], len(ids))
