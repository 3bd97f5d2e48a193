"""The formulas against plain loops, which count each operation and each byte as they go."""

import math
from collections import Counter

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import sparse_dispatch as sd
from sparse_dispatch.lowering.cost.formula import FORMULAS, Spec
from sparse_dispatch.lowering.ir.updates import Terms, Update
from sparse_dispatch.lowering.primitives import edge_program
from sparse_dispatch.lowering.primitives.density import product_cost
from sparse_dispatch.lowering.primitives.update_rows import update_cost
from sparse_dispatch.optim._adagrad import _by_element, _by_row
from support import run_python, sparse

ops = torch.ops.sparse_dispatch


class Tally(Counter):
    def read(self, x, *at):
        self["read"] += x.itemsize
        return x[at].item()

    def write(self, x, value, *at):
        self["written"] += x.itemsize
        x[at] = value

    def flop(self, value):
        self["flops"] += 1
        return value

    def lines(self, offsets):
        bounds = [self.read(offsets, i) for i in range(len(offsets))]
        return enumerate(map(range, bounds, bounds[1:]))

    def agrees_with(self, cost):
        assert (cost.flops, cost.bytes_read, cost.bytes_written) == (
            self["flops"],
            self["read"],
            self["written"],
        )


def run(operator, *arguments):
    result = operator.default(*arguments)
    return result, FORMULAS[operator.default](result, *arguments)


@pytest.fixture
def a():
    return sparse(7, 9, kind="csr")


def test_every_operator_has_a_formula():
    import sparse_dispatch._backend
    import sparse_dispatch.distributed  # noqa: F401

    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("sparse_dispatch::")]
    assert len(names) > 20
    assert sorted(names) == sorted(operator.name() for operator in FORMULAS)


@pytest.mark.parametrize("weighted", [False, True])
def test_segment_reduce(a, weighted):
    x, t, out = torch.randn(9, 8), Tally(), torch.zeros(7, 8)
    for i, entries in t.lines(a.crow_indices()):
        sums = [0.0] * 8
        for k in entries:
            j, w = t.read(a.col_indices(), k), t.read(a.values(), k) if weighted else None
            for d in range(8):
                term = t.read(x, j, d)
                sums[d] = t.flop(sums[d] + (t.flop(w * term) if weighted else term))
        for d in range(8):
            t.write(out, sums[d], i, d)
    weights = a.values() if weighted else None
    result, cost = run(ops.segment_reduce, a.crow_indices(), a.col_indices(), "csr", weights, x, 7, x.dtype)
    torch.testing.assert_close(result, out)
    t.agrees_with(cost)
    if weighted:
        assert cost == product_cost(7, 9, a._nnz(), 8, 4)


def test_sampled_dot(a):
    p, q, t, out = torch.randn(7, 8), torch.randn(9, 8), Tally(), torch.zeros(a._nnz())
    for i, entries in t.lines(a.crow_indices()):
        mine = [t.read(p, i, d) for d in range(8)]
        for k in entries:
            j, dot = t.read(a.col_indices(), k), 0.0
            for d in range(8):
                dot = t.flop(dot + t.flop(mine[d] * t.read(q, j, d)))
            t.write(out, dot, k)
    result, cost = run(ops.sampled_dot, a.crow_indices(), a.col_indices(), "csr", p, q, p.dtype)
    torch.testing.assert_close(result, out)
    t.agrees_with(cost)


def test_edge_program(a):
    p, q, t, out = torch.randn(7, 8), torch.randn(9, 8), Tally(), torch.zeros(7, 8)
    for i, entries in t.lines(a.crow_indices()):
        mine, sums = [t.read(p, i, d) for d in range(8)], [0.0] * 8
        for k in entries:
            j, dot = t.read(a.col_indices(), k), 0.0
            theirs = [t.read(q, j, d) for d in range(8)]
            for d in range(8):
                dot = t.flop(dot + t.flop(mine[d] * theirs[d]))
            weight = t.flop(math.tanh(dot))
            sums = [t.flop(sums[d] + t.flop(weight * theirs[d])) for d in range(8)]
        for d in range(8):
            t.write(out, sums[d], i, d)
    text = "t0 = mul(x0[i], x1[j]); t1 = sum_width(t0); t2 = tanh(t1); t3 = mul(t2, x1[j]); return sum(t3)"
    axes = [(a.crow_indices(), "offsets", 7), (a.col_indices(), "ids", 9)]
    arguments = edge_program.arguments_of(text, axes, a._nnz(), 1, [p, q], p.dtype, [p.dtype])
    (result,), cost = run(ops.edge_program, *arguments)
    torch.testing.assert_close(result, out)
    t.agrees_with(cost)


