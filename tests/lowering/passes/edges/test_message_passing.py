import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from sparse_dispatch.lowering.kernels import axis
from support import agree, close, compiled, every_float

NODES, EDGES = 9, 40
SRC, DST = torch.randint(NODES - 1, (2, EDGES), generator=torch.Generator().manual_seed(0))


def spread(ids, like):
    return ids.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def scatter(messages, how="sum", ids=DST, **options):
    zeros = messages.new_zeros(NODES, *messages.shape[1:])
    return zeros.scatter_reduce(0, spread(ids, messages), messages, how, **{"include_self": False, **options})


def check(function, *shapes, dtype=torch.float32, **options):
    operands = [torch.randn(shape).to(dtype) for shape in shapes]
    agree(compiled(function, **options), *operands, oracle=function)


def test_golden(lowered):
    check(lambda x, w: torch.zeros_like(x).index_add(0, DST, x[SRC] * w[:, None]), (NODES, 8), (EDGES,))
    assert_expected_inline(
        lowered.before[0],
        """\
primals_1, primals_2, primals_3, primals_4, tangents_1, = fx_pytree.tree_flatten_spec([primals, tangents], self._in_spec)
full = aten.full([9, 8], 0, dtype = float32, layout = strided, device = device(type='cpu'), pin_memory = False)
index = aten.index.Tensor(primals_1, [primals_2])
unsqueeze = aten.unsqueeze(primals_3, 1)
mul = aten.mul.Tensor(index, unsqueeze)
index_put = aten.index_put(full, [primals_4], mul, True)
index_1 = aten.index.Tensor(tangents_1, [primals_4])
expand = aten.expand(index_1, [40, 8])
mul_1 = aten.mul.Tensor(expand, index)
mul_2 = aten.mul.Tensor(expand, unsqueeze)
sum_1 = aten.sum.dim_IntList(mul_1, [1], True)
squeeze = aten.squeeze.dim(sum_1, 1)
full_1 = aten.full([9, 8], 0, dtype = float32, layout = strided, device = device(type='cpu'), pin_memory = False)
index_put_1 = aten.index_put(full_1, [primals_2], mul_2, True)
return pytree.tree_unflatten([index_put, index_put_1, None, squeeze, None], self._out_spec)""",
    )
    assert_expected_inline(
        lowered.after[0],
        """\
primals_1, primals_2, primals_3, primals_4, tangents_1, = fx_pytree.tree_flatten_spec([primals, tangents], self._in_spec)
prepare_default = sparse_dispatch.prepare(primals_4, 'ids', 9, 40, 'node', int32, True)
prepare_default_1 = sparse_dispatch.prepare(primals_2, 'wrapping', 9, 40, 'node', int32, True)
edge_program_default = sparse_dispatch.edge_program('t0 = mul(x0[j], x1[e]); return sum(t0)', [prepare_default, prepare_default_1], ['ids', 'ids'], [9, 9], 40, 1, [primals_1, primals_3], float32, 'return acc', [], ['float32'])
getitem = edge_program_default[0]
edge_program_default_1 = sparse_dispatch.edge_program('t0 = mul(x0[i], x1[j]); t1 = sum_width(t0); return each(t1)', [prepare_default, prepare_default_1], ['ids', 'ids'], [9, 9], 40, 1, [tangents_1, primals_1], float32, 'return acc', [], ['float32'])
getitem_1 = edge_program_default_1[0]
squeeze = aten.squeeze.dim(getitem_1, 1)
edge_program_default_2 = sparse_dispatch.edge_program('t0 = mul(x0[j], x1[e]); return sum(t0)', [prepare_default_1, prepare_default], ['ids', 'ids'], [9, 9], 40, 1, [tangents_1, primals_3], float32, 'return acc', [], ['float32'])
getitem_2 = edge_program_default_2[0]
return pytree.tree_unflatten([getitem, getitem_2, None, squeeze, None], self._out_spec)""",
    )


