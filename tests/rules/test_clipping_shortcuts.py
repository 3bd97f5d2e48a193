from unittest import mock

import pytest
import torch
from torch import nn

import sparse_dispatch as sd
from sparse_dispatch._core import dispatch
from support import close, dense_twin


@pytest.mark.parametrize("order", [1, 2, 3.5])
def test_clipping_takes_no_rule(order):
    twin = dense_twin(model := sd.wrap(nn.Embedding(9, 4, sparse=True)))
    for m in (model, twin):
        m(torch.tensor([3, 1, 3, 3])).sin().sum().backward()
    grad = model.weight.grad
    transposed, copy, version = grad.t(), grad.clone(), grad._version
    with mock.patch.object(dispatch, "run_rule", side_effect=AssertionError):
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, order)
    close(copy, twin.weight.grad)
    close(norm, nn.utils.clip_grad_norm_(twin.parameters(), 0.5, order))
    close(grad, twin.weight.grad)
    close(transposed, twin.weight.grad.t())
    assert grad._version > version
