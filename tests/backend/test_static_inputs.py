"""A CUDA graph copies each input on every replay, unless Inductor is told that its address is static."""

from unittest import mock

import pytest
import torch
from torch import nn

import sparse_dispatch as sd


class Seen(BaseException):
    """Passes through Dynamo, which catches the others."""


def copied_by(function, *inputs):
    """The shapes of the tensors that are not static."""

    def stop(graph, examples, *args, static_input_idxs=(), **kwargs):
        copied = [x for i, x in enumerate(examples) if torch.is_tensor(x) and i not in static_input_idxs]
        raise Seen([f"{x.dim()}-D {x.dtype}" for x in copied])

    with (
        mock.patch("torch._inductor.compile_fx._compile_fx_inner", stop),
        torch._functorch.config.patch(enable_autograd_cache=False),
        pytest.raises(Seen) as seen,
    ):
        sd.compile(function, fullgraph=True)(*inputs)
    return seen.value.args[0]


class Holder(nn.Module):
    def forward(self, x):
        return self.a @ x


@pytest.mark.parametrize("wrap", [sd.wrap, lambda x: x], ids=["wrapped", "native"])
@pytest.mark.parametrize("kind", ["buffer", "parameter", "attribute"])
def test_a_modules_sparse_tensor_is_static(fresh_compiler, kind, wrap):
    model, a = Holder(), wrap(torch.eye(5).to_sparse_csr())
    model.a = {"buffer": nn.Buffer, "parameter": nn.Parameter, "attribute": lambda x: x}[kind](a)
    assert copied_by(model, torch.ones(5)) == ["1-D torch.float32"]


def test_an_argument_is_static_if_it_is_marked_or_found_in_a_module(fresh_compiler):
    a, x, model = torch.eye(5).to_sparse(), torch.ones(5), Holder()
    assert len(copied_by(lambda a, x: a @ x, a, x)) == 3
    torch._dynamo.mark_static_address(a)
    assert len(copied_by(lambda a, x: a @ x, a, x)) == 1
    model.register_buffer("a", sd.wrap(torch.eye(5).to_sparse()))
    assert len(copied_by(lambda a, x: (a @ x).sum() + model(x), model.a, x)) == 1


def test_what_each_call_copies_is_not_static(fresh_compiler):
    model, edges = Holder(), torch.tensor([[0, 1], [2, 3], [4, 4]])
    model.register_buffer("a", torch.sparse_coo_tensor(edges.t(), torch.ones(3), (5, 5)))
    assert sorted(copied_by(model, torch.ones(5))) == ["1-D torch.float32", "2-D torch.int64"]
