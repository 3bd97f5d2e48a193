import pytest
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from lowered import without_inductor
from support import (
    CSR,
    agree,
    agree_compiled,
    close,
    compiled,
    dense64,
    every_kind,
    every_layout,
    in_layout,
    largest_allocation,
    message_of,
    sparse,
)

ROWS, COLUMNS = torch.tensor([3, 0, -2]), torch.tensor([1, 5, 1])
MASK = torch.arange(24).view(4, 6) % 5 == 0
KEYS = [
    (1, 2),
    -1,
    (slice(None), 3),
    (slice(1, None, 2), slice(-4, 5)),
    ROWS,
    (ROWS, COLUMNS),
    MASK,
    (..., [0, 2]),
]


def assigned(a, key, value):
    a = a * 1
    a[key] = value
    return a


@every_kind
def test_numbers_dense_and_sparse_values(kind):
    a = sparse(4, 6, kind=kind)
    for key in KEYS:
        shape = dense64(a)[key].shape
        for number in (0, 2):
            assert agree(lambda a: assigned(a, key, number), a).layout == a.layout  # noqa: B023
        for value in (
            torch.randn(shape),
            torch.zeros(shape[-1:]),
            sparse(*shape) if shape else torch.ones(1),
        ):
            agree(lambda a, x: assigned(a, key, x), a, value)  # noqa: B023


@every_layout
def test_batched_and_hybrid(layout):
    a = sd.unwrap(in_layout(sparse(2, 4, 6, 3).to_dense().to_sparse(3), layout))
    for key in (
        1,
        (0, 1, 2),
        (slice(None), ROWS, COLUMNS),
        (..., 1),
        (..., None),
        (1, ..., True),
        (ROWS % 2, ..., torch.arange(3)),
    ):
        result = agree(lambda a, x: assigned(a, key, x), a, torch.randn(dense64(a)[key].shape))  # noqa: B023
        assert (result.layout, result.dense_dim()) == (layout, 1)


@every_kind
def test_index_put_index_fill_and_masks(kind):
    a, repeats = sparse(4, 6, kind=kind), (torch.tensor([1, 1, 2]), torch.tensor([4, 4, 0]))
    agree(lambda a, x: a.index_put(repeats, x, accumulate=True), a, torch.randn(3), sparse_result=True)
    agree(lambda a, x: a.index_fill(1, ROWS % 6, x), a, torch.randn(()), sparse_result=True)
    agree(lambda a: (a * 1).index_fill_(0, ROWS, 0).masked_fill_(MASK[0], 2).fill_diagonal_(3), a)
    agree(lambda a: assigned(a, a > 0.5, 0.5), a)
    last = sd.wrap(a).index_put(repeats, torch.tensor([5.0, 0.0, 1.0])).to_dense()
    assert last[repeats].tolist() == [0, 0, 1]


@pytest.mark.parametrize(("shape", "wrap"), [((7, 3), True), ((7, 3), False), ((3, 3, 3), False)])
def test_fill_diagonal(shape, wrap):
    agree(lambda a: (a * 1).fill_diagonal_(2, wrap=wrap), sparse(*shape))


@every_kind
def test_zeros_and_stored_entries_keep_the_pattern_and_the_memory(kind):
    a = sd.wrap(sparse(4, 6, kind=kind))
    twin, pattern, values = dense64(a), a._pattern, a._stored
    stored = tuple(twin.nonzero()[0].tolist())
    for x in (a, twin):
        x[2] *= 3
        x[stored] = 7
        x[:, 1], x[3], x[MASK] = 0, torch.zeros(6), 0
        x.fill_diagonal_(0)
    close(a, twin)
    assert a._pattern is pattern and a._stored is values


def test_a_write_costs_what_it_touches():
    n = 200_000
    a = sd.wrap(torch.sparse_csr_tensor(torch.arange(n + 1), torch.arange(n), torch.ones(n), (n, n)))
    with largest_allocation() as largest:
        a[5, 5], a[7] = 2, 0
    assert largest[0] < n
    a[:, 3], a[10:], a[1, 9] = 1, 0, 4
    a.fill_diagonal_(1)
    assert a.sum() == n + 9 + 4 and a._nnz() == 2 * n


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.complex64], ids=str)
def test_other_dtypes(dtype):
    a = sd.wrap((sparse(4, 6).to_dense() * 9).to(dtype).to_sparse_csr())
    twin = a.to_dense()
    for x in (a, twin):
        x[0], x[ROWS, COLUMNS], x[:, 2] = 1, torch.arange(3).to(dtype), torch.tensor(0.0)
        x.index_put_((torch.tensor([1, 1]),), torch.ones(6, dtype=dtype), accumulate=True)
    close(a, twin, dtype)


