"""No cache and no earlier check may outlive the data that it was made from."""

import copy

import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from lowered import without_inductor
from sparse_dispatch.lowering import sources
from sparse_dispatch.lowering.kernels import ownership
from support import close, compiled, dense64, message_of, sparse, stored_mask

WRITES = {
    "in place": lambda old, new: old.copy_(new),
    "through data": lambda old, new: old.data.copy_(new),
    "through numpy": lambda old, new: old.numpy().__setitem__(..., new.numpy()),
}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
X = torch.linspace(-1, 1, 6 * 8).view(6, 8)
USES = [
    lambda a: a.t() @ X.to(a.dtype),
    lambda a: a.to_dense(),
    lambda a: a.sin(),
    lambda a: a.amax(1),
    lambda a: a * a.t(),
    lambda a: (a + a.flip(0)).tanh(),
    lambda a: (a @ a).relu(),
    lambda a: a[torch.tensor([4, 0, 4])].abs(),
    lambda a: a.expand(2, 6, 6).abs(),
    lambda a: a.reshape(4, 9).square(),
    lambda a: F.linear(X.t().to(a.dtype), a),
    lambda a: a.to_sparse_csc().sin(),
    lambda a: a.to_sparse_csr().sin(),
]


def ids_of(a):
    return (
        a._indices()[1]
        if a.is_sparse
        else a.row_indices()
        if a.layout == torch.sparse_csc
        else a.col_indices()
    )


@every_write
@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "bsr"])
@pytest.mark.parametrize("source", ["native", "result"])
def test_indices_that_stop_being_sorted_and_distinct(write, kind, source):
    native = sparse(6, 6, kind=kind, density=0.7)
    a = sd.wrap(native) if source == "native" else sd.wrap(native) + sparse(6, 6, kind=kind)
    ids = ids_of(native if source == "native" else a)
    for _ in range(3):
        for use in USES:
            close(use(a), use(dense64(a)))
        write(ids, torch.randint(3, ids.shape))
        assert not a.is_coalesced()


@pytest.mark.parametrize(("entry", "index"), [(0, -1), (5, 6), (5, 2**40)])
def test_an_index_that_leaves_its_range_raises_in_every_use(entry, index):
    for use in USES:
        a = sd.wrap(sparse(6, 6, kind="csr", density=1))
        use(a)
        a.col_indices()[entry] = index
        assert "out of range" in message_of(IndexError, use, a)


COPIES = [
    *USES,
    torch.clone,
    copy.copy,
    copy.deepcopy,
    lambda a: a * 2,
    lambda a: a.to(copy=True),
    lambda a: a.double(),
    lambda a: torch.zeros_like(a).copy_(a),
    lambda a: torch.zeros_like(a).add_(a),
    lambda a: torch.cat([a]),
    lambda a: a[:],
    lambda a: a.unsqueeze(0) * 2,
    lambda a: a.t() * 2,
    lambda a: torch.sparse.softmax(a, 1),
    lambda a: torch.ones(6, 6).sparse_mask(a),
    lambda a: sd.unwrap(a * 2),
    lambda a: torch.func.grad(lambda a: a.sin().sum())(a),
]


@every_write
@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "bsr", "messy_coo"])
def test_results_keep_their_indices_when_the_source_is_refilled(write, kind):
    native = sparse(6, 6, kind=kind, density=0.7)
    a = sd.wrap(native)
    results = [use(a) for use in COPIES if not _is_view(use(a), a)]
    before = list(map(dense64, results))
    write(ids_of(native), torch.zeros_like(ids_of(native)))
    assert len(results) > len(COPIES) - 6
    for result, expected in zip(results, before, strict=True):
        close(result, expected)


def _is_view(result, a):
    return isinstance(result, sd.SparseTensor) and result._contents.root is a._contents.root