def _loop_of_adagrad(t, ids, grads, table, state, decay):
    sums = {}
    for k in range(len(ids)):
        row, term = t.read(ids, k), [t.read(grads, k, d) for d in range(8)]
        sums[row] = [t.flop(u + v) for u, v in zip(sums[row], term, strict=True)] if row in sums else term
    for row, g in sums.items():
        p = [t.read(table, row, d) for d in range(8)]

        def decayed(d, g=g, p=p):
            return t.flop(g[d] + t.flop(decay * p[d])) if decay else g[d]

        if state.dim() == 1:
            squares = 0.0
            for d in range(8):
                squares = t.flop(squares + t.flop(decayed(d) ** 2))
            t.write(state, total := t.flop(t.read(state, row) + t.flop(squares / 8)), row)
            rate = t.flop(0.5 / t.flop(t.flop(total**0.5) + 0.25))
            for d in range(8):
                t.write(table, t.flop(p[d] - t.flop(decayed(d) * rate)), row, d)
            continue
        for d in range(8):
            gradient = decayed(d)
            t.write(state, total := t.flop(t.read(state, row, d) + t.flop(gradient**2)), row, d)
            step = t.flop(t.flop(0.5 * gradient) / t.flop(t.flop(total**0.5) + 0.25))
            t.write(table, t.flop(p[d] - step), row, d)


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("by_row", [False, True])
def test_adagrad(by_row, decay):
    ids, grads, p = torch.tensor([3, 1, 3, 6, 3, 1]), torch.randn(6, 8), torch.nn.Parameter(torch.randn(9, 8))
    table, state, t = p.detach().clone(), torch.zeros((9,) if by_row else (9, 8)), Tally()
    _loop_of_adagrad(t, ids, grads, table, state, decay)
    update = Update(Terms(ids, None, None, grads), [table, state], [1.0, 0.5, decay, 0.25])
    t.agrees_with(update_cost(_by_row if by_row else _by_element, update, 3))
    p.grad = torch.sparse_coo_tensor(ids[None], grads, p.shape)
    (sd.optim.RowwiseAdagrad if by_row else sd.optim.Adagrad)(
        [p], lr=0.5, weight_decay=decay, eps=0.25
    ).step()
    torch.testing.assert_close(p.detach(), table)


def test_the_counterparts_of_caffe2():
    n, D, M, N, p, m, g, i, length, w = sympy.symbols("n D M N p m g i l w")
    ids, table = Spec((n,), i), Spec((N, D), p, is_parameter=True)

    def lookup(weights):
        return FORMULAS[ops.segment_reduce.default](
            Spec((M, D), p), Spec((M + 1,), length), ids, "csr", weights, table, M, None
        )

    def update(rule, state, decay):
        terms = Terms(ids, None, None, Spec((n, D), g))
        return update_cost(rule, Update(terms, [table, state], [1.0, 0.5, decay, 1e-8]), n)

    plain, weighted = lookup(None), lookup(Spec((n,), w))
    adagrad, rowwise = update(_by_element, Spec((N, D), m), 0.0), update(_by_row, Spec((N,), m), 0.1)
    read = n * (D * p + i) + M * length
    for ours, reference in [
        (plain.flops, n * D),
        (plain.bytes_read, read + length),  # there is one offset more than there are lengths
        (weighted.flops, 2 * n * D),
        (weighted.bytes_read, read + length + n * w),
        (adagrad.flops, 7 * n * D),
        (adagrad.bytes_written, n * D * (p + m)),
        (adagrad.bytes_read, n * D * (p + m) + n * D * g + n * i),
        (rowwise.flops, n * (5 + 8 * D)),
        (rowwise.bytes_written, n * m + n * D * p),
        *((cost.parameter_bytes, N * D * p) for cost in (plain, weighted, adagrad, rowwise)),
    ]:
        assert sympy.expand(ours - reference) == 0


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_the_flop_counter(a):
    nnz, x, b = a._nnz(), torch.randn(9, 8, requires_grad=True), sparse(9, 5, kind="csr")
    wrapped = sd.wrap(a).requires_grad_()
    assert flops_of(lambda: wrapped @ x) == 2 * nnz * 8
    assert flops_of(lambda: (wrapped @ x).sum().backward()) == 3 * 2 * nnz * 8
    terms = int(((a.to_dense() != 0).double() @ (b.to_dense() != 0).double()).sum())
    assert flops_of(lambda: sd.wrap(a) @ sd.wrap(b)) == 2 * terms
    blocks = sparse(8, 8, kind="bsr")
    assert flops_of(lambda: F.linear(x, sd.wrap(blocks))) == 2 * blocks.values().numel() * 9
    ids = torch.tensor([[1, 1, 4]])
    assert (
        flops_of(lambda: x.detach().T.add(sd.wrap(torch.sparse_coo_tensor(ids, torch.ones(3, 9), (8, 9)))))
        == 3 * 9
    )


def test_the_flop_counter_may_be_imported_later():
    program = (
        "import sys, torch, sparse_dispatch\n"
        "sparse_dispatch.wrap(torch.eye(2).to_sparse())\n"
        "assert not {'sympy', 'triton', 'matplotlib', 'torch.utils.flop_counter'} & set(sys.modules)\n"
        "from torch.utils.flop_counter import flop_registry\n"
        "assert torch.ops.sparse_dispatch.segment_reduce in flop_registry\n"
        "assert not any('flop_counter' in getattr(finder, '_name', '') for finder in sys.meta_path)"
    )
    run_python(program)


def test_names_in_the_profiler(a):
    table = sd.wrap(torch.nn.EmbeddingBag(9, 8, sparse=True))
    optimizer = sd.optim.Adagrad(table.parameters())
    with torch.profiler.profile() as profile:
        table(torch.tensor([[1, 2]])).sum().backward()
        optimizer.step()
    assert {"sparse_dispatch::look_up", "sparse_dispatch::update_rows"} <= {e.name for e in profile.events()}
