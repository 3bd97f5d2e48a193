"""Changes to a graph that can still be taken back."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import Size, is_tensor, plain, shape_of
from sparse_dispatch.lowering.passes.zeros.views import shows_broadcasts
from sparse_dispatch.lowering.torch_internals import hint_of, leaves

aten = torch.ops.aten

_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


class Draft(Builder):
    """It adds no node twice. Sizes come from the graph's inputs, so that they keep no tensor alive."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._originals = set(graph.nodes)
        self._made: dict[str, Node] = {}
        self._replaced: dict[Node, tuple[Any, Any, Any]] = {}
        inputs = [
            x for x in graph.find_nodes(op="placeholder") if isinstance(x.meta.get("val"), torch.SymInt)
        ]
        self._symbols = {plain(x.meta["val"]): x for x in inputs[::-1] if hint_of(x.meta["val"]) is not None}

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        self.cursor = node
        with super().before(node):
            yield

    def _move_up(self, node: Node) -> None:
        if node > self.cursor:
            for x in node.all_input_nodes:
                self._move_up(x)
            self.cursor.prepend(node)
            node.meta.pop("partitioner_tag", None)
            node.meta.update(self._meta)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        if (key := repr((target, args, kwargs))) in self._made:
            self._move_up(self._made[key])
        else:
            self._made[key] = super().call(target, *args, **kwargs)
        return self._made[key]

    def can_state(self, size: Size) -> bool:
        if isinstance(size, int) or size.is_Integer or size in self._symbols:
            return True
        is_known = type(size).__name__ in _ARITHMETIC or (size.is_Pow and size.exp.is_positive)
        return is_known and all(map(self.can_state, size.args))

    def has_known_sizes(self, node: Node) -> bool:
        tensors = [x for x in (node, *node.all_input_nodes) if is_tensor(x)]
        sizes = [size for x in tensors for size in shape_of(x)]
        return 0 not in sizes and all(map(self.can_state, sizes)) and all(map(shows_broadcasts, tensors))

    def size(self, size: Size) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self._symbols:
            return self._symbols[size]
        terms = [size.base] * int(size.exp) if size.is_Pow else size.args
        combine = functools.partial(self.call, _ARITHMETIC["Mul" if size.is_Pow else type(size).__name__])
        return functools.reduce(combine, map(self.size, terms))

    def hint(self, size: Size) -> int:
        """In the call that is being compiled."""
        if isinstance(size, int):
            return size
        return int(size.subs({symbol: hint_of(x.meta["val"]) for symbol, x in self._symbols.items()}))

    def stand_in(self, shape: list[Size], dtype: torch.dtype, *inputs: Any) -> Node:
        """A contiguous tensor that depends on the inputs, and is to be replaced."""
        sizes = [*map(self.size, shape)]
        node = super().call(aten.empty.memory_format, sizes, dtype=dtype, device=self._example.device)
        node.args, node.kwargs = tuple(x for x in leaves(inputs) if isinstance(x, Node)), {}
        return node

    def replace(self, node: Node, new: Node) -> None:
        """The node stays as another name for the new one, so that whoever holds it need not be told."""
        self._replaced.setdefault(node, (node.target, node.args, node.kwargs))
        node.target, node.args, node.kwargs = aten.alias.default, (new,), {}

    def is_replaced(self, node: Node) -> bool:
        return node in self._replaced

    def discard(self) -> None:
        for node, before in self._replaced.items():
            node.target, node.args, node.kwargs = before
        for node in reversed(self.graph.nodes):
            if node not in self._originals:
                self.graph.erase_node(node)

    def commit(self) -> None:
        for node in self.graph.find_nodes(op="call_function", target=aten.sym_size.int):
            if self.can_state(size := plain(node.meta["val"])):
                with self.before(node.all_input_nodes[0]), self.graph.inserting_before(node):
                    self.cursor = node
                    if isinstance(stated := self.size(size), Node):
                        node.replace_all_uses_with(stated)
        for node in self._replaced:
            node.replace_all_uses_with(node.all_input_nodes[0])
        self.tidy()
