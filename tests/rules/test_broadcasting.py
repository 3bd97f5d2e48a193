import itertools

import pytest
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from support import (
    COO,
    agree,
    agree_compiled,
    close,
    compiled,
    dense64,
    every_layout,
    in_layout,
    largest_allocation,
    message_of,
    sparse,
)


@every_layout
@pytest.mark.parametrize("function", [torch.broadcast_to, torch.Tensor.expand, torch._sparse_broadcast_to])
def test_every_spelling(layout, function):
    a = in_layout(sparse(1, 6), layout)
    result = agree(lambda a: function(a, (3, 4, -1)), a, oracle=lambda a: a.expand(3, 4, -1))
    assert result.layout == layout


@every_layout
def test_every_choice_of_dimensions(layout):
    for old, size in itertools.product(itertools.product((1, 4), repeat=3), (0, 3)):
        a = in_layout(sparse(*old, density=0.7), layout)
        shape = [2, *(size if n == 1 else n for n in old)]
        result = agree(lambda a, shape=shape: a.expand(shape), a)
        assert result.is_coalesced() == (layout != COO or old != (4, 1, 4))
        assert result._pattern.checked().is_coalesced == result.is_coalesced()


def test_duplicates_and_dense_dimensions():
    agree(lambda a: a.expand(2, 4, 5), sparse(4, 1, kind="messy_coo", density=0.9))
    agree(lambda a: a.expand(2, 4, 3, 5), torch.randn(4, 1, 1).to_sparse(2))
    agree(lambda a: a.expand(2, 3), torch.randn(()).to_sparse())


def test_a_half_precision_gradient_is_summed_in_float32():
    a = sd.wrap(torch.ones(1, 2, dtype=torch.bfloat16).to_sparse()).requires_grad_()
    a.expand(3000, 2).sum().backward()
    close(a.grad, torch.full((1, 2), 3000.0), torch.bfloat16)


@every_layout
def test_no_temporary_is_as_large_as_the_indices(layout):
    a = in_layout(sparse(64, 64), layout)
    with largest_allocation() as largest:
        result = a.expand(16, 64, 64)
    assert largest[0] == max(t.nbytes for t in (result._stored, *result._pattern.index_parts))


def test_shapes_that_do_not_fit():
    a = sd.wrap(sparse(1, 3))
    messages = [
        message_of(RuntimeError, torch.broadcast_to, a, shape)
        for shape in [(2, 4), (3,), (-1, 1, 3), (-2, 3)]
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
broadcast_to: dimension 1 has size 3 and cannot become 4; only size 1 expands
broadcast_to: a tensor of shape (1, 3) cannot lose dimensions to become (3,)
broadcast_to: dimension 0 cannot have size -1; -1 keeps an existing dimension
broadcast_to: dimension 0 cannot have size -2; -1 keeps an existing dimension""",
    )


@every_layout
def test_a_graph_never_makes_the_copies(layout, fresh_compiler):
    def function(a, x):
        a = a.expand(50, 40, 6)
        return a @ x + (x.mT @ a.mT).mT + a.sum((0, 2))[:, None] + a.amax() * a.norm()

    a, x = sd.unwrap(in_layout(sparse(1, 6, density=0.8), layout)), torch.randn(6, 1)
    agree_compiled(function, a, x)
    run = compiled(function)
    run(a, x)
    with largest_allocation() as largest:
        result = run(a, x)
    assert largest[0] == result.nbytes


def test_a_broadcast_that_was_written_to_is_read_as_it_is(fresh_compiler):
    def function(a):
        b = a.expand(3, 4, 6)
        b.mul_(torch.arange(3.0)[:, None, None])
        c = a.expand(2, 4, 6)
        d = c.clone()
        c.values().mul_(2)
        return b.sum() + c.sum() + d.sum()

    a = sparse(4, 6)
    close(compiled(function)(a), 9 * dense64(a).sum())


def test_a_graph_whose_result_has_a_multiple_of_a_hidden_size(fresh_compiler):
    agree_compiled(lambda a: torch.stack([a, a]).repeat(1, 2, 1), sparse(3, 4, kind="csc"))
