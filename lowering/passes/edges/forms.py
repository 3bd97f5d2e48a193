"""The ways in which an ATen graph gathers rows by an index, and scatters them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from sparse_dispatch.lowering.dtypes import FLOATS, INDICES
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.passes.pointwise import CAST, constant_of, operation_of
from sparse_dispatch.lowering.primitives import indices, segment_reduce
from sparse_dispatch.lowering.torch_internals import hint_of, is_surely_contiguous, leaves, storage_of

aten = torch.ops.aten

Size = Any  # an int or a sympy expression, so that == neither guesses nor guards

_RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.alias, aten.clone)
_IF_SAME_SIZE = (aten.expand, aten.repeat, aten.slice, aten.select, aten.permute)
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}
_IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}
COMBINED_WITH_START = {"sum": aten.add.Tensor, "max": aten.maximum.default, "min": aten.minimum.default}
_USUAL_DEGREE = 8
_CACHED_BYTES = 1 << 20


def plain(size: int | torch.SymInt) -> Size:
    expression = size if isinstance(size, int) else size.node.expr
    return int(expression) if isinstance(expression, int) or expression.is_Integer else expression


def value_of(node: Node) -> Tensor:
    value: Tensor = node.meta["val"]
    return value


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def shape_of(node: Any) -> tuple[Size, ...]:
    return tuple(map(plain, value_of(node).shape))


def columns_of(node: Node) -> Size:
    return math.prod(shape_of(node)[1:])


def can_view(node: Node, shape: Sequence[Size]) -> bool:
    def long_dims(sizes: Sequence[Size]) -> list[Size]:
        return [n for n in sizes if n != 1]

    return is_surely_contiguous(value_of(node)) or long_dims(shape_of(node)) == long_dims(shape)


def storages_of(node: Node) -> set[int]:
    return {storage_of(t) for t in leaves(node.meta.get("val")) if isinstance(t, Tensor)}


def returned_storages(graph: Graph) -> set[int]:
    return {storage for x in graph.output_node().all_input_nodes for storage in storages_of(x)}


def is_backward(node: Node) -> bool:
    return "backward" in str(node.meta.get("partitioner_tag"))


def is_incoming_gradient(node: Node) -> bool:
    return node.op == "placeholder" and hasattr(node.meta.get("desc"), "output")


def reshaped_from(node: Node) -> Node | None:
    """Its input, if that has the same elements in the same order, and the same rows."""
    operation, source = operation_of(node), node.args[0] if node.args else None
    if operation not in (*_RESHAPES, *_IF_SAME_SIZE) or not is_tensor(source):
        return None
    assert isinstance(source, Node)
    old, new = shape_of(source), shape_of(node)
    if operation is aten.permute:
        moved = [dim % len(old) for dim in node.args[1] if old[dim] != 1]  # type: ignore[union-attr, operator, index]
        if moved != sorted(moved):
            return None
    same = old[:1] == new[:1] and math.prod(old) == math.prod(new)
    return source if same and value_of(source).dtype == value_of(node).dtype else None


def unreshaped(node: Node) -> Node:
    while source := reshaped_from(node):
        node = source
    return node


def filling_of(node: Any) -> float | None:
    while isinstance(node, Node) and operation_of(node) in (*_RESHAPES, aten.expand, aten.permute):
        if node.target is aten.view.dtype:
            return None
        node = node.args[0]
    if isinstance(node, Node) and operation_of(node) is aten.index_put:
        return 0.0 if filling_of(node.args[0]) == filling_of(node.args[2]) == 0 else None
    return constant_of(node)


@dataclass(frozen=True)
class Index:
    """Equal for equal ids into dimensions of one size, whichever view of them a node is."""

    contents: Hashable
    size: Size
    nnz: Size
    compressed: bool
    node: Node = field(compare=False)
    wraps: bool = field(compare=False)


def _ids_behind(node: Node) -> Node | None:
    """The one id in each row, if the graph shows that a row repeats it."""
    while True:
        source: Any = reshaped_from(node)
        if source is None and operation_of(node) in (aten.expand, aten.repeat, CAST):
            source = node.args[0]
            old, new = shape_of(source), shape_of(node)
            narrows = operation_of(node) is CAST and value_of(node).dtype != torch.int64
            if (len(old), old[:1]) != (len(new), new[:1]) or narrows or not _holds_ids(source):
                source = None
        if source is None:
            return node if shape_of(node) and math.prod(shape_of(node)[1:]) == 1 else None
        node = source


def _holds_ids(node: Any) -> bool:
    return is_tensor(node) and value_of(node).dtype in INDICES


def contents_of(ids: Node) -> Hashable:
    x = value_of(ids)
    return storage_of(x), plain(x.storage_offset()), plain(x.stride(0)), x.dtype


def _index(node: Any, size: Size, nnz: Size, compressed: bool = False, wraps: bool = False) -> Index | None:
    if not _holds_ids(node) or (ids := _ids_behind(node)) is None:
        return None
    if ids.target is indices.expand_offsets and not compressed and shape_of(ids.args[0]) == (size + 1,):
        return _index(ids.args[0], size, nnz, compressed=True)
    return Index(contents_of(ids), size, nnz, compressed, ids, wraps)


def _listed_index(node: Node, listed: Any, size: Size) -> Index | None:
    """As in x[ids], which alone counts negative ids from the end."""
    if not (listed and is_tensor(listed[0]) and len(shape_of(listed[0])) == 1) or any(listed[1:]):
        return None
    spelling = getattr(node.meta.get("original_aten"), "overloadpacket", operation_of(node))
    wraps = spelling in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
    return _index(listed[0], size, shape_of(listed[0])[0], wraps=wraps)


def _along_rows(x: Any, dim: Any) -> bool:
    return bool(shape_of(x)) and dim in (0, -len(shape_of(x)))


def matrix_indices(node: Node, rows: Size, columns: Size) -> tuple[Index | None, Index | None] | None:
    """Of a primitive whose first arguments are Entries. None stands for 0, 1, 2, ..."""
    row, col, layout = node.args[:3]
    nnz = rows if row is None else columns if col is None else shape_of(col if layout == "csr" else row)[0]
    found = _index(row, rows, nnz, layout == "csr"), _index(col, columns, nnz, layout == "csc")
    return found if [x is None for x in found] == [row is None, col is None] else None


class Gather(NamedTuple):
    """Entry k has weights[k] * source[by[k]], or zero where there is a mask and it is false."""

    source: Node
    by: Index | None
    weights: Node | None = None
    mask: Node | None = None


def _matrix_terms(node: Node) -> tuple[Index | None, Gather] | None:
    weights, x = node.args[3:5]
    found = matrix_indices(node, shape_of(node)[0], shape_of(x)[0])
    return found and (found[0], Gather(x, found[1], weights))  # type: ignore[arg-type]


def gather_of(node: Node) -> Gather | None:
    operation, index = operation_of(node), None
    arguments: Any = node.args
    if node.target is segment_reduce.OPERATOR:
        terms = _matrix_terms(node)
        return terms[1] if terms and terms[0] is None else None
    if operation in (aten.index, aten._unsafe_index, aten.embedding):
        listed = arguments[1:2] if operation is aten.embedding else arguments[1]
        index = _listed_index(node, listed, shape_of(arguments[0])[0])
    elif operation is aten.gather and _along_rows(*arguments[:2]) and shape_of(node):
        (nnz, *tail), (rows, *whole) = shape_of(node), shape_of(arguments[0])
        index = _index(arguments[2], rows, nnz) if tail == whole else None
    return Gather(arguments[0], index) if index else None


class Scatter(NamedTuple):
    """Row i reduces the terms with the id i, and is `empty` if there are none. Then `start` is taken in."""

    kind: str
    by: Index
    terms: Gather
    empty: float = 0.0
    start: Node | None = None


def reduction_of(node: Node) -> tuple[str, Any, bool] | None:
    """Of any ATen scatter: how it reduces, what, and whether its first argument counts."""
    operation, arguments = operation_of(node), node.args
    if operation in (aten.scatter_add, aten.index_add) and node.kwargs.get("alpha", 1) == 1:
        return "sum", arguments[3], True
    if operation in (aten.index_put, aten._unsafe_index_put) and arguments[3:] == (True,):
        return "sum", arguments[2], True
    if operation in (aten.scatter_reduce, aten.index_reduce) and arguments[4] in _REDUCTIONS:
        return _REDUCTIONS[str(arguments[4])], arguments[3], bool(node.kwargs.get("include_self", True))
    return None


def _embedding_gradient(node: Node) -> Scatter | None:
    start, mask, listed, source = node.args
    index = _listed_index(node, listed, shape_of(node)[0])
    if not index or filling_of(start) != 0 or len(shape_of(node)) != 2:
        return None
    fits = (shape_of(source), shape_of(mask)) == ((index.nnz, shape_of(node)[1]), (index.nnz, 1))
    return Scatter("sum", index, Gather(source, None, None, mask)) if fits else None  # type: ignore[arg-type]


def scatter_of(node: Node) -> Scatter | None:
    if node.target is segment_reduce.OPERATOR:
        terms = _matrix_terms(node)
        return Scatter("sum", terms[0], terms[1]) if terms and terms[0] else None
    if operation_of(node) is aten._unsafe_masked_index_put_accumulate:
        return _embedding_gradient(node)
    if not (reduction := reduction_of(node)) or not shape_of(node):
        return None
    (kind, source, includes_start), (rows, *tail) = reduction, shape_of(node)
    arguments: Any = node.args
    if operation_of(node) in (aten.index_put, aten._unsafe_index_put):
        index = _listed_index(node, arguments[1], rows)
    elif not _along_rows(node, arguments[1]) or not shape_of(source):
        return None
    elif operation_of(node) in (aten.index_add, aten.index_reduce):
        index = _listed_index(node, arguments[2:3], rows)
    else:
        index = (
            _index(arguments[2], rows, shape_of(source)[0])
            if shape_of(arguments[2]) == shape_of(source)
            else None
        )
    if index is None or shape_of(source) != (index.nnz, *tail):
        return None
    filling, identity = filling_of(arguments[0]), _IDENTITIES.get(kind)
    if filling is not None and (filling == identity or (filling == 0 and not includes_start)):
        return Scatter(kind, index, Gather(source, None), filling)
    # A kernel writes every row, so a few terms are better scattered in place.
    if identity is not None and includes_start and (is_backward(node) or degree_of(source, node) >= 1):
        return Scatter(kind, index, Gather(source, None), identity, arguments[0])
    return None


def degree_of(edges: Node, nodes: Node) -> float:
    """How many rows the first has for each of the second, in the example."""
    nnz, rows = (hint_of(value_of(x).size(0)) for x in (edges, nodes))
    return _USUAL_DEGREE if nnz is None or rows is None else nnz / max(rows, 1)


def edge_counts(graph: Graph) -> set[Size]:
    """The lengths of the indices that come in pairs, as sources and targets do. Lookups in tables do not."""
    indices: dict[Size, set[Index]] = defaultdict(set)
    # Each input is a table of its own. All computed tensors of one height may be features of the same nodes.
    readers: dict[Hashable, set[Index]] = defaultdict(set)
    scattered = set()
    for node in filter(is_tensor, graph.nodes):
        if (form := gather_of(node) or scatter_of(node)) and form.by:
            indices[form.by.nnz].add(form.by)
            if is_backward(node):
                continue
            if isinstance(form, Scatter):
                scattered |= {form.by.nnz} - {form.by.size}  # bags of one id each are no edges
            else:
                table = unreshaped(form.source)
                readers[form.by.nnz, table if table.op == "placeholder" else form.by.size].add(form.by)
    pairs = [indices[nnz] for nnz in scattered] + list(readers.values())
    edges = [index for found in pairs if len(found) > 1 for index in found]
    # Nodes may have a pair too: their types, and the graphs that they are pooled into.
    return {index.nnz for index in edges} - {index.size for index in edges if index.size != index.nnz} - {0}


def large_node_counts(graph: Graph, edges: Set[Size]) -> set[Size]:
    """The rows that messages are summed into, where those outgrow a CPU's cache in the example."""
    sums = [x for x in graph.nodes if is_tensor(x) and (form := scatter_of(x)) and form.by.nnz in edges]
    return {
        shape_of(node)[0]
        for node in sums
        if runs_cpp(x := value_of(node)) and (hint_of(x.numel()) or 0) * x.itemsize > _CACHED_BYTES
    } - edges


class Product(NamedTuple):
    """left @ right + bias, which has one row."""

    left: Node
    right: Node
    bias: Node | None = None


def product_of(node: Node) -> Product | None:
    """Of real matrices, with a result whose width is known."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    arguments: Any = node.args
    product, columns = Product(*arguments[-2:], *arguments[:-2]), shape_of(node)[1]
    fits = product.bias is None or shape_of(product.bias) in ((columns,), (1, columns))
    return product if fits and isinstance(columns, int) and value_of(node).dtype in FLOATS else None


def outer_sum_of(node: Node) -> tuple[Node, Node] | None:
    """The a and b of a.T @ b, which is how the gradient of a weight sums over the rows."""
    product = product_of(node)
    if not product or product.bias or product.left.target is not aten.permute.default:
        return None
    transposed, dims = product.left.args
    fits = dims == [1, 0] and isinstance(shape_of(node)[0], int)
    return (transposed, product.right) if fits else None  # type: ignore[return-value]