def test_a_tensor_too_large_for_a_row():
    n = 2**31
    a = sd.wrap(torch.sparse_coo_tensor([[1, n - 1], [2, 5]], [1.0, 2.0], (n, n // 2)).coalesce())
    a[3:], a[0, 7] = 0, 4
    a[5] = a[1]
    a.masked_fill_(torch.ones(1, 1, dtype=torch.bool).triu(1), torch.tensor(0.0))
    assert a._indices().tolist() == [[0, 1, 5, n - 1], [7, 2, 2, 5]] and a._values().tolist() == [4, 1, 1, 0]


def test_under_a_transform():
    def loss(a, x):
        a = assigned(a, 1, x)
        a.t().mul_(x[0])
        return (a * a).sum()

    native, x = sparse(4, 6, kind="csr", density=1), torch.randn(6)
    grads, expected = (
        torch.func.grad(loss, (0, 1))(*pair) for pair in ((sd.wrap(native), x), (dense64(native), x.double()))
    )
    for pair in zip(grads, expected, strict=True):
        close(*pair)


def test_a_native_target_and_a_dense_one():
    native, row = sparse(4, 6, kind="csr"), sd.wrap(sparse(6))
    twin, dense = dense64(native), torch.zeros(4, 6)
    native[1], twin[1] = row, dense64(row)
    close(native, twin)
    with pytest.warns(sd.FallbackWarning):
        dense[1] = row
    close(dense[1], row)


def test_refused_writes_change_nothing():
    native = sparse(4, 6, kind="csr")
    a = sd.wrap(native.clone())
    messages = [
        message_of(IndexError, a.__setitem__, 4, 1),
        message_of(IndexError, a.__setitem__, torch.tensor([0, 9]), 0),
        message_of(IndexError, a.__setitem__, MASK.t(), 1),
        message_of(RuntimeError, a.__setitem__, 1, torch.ones(5)),
        message_of(TypeError, a.__setitem__, 1, "x"),
        message_of(RuntimeError, a.index_put_, (ROWS,), torch.ones(6).double()),
        message_of(RuntimeError, a.index_fill_, 0, ROWS, torch.ones(2)),
        message_of(RuntimeError, a[0].fill_diagonal_, 1),
        message_of(RuntimeError, a.requires_grad_().__setitem__, 0, 0),
    ]
    close(a, native)
    assert_expected_inline(
        "\n".join(messages),
        """\
assignment: index 4 is out of range for dimension 0, of size 4
assignment: index 9 is out of range for dimension 0, of size 4
assignment: a mask of shape (6, 4) does not fit a tensor of shape (4, 6) from dimension 0
assignment: a value of shape (5,) does not broadcast to the selection, of shape (6,)
assignment: needs a number or a tensor to assign, not a str
index_put_: the values are torch.float64, but the tensor is torch.float32
index_fill_: needs a number or a 0-D tensor, not one of shape (2,)
fill_diagonal_: needs a matrix or dimensions of one size, not shape (6,)
assignment: a leaf tensor that requires grad cannot be changed in place""",
    )


def test_compiled(fresh_compiler):
    def function(a, x):
        a = a * 2
        a[ROWS, COLUMNS] = x
        a.t()[1] *= 3
        return a.fill_diagonal_(1)

    agree_compiled(function, sparse(4, 6, kind="csr"), torch.randn(3), oracle=function)


def test_constants_of_one_element_in_a_graph(fresh_compiler):
    def function(a):
        a = a * 1
        a[[2]], a[:, True, 1], a[0] = 2, 3, torch.tensor(4.0, dtype=a.dtype)
        a[torch.tensor([1]), torch.tensor(3)] = torch.tensor([5.0], dtype=a.dtype)
        return a

    with without_inductor():
        agree_compiled(function, sparse(4, 6, kind="csr"))


def test_zeroing_an_input_needs_no_graph_break(fresh_compiler):
    def function(a):
        a[ROWS[:2]] = 0
        a[a > 0.5] = 0.5
        return a.fill_diagonal_(0).sum(1)

    a = in_layout(sparse(4, 6), CSR)
    twin = dense64(a)
    with without_inductor():
        close(compiled(function)(a), function(twin))
    close(a, twin)
