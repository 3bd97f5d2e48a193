"""The bytes that a rank sends in each all-reduce, and the choice among them. Sizes may be sympy symbols."""

from typing import Any, Literal, NamedTuple

Algorithm = Literal["all_gather", "by_owner", "dense"]

# What waiting for one more round of messages is worth: about 50 microseconds at 10 Gbit/s.
ROUND_BYTES = 1 << 16
ROUNDS: dict[Algorithm, int] = {"all_gather": 1, "by_owner": 4, "dense": 2}


class Sizes(NamedTuple):
    """An entry is an index and its values: a row of a table, a block, or one number."""

    ranks: Any
    entries: Any  # distinct ones on each rank, on average
    union: Any  # distinct ones over all ranks
    positions: Any  # the entries of a full tensor
    value_bytes: Any  # of one entry
    index_bytes: Any


def uniform_union(ranks: Any, entries: Any, positions: Any) -> Any:
    """The union to expect if each rank draws its entries evenly. Skewed draws overlap more."""
    return positions * (1 - (1 - entries / positions) ** ranks)


def bytes_by_algorithm(sizes: Sizes) -> dict[Algorithm, Any]:
    """Without the headers, whose size depends only on the number of ranks."""
    ranks, entries, union, positions, value_bytes, index_bytes = sizes
    entry_bytes, elsewhere = value_bytes + index_bytes, (ranks - 1) / ranks
    return {
        "all_gather": (ranks - 1) * entries * entry_bytes,
        "by_owner": elsewhere * (entries + union) * entry_bytes,
        "dense": 2 * elsewhere * positions * (value_bytes + 1),  # a byte says whether a position is stored
    }


def conditions(sizes: Sizes) -> dict[Algorithm, Any]:
    """The first algorithm whose condition holds is the one that runs."""
    gather, owner, dense = (
        sent + ROUNDS[name] * ROUND_BYTES for name, sent in bytes_by_algorithm(sizes).items()
    )
    return {"all_gather": (gather <= owner) & (gather <= dense), "by_owner": owner <= dense, "dense": True}


def choose(sizes: Sizes) -> Algorithm:
    """For numbers."""
    return next(name for name, holds in conditions(sizes).items() if holds)


def bytes_sent(sizes: Sizes) -> Any:
    """By the algorithm that is chosen: a number, or for symbols a `sympy.Piecewise`."""
    sent = bytes_by_algorithm(sizes)
    if all(isinstance(size, int | float) for size in sizes):
        return sent[choose(sizes)]
    import sympy  # slow to import, and whoever has symbols has done so

    return sympy.Piecewise(*[(sent[name], holds) for name, holds in conditions(sizes).items()])
