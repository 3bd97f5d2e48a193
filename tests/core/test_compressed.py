"""Batches and blocks, as native tensors show them."""

import itertools

import pytest
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from support import (
    BSC,
    BSR,
    COO,
    CSR,
    LAYOUTS,
    agree,
    agree_compiled,
    close,
    compiled,
    dense64,
    in_layout,
    message_of,
    sparse,
)

every_compressed = pytest.mark.parametrize("layout", LAYOUTS[1:], ids=str)


def native(layout, batch=(2, 3), dense=(2,)):
    stored = (torch.arange(24).view(4, 6) // 2 % 5 < 2).view(4, 6, *[1] * len(dense))
    blocksize = (2, 3) if layout in (BSR, BSC) else None
    return (torch.randn(*batch, 4, 6, *dense) * stored).to_sparse(
        layout=layout, blocksize=blocksize, dense_dim=len(dense)
    )


def arrays(a):
    by_row = a.layout in (CSR, BSR)
    indices = (a.crow_indices(), a.col_indices()) if by_row else (a.ccol_indices(), a.row_indices())
    return *indices, a.values(), a._nnz(), a.sparse_dim(), a.dense_dim()


@every_compressed
@pytest.mark.parametrize(("batch", "dense"), list(itertools.product([(), (2, 3)], [(), (2,)])))
def test_the_arrays_are_those_of_the_native_tensor(layout, batch, dense):
    original = native(layout, batch, dense)
    for x in [original] if dense else [original, original.mT]:
        a = sd.wrap(x)
        assert a.values().data_ptr() == x.values().data_ptr()
        torch.testing.assert_close([arrays(a), arrays(sd.unwrap(a))], [arrays(x)] * 2, rtol=0, atol=0)


@every_compressed
def test_a_native_batch_gets_a_native_gradient(layout):
    x = native(layout).requires_grad_()
    for _ in range(2):
        sd.wrap(x).square().sum().backward()
    assert type(x.grad) is torch.Tensor and x.grad.layout == layout
    close(x.grad, 4 * dense64(x))


@pytest.mark.parametrize(("first", "second"), list(itertools.product(LAYOUTS, repeat=2)), ids=str)
def test_every_conversion_of_an_uneven_hybrid_batch(first, second):
    a = (sparse(3, 4, 6, density=0.2).to_dense()[..., None] * torch.randn(2)).to_sparse(3)
    assert agree(lambda a: in_layout(in_layout(a, first), second), a, oracle=lambda a: a).layout == second


@every_compressed
def test_an_uneven_batch_is_padded_to_become_native(layout):
    a = in_layout(
        torch.stack([sparse(4, 6, density=d).to_dense() for d in (0.2, 0, 0.7)]).to_sparse(), layout
    )
    torch.sparse_compressed_tensor(*arrays(sd.unwrap(a))[:3], a.shape, layout=layout, check_invariants=True)
    assert a._nnz() == max(member._nnz() for member in a)
    agree(lambda a: sd.wrap(sd.unwrap(in_layout(a, layout))), a.to_sparse_coo(), oracle=lambda a: a)


@every_compressed
def test_batches_and_blocks_in_a_graph(layout, fresh_compiler):
    def rebuilt(a):
        return torch.sparse_compressed_tensor(*arrays(a)[:2], a.values() * 2, a.shape, layout=a.layout)

    agree_compiled(lambda a: rebuilt(a).sin(), native(layout), oracle=lambda a: (2 * a).sin())
    multiply = compiled(torch.matmul)
    for _ in range(3):
        a, x = in_layout(sparse(3, 4, 6), layout), torch.randn(6, 2)
        close(multiply(a, x), dense64(a) @ x.double())
    assert fresh_compiler["stats"]["unique_graphs"] == 2


def test_dense_to_blocks_in_a_graph(fresh_compiler):
    x = sparse(2, 4, 6, density=0.15).to_dense()
    for layout in (BSR, BSC):
        close(compiled(lambda x, layout=layout: x.to_sparse(layout=layout, blocksize=(2, 3)))(x), x)


def test_bad_arrays_and_conversions():
    offsets, ids, values = (
        torch.tensor([[0, 1, 2], [0, 1, 1]]),
        torch.tensor([[0, 1], [1, 2]]),
        torch.ones(2, 2),
    )
    tensors = [
        torch.sparse_csr_tensor(offsets, ids, values, (2, 2, 3)),
        torch.sparse_bsr_tensor(offsets[0], ids[1], torch.ones(2, 2, 2), (4, 4)),
        torch.sparse_bsr_tensor(offsets[0], ids[0], torch.ones(2, 2, 2), (4, 5)),
    ]
    a = sd.wrap(sparse(4, 6))
    messages = [message_of(RuntimeError, sd.wrap, x) for x in tensors]
    messages += [message_of(RuntimeError, a.to_sparse, layout=BSR, blocksize=size) for size in (None, (3, 3))]
    messages += [
        message_of(RuntimeError, a[0].to_sparse_csr),
        message_of(RuntimeError, a.to_sparse, layout=COO, blocksize=2),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
the offsets of each batch must run from 0 to its 2 entries, but those of batch 1 run from 0 to 1
column index 2 (entry 1) is out of range for a dimension of size 2
blocks of 2 x 2 do not tile a tensor of shape (4, 5)
to_sparse: torch.sparse_bsr needs a blocksize of two positive numbers, not None
to_sparse: blocks of (3, 3) do not tile a tensor of shape (4, 6)
to_sparse: a 1-D torch.sparse_csr tensor cannot have 2 sparse dimensions
to_sparse: torch.sparse_coo has no blocks, so it takes no blocksize""",
    )
