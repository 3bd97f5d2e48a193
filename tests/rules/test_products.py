import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

import sparse_dispatch as sd
from support import KINDS, agree, close, dense64, every_float, every_kind, message_of, sparse

# Each takes a sparse 6 x 7 matrix, then dense operands of these shapes.
SPELLINGS = {
    "@": (lambda a, x: a @ x, (7, 5)),
    "@ vector": (lambda a, x: a @ x, (7,)),
    "@ batch": (lambda a, x: a @ x, (2, 3, 7, 5)),
    "reflected @": (lambda a, x: x @ a, (5, 6)),
    "vector @": (lambda a, x: x @ a, (6,)),
    "batch @": (lambda a, x: x @ a, (2, 5, 6)),
    "transposed": (lambda a, x: a.t() @ x, (6, 5)),
    "mm": (lambda a, x: torch.mm(input=a, mat2=x), (7, 5)),
    "mm method": (lambda a, x: x.mm(a), (5, 6)),
    "aten.mm": (torch.ops.aten.mm.default, (7, 5)),
    "mv": (torch.mv, (7,)),
    "spmm": (torch.spmm, (7, 5)),
    "linalg.matmul": (torch.linalg.matmul, (7, 5)),
    "sparse.mm": (torch.sparse.mm, (7, 5)),
    "addmm": (lambda a, x, b: torch.addmm(b, a, x, beta=0.5, alpha=-2), (7, 5), (5,)),
    "addmm reflected": (lambda a, x, b: b.addmm(x, a), (5, 6), (5, 7)),
    "addmm_": (lambda a, x, b: b.clone().addmm_(a, x), (7, 5), (6, 5)),
    "addmm of a sparse term": (lambda a, x, y: torch.addmm(a, x, y), (6, 2), (2, 7)),
    "sparse.addmm": (lambda a, x, b: torch.sparse.addmm(b, a, x), (7, 5), (6, 5)),
    "addmv": (lambda a, x, b: torch.addmv(b, a, x, alpha=3), (7,), (6,)),
    "linear weight": (lambda a, x, b: F.linear(x, a, b), (2, 3, 7), (6,)),
    "linear input": (lambda a, w, b: F.linear(a, w, bias=b), (5, 7), (5,)),
    "linear without bias": (lambda a, x: F.linear(x, a), (7,)),
}


@every_kind
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling, kind, device):
    function, *shapes = SPELLINGS[spelling]
    dense = [torch.randn(shape, device=device) for shape in shapes]
    result = agree(function, sparse(6, 7, kind=kind, device=device), *dense, sparse_result=False)
    assert result.is_contiguous()


@every_float
@pytest.mark.parametrize("spelling", ["@", "addmm", "linear weight"])
def test_dtypes(spelling, dtype, device):
    function, *shapes = SPELLINGS[spelling]
    dense = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    assert agree(function, sparse(6, 7, kind="csr", dtype=dtype, device=device), *dense).dtype == dtype


@given(st.sampled_from(KINDS), *[st.integers(0, 9)] * 3, st.sampled_from([0, 0.2, 1]))
def test_any_size(kind, rows, columns, width, density):
    agree(torch.mm, sparse(rows, columns, kind=kind, density=density), torch.randn(columns, width))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t(),
        lambda x: x[:, ::2],
        lambda x: x[:, 3:8],
        lambda x: x[:1].expand(9, 9),
        lambda x: x[:, 2],
    ],
)
def test_strided_operands(view):
    a, x = sparse(5, 9, kind="csr"), view(torch.randn(9, 9))
    spaced = [t.repeat_interleave(2)[::2] for t in (a.crow_indices(), a.col_indices(), a.values())]
    close(sd.wrap(torch.sparse_csr_tensor(*spaced, a.shape)) @ x, dense64(a) @ x.double())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once(dtype):
    ones = sd.wrap(torch.ones(1, 3001, dtype=dtype).to_sparse_csr())
    x = torch.ones(3001, 1, dtype=dtype)
    assert (ones @ x).item() == torch.tensor(3001.0).to(dtype).item()
    assert torch.addmm(torch.tensor([-3008.0], dtype=dtype), ones, x).item() == -7


def test_absent_entries_ignore_nan():
    a = sd.wrap(torch.tensor([[2.0, 0], [0, 0]]).to_sparse())
    assert (a @ torch.tensor([3.0, torch.nan])).tolist() == [6, 0]


