import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx

from sparse_dispatch.lowering.passes.scatter_in_place import scatter_in_place
from sparse_dispatch.lowering.primitives.scatter_add import scatter_add
from support import agree_compiled, close, compiled, dense64, largest_allocation

A = torch.sparse_coo_tensor([[2, 0, 2]], torch.arange(12.0).view(3, 4), (4, 4))


@pytest.fixture
def graphs(record_pass):
    return record_pass(scatter_in_place)


def after(graphs, function):
    """The graph that the pass leaves, once the results and the input are checked."""
    x = torch.randn(4, 4)
    before = x.clone()
    results, expected = compiled(function)(x, A), function(x.double(), dense64(A))
    for result, oracle in zip(results, expected, strict=True):
        close(result, oracle)
    assert torch.equal(x, before)
    return graphs[-1][1]


def test_either_order_and_a_chain(graphs):
    assert_expected_inline(
        after(graphs, lambda x, a: [a + (x @ x + a), (x.sin() - a).cos()]),
        """\
unbind = aten.unbind.int(arg3_1)
getitem = unbind[0]
mm = aten.mm(arg0_1, arg0_1)
scatter_add__default = sparse_dispatch.scatter_add_(mm, [getitem], None, None, arg2_1, 1)
scatter_add__default_1 = sparse_dispatch.scatter_add_(mm, [getitem], None, None, arg2_1, 1)
sin = aten.sin(arg0_1)
scatter_add__default_2 = sparse_dispatch.scatter_add_(sin, [getitem], None, None, arg2_1, -1)
cos = aten.cos(sin)
return (mm, cos)""",
    )


def test_readers_that_come_first_see_the_old_values(graphs):
    def function(x, a):
        y = x.sin()
        return y.tanh(), y.t().cos(), y + a

    assert_expected_inline(
        after(graphs, function),
        """\
unbind = aten.unbind.int(arg3_1)
getitem = unbind[0]
sin = aten.sin(arg0_1)
tanh = aten.tanh(sin)
permute = aten.permute(sin, [1, 0])
cos = aten.cos(permute)
scatter_add__default = sparse_dispatch.scatter_add_(sin, [getitem], None, None, arg2_1, 1)
return (tanh, cos, sin)""",
    )


def test_not_on_an_input_or_a_view_of_one(graphs):
    assert_expected_inline(
        after(graphs, lambda x, a: [x + a, x.view(16).view(4, 4).clone() - a]),
        """\
unbind = aten.unbind.int(arg3_1)
getitem = unbind[0]
scatter_add = sparse_dispatch.scatter_add(arg0_1, [getitem], None, None, arg2_1, 1)
scatter_add_1 = sparse_dispatch.scatter_add(arg0_1, [getitem], None, None, arg2_1, -1)
return (scatter_add, scatter_add_1)""",
    )


def test_not_on_an_alias(graphs):
    def function(x, a):
        y = x @ x
        row = y[2]
        return y + a, row.tanh()

    assert_expected_inline(
        after(graphs, function),
        """\
unbind = aten.unbind.int(arg3_1)
getitem = unbind[0]
mm = aten.mm(arg0_1, arg0_1)
scatter_add = sparse_dispatch.scatter_add(mm, [getitem], None, None, arg2_1, 1)
select = aten.select.int(mm, 0, 2)
tanh = aten.tanh(select)
return (scatter_add, tanh)""",
    )


def test_not_on_an_expanded_tensor(graphs):
    assert_expected_inline(
        after(graphs, lambda x, a: [x[0].sin().expand(4, 4) + a]),
        """\
unbind = aten.unbind.int(arg3_1)
getitem = unbind[0]
select = aten.select.int(arg0_1, 0, 0)
sin = aten.sin(select)
expand = aten.expand(sin, [4, 4])
scatter_add = sparse_dispatch.scatter_add(expand, [getitem], None, None, arg2_1, 1)
return (scatter_add,)""",
    )


def test_not_on_a_saved_tensor(graphs):
    agree_compiled(
        lambda x: (x @ x).exp() + A, torch.randn(4, 4), oracle=lambda x: (x @ x).exp() + dense64(A)
    )
    assert_expected_inline(
        graphs[0][1],
        """\
unbind = aten.unbind.int(primals_4)
getitem = unbind[0]
mm = aten.mm(primals_1, primals_1)
exp = aten.exp(mm)
scatter_add = sparse_dispatch.scatter_add(exp, [getitem], None, None, primals_3, 1)
permute = aten.permute(primals_1, [1, 0])
return (scatter_add, exp, permute)""",
    )


def test_not_under_create_graph():
    def second_derivative(x, ids, values):
        y = x.exp()
        (first,) = torch.autograd.grad(scatter_add(y, [ids], values).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    inputs = torch.randn(4, 4, requires_grad=True), A._indices()[0], A._values()
    module = make_fx(second_derivative, tracing_mode="fake")(*inputs)
    scatter_in_place(module.graph)
    module.recompile()
    assert_expected_inline(
        str([node.name for node in module.graph.nodes if "scatter" in node.name]), """['scatter_add']"""
    )
    y = inputs[0].double().exp()
    close(module(*inputs)[0], 4 * y * y + 2 * y * dense64(A))


def test_the_gradient_of_a_tied_table(graphs):
    def tied(table, sparse=True):
        return F.linear(F.embedding(torch.arange(5) // 2, table, sparse=sparse), table)

    agree_compiled(tied, torch.randn(6, 4), oracle=lambda table: tied(table, False))
    assert_expected_inline(
        graphs[1][0],
        """\
permute_1 = aten.permute(tangents_1, [1, 0])
mm_2 = aten.mm(tangents_1, permute_3)
full_default = aten.full([6, 4], 0, dtype = float32, layout = strided, device = device(type='cpu'), pin_memory = False)
scatter_add = sparse_dispatch.scatter_add(full_default, [getitem_2], None, None, mm_2, 1)
addmm_default = aten.addmm(scatter_add, permute_1, getitem)
return (addmm_default,)""",
    )
    assert_expected_inline(
        graphs[1][1],
        """\
permute_1 = aten.permute(tangents_1, [1, 0])
mm_2 = aten.mm(tangents_1, permute_3)
mm_default = aten.mm(permute_1, getitem)
scatter_add__default = sparse_dispatch.scatter_add_(mm_default, [getitem_2], None, None, mm_2, 1)
return (mm_default,)""",
    )


def test_add_on_an_input_stays_in_place(fresh_compiler):
    x, a = torch.zeros(300_000, 4), torch.sparse_coo_tensor(A._indices(), A._values(), (300_000, 4))
    accumulate = compiled(lambda x, a: x.add_(a, alpha=0.5))
    accumulate(x, a)
    with largest_allocation() as found:
        accumulate(x, a)
    assert found[0] < 100_000
    close(x[:4], dense64(A))
