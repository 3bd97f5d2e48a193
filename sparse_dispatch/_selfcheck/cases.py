"""Small problems that between them launch every kernel, for `python -m sparse_dispatch check`."""

import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch import optim
from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._embeddings.functional import batched_lookups, embedding_bag
from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype, name_of
from sparse_dispatch.lowering.kernels.select import kernels_on, on_cpu_use, runs_triton
from sparse_dispatch.lowering.primitives import edge_tiles, grouped_product
from sparse_dispatch.lowering.primitives.block_linear import block_linear
from sparse_dispatch.lowering.primitives.group import group
from sparse_dispatch.lowering.primitives.indices import check_indices, compress_ids, expand_offsets
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.product_topk import product_topk
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.primitives.segment_argmax import segment_argmax
from sparse_dispatch.lowering.primitives.segment_reduce import FUSED_OPERATOR, segment_reduce
from sparse_dispatch.lowering.primitives.segments import repeat_indices, take_segments
from sparse_dispatch.lowering.primitives.sparse_product import Matrix, sparse_product

_TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_COLUMNS = 23


class Data:
    """The same numbers on every device. The oracle gets them rounded to the dtype, and then as float64."""

    def __init__(self, variant: "Variant", device: torch.device, rows: int, is_oracle: bool = False) -> None:
        self.device, self.rows, self.width = device, rows, variant.width
        self._rounding, self.dtype = variant.dtype, torch.float64 if is_oracle else variant.dtype
        self._random = torch.Generator().manual_seed(0)
        lengths = torch.randint(4, (rows,), generator=self._random)
        lengths[0], lengths[rows // 2], lengths[-1] = 0, 129 + 4 * rows, 0
        self.nnz, row = int(lengths.sum()), torch.repeat_interleave(lengths)
        self.row = row[torch.randperm(self.nnz, generator=self._random)].to(device)
        self.offsets, self.col = compress_ids(row, rows).to(device), self.ids(_COLUMNS, self.nnz)
        self.coo, self.csr = Entries(self.row, self.col), Entries(self.offsets, self.col, "csr")

    def ids(self, bound: int, count: int) -> Tensor:
        return torch.randint(bound, (count,), generator=self._random).to(self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._rounding).to(self.device, self.dtype)

    def features(self, rows: int = _COLUMNS) -> Tensor:
        return self.normal(rows, self.width)


def _segment_reduce(d: Data) -> Sequence[Tensor]:
    return [segment_reduce(d.coo, d.normal(d.nnz), d.features(), d.rows)]


def _epilogue(d: Data) -> Sequence[Tensor]:
    program = "t0 = add(acc, x0); t1 = relu(t0); t2 = erf(t1); t3 = tanh(t0); t4 = add(t3, t2); return t4, t1"
    product = (*d.csr, d.normal(d.nnz) / 16, d.features(), d.rows)
    return FUSED_OPERATOR(*product, program, [d.normal(d.width)], [name_of(d.dtype)] * 2)  # type: ignore[no-any-return]


def _sampled_dot(d: Data) -> Sequence[Tensor]:
    return [sampled_dot(d.csr, d.features(d.rows), d.features())]


def _segment_argmax(d: Data) -> Sequence[Tensor]:
    return [segment_argmax(d.coo, d.normal(d.nnz).sign(), d.features(), d.rows)]


def _update_rows(d: Data) -> Sequence[Tensor]:
    table = d.features(d.rows).requires_grad_()
    starts = torch.arange(0, d.nnz, 7, device=d.device)
    pooled = embedding_bag(d.row, table, starts, mode="sum", padding_idx=1)
    pooled.backward(d.features(len(starts)))
    optim.RowwiseAdagrad([table], lr=0.5, initial_accumulator_value=1, weight_decay=0.1).step()
    return [pooled, table]


def _many_tables(d: Data) -> Sequence[Tensor]:
    tables, ids = [d.features(d.rows).requires_grad_() for _ in range(3)], d.ids(d.rows, 6 * 40).view(6, 40)
    calls = [
        ("embedding_bag", (ids, x), {"mode": mode})
        for x, mode in zip(tables, ("sum", "mean", "max"), strict=True)
    ]
    (pooled,) = batched_lookups(calls, [(0, (0, 1, 2), (18, -1))], [], None)
    pooled.backward(d.features(18))
    optim.SGD(tables, lr=0.5, momentum=0.5).step()
    return [pooled, *tables]


def _records(d: Data) -> Sequence[Tensor]:
    words = array.array("q", [0, 1, -1, -2, 2**47 + 8, -(2**62), *range(70)])
    if runs_triton(d.device):
        from sparse_dispatch.lowering.kernels.triton.records import written_by_launches

        return [written_by_launches(words, d.device)[: len(words)]]
    return [torch.tensor(words)]


def _dense_update(d: Data) -> Sequence[Tensor]:
    weight = d.features().requires_grad_()
    weight.grad = d.features()
    optim.AdamW([weight], lr=0.5, amsgrad=True, stochastic_rounding=True).step()
    return [weight]


def _sparse_product(d: Data) -> Sequence[Tensor]:
    left, right = (d.normal(n).requires_grad_() for n in (d.nnz, 30))
    b = Matrix(d.ids(_COLUMNS, 30), d.ids(5, 30), "coo", right)
    offsets, ids, _, values = sparse_product(Matrix(d.row, d.col, "coo", left), b, d.rows, _COLUMNS, 5)
    best, _ = product_topk(
        d.row, d.col, "coo", left.detach(), *b.with_values(right.detach()), d.rows, _COLUMNS, 5, 2, True
    )
    return [offsets, ids, values, best, *torch.autograd.grad(values.square().sum(), [left, right])]


def _block_linear(d: Data) -> Sequence[Tensor]:
    """The width is the side of a block. Each gradient takes a kernel of its own."""
    side, samples = min(d.width, 32), 33 + d.rows // 100
    blocks, x = d.normal(7, side, side).requires_grad_(), d.normal(samples, 3 * side).requires_grad_()
    y = block_linear(Entries(d.ids(4, 7), d.ids(3, 7)), blocks, x, d.normal(4 * side), 4 * side)
    return [y, *torch.autograd.grad(y, [blocks, x], d.normal(*y.shape))]


def _attention(d: Data) -> Sequence[Tensor]:
    """The generated kernels: an online softmax, and sums by rows and by columns."""
    q, k, v = (d.normal(2, n, d.width).requires_grad_() for n in (d.rows, d.nnz, d.nnz))
    pattern = Pattern.compressed(
        torch.sparse_csr, (d.rows, d.nnz), d.offsets, torch.arange(d.nnz, device=d.device)
    )
    y = F.scaled_dot_product_attention(q, k, v, from_values(pattern, d.col > 0))
    return [y, *torch.autograd.grad(y, [q, k, v], d.normal(*y.shape))]


def _edge_tiles(d: Data) -> Sequence[Tensor]:
    program = "t0 = product(x0[j], x1[0]); t1 = tanh(t0); return sum_i(t1), max_i(t1), outer(x0[j], t1)"
    axes, acc = ([d.row, d.col], ["ids"] * 2, [d.rows, _COLUMNS]), accumulation_dtype(d.dtype)
    operands = [d.features(), d.features(d.width) / 4]
    sums, greatest, outer = edge_tiles.OPERATOR(program, *axes, d.nnz, operands, acc, [name_of(acc)] * 3)
    return [sums, greatest.clamp_min(-1), outer]


def _grouped_product(d: Data) -> Sequence[Tensor]:
    x, types = d.features(d.nnz), ([d.col], ["ids"], [_COLUMNS], d.nnz)
    y = grouped_product.PRODUCT(x, *types, d.normal(_COLUMNS, d.width, 5))
    return [y, grouped_product.OUTER(x, *types, d.normal(d.nnz, 5))]


def _group(d: Data) -> Sequence[Tensor]:
    narrow = group([d.row, d.col], [d.rows, _COLUMNS])
    return [*narrow, *group([d.row, d.col << 30], [d.rows, _COLUMNS << 30])]


def _segments(d: Data) -> Sequence[Tensor]:
    row = expand_offsets(d.offsets, d.nnz)
    indices, sizes = [d.offsets, torch.arange(d.nnz, device=d.device)], [d.rows, d.nnz]
    claims = [check_indices(indices, sizes, 0, True) for _ in range(2)]
    # Past the operator, which has nothing to launch when the kernels before it are only compiled.
    taken = d.features(d.nnz)
    kernels_on(d.device).take_segments(d.offsets[:-1], d.offsets, d.features(d.nnz), taken)
    return [
        row,
        taken,
        torch.tensor(claims),
        *take_segments(d.offsets, d.ids(d.rows, 20), [d.col, d.features(d.nnz)], None),
        repeat_indices(row, [None, row], [d.nnz, 1], [3, d.nnz], 3 * d.nnz),
    ]


class Variant(NamedTuple):
    case: Callable[[Data], Sequence[Tensor]]
    dtype: torch.dtype = torch.float32
    width: int = 3

    @property
    def name(self) -> str:
        return self.case.__name__.lstrip("_")

    def __str__(self) -> str:
        return f"{self.name}, {name_of(self.dtype)}, width {self.width}"


_BY_WIDTH = (
    _segment_reduce,
    _epilogue,
    _sampled_dot,
    _segment_argmax,
    _update_rows,
    _block_linear,
    _attention,
)
_WIDTHS = (1, 2, 3, 8, 16, 20, 64, 200)  # one for each shape of a tile


def variants(every: bool = False) -> list[Variant]:
    """Each case in each dtype, at widths that take turns, or at `every` width."""
    found = [Variant(case) for case in (_group, _records, _segments)]
    found += [Variant(_sparse_product, dtype) for dtype in FLOATS[:2]]
    found += [Variant(_dense_update, dtype, 20) for dtype in FLOATS]
    found += [Variant(case, dtype, 20) for case in (_edge_tiles, _grouped_product) for dtype in FLOATS[1:3]]
    found += [Variant(_many_tables, torch.float32, 20)]
    for i, case in enumerate(_BY_WIDTH):
        for j, dtype in enumerate(FLOATS):
            widths = _WIDTHS if every else [_WIDTHS[(2 * j + 7 * (i + 1)) % len(_WIDTHS)]]
            found += [Variant(case, dtype, width) for width in widths]
    return found


def run(variant: Variant, device: torch.device, rows: int = 9) -> Sequence[Tensor]:
    return variant.case(Data(variant, device, rows))


def compare(variant: Variant, device: torch.device, rows: int = 9) -> None:
    """Raises AssertionError if the device's kernels disagree with the reference in float64."""
    with on_cpu_use("reference"):
        expected = variant.case(Data(variant, torch.device("cpu"), rows, is_oracle=True))
    for actual, oracle in zip(run(variant, device, rows), expected, strict=True):
        # Rounding to the dtype errs in proportion to each element, and summing in proportion to the largest.
        dtypes = variant.dtype, accumulation_dtype(variant.dtype)
        rounding, summing = (_TOLERANCE[dtype] * oracle.is_floating_point() for dtype in dtypes)
        actual, oracle = actual.detach().cpu().double(), oracle.detach().double()
        torch.testing.assert_close(actual, oracle, rtol=rounding, atol=summing * float(oracle.abs().max()))
