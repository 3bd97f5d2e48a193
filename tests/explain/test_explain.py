import copy
import importlib
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import sparse_dispatch as sd
from sparse_dispatch._explain import calibration
from sparse_dispatch._explain.text import as_text
from support import sparse

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def shown(report):
    """Without line numbers, which any edit would move."""
    data = json.loads(json.dumps(report.to_dict()))
    assert max(map(len, str(report).splitlines())) <= 100
    for item in (*data["kernels"], *data["choices"], *data["fallbacks"], *data["graph_breaks"]):
        item["source"] = item["source"].partition(":")[0]
    return as_text(data)


def names(report):
    return [kernel["name"] for kernel in report.to_dict()["kernels"]]


def ring(nodes, degree):
    row = torch.arange(nodes).repeat_interleave(degree)
    return torch.stack([row, (row + torch.arange(1, degree + 1).repeat(nodes) ** 2) % nodes])


def test_gcn(example):
    gcn = example("gcn")
    model = gcn.GCN(gcn.normalised_adjacency(ring(2700, 4), 2700), 1400, 16, 7).eval()
    features = torch.sparse_coo_tensor(ring(2700, 18) % torch.tensor([[2700], [1400]]), torch.ones(48600))
    report = sd.explain(model, features.to_sparse_csr(), backward=True)
    assert_expected_inline(
        shown(report),
        """\
kernel          source  fused                  FLOPs     read  written     bound
-- forward ---------------------------------------------------------------------
check_indices   gcn.py                             0   410 kB      1 B    memory
prepare         gcn.py                             0  21.6 kB  10.8 kB  overhead
prepare         gcn.py                             0   389 kB   194 kB    memory
segment_reduce  gcn.py                        1.56 M  3.51 MB   173 kB    memory
prepare         gcn.py                             0  21.6 kB  10.8 kB  overhead
prepare         gcn.py                             0   108 kB    54 kB    memory
segment_reduce  gcn.py  add, relu              518 k   983 kB   173 kB    memory
mm              gcn.py                         605 k   173 kB  75.6 kB    memory
segment_reduce  gcn.py  add                    208 k   497 kB  75.6 kB    memory
-- backward --------------------------------------------------------------------
inductor        gcn.py  sum                   18.9 k  75.6 kB     28 B  overhead
segment_reduce  gcn.py                         189 k   497 kB  75.6 kB    memory
mm              gcn.py                         605 k   248 kB    448 B    memory
mm              gcn.py                         605 k    76 kB   173 kB    memory
inductor        gcn.py  le, full, where, sum   130 k   346 kB   173 kB    memory
segment_reduce  gcn.py                         432 k   983 kB   173 kB    memory
segment_reduce  gcn.py                        1.56 M  3.51 MB  89.6 kB    memory
--------------------------------------------------------------------------------
total                                         6.42 M  11.8 MB  1.45 MB

Parameters: 90.1 kB. Nominal roofline: 36 GFLOP/s, 10 GB/s. Call overhead: 160 us in 16 calls.
Choices:
  gcn.py: order of products: A @ (X @ W); 664 us against 921 us for (A @ X) @ W; written as A @ (X @
    W)
Fallbacks: none
Graph breaks: none""",
    )