def test_beta_zero_ignores_nan():
    a, x = sparse(3, 4), torch.randn(4, 2)
    close(torch.addmm(torch.full((2,), torch.nan), sd.wrap(a), x, beta=0), dense64(a) @ x.double())


def test_out():
    a, x, out = sparse(3, 4), torch.randn(4, 2), torch.empty(0)
    assert torch.mm(sd.wrap(a), x, out=out) is out
    close(out, dense64(a) @ x.double())


def test_autocast():
    a, x = sd.wrap(sparse(6, 7)).requires_grad_(), torch.randn(7, 5, requires_grad=True)
    with torch.autocast("cpu"):
        result = torch.addmm(torch.zeros(5), a, x)
    close(result, dense64(a) @ x.double(), torch.bfloat16)
    result.sum().backward()
    assert a.grad.dtype == x.grad.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64])
def test_other_dtypes(dtype):
    a, x = torch.randint(-3, 3, (4, 5)).to(dtype), torch.randint(9, (5, 2)).to(dtype)
    assert torch.equal(sd.wrap(a.to_sparse()) @ x, a @ x)


@every_kind
def test_second_derivatives(kind):
    def gradient_norm(a, x):
        grad_x = torch.autograd.grad((a @ x).sin().sum(), x, create_graph=True)[0]
        return grad_x.square().sum()

    agree(gradient_norm, sparse(4, 5, kind=kind, dtype=torch.float64), torch.randn(5, 3, dtype=torch.float64))


def test_backward_of_a_huge_matrix_stays_sparse():
    n = 1_000_000
    col, values, x = (
        torch.randperm(n),
        torch.randn(n, requires_grad=True),
        torch.randn(n, 2, requires_grad=True),
    )
    (sd.wrap(torch.sparse_csr_tensor(torch.arange(n + 1), col, values, (n, n))) @ x).sum().backward()
    close(values.grad, x.double()[col].sum(1))
    close(x.grad[col, 0], values)


def test_mismatches_are_named():
    a = sd.wrap(sparse(3, 4))
    calls = [
        lambda: a @ torch.ones(5, 2),
        lambda: torch.ones(2, 4) @ a,
        lambda: a @ torch.ones(4, 2).double(),
        lambda: a @ torch.ones(4, 2, device="meta"),
        lambda: torch.mm(a, torch.ones(4)),
        lambda: a @ torch.tensor(1.0),
        lambda: torch.addmm(torch.ones(3), a, torch.ones(4, 2)),
        lambda: torch.addmm(torch.ones(2).half(), a, torch.ones(4, 2)),
    ]
    assert_expected_inline(
        "\n".join(message_of(RuntimeError, call) for call in calls),
        """\
matmul: shapes (3, 4) and (5, 2) cannot be multiplied; the inner sizes are 4 and 5
matmul: shapes (2, 4) and (3, 4) cannot be multiplied; the inner sizes are 4 and 3
matmul: the operands have different dtypes, torch.float32 and torch.float64; convert one with to()
matmul: the operands are on different devices, cpu and meta
mm: the operands must be 2-D and 2-D, not 2-D and 1-D
matmul: the operands must be at least 1-D, not 2-D and 0-D
addmm: shapes (3,) and (3, 2) do not broadcast; dimension 1 has sizes 3 and 2
addmm: a torch.float16 tensor cannot be added to a torch.float32 product""",
    )


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_vector_and_rows_around_the_lengths_of_windows(dtype, index):
    lengths = [*range(70), *[0] * 2100, 2047, 1, 2048, 2049, 5000, *[1] * 2100, 3]
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    ids, values = torch.randint(50, (sum(lengths),)), torch.randn(sum(lengths), dtype=dtype)
    values[offsets[20]] = torch.nan  # which must stay in its row
    a = sd.wrap(torch.sparse_csr_tensor(offsets.to(index), ids.to(index), values, (len(lengths), 50)))
    x = torch.randn(50, dtype=dtype)
    close(a @ x, dense64(a) @ x.double())
    for wild in (50, -1, torch.iinfo(index).min, torch.iinfo(index).max // 2 + 1):
        a.col_indices()[37] = wild
        with pytest.raises(ValueError, match="out of range"):
            a @ x
