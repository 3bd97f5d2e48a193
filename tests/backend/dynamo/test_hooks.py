"""The hooks change nothing for dense models or for other backends."""

import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch._inductor.utils import run_and_get_code

import sparse_dispatch as sd
from sparse_dispatch import _backend
from sparse_dispatch._backend.dynamo import hooks
from support import agree, close, compiled, dense64, sparse


def test_dense_models_get_the_code_that_inductor_makes():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.randn(3, 4)
    results = [
        run_and_get_code(torch.compile(model, backend=backend, options={"cpp.simdlen": 1}), x)
        for backend in ("inductor", "sparse_dispatch")
    ]
    (expected, theirs), (actual, ours) = results
    assert torch.equal(actual, expected)
    assert ours[0].split("\n", 1)[1] == theirs[0].split("\n", 1)[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.eye(2).to_sparse() @ x,
        lambda x: torch.sparse_csr_tensor(torch.arange(3), torch.arange(2), x, (2, 2)) @ x,
        lambda x, a=torch.eye(2).to_sparse(): a @ x,  # noqa: B008
    ],
)
def test_other_backends_still_refuse_sparse_tensors(function):
    close(compiled(function)(torch.ones(2)), torch.ones(2))
    with pytest.raises(Unsupported):
        torch.compile(function, backend="eager", fullgraph=True)(torch.ones(2))


def test_a_wrapped_tensor_runs_eagerly_under_another_backend():
    def function(a, x):
        return (a.tanh() @ x.cos()).relu()

    agree(torch.compile(function, backend="aot_eager"), sparse(4, 5), torch.randn(5, 2), oracle=function)


def test_a_users_own_pass_still_runs():
    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(graph)}
    sd.compile(options=options)(lambda a, x: a @ x)(sparse(4, 5), torch.ones(5))
    assert len(seen) == 1


def test_without_the_hooks_sparse_work_runs_eagerly(monkeypatch):
    monkeypatch.setattr(_backend, "hooks_fit", False)
    monkeypatch.setattr(hooks, "_compiles_with", lambda tx, backend: False)
    a, x = sparse(4, 5, kind="csr", dtype=torch.bfloat16), torch.randn(5, 2).bfloat16()
    close(sd.compile(lambda a, x: a @ x)(a, x), dense64(a) @ x.double())
    close(sd.compile(torch.nn.Linear(5, 2, dtype=torch.bfloat16))(a * 0).std(0), torch.zeros(2))