SPELLINGS = {
    "scatter_add": lambda x: x.new_zeros(NODES, 8).scatter_add_(
        0, spread(DST, x[SRC]), x.index_select(0, SRC)
    ),
    "index_put": lambda x: torch.zeros_like(x).index_put((DST,), F.embedding(SRC, x), accumulate=True),
    "repeat": lambda x: torch.zeros_like(x).scatter_add(-2, DST[:, None].repeat(1, 8), x[SRC, :]),
    "gather": lambda x: torch.zeros_like(x).index_add(0, DST.int(), x.gather(0, SRC[:, None].expand(-1, 8))),
    "index_reduce": lambda x: torch.zeros_like(x).index_reduce(0, DST, x[SRC], "mean", include_self=False),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(lowered, name):
    check(SPELLINGS[name], (NODES, 8))
    assert lowered.programs and not lowered.wide_tensors(EDGES)


@pytest.mark.parametrize("how", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("heads", [(), (4,)])
def test_reductions(lowered, how, heads):
    check(lambda x, w: scatter(x[SRC] * w[..., None].sigmoid(), how), (NODES, *heads, 8), (EDGES, *heads))
    assert lowered.programs and not lowered.wide_tensors(EDGES)


@every_float
def test_a_maximum_finds_its_winner_again(lowered, dtype):
    x, w = torch.randn(NODES, 8).to(dtype).requires_grad_(), torch.rand(EDGES, 1).to(dtype)
    function = lambda x: scatter(x[SRC] * w + 0.3 * x[DST], "amax")  # noqa: E731
    [grad] = torch.autograd.grad(compiled(function)(x).sum(), x)
    assert not lowered.wide_tensors(EDGES)
    # Rounding may choose another winner, but each result has one, whose weight it hands on.
    assert (grad.sum(0) > 0.29 * len(DST.unique())).all() and (grad.sum(0) < 1.31 * len(DST.unique())).all()


def test_a_maximum_that_the_program_compares_with_its_terms(fresh_compiler):
    def function(x, w):
        scores = (w[SRC] * 1.1 + w[DST]).sigmoid()
        return scatter(x[SRC]), scores == scatter(scores, "amax")[DST]

    x, w = torch.randn(NODES, 8), torch.randn(NODES, 8)
    assert torch.equal(compiled(function)(x, w)[1], function(x, w.double())[1])


def test_features_on_edges_and_heads_that_are_joined(lowered):
    def function(x, w, features):
        return scatter(((x[SRC].view(-1, 2, 4) + features) * w).flatten(1).relu())

    check(function, (NODES, 8), (EDGES, 2, 1), (EDGES, 2, 4))
    assert_expected_inline(
        lowered.programs[0],
        """t0 = add(x0[j,h], x1[e,h]); t1 = mul(t0, x2[e,h]); t2 = relu(t1); return sum(t2)""",
    )


def test_a_term_that_is_only_a_broadcast(lowered):
    check(lambda x, w: scatter(x[SRC]) * scatter(w.expand(EDGES, 2, 4)), (NODES, 2, 4), (EDGES, 2, 1))
    assert not lowered.wide_tensors(EDGES)


def test_scores_of_links(lowered):
    check(lambda z: (z[SRC] * z[DST]).sum(-1).sigmoid(), (NODES, 8))
    assert_expected_inline(
        lowered.programs[0],
        """t0 = mul(x0[i], x0[j]); t1 = sum_width(t0); t2 = sigmoid(t1); return each(t2)""",
    )
    assert not lowered.wide_tensors(EDGES)


STARTS = {
    "ones": lambda x: torch.ones_like(x).index_add(0, DST, x[SRC]),
    "computed": lambda x: x.index_add(0, DST, x[SRC]),
    "maximum with zero": lambda x: scatter(x[SRC], "amax", include_self=True),
}


@pytest.mark.parametrize("name", STARTS)
def test_scatters_into_a_tensor_that_is_not_zero(lowered, name):
    check(STARTS[name], (NODES, 8))
    assert lowered.programs and not lowered.wide_tensors(EDGES)


NEAR_MISSES = {
    "messages used elsewhere": lambda x: scatter(m := x[SRC] * 2) + m.median(),
    "gather used elsewhere": lambda x: scatter((m := x[SRC]) * 2) + m.median(),
    "mean that counts the start": lambda x: scatter(x[SRC], "mean", include_self=True),
    "index that varies in a row": lambda x: torch.zeros_like(x).scatter_add(0, (DST[:, None] + torch.arange(8)) % NODES, x[SRC]),
    "index that is broadcast down": lambda x: torch.zeros_like(x).scatter_add(0, DST[:8].expand(8, 8), x[SRC[:8]]),
    "index shorter than the source": lambda x: torch.zeros_like(x).scatter_add(0, DST[:5, None].expand(5, 8), x.detach()[SRC]) + x,
    "along columns": lambda x: x.new_zeros(EDGES, 8).index_add(1, DST[:8], x[SRC]),
    "assignment": lambda x: torch.zeros_like(x).index_put((torch.arange(5),), x[SRC[:5]]),
    "too narrow to pay for a sort": lambda x: scatter(x[:, :2][SRC]),
}  # fmt: skip


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(lowered, name):
    check(NEAR_MISSES[name], (NODES, 8))
    assert lowered.after == lowered.before


@pytest.mark.parametrize("which", [0, 2])
def test_an_input_that_forward_overwrites_is_not_read_by_a_kernel(lowered, which):
    def function(*inputs):
        x, w, ids = inputs
        y = scatter(x[SRC] * w, ids=ids.clone())
        inputs[which].zero_()
        return y

    x, w = torch.randn(NODES, 8), torch.randn(EDGES, 1, requires_grad=True)
    close(compiled(function)(x.clone(), w, DST.clone()), scatter(x.double()[SRC] * w))
    assert lowered.after == lowered.before


@pytest.mark.parametrize("position", [0, 1])
def test_ids_out_of_range_raise_and_negative_ones_act_as_in_eager_mode(lowered, position):
    def indexing(x, edges):
        return torch.zeros_like(x).index_put((edges[1],), x[edges[0]], accumulate=True)

    def selecting(x, edges):
        return scatter(x.index_select(0, edges[0]), ids=edges[1])

    x, edges = torch.randn(NODES, 8), torch.stack([SRC, DST])
    edges[position, 3] = -2
    close(compiled(indexing)(x, edges), indexing(x.double(), edges))
    with pytest.raises(IndexError, match=r"index -2 \(entry 3\) is out of range for a dimension of size 9"):
        compiled(selecting)(x, edges)
    for bad in (NODES, -NODES - 1):
        edges[position, 3] = bad
        with pytest.raises(IndexError, match="out of range"):
            compiled(indexing)(x, edges)


def test_layers_and_steps_share_the_grouping_until_the_edges_change(lowered, monkeypatch):
    sorts, group = [], axis.group_few_ids
    monkeypatch.setattr(axis, "group_few_ids", lambda *args: sorts.append(1) or group(*args))
    edges = torch.randint(NODES, (2, 57))

    def layers(x):
        return scatter(scatter(x[edges[0]], ids=edges[1]).tanh()[edges[0]], ids=edges[1])

    function = compiled(layers)
    for change, count in [(lambda: None, 2), (lambda: None, 2), (lambda: edges.numpy()[1, :9].fill(0), 3)]:
        change()
        agree(function, torch.randn(NODES, 8), oracle=layers)
        assert len(sorts) == count


def test_dynamic_sizes_and_no_edges(lowered):
    def masked(x, w, src, dst):
        keep = src != dst
        return torch.zeros_like(x).index_add(0, dst[keep], x[src[keep]] * w)

    dynamic = compiled(masked, dynamic=True)
    for nodes, heads, width, edges in [(9, 3, 5, 30), (11, 4, 6, 20), (7, 3, 5, 0)]:
        ids = torch.randint(nodes, (2, edges)) if edges else torch.zeros(2, 13).long()
        operands = torch.randn(nodes, heads, width), torch.randn(heads, 1)
        agree(lambda *x, ids=ids: dynamic(*x, *ids), *operands, oracle=lambda *x, ids=ids: masked(*x, *ids))
    assert len(lowered.graphs) == 1 and lowered.programs


def test_a_long_chain_is_cut(lowered):
    def function(x):
        messages = x[SRC]
        for _ in range(300):
            messages = messages * 1.001
        return scatter(messages)

    check(function, (NODES, 8))


@pytest.mark.parametrize("passes_messages", [False, True])
def test_pooling_and_an_embeddings_gradient_follow_message_passing(lowered, passes_messages):
    kinds, graphs = torch.arange(NODES) % 4, torch.arange(NODES) // 3

    def function(table):
        x = F.embedding(kinds, table, padding_idx=2)
        x = scatter(x[SRC]) if passes_messages else x.cumsum(0)
        return x.new_zeros(3, 8).index_add(0, graphs, x.relu())

    check(function, (4, 8))
    assert len(lowered.programs) == 4 * passes_messages
