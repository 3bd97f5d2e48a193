import pytest
import torch
from torch._inductor.utils import run_and_get_code

from sparse_dispatch.lowering.kernels.cpu import small_product
from support import agree, close, compiled


def operands(rows, inner, columns):
    return torch.randn(columns), torch.randn(rows, inner) / max(inner, 1) ** 0.5, torch.randn(inner, columns)


def product(bias, a, b):
    out = torch.full((len(a), b.size(1)), torch.nan)
    small_product.mm(a, b, out=out) if bias is None else small_product.addmm(bias, a, b, out=out)
    return out


@pytest.mark.parametrize("columns", [19, 64, 100])
@pytest.mark.parametrize(
    ("rows", "inner"),
    [(0, 4), (5, 4), (6, 1), (9, 0), (751, 128), (7, 129), (64, 1301), (200, 200), (9000, 3)],
)
def test_shapes_and_strides(rows, inner, columns):
    bias, a, b = operands(rows, inner, columns)
    for left in (a, a.T.contiguous().T, a[:1].expand_as(a)):
        for right in (b, b.T.contiguous().T, b.repeat(1, 2)[:, :columns]):
            close(product(None, left, right), left.double() @ right.double())
            close(product(bias, left, right), left.double() @ right.double() + bias)


@pytest.mark.parametrize(("rows", "inner"), [(751, 64), (64, 1301)])
def test_threads_change_no_bit_and_the_blas_is_not_called(rows, inner, monkeypatch):
    monkeypatch.delattr(torch, "addmm")
    given, results = operands(rows, inner, 64), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(product(*given))
    assert torch.equal(*results)


def test_only_narrow_products_beside_our_kernels_take_it(fresh_compiler):
    ids = torch.randint(30, (2, 90))

    def layer(x, narrow, bias, wide):
        x = torch.zeros_like(x).index_add(0, ids[1], x[ids[0]])
        return torch.addmm(bias, x, narrow.T).relu() @ wide

    given = torch.randn(30, 8), torch.randn(64, 8), torch.randn(64), torch.randn(64, 200) / 8
    _, (forward, backward) = run_and_get_code(agree, compiled(layer), *given, oracle=layer)
    assert "sparse_dispatch_addmm(" in forward and "extern_kernels.mm(" in forward
    assert "sparse_dispatch_mm(" in backward and "sparse_dispatch_edge_program(" in backward
