"""The lookups in Dynamo's graphs, and what they may be moved past."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._embeddings.functional import LOOKUPS, REQUESTS, table_and_flag
from sparse_dispatch.lowering.torch_internals import leaves, storage_of

_HIDDEN_EFFECTS = re.compile("norm|dropout|rand|bernoulli|multinomial")  # on statistics, or on the generator
_SIGNATURES = {name: inspect.signature(request) for name, request in REQUESTS.items()}


def arguments_of(node: Node) -> dict[str, Any]:
    """Those that a lookup was given, by name."""
    given = {name: x for name, x in node.kwargs.items() if name != "site"}
    return _SIGNATURES[node.target.__name__].bind(*node.args, **given).arguments  # type: ignore[union-attr]


def is_lookup(node: Node) -> bool:
    return node.target in LOOKUPS.values()


def table_of(node: Node) -> Any:
    return table_and_flag(node.target, node.args, node.kwargs)[0] if is_lookup(node) else None


def storages_of(nodes: Sequence[Node]) -> Iterator[int]:
    for x in leaves([graphs.example_of(node) for node in nodes]):
        if isinstance(x, Tensor):
            yield storage_of(getattr(x, "_stored", x))


def is_pure(node: Node) -> bool:
    if is_lookup(node):
        return arguments_of(node).get("max_norm") is None
    has_subgraph = any(x.op == "get_attr" and graphs.example_of(x) is None for x in node.all_input_nodes)
    return not has_subgraph and graphs.is_pure(node)


def changes_mode(node: Node) -> bool:
    """Of a node that is not pure."""
    is_assertion = re.search("check|assert", graphs.name_of(node))
    return not (is_assertion or any(map(graphs.is_dense, node.all_input_nodes)))


def has_hidden_effects(node: Node) -> bool:
    return bool(_HIDDEN_EFFECTS.search(graphs.name_of(node)))
