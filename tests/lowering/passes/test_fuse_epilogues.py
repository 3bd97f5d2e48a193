import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from sparse_dispatch.lowering.passes.fuse_epilogues import fuse_epilogues
from support import agree_compiled, close, compiled, dense64, sparse

A = torch.tensor([[0, 1.5, 0, -1], [0, 0, 0, 0], [2, 0, 0.5, 0], [0, -3, 1, 1]]).to_sparse_csr()


@pytest.fixture
def graphs(record_pass):
    return record_pass(fuse_epilogues)


def check(function, *shapes):
    dense = dense64(A)
    agree_compiled(
        lambda *x: function(A, *x), *map(torch.randn, shapes), oracle=lambda *x: function(dense, *x)
    )


def test_two_layers_forward_and_backward(graphs):
    check(lambda a, x, bias: a @ (h := torch.relu(a @ x + bias)) + h, (4, 8), (8,))
    (forward, fused_forward), (backward, fused_backward) = graphs
    assert_expected_inline(
        forward,
        """\
prepare_default = sparse_dispatch.prepare(primals_3, 'offsets', 4, primals_1, 'row', int32, True)
prepare_default_1 = sparse_dispatch.prepare(primals_4, 'ids', 4, primals_1, 'column', int32, True)
segment_reduce = sparse_dispatch.segment_reduce(prepare_default, prepare_default_1, 'csr', primals_2, primals_5, 4, float32)
add = aten.add.Tensor(segment_reduce, primals_6)
relu = aten.relu(add)
segment_reduce_1 = sparse_dispatch.segment_reduce(prepare_default, prepare_default_1, 'csr', primals_2, relu, 4, float32)
add_1 = aten.add.Tensor(segment_reduce_1, relu)
le = aten.le.Scalar(relu, 0)
return (add_1, primals_2, prepare_default, prepare_default_1, le, primals_1)""",
    )
    assert_expected_inline(
        fused_forward,
        """\
prepare_default = sparse_dispatch.prepare(primals_3, 'offsets', 4, primals_1, 'row', int32, True)
prepare_default_1 = sparse_dispatch.prepare(primals_4, 'ids', 4, primals_1, 'column', int32, True)
fused_segment_reduce_default_1 = sparse_dispatch.fused_segment_reduce(prepare_default, prepare_default_1, 'csr', primals_2, primals_5, 4, 't0 = add(acc, x0); t1 = relu(t0); t2 = le(t1, 0.0); return t1, t2', [primals_6], ['float32', 'bool'])
getitem_1 = fused_segment_reduce_default_1[0]
getitem_2 = fused_segment_reduce_default_1[1]
fused_segment_reduce_default = sparse_dispatch.fused_segment_reduce(prepare_default, prepare_default_1, 'csr', primals_2, getitem_1, 4, 't0 = add(acc, x0); return t0', [getitem_1], ['float32'])
getitem = fused_segment_reduce_default[0]
return (getitem, primals_2, prepare_default, prepare_default_1, getitem_2, primals_1)""",
    )
    assert_expected_inline(
        backward,
        """\
segment_reduce_2 = sparse_dispatch.segment_reduce(prepare_default_1, prepare_default, 'csc', primals_2, tangents_1, 4, float32)
add_2 = aten.add.Tensor(tangents_1, segment_reduce_2)
full_default = aten.full([], 0.0, dtype = float32, layout = strided, device = device(type='cpu'), pin_memory = False)
where = aten.where.self(le, full_default, add_2)
sum_1 = aten.sum.dim_IntList(where, [0], True)
view = aten.reshape(sum_1, [8])
segment_reduce_3 = sparse_dispatch.segment_reduce(prepare_default_1, prepare_default, 'csc', primals_2, where, 4, float32)
return (None, None, None, None, segment_reduce_3, view)""",
    )
    assert_expected_inline(
        fused_backward,
        """\
fused_segment_reduce_default = sparse_dispatch.fused_segment_reduce(prepare_default_1, prepare_default, 'csc', primals_2, tangents_1, 4, 't0 = add(x0, acc); t1 = where(x1, 0.0, t0); return t1', [tangents_1, le], ['float32'])
getitem = fused_segment_reduce_default[0]
sum_1 = aten.sum.dim_IntList(getitem, [0], True)
view = aten.reshape(sum_1, [8])
segment_reduce_3 = sparse_dispatch.segment_reduce(prepare_default_1, prepare_default, 'csc', primals_2, getitem, 4, float32)
return (None, None, None, None, segment_reduce_3, view)""",
    )