def test_gat():
    from torch_geometric.nn import GATConv

    layer = GATConv(24, 8, heads=4, add_self_loops=False)
    report = sd.explain(lambda x, edges: layer(x, edges), torch.randn(500, 24), ring(500, 9), backward=True)
    assert_expected_inline(
        shown(report),
        """\
kernel        source           fused                               FLOPs     read  written     bound
-- forward -----------------------------------------------------------------------------------------
mm            test_explain.py                                      768 k  51.1 kB    64 kB   compute
inductor      test_explain.py  mul, sum                             64 k  64.3 kB    16 kB  overhead
prepare       test_explain.py                                          0    36 kB    18 kB  overhead
prepare       test_explain.py                                          0    36 kB    18 kB  overhead
edge_program  test_explain.py  add, gt, mul, where, softmax, sum   448 k   692 kB   144 kB    memory
-- backward ----------------------------------------------------------------------------------------
inductor      test_explain.py  sum                                  16 k    64 kB    128 B  overhead
edge_program  test_explain.py  add, div, mul, dot, where            40 k   136 kB     8 kB    memory
edge_program  test_explain.py  add, gt, mul, dot, div, where,      522 k   780 kB     8 kB    memory
                               sub, exp, sum
edge_program  test_explain.py  add, gt, mul, dot, div, where,      828 k   972 kB    72 kB    memory
                               sub, exp, sum
inductor      test_explain.py  mul, sum, add                       128 k   136 kB  64.3 kB    memory
mm            test_explain.py                                      768 k   112 kB  3.07 kB   compute
----------------------------------------------------------------------------------------------------
total                                                             3.58 M  3.08 MB   415 kB

Parameters: 3.46 kB. Nominal roofline: 36 GFLOP/s, 10 GB/s. Call overhead: 110 us in 11 calls.
Choices:
  test_explain.py: edges: regroup; a softmax or a dot product then needs no pass of its own
Fallbacks: none
Graph breaks: none""",
    )


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Inductor decomposes sigmoid")
def test_embeddings(example):
    model = example("dlrm").DLRM([600, 90_000])
    ids = torch.stack([torch.arange(1024) % 500, torch.arange(1024) % 900 * 7], 1)
    report = sd.explain(model, ids, optimizer=sd.optim.Adagrad(model.parameters()), ranks=8)
    assert_expected_inline(
        shown(report),
        """\
kernel             source           fused                 FLOPs     read  written     sent     bound
-- forward -----------------------------------------------------------------------------------------
look_up            dlrm.py          2 lookups, cat       32.8 k   147 kB   164 kB      0 B    memory
bmm                dlrm.py                                131 k   262 kB  16.4 kB      0 B    memory
inductor           dlrm.py          index, cat                0   135 kB   135 kB      0 B    memory
addmm              dlrm.py                               4.33 M   144 kB   262 kB      0 B   compute
inductor           dlrm.py          neg, exp, add, div    262 k   262 kB   262 kB      0 B    memory
addmm              dlrm.py                                131 k   262 kB   4.1 kB      0 B    memory
-- backward ----------------------------------------------------------------------------------------
mm                 dlrm.py                                131 k  4.35 kB   262 kB      0 B    memory
mm                 dlrm.py                                131 k   266 kB    256 B      0 B    memory
inductor           dlrm.py          sum, sigmoid, mul,    394 k   528 kB   262 kB      0 B    memory
                                    sub, add
mm                 dlrm.py                               4.33 M   271 kB   135 kB      0 B   compute
mm                 dlrm.py                               4.33 M   397 kB  8.45 kB      0 B   compute
inductor           dlrm.py          sum, full,           66.6 k   266 kB  20.7 kB      0 B    memory
                                    index_put
bmm                dlrm.py                                131 k   147 kB   131 kB      0 B    memory
bmm                dlrm.py                                131 k   147 kB   131 kB      0 B    memory
inductor           dlrm.py          add                  65.5 k   393 kB   131 kB      0 B    memory
deposit_gradients  dlrm.py                                    0   164 kB   164 kB      0 B    memory
-- all-reduce --------------------------------------------------------------------------------------
dense              tables.0.weight                       54.4 k   256 kB  38.4 kB  68.2 kB   network
all_gather         tables.1.weight                       3.95 k   461 kB   445 kB   428 kB   network
dense              4 parameters                          2.24 k  8.96 kB  8.96 kB  15.7 kB   network
-- update ------------------------------------------------------------------------------------------
Adagrad            tables.0.weight                       67.2 k   120 kB  76.8 kB      0 B    memory
Adagrad            tables.1.weight                        779 k  1.39 MB   890 kB      0 B    memory
Adagrad            4 parameters                          15.7 k  26.9 kB  17.9 kB      0 B  overhead
----------------------------------------------------------------------------------------------------
total                                                    15.5 M  6.06 MB  3.57 MB   512 kB

Parameters: 5.81 MB. Nominal roofline: 36 GFLOP/s, 10 GB/s. Call overhead: 250 us in 22 calls.
Choices:
  dlrm.py: zeros: computed; 109 us against 217 us for skipped; at most 25% of a product is read
  dlrm.py: zeros: computed; 109 us against 221 us for skipped; at most 25% of an operand is not
    zero, in backward
  tables.0.weight: all-reduce: dense; 68.2 kB sent against 238 kB sent for all_gather and 65.4 kB
    sent for by_owner; a round of messages counts as 64 KiB more
  tables.1.weight: all-reduce: all_gather; 428 kB sent against 467 kB sent for by_owner and 10.2 MB
    sent for dense; a round of messages counts as 64 KiB more
Fallbacks: none
Graph breaks: none""",
    )


