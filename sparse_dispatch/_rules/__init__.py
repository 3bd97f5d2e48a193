"""The operators of SparseTensor, one file for each family."""

from sparse_dispatch._rules import (  # noqa: F401
    accessors,
    accumulation,
    arithmetic,
    conversions,
    copies,
    pointwise,
    products,
    reductions,
    serialization,
    shapes,
)
