import pytest
import torch

from support import agree, agree_compiled, every_kind, every_layout, in_layout, sparse, stored_mask


@every_kind
def test_sampled_addmm(kind):
    a, p, q = sparse(6, 8, kind=kind), torch.randn(6, 5), torch.randn(5, 8)
    result = agree(
        lambda a, p, q: torch.sparse.sampled_addmm(a, p, q, beta=0.5, alpha=2),
        *(a, p, q),
        oracle=lambda x, p, q: (0.5 * x + 2 * p @ q) * stored_mask(a),
    )
    assert result.layout == a.layout


@pytest.mark.parametrize("batch", [(), (3,)])
def test_sampled_addmm_broadcasts(batch):
    a, p, q = sparse(*batch, 6, 8), torch.randn(2, 1, 6, 5), torch.randn(3, 5, 8)
    agree(torch.sparse.sampled_addmm, a, p, q, oracle=lambda x, p, q: (x + p @ q) * stored_mask(a))


def reduced(mask, reduce):
    def oracle(a, x):
        terms, stored = a[:, :, None] * x, mask[:, :, None]
        if reduce in ("sum", "mean"):
            return terms.sum(1) / (stored.sum(1).clamp_min(1) if reduce == "mean" else 1)
        sign = 1 if reduce.endswith("max") else -1
        return sign * (sign * terms).masked_fill(~stored, -torch.inf).max(1).values.where(stored.any(1), 0)

    return oracle


@every_layout
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "min"])
def test_reductions(layout, reduce):
    a = in_layout(sparse(9, 6, kind="bsr", density=0.3), layout)
    agree(
        lambda a, x: torch.sparse.mm(a, x, reduce),
        a,
        torch.randn(6, 20),
        oracle=reduced(stored_mask(a), reduce),
    )


def test_compiled(fresh_compiler):
    def function(a, x):
        return torch.sparse.mm(torch.sparse.sampled_addmm(a, x, x.t()), x, "amax")

    a = sparse(6, 6, kind="csr")
    agree_compiled(
        function, a, torch.randn(6, 3), oracle=lambda y, x: reduced(stored_mask(a), "amax")(y + x @ x.t(), x)
    )