def test_fallbacks_breaks_and_choices(recwarn):
    def f(a, x, w):
        y = (a @ x) @ w
        torch._dynamo.graph_break()
        return torch.cumprod(a, 0), y

    a = torch.sparse_coo_tensor(ring(1000, 30), torch.ones(30_000)).to_sparse_csr()
    with sd.strict():
        report = sd.explain(f, a, torch.randn(1000, 512), torch.randn(512, 8))
    assert_expected_inline(
        shown(report),
        """\
kernel          source           fused                             FLOPs     read  written     bound
-- forward -----------------------------------------------------------------------------------------
mm              test_explain.py                                   8.19 M  2.06 MB    32 kB   compute
inductor        test_explain.py  eq, abs, ne, mul, logical_not,   12.3 k  16.4 kB     32 B  overhead
                                 any, full, where
segment_reduce  test_explain.py  add                               488 k  1.33 MB    32 kB    memory
inductor        test_explain.py  full                                  0      0 B     4 MB    memory
expand_offsets  test_explain.py                                        0  8.01 kB   240 kB    memory
inductor        test_explain.py  index_put                          30 k   720 kB   120 kB    memory
cumprod         test_explain.py                                      1 M     4 MB     4 MB    memory
----------------------------------------------------------------------------------------------------
total                                                             9.72 M  8.14 MB  8.42 MB

Parameters: 0 B. Nominal roofline: 36 GFLOP/s, 10 GB/s. Call overhead: 70 us in 7 calls.
Choices:
  test_explain.py: order of products: A @ (X @ W); 644 us against 3.15 ms for (A @ X) @ W; written
    as (A @ X) @ W
Fallbacks:
  test_explain.py: cumprod has no sparse rule for these arguments, and uses a dense copy. Remedy:
    use an operator that has a sparse rule, or call to_dense() if the copy is meant
Graph breaks:
  test_explain.py: Call to `torch._dynamo.graph_break()`. User-inserted graph break. Message: None.
    Remedy: Remove the `torch._dynamo.graph_break()` call.""",
    )
    data, first = report.to_dict(), f.__code__.co_firstlineno
    lines = [data[key][0]["source"] for key in ("choices", "graph_breaks", "fallbacks")]
    assert lines == [f"test_explain.py:{first + n}" for n in (1, 2, 3)]
    assert "cumprod has no sparse rule" in report._repr_html_()
    assert not [w for w in recwarn if w.category is sd.FallbackWarning]
    with pytest.warns(sd.FallbackWarning):  # the one warning is still to be had
        torch.cumprod(sd.wrap(a), 0)


class ManyTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50 * 4**n, 16, mode="sum", sparse=True) for n in range(8))
        self.top = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(128, 128), nn.ReLU())))

    def forward(self, ids):
        return self.top(torch.cat([bag(ids[i]) for i, bag in enumerate(self.bags)], 1))


