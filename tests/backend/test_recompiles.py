import pytest
import torch

from support import agree, compiled, run_python, sparse


def with_nnz(nnz, kind):
    positions = torch.randperm(30)[:nnz]
    a = torch.sparse_coo_tensor(torch.stack([positions // 6, positions % 6]), torch.randn(nnz), (5, 6))
    return a if kind == "coo" else a.to_sparse_csr()


def layer(a, x):
    return ((a * 2) @ x).relu()


@pytest.mark.parametrize("kind", ["coo", "csr"])
@pytest.mark.parametrize(("dynamic", "most"), [(None, 3), (True, 1)])
@pytest.mark.parametrize("counts", [(6, 5, 0, 1, 2, 30, 4, 0), (1, 0, 9, 5, 1)])
def test_changing_nnz(kind, dynamic, most, counts, fresh_compiler):
    function = compiled(layer, dynamic=dynamic)
    for nnz in counts:
        agree(function, with_nnz(nnz, kind), torch.randn(6, 4), oracle=layer, wrap=lambda t: t)
    assert fresh_compiler["stats"]["unique_graphs"] <= most


@pytest.mark.parametrize("kind", ["csr", "messy_coo"])
@pytest.mark.parametrize(("dynamic", "most"), [(None, 2), (True, 1)])
def test_changing_shapes(kind, dynamic, most, fresh_compiler):
    def normalised(a, x):
        return layer(a.tanh(), x) / (a.abs().sum(1, keepdim=True) + 1)

    function = compiled(normalised, dynamic=dynamic)
    for rows, columns, width in [(5, 6, 4), (9, 7, 3), (12, 12, 12), (4, 20, 9)]:
        a = sparse(rows, columns, kind=kind)
        agree(function, a, torch.randn(columns, width), oracle=normalised, wrap=lambda t: t)
    assert fresh_compiler["stats"]["unique_graphs"] <= most


def test_a_second_process_hits_the_cache_and_needs_no_import(tmp_path):
    script = """
        import torch
        from torch._dynamo.utils import counters

        def layer(a, x):
            return torch.sparse.mm(a, x).relu() + torch.sparse_coo_tensor(a.indices(), a.values() * 2, a.shape) @ x

        x = torch.ones(9, 8, requires_grad=True)
        a = (torch.arange(81) < {nnz}).float().view(9, 9).to_sparse()
        torch.compile(layer, backend="sparse_dispatch", fullgraph=True)(a, x).sum().backward()
        print(x.grad.sum().item(), counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
    """
    outputs = [run_python(script.format(nnz=nnz), TORCHINDUCTOR_CACHE_DIR=tmp_path) for nnz in (5, 7)]
    aot_hits = int(
        torch.__version__ < "2.14"
    )  # from then on, AOTAutograd's key holds the first nnz that it saw
    assert outputs == ["120.0 0 0\n", f"168.0 {aot_hits} 2\n"]
