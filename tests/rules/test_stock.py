"""Wrapping takes nothing away: what stock PyTorch does on a sparse tensor needs no dense copy."""

import itertools
import warnings

import pytest
import scipy.sparse
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import sparse_dispatch as sd
from opinfos import NO_FIXED_VALUES, OPS, samples_of
from sparse_dispatch._core import fallback
from support import LAYOUTS, agree, close, dense64, in_layout, sparse

DRAWN_ON_THE_PATTERN = {"cauchy", "exponential", "geometric", "log_normal", "normal", "uniform"}
WITH_RULES = {op.full_name for op in OPS}


def _matrices(op):
    if op.supports_dtype(torch.float64, "cpu") and op.name not in NO_FIXED_VALUES | DRAWN_ON_THE_PATTERN:
        for (x, *rest), options in itertools.islice(samples_of(op, torch.float64), 40):
            if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.dim() == 2 and x.numel():
                yield x.where(torch.rand(x.shape) < 0.6, 0), rest, options


def _stock_is_right(op, native, rest, options, expected):
    try:
        _agree(op(native, *rest, **options), expected)
    except Exception:
        return False
    return True


def _agree(results, expected):
    for x, y in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        close(x, y) if isinstance(y, torch.Tensor) else None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", op_db, ids=lambda op: op.full_name)
def test_every_operator(op):
    """What stock gets right needs no dense copy, and what runs with neither that nor a rule is right."""
    for (x, rest, options), layout in itertools.product(itertools.islice(_matrices(op), 3), LAYOUTS):
        a, heard = in_layout(x.to_sparse(), layout), []
        try:
            expected = op(x.clone(), *rest, **options)
            _agree(op(x.clone(), *rest, **options), expected)
        except Exception:  # thinning spoilt the sample, or it is random
            continue
        is_supported = _stock_is_right(op, sd.unwrap(a.clone()), rest, options, expected)
        with fallback.listening(heard.append):
            try:
                result = op(a, *rest, **options)
            except (RuntimeError, ValueError):
                assert not is_supported
                continue
        routes = {route for _, route in heard}
        assert not (is_supported and "a dense copy" in routes)
        if op.full_name not in WITH_RULES and "a dense copy" not in routes:
            _agree(result, expected)


def test_products_with_sparse_results():
    a, x = sparse(9, 5, density=0.15), torch.randn(5, 3)
    assert agree(torch.hspmm, a, x, oracle=torch.mm)._nnz() == len(a.indices()[0].unique())
    agree(torch.smm, a, x, oracle=torch.mm, sparse_result=True)
    agree(torch.sspaddmm, sparse(9, 3), a, x, oracle=torch.addmm, sparse_result=True, grad=False)


def test_real_pairs_are_a_view():
    a = sd.wrap(torch.complex(*sparse(2, 4, 5).to_dense()).to_sparse())
    expected = 2 * a.to_dense()
    torch.view_as_real(a).mul_(2)
    close(a, expected)
    close(torch.view_as_complex(torch.view_as_real(a)), expected)


def test_resizing():
    a = sd.wrap(native := sparse(4, 5))
    assert a.sparse_resize_((6, 7), 2, 0) is a
    close(a, torch.nn.functional.pad(dense64(native), (0, 2, 0, 2)))
    with pytest.raises(RuntimeError, match="shrinking"):
        a.sparse_resize_((2, 2), 2, 0)
    assert a.shape == (6, 7) and a.sparse_resize_and_clear_((2, 2), 2, 0)._nnz() == 0


def test_anomaly_detection_finds_nan_without_a_dense_copy():
    a = sd.wrap(torch.sparse_coo_tensor([[0], [1]], [0.0], (200_000, 200_000))).requires_grad_()
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly(), sd.strict():
        a.tanh().sum().backward()
        with pytest.raises(RuntimeError, match="returned nan values"):
            (a.sqrt() * 0).sum().backward()


def test_a_dense_step_that_lies_on_the_pattern_can_be_added_in_place():
    a = sd.wrap(native := sparse(4, 5)).clone()
    close(a.add_(native.to_dense(), alpha=2), 3 * dense64(native))
    with pytest.raises(RuntimeError, match="the result is dense"):
        a.add_(torch.ones(4, 5))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_scipys_unsigned_dtypes(dtype):
    counts = scipy.sparse.csr_array([[0, 200], [3, 0]], dtype=dtype)
    assert (sd.wrap(counts).sum(0) + (sd.wrap(counts) > 3).sum(0)).tolist() == [3, 201]