def test_many_tables_are_grouped_and_bound_by_overhead():
    with torch.device("meta"):
        model = ManyTables()

    def report(batch):
        ids = torch.zeros(8, batch, 1, dtype=torch.int64)
        return sd.explain(model, ids, optimizer=sd.optim.Adagrad(model.parameters()), ranks=2)

    assert_expected_inline(
        shown(report(32)),
        """\
kernel             source           fused            FLOPs     read  written     sent     bound
-- forward ------------------------------------------------------------------------------------
look_up            test_explain.py  8 lookups, cat   4.1 k  18.4 kB  20.5 kB      0 B  overhead
addmm x5           test_explain.py                  5.24 M   412 kB  81.9 kB      0 B   compute
inductor x5        test_explain.py  relu, le        24.6 k  81.9 kB    86 kB      0 B  overhead
-- backward -----------------------------------------------------------------------------------
inductor x6        test_explain.py  where, sum, le  57.3 k   233 kB  84.5 kB      0 B  overhead
mm x10             test_explain.py                  10.5 M   573 kB   410 kB      0 B   compute
deposit_gradients  test_explain.py                       0  20.5 kB  20.5 kB      0 B  overhead
-- all-reduce ---------------------------------------------------------------------------------
all_gather         8 tables                            272  31.4 kB  30.3 kB  16.7 kB   network
dense              10 parameters                    82.6 k   330 kB   330 kB   330 kB   network
-- update -------------------------------------------------------------------------------------
Adagrad            8 tables                           53 k  94.6 kB  60.5 kB      0 B  overhead
Adagrad            10 parameters                     578 k   991 kB   660 kB      0 B    memory
-----------------------------------------------------------------------------------------------
total                                               16.5 M  2.79 MB  1.78 MB   347 kB

Parameters: 70.2 MB. Nominal roofline: 36 GFLOP/s, 10 GB/s. Call overhead: 440 us in 32 calls.
Choices:
  8 tables: all-reduce: all_gather; 16.7 kB sent against 24.4 kB sent for by_owner and 71 MB sent
    for dense; a round of messages counts as 64 KiB more
Fallbacks: none
Graph breaks: none""",
    )
    assert report(8192).to_dict()["kernels"][0]["bound"] == "memory"


def bag_report(rows, width, bags, each, mode="sum"):
    with torch.device("meta"):
        table = nn.EmbeddingBag(rows, width, mode=mode, sparse=True)
    return sd.explain(
        table, torch.zeros(bags, each, dtype=torch.int64), optimizer=sd.optim.Adagrad(table.parameters())
    )


def test_a_billion_rows_on_the_meta_device_and_other_sizes():
    small, large = bag_report(1000, 16, 32, 5, "mean"), bag_report(10**9, 64, 4096, 20, "mean")
    assert large.parameter_bytes == 10**9 * 64 * 4
    lookup = large.to_dict()["kernels"][0]
    assert (lookup["name"], lookup["flops"]) == ("look_up", 4096 * 20 * 64 + 4096 * 64)
    assert 0.999 * 81_920 < large.symbolic.sizes["weight_distinct"] < 81_920
    totals = small.symbolic.at(**large.symbolic.sizes)
    assert totals == {name: getattr(large, name) for name in totals}
    assert {type(n) for n in totals.values()} == {int}
    assert (
        small.symbolic.parameter_bytes.subs({"weight_rows": 7, "weight_columns": 3, "float32_bytes": 2}) == 42
    )
    with pytest.raises(ValueError, match="there is no size depth; the sizes are input_rows"):
        small.symbolic.at(depth=3)
    with pytest.raises(ValueError, match="meta tensors cannot be run"):
        large.measure()


def test_a_sparse_matrix_on_the_meta_device():
    def report(a, x):
        return sd.explain(lambda a, x: torch.relu(a.coalesce() @ x), a, x)

    ids, nodes = torch.empty(2, 10**10, dtype=torch.int64, device="meta"), 10**9
    a = torch.sparse_coo_tensor(ids, torch.empty(10**10, device="meta"), (nodes, nodes))
    found = report(a, torch.empty(nodes, 64, device="meta"))
    assert "group" in names(found)
    assert found.flops == pytest.approx(10**10 + 2 * 10**10 * 64 + nodes * 64, rel=1e-6)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(20, 8, max_norm=1.0, sparse=True), nn.BatchNorm1d(8)
        self.pruned, self.seen = nn.Parameter(sparse(8, 8, kind="csr")), nn.Buffer(torch.zeros(()))
        self.calls = 0

    @torch.compiler.disable
    def eagerly(self, x):
        self.calls, self.seen = self.calls + 1, self.seen + 1
        return self.pruned @ F.dropout(self.norm(x)).t()

    def forward(self, ids, scale):
        return self.eagerly(self.table(ids) * scale.mul_(2))


