import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from support import (
    agree,
    agree_compiled,
    close,
    dense64,
    every_kind,
    every_layout,
    in_layout,
    sparse,
    stored_mask,
)


@every_kind
def test_where_stays_sparse_if_it_can(kind):
    a, b, x = sparse(4, 6, kind=kind), sparse(1, 6), torch.randn(4, 6)
    agree(lambda a, b: torch.where(x > 0, a, b), a, b, sparse_result=True)
    agree(lambda a: a.where(a > 0.1, 0), a, sparse_result=True)
    agree(lambda a, x: torch.where(a > 0, x, a), a, x, sparse_result=True)
    agree(lambda a: a.masked_fill(a < 0, 5), a, sparse_result=True)
    agree(lambda a: torch.where(x > 0, a, 1), a, sparse_result=False)


@every_kind
def test_dropout_treats_duplicates_as_one(kind):
    original = sparse(40, 40, kind=kind)
    a = sd.wrap(original.clone()).requires_grad_()
    dropped = F.dropout(a, 0.25)
    dropped.sum().backward()
    scale = dense64(a.grad)
    assert 0.7 < scale.count_nonzero() / stored_mask(original).sum() < 0.8
    close(a.grad, (scale != 0) / 0.75)
    close(dropped, dense64(original) * scale)
    close(torch.nn.Dropout().eval()(a), original)


@every_layout
def test_assert_close_and_equal(layout):
    a = in_layout(sparse(3, 4, 6), layout)
    torch.testing.assert_close(a, a * (1 + 1e-7))
    torch.testing.assert_close(a, sd.unwrap(a))
    torch.testing.assert_close(a, a.to_dense(), check_layout=False)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(a, a * 2)
    assert torch.equal(a, a.to_sparse_coo()) and not torch.equal(a, -a) and torch.allclose(a.to_dense(), a)


def test_masked_reductions_compile(fresh_compiler):
    mask = torch.rand(4, 6) < 0.7
    agree_compiled(
        lambda a: torch.masked.sum(a, 1, mask=mask) + torch.masked.amax(a, 1), sparse(4, 6, kind="csc")
    )


def test_masked_reductions_of_dense_tensors_are_unchanged(fresh_compiler):
    sd.wrap(sparse(2, 2))
    x, mask = torch.randn(4, 6), torch.rand(4, 6) < 0.7

    def function(x):
        return torch.masked.mean(input=x, dim=1, mask=mask)

    for run in (function, torch.compile(function, backend="aot_eager")):
        close(run(x), (x * mask).sum(1) / mask.sum(1))
