"""Attention and other fusions in code that is written with sparse tensors, or with a scatter softmax."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from support import agree, agree_compiled, close, compiled, dense64, sparse, stored_mask


def softmax_on(mask, scores):
    return scores.masked_fill(~mask, -1e300).softmax(-1) * mask


def attention(a, q, k, v):
    scores = F.leaky_relu((q @ k.t() * 0.5).sparse_mask(a) + a, 0.2)
    return torch.sparse.softmax(scores, 1) @ v


def check_attention(kind, dtype=torch.float32):
    a = sparse(12, 10, kind=kind, density=0.15, dtype=dtype)
    mask = stored_mask(a)
    assert not mask.any(1).all()
    agree_compiled(
        attention,
        a,
        *(torch.randn(n, 8).to(dtype) for n in (12, 10, 10)),
        oracle=lambda a, q, k, v: softmax_on(mask, F.leaky_relu(q @ k.t() * 0.5 + a, 0.2)) @ v,
    )


def test_golden(lowered):
    check_attention("csr")
    assert_expected_inline(
        "\n".join(lowered.programs),
        """\
t0 = mul(x0[i], x1[j]); t1 = sum_width(t0); t2 = mul(t1, 0.5); t3 = add(t2, x2[e]); t4 = gt(t3, 0.0); t5 = mul(t3, 0.2); t6 = where(t4, t3, t5); return peak(t6, 0.0), total(t6), weighted(x3[j], 0.0)
t0 = mul(x0[i], x1[j]); t1 = sum_width(t0); t2 = neg(t1); t3 = mul(x2[i], x3[j]); t4 = sum_width(t3); t5 = mul(t4, 0.5); t6 = add(t5, x4[e]); t7 = gt(t6, 0.0); t8 = mul(t6, 0.2); t9 = where(t7, t6, t8); t10 = sub(t9, x5[i]); t11 = exp(t10); t12 = div(t11, x6[i]); t13 = div(t12, x6[i]); t14 = mul(t2, t13); return sum(t14)
t0 = mul(x0[i], x1[j]); t1 = sum_width(t0); t2 = mul(t1, 0.5); t3 = add(t2, x2[e]); t4 = gt(t3, 0.0); t5 = mul(x3[i], x4[j]); t6 = sum_width(t5); t7 = div(t6, x5[i]); t8 = add(t7, x6[i]); t9 = mul(t3, 0.2); t10 = where(t4, t3, t9); t11 = sub(t10, x7[i]); t12 = exp(t11); t13 = mul(t8, t12); t14 = mul(t13, 0.2); t15 = where(t4, t13, t14); return each(t15)
t0 = mul(x0[i], x1[j]); t1 = sum_width(t0); t2 = mul(t1, 0.5); t3 = add(t2, x2[e]); t4 = gt(t3, 0.0); t5 = mul(x3[i], x4[j]); t6 = sum_width(t5); t7 = div(t6, x5[i]); t8 = add(t7, x6[i]); t9 = mul(t3, 0.2); t10 = where(t4, t3, t9); t11 = sub(t10, x7[i]); t12 = exp(t11); t13 = mul(t8, t12); t14 = mul(t13, 0.2); t15 = where(t4, t13, t14); t16 = mul(t15, 0.5); t17 = mul(t16, x1[j]); return sum(t17)
t0 = mul(x0[j], x1[i]); t1 = sum_width(t0); t2 = mul(t1, 0.5); t3 = add(t2, x2[e]); t4 = gt(t3, 0.0); t5 = mul(t3, 0.2); t6 = where(t4, t3, t5); t7 = sub(t6, x3[j]); t8 = exp(t7); t9 = div(t8, x4[j]); t10 = mul(t9, x5[j]); t11 = mul(x5[j], x6[i]); t12 = sum_width(t11); t13 = div(t12, x4[j]); t14 = add(t13, x7[j]); t15 = mul(t14, t8); t16 = mul(t15, 0.2); t17 = where(t4, t15, t16); t18 = mul(t17, 0.5); t19 = mul(t18, x0[j]); return sum(t10), sum(t19)""",
    )


@pytest.mark.parametrize(
    ("kind", "dtype"), [("coo", torch.bfloat16), ("csc", torch.float64), ("messy_coo", torch.float32)]
)
def test_forward_is_one_kernel(lowered, kind, dtype):
    check_attention(kind, dtype)
    assert sum("weighted" in program for program in lowered.programs) == 1


def test_dropout_is_the_same_in_backward(lowered):
    def function(a, q, v):
        scores = torch.sparse.sampled_addmm(a, q, q.t(), beta=0)
        return F.dropout(torch.sparse.softmax(scores, 1), 0.5) @ v + 0.0

    a, q, v = sparse(12, 12, kind="csr"), torch.randn(12, 4, requires_grad=True), torch.eye(12)
    weights = compiled(function)(a, q, v)
    assert "sum_width" in lowered.programs[0] and "weighted" in lowered.programs[0]
    twin = dense64(q).requires_grad_()
    expected = softmax_on(stored_mask(a), twin @ twin.t()) * (weights != 0) * 2
    close(weights, expected)
    assert 0 < weights.count_nonzero() < a._nnz()
    grad = torch.randn(12, 12)
    close(torch.autograd.grad(weights, q, grad)[0], torch.autograd.grad(expected, twin, grad.double())[0])


SRC, DST = torch.randint(8, (2, 40), generator=torch.Generator().manual_seed(0))


def scatter_softmax(scores, detach=True, peak_by=DST):
    index = peak_by[:, None].expand_as(scores)
    peaks = scores.new_full((9, scores.size(1)), -torch.inf)
    peaks = peaks.scatter_reduce(0, index, scores.detach() if detach else scores, "amax")
    powers = (scores - peaks[peak_by]).exp()
    return (
        powers
        / torch.zeros_like(peaks).index_add(0, DST, powers).clamp(min=1e-12 if peak_by is DST else 2)[DST]
    )


def aggregate(alpha, x):
    return torch.zeros_like(x).index_add(0, DST, alpha[..., None] * x[SRC])


VARIANTS = {
    "plain": (lambda s, x: aggregate(scatter_softmax(s), x) + 1, True),
    "weights returned too": (lambda s, x: aggregate(alpha := scatter_softmax(s), x).sum() * alpha, True),
    "peak with a gradient": (lambda s, x: aggregate(scatter_softmax(s * 3, detach=False), x), True),
    "for each channel": (lambda s, x: torch.zeros(9, 32, dtype=x.dtype).index_add(0, DST, scatter_softmax((m := x.flatten(1)[SRC]) * s[:, :1]) * m), True),
    "weights squared": (lambda s, x: aggregate(scatter_softmax(s).square(), x), False),
    "weights by the other end": (lambda s, x: torch.zeros_like(x).index_add(0, SRC, scatter_softmax(s)[..., None] * x[DST]), False),
    "peak by the other end": (lambda s, x: aggregate(scatter_softmax(s, peak_by=SRC), x), False),
}  # fmt: skip


@pytest.mark.parametrize("name", VARIANTS)
def test_scatter_softmax_and_its_near_misses(lowered, name):
    function, is_one_kernel = VARIANTS[name]
    agree(compiled(function), torch.randn(40, 4), torch.randn(9, 4, 8), oracle=function)
    assert any("weighted" in program for program in lowered.programs) == is_one_kernel


def test_degree_normalisation_folds_into_the_product(lowered):
    a = sparse(9, 9, kind="csr")
    dense = dense64(a)

    def function(a, x):
        scale = (a.abs().sum(1) + 1).rsqrt()
        return (a * scale[:, None] * scale) @ (x * scale[:, None])

    agree_compiled(lambda x: function(a, x), torch.randn(9, 8), oracle=lambda x: function(dense, x))
    assert_expected_inline(
        "\n".join(lowered.programs),
        """\
