"""Test data, and comparison with the oracle: the same computation, dense, in float64."""

import contextlib
import copy
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import sparse_dispatch as sd

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

# "messy" kinds are unsorted and hold duplicates and a stored zero.
KINDS = ("coo", "csr", "csc", "messy_coo", "messy_csr")
every_kind = pytest.mark.parametrize("kind", KINDS)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def sparse(*shape, kind="coo", density=0.4, dtype=torch.float32, device="cpu"):
    """A native sparse tensor."""
    stored = torch.rand(shape) < density
    if not kind.startswith("messy"):
        return (
            (torch.randn(shape) * stored).to(device, dtype).to_sparse(layout=getattr(torch, f"sparse_{kind}"))
        )
    positions = stored.nonzero()
    positions = torch.cat([positions, positions[::2]])
    positions = positions[torch.randperm(len(positions))].t()
    values = torch.randn(positions.size(1)).to(dtype)
    values[:1] = 0
    if kind == "messy_coo":
        return torch.sparse_coo_tensor(positions, values, shape, device=device)
    rows, order = positions[0].sort(stable=True)
    offsets = torch.searchsorted(rows, torch.arange(shape[0] + 1))
    return torch.sparse_csr_tensor(offsets, positions[1, order], values[order], shape, device=device)


def _scattered(t, transform):
    t = t.detach()
    if t.layout == COO:
        ids, values = tuple(t._indices()), t._values()
    elif t.layout == CSR:
        ids, values = (torch.repeat_interleave(t.crow_indices().diff()), t.col_indices()), t.values()
    else:
        ids, values = (t.row_indices(), torch.repeat_interleave(t.ccol_indices().diff())), t.values()
    zeros = torch.zeros(t.shape, dtype=torch.float64)
    return zeros.index_put(
        tuple(i.cpu().long() for i in ids), transform(values.cpu().double()), accumulate=True
    )


def dense64(t):
    """Uses neither this package's to_dense nor that of torch.sparse."""
    return _scattered(t, lambda v: v) if sd.is_sparse(t) else t.detach().cpu().double().clone()


def stored_mask(t):
    return _scattered(t, torch.ones_like) != 0


def close(actual, expected, dtype=None):
    assert dtype in (None, actual.dtype), f"dtype is {actual.dtype}, not {dtype}"
    expected, tolerance = dense64(expected), TOLERANCE.get(actual.dtype, 0)
    finite = expected[expected.isfinite()]
    scale = finite.abs().max().item() if finite.numel() else 0
    torch.testing.assert_close(
        dense64(actual), expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )


def agree(function, *operands, oracle=None, wrap=sd.wrap, sparse_result=None, grad=True):
    """The result and every gradient match the oracle's, with no fallback. Returns the result."""
    leaves = [wrap(t.clone()).requires_grad_(grad) for t in operands]
    twins = [dense64(t).requires_grad_(grad) for t in operands]
    with sd.strict():
        result, expected = function(*leaves), (oracle or function)(*twins)
        assert sparse_result in (None, sd.is_sparse(result))
        close(result, expected)
        if not grad:
            return result
        weight = torch.randn(expected.shape).to(result.dtype)
        sd.wrap(result).to_dense().backward(weight.to(result.device))
    expected.backward(weight.double())
    for operand, leaf, twin in zip(operands, leaves, twins, strict=True):
        assert leaf.grad.layout == operand.layout
        mask = stored_mask(operand) if sd.is_sparse(operand) else torch.tensor(True)
        close(leaf.grad, twin.grad.where(mask, 0), operand.dtype)
    return result


def compiled(function, **options):
    return torch.compile(function, backend="sparse_dispatch", **{"fullgraph": True, **options})


def agree_compiled(function, *operands, oracle=None, **options):
    """As `agree`, for native operands under the backend."""
    return agree(compiled(function), *operands, oracle=oracle or function, wrap=lambda t: t, **options)


def start_python(script, **environment):
    environment = {k: str(v) for k, v in {**os.environ, **environment}.items() if v is not None}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def output_of(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output


def run_python(script, **environment):
    return output_of(start_python(script, **environment))


def message_of(error_type, function, *args, **kwargs):
    with pytest.raises(error_type) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def dense_twin(model):
    """A float64 copy whose embeddings have dense gradients."""
    twin = sd.unwrap(copy.deepcopy(model)).double()
    for module in twin.modules():
        if hasattr(module, "sparse"):
            module.sparse = False
    return twin


def same_gradients(model, twin):
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p.grad, q.grad, p.dtype)


@contextlib.contextmanager
def largest_allocation():
    """Yields a list that afterwards holds the bytes of the largest allocation on the CPU."""
    found = []
    with torch.profiler.profile(profile_memory=True) as profile:
        yield found
    events = profile.profiler.kineto_results.events()
    found.append(max(event.nbytes() for event in events if event.name() == "[memory]"))
