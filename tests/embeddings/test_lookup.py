"""Lookups that repeat, and so take their prepared call."""

import pytest
import torch
from table_models import Mixed, converted
from torch import nn

import sparse_dispatch as sd
from support import close, dense_twin


def agree(model, twin, *batch):
    for m in (model, twin):
        m.zero_grad()
    result, expected = model(*batch), twin(*converted(batch, dtype=torch.float64))
    close(result, expected)
    for output in (result, expected):
        output.sin().sum().backward()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        if q.grad is not None:
            close(p.grad, q.grad)


def test_changing_ids_sizes_and_tables():
    twin = dense_twin(model := sd.wrap(Mixed()))
    for step, size in enumerate((5, 5, 5, 5, 2, 5, 5, 5)):
        agree(model, twin, *model.batch(size, longest=step % 4))
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            p.data = p.data.t().contiguous().t() if step == 5 else torch.randn(p.shape)
            q.data = p.data.double()


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_as_many_ids_as_bags(mode):
    twin = dense_twin(model := sd.wrap(nn.EmbeddingBag(9, 20, mode=mode, sparse=True)))
    for uneven in (None, None, None, 1, 130, 299):
        offsets = torch.arange(300)
        if uneven:
            offsets[uneven] -= 1
        agree(model, twin, torch.randint(9, (300,)), offsets)
    with pytest.raises(ValueError, match=r"id 9 \(at position 200\) is out of range"):
        model(torch.zeros(300, dtype=torch.int64).index_fill(0, torch.tensor(200), 9), torch.arange(300))
    with pytest.raises(ValueError, match="offset"):
        model(torch.zeros(300, dtype=torch.int64), torch.arange(300).flip(0))