t0 = mul(x0[e], x1[i]); t1 = mul(t0, x2[j]); t2 = mul(x3[j], x1[j]); t3 = mul(t1, t2); return sum(t3)
t0 = mul(x0[e], x1[j]); t1 = mul(t0, x2[i]); t2 = mul(t1, x3[j]); return sum(t2)""",
    )


def test_a_plain_product_keeps_its_primitives(lowered):
    agree_compiled(lambda a, x: (a @ x).relu(), sparse(9, 9, kind="csr"), torch.randn(9, 8))
    assert (
        not lowered.programs
        and lowered.after[0].count("segment_reduce(") == lowered.before[0].count("segment_reduce(") > 0
    )


MASKED = {
    "times": lambda a, p, q, bias: (p @ q.mT) * a,
    "reversed": lambda a, p, q, bias: a.mul(torch.sigmoid(torch.matmul(p, q.mT) / 2 + bias)),
    "twice": lambda a, p, q, bias: (s := p @ q.mT) * a + a * (s * s.tanh()),
}


@pytest.mark.parametrize(
    ("name", "kind"), [("times", "csr"), ("times", "bsr"), ("reversed", "messy_coo"), ("twice", "csc")]
)
def test_a_masked_product_is_never_formed(lowered, name, kind):
    operands = sparse(12, 10, kind=kind), torch.randn(12, 4), torch.randn(10, 4), torch.randn(10)
    result = agree_compiled(lambda *x: MASKED[name](*x).sum(0) + x[3], *operands)
    assert result.shape == (10,) and not any("mm" in listing for listing in lowered.before)


def test_a_fused_result_whose_size_depends_on_the_data(lowered):
    a = sparse(12, 10, kind="messy_coo")
    mask = stored_mask(a)
    agree_compiled(
        lambda a, p, q: torch.sparse.sampled_addmm(a, p, q, beta=2),
        *(a, torch.randn(12, 4), torch.randn(4, 10)),
        oracle=lambda a, p, q: torch.addmm(a, p, q, beta=2) * mask,
    )


def test_a_batch_of_masked_products(lowered):
    a = sparse(3, 12, 10)
    mask = stored_mask(a)
    operands = torch.randn(3, 12, 4), torch.randn(10, 4)
    agree_compiled(
        lambda p, q: (p @ q.t().expand(3, 4, 10)).sparse_mask(a),
        *operands,
        oracle=lambda p, q: p @ q.t() * mask,
    )
    assert "mm" not in lowered.before[0]


def changed_in_between(a, p, q):
    p = p.clone()
    scores = p @ q.t()
    p.add_(1)
    return scores * a


@pytest.mark.parametrize("function", [lambda a, p, q: (s := p @ q.t()) * a * s.sum(), changed_in_between])
def test_a_product_that_cannot_be_sampled_later(lowered, function):
    agree_compiled(function, sparse(12, 10), torch.randn(12, 4), torch.randn(10, 4), grad=False)
    assert "aten.mm" in lowered.before[0]