@pytest.mark.parametrize("kind", ["coo", "csr"])
@pytest.mark.parametrize("hand_out", [ids_of, lambda a: ids_of(sd.unwrap(a))], ids=["accessor", "unwrap"])
def test_indices_that_are_handed_out_belong_to_one_tensor(kind, hand_out):
    first = sd.wrap(sparse(6, 6, kind=kind, density=0.7)).clone()
    second, expected = first * 1, dense64(first)
    close(first @ X, expected @ X.double())
    hand_out(second).zero_()
    close(first, expected)
    close(first.t() @ X, expected.t() @ X.double())
    close(second @ X, dense64(second) @ X.double())


@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "bsr", "messy_coo"])
@pytest.mark.parametrize("which", ["x", "a"])
def test_backward_reads_the_indices_that_forward_saw(kind, which):
    uses = [
        torch.matmul,
        lambda a, x: F.linear(x.t(), a),
        lambda a, x: (a * x[:, :6]).sum(1),
        lambda a, x: (a @ a) @ x,
    ]
    for use in uses:
        native = sparse(6, 6, kind=kind, density=0.7)
        ours, twins = {"a": sd.wrap(native), "x": X.clone()}, {"a": dense64(native), "x": X.double()}
        mask = stored_mask(native) if which == "a" else 1
        for operands in (ours, twins):
            operands[which].requires_grad_()
        *_, y = (use(*ours.values()) for _ in range(3))  # the last is a prepared call
        ids_of(native).data.zero_()  # which no version counter sees
        y.square().sum().backward()
        use(*twins.values()).square().sum().backward()
        close(ours[which].grad, twins[which].grad * mask)


@pytest.mark.parametrize("wrap", [sd.wrap, lambda a: a], ids=["wrapped", "native"])
def test_a_graph_returns_no_borrowed_indices(wrap, fresh_compiler):
    def function(a, edges):
        return a * 2, torch.sparse_coo_tensor(edges, a.values()[:3], (6, 6)) * 2

    native, edges = sparse(6, 6, kind="csr", density=0.7), torch.tensor([[0, 1, 2], [3, 4, 5]])
    with without_inductor():
        results = compiled(function)(wrap(native), edges)
    before, source = list(map(dense64, results)), dense64(native)
    results[0].add_(torch.eye(6).to_sparse_csr())
    close(native, source)
    native.col_indices().zero_(), edges.zero_()
    close(results[0], before[0] + torch.eye(6))
    close(results[1], before[1])


@every_write
def test_edges_refilled_between_a_graph_and_its_backward(write, fresh_compiler):
    def function(x, edges):  # Inductor's own code reads the edges in backward too
        return message_passing(x, edges).sum(1) + x[:, 0][edges[0]].sin().sum()

    x, twin, edges = X.clone().requires_grad_(), X.double().requires_grad_(), torch.randint(6, (2, 30))
    y, expected = compiled(function)(x, edges), function(twin, edges.clone())
    write(edges, torch.randint(6, edges.shape))
    close(torch.autograd.grad(y.square().sum(), x)[0], torch.autograd.grad(expected.square().sum(), twin)[0])


def test_inductor_does_not_reuse_prepared_indices(fresh_compiler):
    def function(x, edges):
        y = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
        # As large as the prepared indices, and made after their last use.
        return y, ((y @ y.T).flatten()[:30] * 1000).int()

    run, x, edges = compiled(function), torch.randn(6, 8), torch.randint(6, (2, 30))
    for _ in range(2):
        y, numbers = run(x, edges)
        close(y, function(x.double(), edges)[0])
        assert not ownership.is_owned(numbers)


def test_new_indices_at_the_address_of_freed_ones():
    addresses, memory = [], bytearray(8 * 40)  # an allocator may or may not hand out the same memory again
    for _ in range(50):
        ids = torch.frombuffer(memory, dtype=torch.int64).view(2, 20).random_(6)
        a = torch.sparse_coo_tensor(ids, torch.randn(20), (6, 6))
        addresses.append(a._indices().data_ptr())
        close(sd.wrap(a).t() @ X, dense64(a).t() @ X.double())
        del a, ids
    assert len(set(addresses)) == 1


