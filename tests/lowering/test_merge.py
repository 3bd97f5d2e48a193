"""Coalescing, transposing and adding run the same operator with gradients, in graphs and under the profiler."""

import pytest
import torch

import sparse_dispatch as sd
from lowered import without_inductor
from sparse_dispatch._core import entries, sampling
from sparse_dispatch.lowering.kernels.select import on_cpu_use
from support import agree, agree_compiled, close, dense64, sparse

CALLS = {
    "coalesce": (lambda a: a.coalesce() if sd.is_sparse(a) else a, ["messy_coo"]),
    "transpose_compressed": (lambda a: a.to_sparse_csc() if sd.is_sparse(a) else a, ["csr"]),
    "add_compressed": (lambda a, b: torch.add(a, b, alpha=-3), ["csr", "csr"]),
}
every_call = pytest.mark.parametrize("name", CALLS)


@every_call
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "density"), [((7, 9), 0), ((7, 9), 0.4), ((3, 30_000), 0.5)], ids=str)
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_values_and_gradients(name, dtype, shape, density, kernels):
    function, kinds = CALLS[name]
    with on_cpu_use(kernels):
        agree(function, *(sparse(*shape, kind=kind, density=density, dtype=dtype) for kind in kinds))


@every_call
def test_on_the_gpus_path(name, gpu):
    function, kinds = CALLS[name]
    agree(function, *(sparse(7, 9, kind=kind, device=gpu) for kind in kinds))


@every_call
def test_one_path(name, fresh_compiler):
    function, kinds = CALLS[name]
    operands = [sparse(7, 9, kind=kind) for kind in kinds]
    with torch.profiler.profile() as profile:
        function(*(sd.wrap(a).requires_grad_() for a in operands))
    assert f"sparse_dispatch::{name}" in {event.name for event in profile.events()}
    in_graph = {"coalesce": lambda a: a.coalesce(), "transpose_compressed": lambda a: a.to_sparse_csc()}
    with without_inductor() as lowered:
        agree_compiled(in_graph.get(name, function), *operands, oracle=function)
    assert f"sparse_dispatch.{name}(" in lowered.after[0]


@every_call
def test_second_derivatives(name):
    function, kinds = CALLS[name]
    patterns = [sd.wrap(sparse(4, 5, kind=kind, dtype=torch.float64)) for kind in kinds]

    def of_values(*values):
        operands = [entries.from_values(a._pattern, x) for a, x in zip(patterns, values, strict=True)]
        return function(*operands).to_dense().sin()

    assert torch.autograd.gradgradcheck(
        of_values, [a._stored.clone().requires_grad_() for a in patterns], fast_mode=True
    )


def test_assembling_again_searches_and_sorts_nothing_in_backward(monkeypatch):
    indices, x = torch.randint(6, (2, 50)), torch.randn(6, 2)

    def step():
        values = torch.randn(50, requires_grad=True)
        a = sd.wrap(torch.sparse_coo_tensor(indices, values, (6, 6))).coalesce()
        (a @ x).square().sum().backward()
        close(values.grad, (2 * dense64(a) @ x.double() @ x.double().t())[tuple(indices)])

    monkeypatch.setattr(sampling, "locate", lambda *_: pytest.fail("searched"))
    step()
    indices[0, 0] = (indices[0, 0] + 1) % 6
    step()
    monkeypatch.setattr(entries, "group", lambda *_: pytest.fail("sorted"))
    step()
