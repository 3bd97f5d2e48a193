import math

import pytest
import torch
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx

import sparse_dispatch as sd
from lowered import listing
from sparse_dispatch.lowering.passes.workarounds.round_compared import round_compared
from support import close, compiled, dense64, sparse


def after(function, dtype=torch.bfloat16):
    graph = make_fx(function, tracing_mode="fake")(torch.ones(2, 3, dtype=dtype)).graph
    round_compared(graph)
    return listing(graph)


def test_every_use_reads_the_rounded_terms():
    assert_expected_inline(
        after(lambda x: (y := x * x).t().abs() == y.amax(1)),
        """\
mul = aten.mul.Tensor(x_1, x_1)
rounded_default = sparse_dispatch.rounded(mul)
t = aten.t(rounded_default)
abs_1 = aten.abs(t)
amax = aten.amax(rounded_default, [1])
eq = aten.eq.Tensor(abs_1, amax)
return eq""",
    )


def test_near_misses():
    assert "rounded" not in after(lambda x: (y := x * x) == y.amax(0), torch.float32)
    assert "rounded" not in after(lambda x: x == x.amax(0))
    assert "rounded" not in after(lambda x: x * x == x + x)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x.amax(1),
        lambda x: x.to_dense().amin(1),
        lambda x: (found := x.max(1)).values * found.indices.to_dense(),
        lambda x: torch.linalg.vector_norm(x, math.inf, 1),
        lambda x: torch.linalg.vector_norm(x.to_dense(), math.inf, 1),
    ],
)
def test_a_winner_is_found_in_half_precision(pick):
    a, w = sparse(4, 9, kind="csr", density=0.7, dtype=torch.bfloat16), torch.randn(4, 9).bfloat16()
    twin = dense64(w).requires_grad_()
    result = sd.wrap(compiled(lambda a, w: pick(a * w))(a, w.requires_grad_())).to_dense()
    expected = pick(dense64(a) * twin)
    close(result, expected)
    close(*(torch.autograd.grad(y.sum(), x)[0] for y, x in ((result, w), (expected, twin))))