@pytest.mark.parametrize("kind", [sd.optim.Adam, torch.optim.SGD])
def test_it_changes_nothing(kind, monkeypatch):
    monkeypatch.setattr(calibration, "SECONDS", 0)
    model, ids, scale = sd.wrap(Restless()), torch.tensor([1, 5, 5, 9]), torch.ones(8)
    optimizer = kind(model.parameters(), lr=0.1)
    model(ids, scale).square().sum().backward()
    optimizer.step()
    model.table.weight.detach().mul_(3)

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), scale]
        tensors += [x for held in optimizer.state.values() for x in held.values()]
        versions = [x._version for x in (*model.parameters(), *model.buffers(), scale)]
        return [x.to_dense().tolist() for x in tensors], versions, model.calls, torch.get_rng_state().tolist()

    before = copy.deepcopy(state())
    report = sd.explain(model, ids, scale, optimizer=optimizer)
    assert {"block_linear", "segment_reduce"} & set(names(report)) and names(report)[-1] == kind.__name__
    assert state() == before
    if kind is sd.optim.Adam:
        kernels = report.measure(repeats=1).to_dict()["kernels"]
        assert state() == before
        assert all(kernel["measured_seconds"] > 0 and kernel["roofline_share"] > 0 for kernel in kernels)
        assert "Measured roofline" in str(report) and max(map(len, str(report).splitlines())) <= 100


def test_compiled_code_is_left_alone(fresh_compiler):
    graphs = []

    def f(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    compiled = torch.compile(f, backend=lambda graph, inputs: graphs.append(inputs) or graph)
    compiled(torch.ones(3))
    assert sd.explain(compiled, torch.ones(5)).flops == 10
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.ones(3))
    assert len(graphs) == 2


def test_the_dense_kernel_is_shown():
    a = sparse(400, 300, kind="csr", density=0.95)
    report = sd.explain(torch.matmul, a, torch.randn(300, 192))
    assert (names(report), report.flops) == (["segment_reduce (dense)"], 2 * 400 * 300 * 192)
    assert [choice["chosen"] for choice in report.to_dict()["choices"]] == ["dense"]


def test_collectives_of_the_function():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def f(x):
        dist.all_reduce(y := x * 2)
        return y

    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        for function in (f, torch.compiler.disable(f)):
            assert sd.explain(function, torch.ones(10)).bytes_sent == 2 * 40 * 3 // 4
    finally:
        dist.destroy_process_group()


def test_bad_calls():
    layer = nn.Linear(3, 3)
    optimizer, weight = torch.optim.SGD(layer.parameters(), lr=1), layer.weight.detach().clone()

    @torch.compiler.disable
    def train(x):
        layer(x).sum().backward()
        optimizer.step()

    with pytest.raises(ValueError, match=r"calls SGD.step\(\), which would change the weights"):
        sd.explain(train, torch.ones(3))
    assert layer.weight.grad is None and torch.equal(layer.weight, weight)
    with pytest.raises(ValueError, match="no output requires a gradient"):
        sd.explain(lambda x: x, torch.ones(3), backward=True)
    with pytest.raises(TypeError, match="needs a function or a module, not Tensor"):
        sd.explain(weight)
    with pytest.raises(ValueError, match="ranks must be a positive integer, not 0"):
        sd.explain(layer, weight, ranks=0)


def test_pictures():
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    a = sparse(6, 8, kind="messy_coo")
    image = sd.spy(a, Figure().subplots()).images[0].get_array()
    assert (image > 0).tolist() == (
        torch.sparse_coo_tensor(a._indices(), torch.ones(a._nnz()), a.shape).to_dense() > 0
    ).tolist()
    huge = torch.sparse_coo_tensor([[0, 10**9 - 1], [5, 10**9 - 1]], [1.0, 0.0], (10**9, 10**9))
    assert sd.spy(huge, Figure().subplots(), resolution=2).images[0].get_array().tolist() == [[1, 0], [0, 1]]
    with pytest.raises(TypeError, match="needs a sparse tensor, not a dense tensor"):
        sd.spy(a.to_dense())
    ax = sd.explain(torch.matmul, a, torch.ones(8, 8)).plot(Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["segment_reduce"]
