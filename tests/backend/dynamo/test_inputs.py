"""Every way for a sparse tensor to enter and leave a compiled graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_dispatch as sd
from lowered import without_inductor
from support import COO, CSR, agree, agree_compiled, close, compiled, dense64, every_float, every_kind, sparse

GLOBAL = torch.eye(6).flip(0).to_sparse_csr()


def layer(a, x, bias):
    return (a.t() @ torch.relu(a @ x + bias)).tanh()


@every_kind
def test_native_arguments(kind, device):
    dense = torch.randn(7, 8, device=device), torch.randn(8, device=device)
    agree_compiled(layer, sparse(6, 7, kind=kind, device=device), *dense)


@every_float
def test_wrapped_arguments(dtype, device):
    x, bias = torch.randn(7, 8, device=device).to(dtype), torch.randn(8, device=device).to(dtype)

    def function(a, x, bias):
        return a @ x + bias

    a = sparse(6, 7, kind="csr", dtype=dtype, device=device)
    assert agree(sd.compile(function, fullgraph=True), a, x, bias, oracle=function).dtype == dtype


class Model(nn.Module):
    def __init__(self, convert):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(convert(sparse(6, 5, kind="csr")))
        self.register_buffer("buffer", convert(sparse(6, 6, kind="messy_coo")))
        self.attribute = convert(sparse(6, 6, kind="csc"))
        self.listed = [convert(sparse(6, 6))]

    def forward(self, x):
        h = torch.sparse.mm(self.buffer, F.linear(x, self.weight))
        return self.listed[0] @ torch.mm(self.attribute, h).relu() @ GLOBAL.to(x.dtype)


def test_an_unchanged_module_trains(fresh_compiler):
    model, twin, x = Model(lambda t: t), Model(dense64), torch.randn(6, 5)
    twin.weight.register_hook(lambda grad, mask=twin.weight != 0: grad * mask)
    for module, data in ((compiled(model), x), (twin, x.double())):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            module(data).square().sum().backward()
            optimizer.step()
    assert type(model.weight) is nn.Parameter and type(model.weight.grad) is torch.Tensor
    close(model.weight, twin.weight)
    assert fresh_compiler["stats"]["unique_graphs"] == 1


@every_kind
def test_sparse_results_are_native_unless_an_input_was_wrapped(kind):
    a = sparse(6, 7, kind=kind)
    function = compiled(lambda a: (a * 2).tanh().t())
    assert type(agree_compiled(lambda a: (a * 2).tanh().t(), a, sparse_result=True)) is torch.Tensor
    assert type(function(sd.wrap(a))) is sd.SparseTensor


def test_wrap_and_unwrap_inside():
    def function(a):
        return sd.wrap(a) * 2, sd.unwrap(sd.wrap(a) * 3), sd.is_sparse(a), a

    a = sparse(3, 4)
    wrapped, native, is_sparse, same = compiled(function)(a)
    assert (type(wrapped), type(native), is_sparse) == (sd.SparseTensor, torch.Tensor, True) and same is a
    close(wrapped + native, 5 * dense64(a))


def test_an_unused_sparse_result_needs_no_gradient():
    agree(
        lambda a, x: compiled(lambda a, x: (a * 2, a @ x))(a, x)[1],
        sparse(4, 5),
        torch.randn(5),
        oracle=torch.mv,
    )


def test_code_that_asks_about_the_tensor():
    def function(a):
        facts = a.layout, a.is_sparse, a.is_sparse_csr, a.shape, a.dtype, a.dim(), a.sparse_dim(), len(a)
        return a.T.sum(1), a.data.sum() + a._nnz(), facts, isinstance(a, torch.Tensor)

    function = compiled(function)
    for a in (sparse(3, 4), sparse(3, 4, kind="csr"), sd.wrap(sparse(3, 4).double())):
        sums, total, facts, is_tensor = function(a)
        assert facts == (a.layout, a.layout == COO, a.layout == CSR, (3, 4), a.dtype, 2, 2, 3) and is_tensor
        close(sums, dense64(a).sum(0))
        close(total, dense64(a).sum() + a._nnz())


def test_the_graph_follows_whether_its_input_is_coalesced():
    function = compiled(lambda a: a.abs().sum())
    for kind in ("coo", "messy_coo", "csr", "messy_csr", "csr"):
        a = sparse(6, 7, kind=kind)
        close(function(a), dense64(a).abs().sum())


def test_two_inputs_or_one_twice():
    def function(a, b, x):
        return (a + b) @ x + (a * b).sum(1)

    a, b, x = sparse(5, 6, kind="csr"), sparse(5, 6, kind="csr"), torch.randn(6)
    close(compiled(function)(a, a, x), function(dense64(a), dense64(a), x.double()))
    agree_compiled(function, a, b, x)


def test_changes_between_calls_are_seen():
    col, values, x = torch.tensor([0, 1, 2]), torch.ones(3), torch.randn(3, 2)
    a, function = (
        torch.sparse_csr_tensor(torch.arange(4), col, values, (3, 3)),
        compiled(lambda a, x: a.t() @ x),
    )
    for new in (2, 1):
        close(function(a, x), dense64(a).t() @ x.double())
        col[0], values[1] = new, new
    col[0] = 3
    with pytest.raises(IndexError, match="column index 3"):
        function(a, x)


@pytest.mark.parametrize("wrap", [sd.wrap, lambda t: t], ids=["wrapped", "native"])
@pytest.mark.parametrize("step", [1, 2])
def test_changing_an_input_in_place(wrap, step):
    def halve(a, x):
        return a.mul_(0.5) @ x

    a = wrap(torch.sparse_csr_tensor(torch.arange(4), torch.arange(3), torch.ones(6)[::step][:3], (3, 3)))
    close(compiled(halve)(a, torch.ones(3)), torch.full((3,), 0.5))
    close(a, torch.eye(3) / 2)


@pytest.mark.parametrize("wrap", [sd.wrap, lambda t: t], ids=["wrapped", "native"])
def test_changing_an_input_pattern(wrap):
    a, b = sparse(4, 5), sparse(4, 5)
    target = wrap(a.clone())
    compiled(lambda a, b: a.add_(b).sum(), fullgraph=wrap is sd.wrap)(target, b)
    close(target, dense64(a) + dense64(b))


def test_a_sparse_tensor_crosses_a_graph_break():
    def function(a, x):
        b = a.tanh()
        torch._dynamo.graph_break()
        return b @ x

    agree(
        compiled(function, fullgraph=False), sparse(4, 5), torch.randn(5), oracle=function, wrap=lambda t: t
    )


def test_checkpointing():
    def function(a, x, bias):
        return checkpoint(layer, a.abs(), x, bias, use_reentrant=False)

    agree_compiled(function, sparse(6, 7, kind="csr"), torch.randn(7, 8), torch.randn(8))


def test_a_custom_function():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, x):
            ctx.save_for_backward(a)
            return a @ x

        @staticmethod
        def backward(ctx, grad):
            return None, ctx.saved_tensors[0].t() @ grad

    a = sparse(4, 5)
    agree_compiled(lambda x: Product.apply(a, x), torch.randn(5, 2), oracle=lambda x: dense64(a) @ x)


def test_autocast_and_inference_mode():
    a, x = sparse(6, 7, kind="csr"), torch.randn(7, 8)
    with torch.inference_mode(), torch.autocast("cpu"):
        close(compiled(torch.sparse.mm)(a.clone(), x), dense64(a) @ x.double(), torch.bfloat16)
        close(compiled(lambda a, x: a @ x)(a.clone(), x), dense64(a) @ x.double(), torch.bfloat16)


def test_a_fallback_is_announced_when_the_graph_runs():
    a, function = sparse(4, 5), compiled(lambda a: a.logcumsumexp(1))
    with pytest.warns(sd.FallbackWarning, match="logcumsumexp"):
        close(function(a), dense64(a).logcumsumexp(1))
    with sd.strict(), pytest.raises(sd.FallbackError, match="logcumsumexp"):
        function(a)


def test_mismatched_shapes_are_named():
    with pytest.raises(RuntimeError, match="the inner sizes are 5 and 6"):
        compiled(lambda a, x: a @ x)(sparse(4, 5), torch.ones(6, 2))


def test_the_values_of_a_native_tensor_as_arguments(fresh_compiler):
    a = sparse(4, 5).requires_grad_()
    with without_inductor():
        function = compiled(lambda p, q: (p * q).sum())
        function(values := a.values(), values).backward()
        close(function(*[sparse(4, 5, kind="csr").values().fill_(0)] * 2), torch.zeros(()))
    close(a.grad, 2 * dense64(a))


def test_gather_with_a_sparse_gradient(fresh_compiler):
    x, index = torch.randn(3, 3, requires_grad=True), torch.tensor([[0], [2], [1]])
    ones = torch.zeros(3, 3).scatter(1, index, 1)
    with without_inductor():
        close(
            *torch.autograd.grad(compiled(lambda x: (2 * x).gather(1, index, sparse_grad=True))(x).sum(), x),
            2 * ones,
        )
        compiled(lambda x: 3 * x.gather(1, index, sparse_grad=True), fullgraph=False)(x).sum().backward()
        with pytest.warns(sd.FallbackWarning, match="a dense gradient"):
            compiled(lambda x: x.gather(1, index, sparse_grad=True))(x)
    assert x.grad.is_sparse
    close(x.grad, 3 * ones)


def test_prepared_indices_are_not_the_inputs_own_memory(fresh_compiler):
    a, x = sparse(6, 5, kind="csr"), torch.randn(5, 3)
    narrow = torch.sparse_csr_tensor(a.crow_indices().int(), a.col_indices().int(), a.values(), a.shape)
    with without_inductor():
        agree(compiled(lambda a, x: a @ x), narrow, x, oracle=torch.matmul, wrap=lambda t: sd.wrap(t).clone())
