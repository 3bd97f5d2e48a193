"""The lookups in Dynamo's graphs."""

import inspect
from typing import Any

from torch.fx import Node

from sparse_dispatch._embeddings.functional import LOOKUPS, REQUESTS, table_and_flag

_SIGNATURES = {name: inspect.signature(request) for name, request in REQUESTS.items()}


def arguments_of(node: Node) -> dict[str, Any]:
    """Those that a lookup was given, by name."""
    given = {name: x for name, x in node.kwargs.items() if name != "site"}
    return _SIGNATURES[node.target.__name__].bind(*node.args, **given).arguments  # type: ignore[union-attr]


def is_lookup(node: Node) -> bool:
    return node.target in LOOKUPS.values()


def table_of(node: Node) -> Any:
    return table_and_flag(node.target, node.args, node.kwargs)[0] if is_lookup(node) else None
