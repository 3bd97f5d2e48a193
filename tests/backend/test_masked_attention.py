"""Attention that is written out, with a mask and a softmax."""

import pytest
import torch
import torch.nn.functional as F

from dense_programs import agrees, leaf, products_in
from lowered import without_inductor


@pytest.fixture
def lowered(monkeypatch, fresh_compiler):
    """Small attention counts too."""
    for module in ("lowering.cost.zeros", "_backend.masked_attention"):
        monkeypatch.setattr(f"sparse_dispatch.{module}.LEAST_MASKED_FLOPS", 0)
    with without_inductor() as found:
        yield found


def inputs():
    """The fourth row of the mask is empty."""
    mask = torch.ones(40, 90).triu().tril(5).bool() & (torch.arange(40) != 3)[:, None]
    return leaf(2, 3, 40, 20), leaf(2, 3, 90, 20), leaf(2, 3, 90, 20), mask


def in_place(q, k, v, mask):
    scores = q[0] @ k[0].transpose(-2, -1)
    scores *= 0.25
    scores.masked_fill_(mask.float() == 0, -1e10)
    return F.dropout(F.softmax(scores, dim=-1), 0.5, training=False) @ v[0]


def by_einsum(q, k, v, mask):
    scores = torch.einsum("bihd,bjhd->bhij", q.transpose(1, 2), k.transpose(1, 2))
    weights = torch.where(mask, scores, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("...hij,...hjd->...ihd", weights, v).flatten(2)


def masked_twice(q, k, v, mask):
    weights = (q @ k[:, :1].mT).masked_fill(~mask, torch.finfo(q.dtype).min).softmax(3)
    return weights.masked_fill(~mask, 0) @ v[:, :1]


def added(q, k, v, mask):
    with torch.no_grad():
        return (q @ k.mT * 0.5 + mask.double().log()).softmax(-1) @ v


def usual(q, k, v, mask):
    return (q @ k.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("attend", [usual, in_place, by_einsum, masked_twice, added])
def test_spellings_keep_their_empty_rows(lowered, attend):
    agrees(attend, *inputs())
    assert "masked_attention" in products_in(lowered) and "mm" not in products_in(lowered)


def weights_are_read(q, k, v, mask):
    weights = (q @ k.mT).masked_fill(~mask, -1e9).softmax(-1)
    return weights @ v + weights[..., :1]


def keys_change_meanwhile(q, k, v, mask):
    scores = q.detach() @ (k := k.detach().clone()).mT
    k.zero_()
    return scores.masked_fill(~mask, -1e9).softmax(-1) @ v


def mild_fill(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -5).softmax(-1) @ v


def over_the_queries(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -1e9).softmax(-2) @ v


@pytest.mark.parametrize("attend", [weights_are_read, keys_change_meanwhile, mild_fill, over_the_queries])
def test_what_is_no_fused_attention_stays(lowered, attend):
    agrees(attend, *inputs())
    assert lowered.before == lowered.after and "bmm" in products_in(lowered)
