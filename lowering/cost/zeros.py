"""Whether skipping the zeros in dense code pays."""

from collections.abc import Iterable, Sequence

from sparse_dispatch.lowering.cost.choices import Choice, dense_product
from sparse_dispatch.lowering.cost.formula import Cost, sorting, total
from sparse_dispatch.lowering.cost.machine import CPU, Machine

QUESTION, SKIPPED, COMPUTED = "zeros", "skipped", "computed"

_MARGIN = 1.5  # a dense product is nearer to its nominal rate than a sparse one
_ROWS_FOR_A_PASS = 16  # elements in a cache line
_PACKING = 16  # a BLAS spends as long on laying a matrix out as on multiplying so many rows by it

# Reading a sample of a mask takes some tens of microseconds, which must be lost in the dense kernel's time.
LEAST_MASKED_FLOPS = 250_000_000
_LOOKUPS_OF_AN_ENTRY = 4  # to list it, to sort it and to fetch its weight
_DENSE_SPEEDS = {8: 0.5, 4: 1.0, 2: 3.0}  # by itemsize; many CPUs have instructions for half precision
_ATTENTION_EFFICIENCY = 0.7  # of our kernel, against ATen's
# A GPU's dense product uses tensor cores for half precision and for TF32. Our kernels compute in float32.
_TENSOR_CORES = {8: 1, 4: 4, 2: 12}
_GPU_EFFICIENCY = 0.5  # of our kernels, against cuBLAS in float32; it was not measured


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.99 else "100%"


def is_few(entries: int, rows: int) -> bool:
    """Whether fetching so many rows element by element beats one pass over all."""
    return entries * _ROWS_FOR_A_PASS < rows


def batched(batch: int, rows: int, inner: int, columns: int, itemsize: int) -> Cost:
    return Cost(*(batch * n for n in dense_product(rows, inner, columns, itemsize)))


def on_a_gpu(dense: Cost, itemsize: int, allows_tf32: bool) -> Cost:
    """A dense product's work, as the operations that our kernels do in the same time."""
    speed = 1 if itemsize == 4 and not allows_tf32 else _TENSOR_CORES[itemsize]
    return dense._replace(flops=dense.flops * _GPU_EFFICIENCY / speed)


def on_rows(entries: int, sources: int, targets: int, width: int, itemsize: int) -> list[Cost]:
    """Each entry fetches one row."""
    row = width * itemsize
    gathered, footprint = entries * row, min(sources, entries) * row
    product = Cost(2 * entries * width, gathered, targets * row, 0, 0, entries + targets, gathered, footprint)
    return [sorting(entries), product]


def grouped(rows: int, types: int, inner: int, columns: int, itemsize: int, is_indexed: bool) -> list[Cost]:
    """Each row has the matrix of its type. Rows are copied to lie together."""
    moved = Cost(0, rows * inner * itemsize, rows * columns * itemsize)
    product = dense_product(rows + _PACKING * types * is_indexed, inner, columns, itemsize)
    matrices = Cost(0, types * inner * columns * itemsize)
    calls = [Cost()] * (types // 8 * is_indexed)
    return [total([moved, sorting(rows * is_indexed)]), total([product, matrices]), *calls]


def skipping(machine: Machine, dense: Cost, sparse: Sequence[Cost], spares_more: bool, remark: str) -> Choice:
    """If it `spares_more`, in the products before it, a few calls and the margin are a small price."""
    costs = {COMPUTED: machine.seconds(dense), SKIPPED: machine.seconds(*sparse)}
    price = costs[SKIPPED] - len(sparse) * machine.call if spares_more else _MARGIN * costs[SKIPPED]
    return Choice(QUESTION, SKIPPED if price < costs[COMPUTED] else COMPUTED, costs, remark=remark)


def is_better(choice: Choice, other: Choice) -> bool:
    return choice.chosen == SKIPPED and choice.costs[SKIPPED] < other.costs[SKIPPED]


def saves_time(made: Iterable[Choice]) -> bool:
    return sum(c.costs[COMPUTED] - _MARGIN * c.costs[SKIPPED] for c in made if c.chosen == SKIPPED) > 0


def most_share_of_product(other_side: int, itemsize: int) -> float:
    """Of a mask that is set, for each element of which a dense product has `other_side` terms."""
    speed = _DENSE_SPEEDS[itemsize]
    dense, reading = 2 * other_side / (CPU.flops * speed), 2 * itemsize / CPU.memory_bandwidth
    entry = 2 * other_side / CPU.sparse_flops * max(itemsize / 4, 1) + _LOOKUPS_OF_AN_ENTRY * CPU.lookup
    return round((dense - reading) / (_MARGIN * entry), 3)


def most_share_of_attention(itemsize: int) -> float:
    """Of the keys, that a tile of queries uses on average."""
    return _ATTENTION_EFFICIENCY / max(_DENSE_SPEEDS[itemsize], 1)