def test_cast(graphs):
    x = torch.randn(4, 8)
    close(compiled(lambda x: (A @ x).relu().bfloat16())(x), (dense64(A) @ x.double()).relu(), torch.bfloat16)
    assert_expected_inline(
        graphs[0][1],
        """\
fused_segment_reduce_default = sparse_dispatch.fused_segment_reduce(arg2_1, arg3_1, 'csr', arg1_1, arg4_1, 4, 't0 = relu(acc); return t0', [], ['bfloat16'])
getitem = fused_segment_reduce_default[0]
return (getitem,)""",
    )


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Inductor removes such a pair of casts")
def test_a_cast_in_the_middle_still_rounds(graphs):
    x = torch.randn(4, 8)
    result = compiled(lambda x: (A @ x).half().float() * 2)(x)
    assert torch.equal(result, result.half().float()) and "to_float16" in graphs[0][1]


@pytest.mark.parametrize(
    "activation",
    [
        F.gelu,
        F.silu,
        F.elu,
        F.leaky_relu,
        F.hardtanh,
        torch.tanh,
        torch.sigmoid,
        torch.square,
        lambda y: y.abs().add(1).rsqrt(),
    ],
)
def test_activations_leave_no_pointwise_node(graphs, activation):
    check(lambda a, x, scale: activation(a @ x * scale), (4, 8), (4, 1))
    assert "aten." not in graphs[0][1]


def test_vectors(graphs):
    check(lambda a, x, bias: torch.addmv(bias, a, x, alpha=2).relu(), (4,), (4,))
    assert "aten." not in graphs[0][1]


def test_two_products_in_one_sum(graphs):
    check(lambda a, x, y: (a @ x + a.t() @ y).relu(), (4, 8), (4, 8))
    assert "aten." not in graphs[0][1]


def test_work_that_waits_for_a_reduction_stays_outside(graphs):
    def centred(a, x):
        y = a @ x
        mean = y.mean(0)
        return (y * 2).relu() - mean

    check(centred, (4, 8))
    assert_expected_inline(
        graphs[0][1],
        """\
prepare_default = sparse_dispatch.prepare(primals_3, 'offsets', 4, primals_1, 'row', int32, True)
prepare_default_1 = sparse_dispatch.prepare(primals_4, 'ids', 4, primals_1, 'column', int32, True)
fused_segment_reduce_default = sparse_dispatch.fused_segment_reduce(prepare_default, prepare_default_1, 'csr', primals_2, primals_5, 4, 't0 = mul(acc, 2.0); t1 = relu(t0); t2 = le(t1, 0.0); return acc, t1, t2', [], ['float32', 'float32', 'bool'])
getitem = fused_segment_reduce_default[0]
getitem_1 = fused_segment_reduce_default[1]
getitem_2 = fused_segment_reduce_default[2]
mean = aten.mean.dim(getitem, [0])
sub = aten.sub.Tensor(getitem_1, mean)
return (sub, primals_2, prepare_default, prepare_default_1, getitem_2, primals_1)""",
    )


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda y, other: y + other, (2, 4, 8)),
        (lambda y, other: other.t() + y, (8, 4)),
        (lambda y, other: y + other.double(), (8,)),
        (lambda y, other: y * other.long(), (8,)),
        (lambda y, other: y.atan() + other, (8,)),
    ],
    ids=["larger result", "transposed result", "wider operand", "integer operand", "unknown operation"],
)
def test_near_misses(graphs, function, shape):
    x, other = torch.randn(4, 8), torch.randn(shape) * 4
    result = compiled(lambda x, other: function(A @ x, other))(x, other)
    close(result.float(), function(dense64(A) @ x.double(), other.double()))
    assert graphs[0][0] == graphs[0][1]


def test_an_operand_is_read_before_it_is_overwritten(graphs):
    def function(a, x, state):
        y = a @ x + state
        state.mul_(2)
        return y

    a, x, state = sparse(4, 4), torch.randn(4, 8), torch.ones(4, 8)
    close(compiled(function)(a, x, state), dense64(a) @ x.double() + 1)
    assert state.unique().tolist() == [2] and "fused" in graphs[0][1]