def message_passing(x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])


@pytest.mark.parametrize("wrap", [sd.wrap, lambda a: a], ids=["wrapped", "native"])
def test_a_graph_follows_reused_buffers(wrap, fresh_compiler):
    def function(a, x, edges):
        return a.sin() @ message_passing(x, edges)

    native, edges, x = sparse(6, 6, density=0.7), torch.randint(6, (2, 30)), X.clone().requires_grad_()
    a, run = wrap(native), compiled(function)
    with without_inductor():
        for write in [*WRITES.values()] * 2:
            twin = X.double().requires_grad_()
            y, expected = run(a, x, edges), function(dense64(native), twin, edges)
            close(y, expected)
            close(
                *(
                    torch.autograd.grad(out.square().sum(), leaf)[0]
                    for out, leaf in [(y, x), (expected, twin)]
                )
            )
            for ids in (edges, native._indices()):
                write(ids, torch.randint(6, ids.shape))


@pytest.mark.parametrize("wrap", [sd.wrap, lambda model: model], ids=["wrapped", "native"])
def test_assigning_data(wrap, fresh_compiler):
    layer = torch.nn.Linear(6, 6)
    layer.weight = torch.nn.Parameter(sparse(6, 6))
    run = compiled(wrap(layer))
    with without_inductor():
        for dtype in (torch.float32, torch.float32, torch.float64):
            new, x = sparse(6, 6, dtype=dtype), X.t().to(dtype)
            layer.weight.data, layer.bias.data = sd.wrap(new) if wrap is sd.wrap else new, X[:, 0].to(dtype)
            for y in (run(x), F.linear(x, sd.wrap(layer.weight), layer.bias)):
                close(y, F.linear(x.double(), dense64(new), X[:, 0].double()), dtype)


@pytest.mark.parametrize("which", ["a", "x"])
def test_backward_refuses_an_operand_that_was_changed_since_forward(which):
    operands = {"a": sd.wrap(sparse(6, 6)).requires_grad_(), "x": X.clone().requires_grad_()}
    y = operands["a"].t() @ operands["x"]
    with torch.no_grad():
        operands[which].mul_(2)
    assert "modified by an inplace operation" in message_of(RuntimeError, y.sum().backward)


def test_a_graph_that_overwrites_its_inputs_keeps_their_gradients(fresh_compiler):
    def function(x, w, edges):
        y = torch.zeros_like(x).index_add(0, edges[1].clone(), x[edges[0].clone()] * w)
        x.mul_(2), edges.zero_()
        return y

    w, edges = torch.randn(30, 1, requires_grad=True), torch.randint(6, (2, 30))
    results = []
    for run, x in [(compiled(function), X.clone()), (function, X.double())]:
        y = run(x, w, edges.clone())
        results.append([y, x, *torch.autograd.grad(y.square().sum(), w)])
    for actual, expected in zip(*results, strict=True):
        close(actual, expected)


def test_the_key_of_compiled_graphs_covers_every_source(monkeypatch):
    from sparse_dispatch._backend import inductor

    read, read_bytes = set(), sources.Path.read_bytes
    monkeypatch.setattr(sources.Path, "read_bytes", lambda path: read.add(path.resolve()) or read_bytes(path))
    digest = inductor.package_digest.__wrapped__()
    root = sources.CSRC.resolve().parent
    kinds = {"sparse_dispatch": "*.py", "lowering": "*.py", "csrc": "*.[hc]*"}
    assert {path for folder, kind in kinds.items() for path in (root / folder).rglob(kind)} <= read
    passes = [
        setting
        for name, setting in inductor.configured(None, None).config.items()
        if name.endswith(("_pass", "_fn"))
    ]
    assert [digest in ours.uuid() for ours in passes] == [True] * 4
