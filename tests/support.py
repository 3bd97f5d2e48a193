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
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc
LAYOUTS = (COO, CSR, CSC, BSR, BSC)
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
TOLERANCE |= {dtype.to_complex(): TOLERANCE[dtype] for dtype in FLOATS[:2]}

# "messy" kinds are unsorted and hold duplicates and a stored zero.
KINDS = ("coo", "csr", "csc", "bsr", "bsc", "messy_coo", "messy_csr")
every_kind = pytest.mark.parametrize("kind", KINDS)
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: str(layout)[-3:])
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped it")


def _sides(shape):
    """Of a block: for rows and columns, the least divisor above 1 that leaves several blocks."""
    return [next((n for n in range(2, size) if size % n == 0), 1) for size in shape[-2:]]


def sparse(*shape, kind="coo", density=0.4, dtype=torch.float32, device="cpu"):
    """A native sparse tensor."""
    stored = torch.rand(shape) < density
    if kind in ("bsr", "bsc"):
        sides = _sides(shape)
        stored = (
            stored[..., :: sides[0], :: sides[1]]
            .repeat_interleave(sides[0], -2)
            .repeat_interleave(sides[1], -1)
        )
        return (
            (torch.randn(shape) * stored)
            .to(device, dtype)
            .to_sparse(layout=getattr(torch, f"sparse_{kind}"), blocksize=sides)
        )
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


def in_layout(a, layout, shape=None):
    """A wrapped tensor. A graph with dynamic sizes is given the `shape`."""
    a = sd.wrap(a)
    blocksize = _sides((shape or a.shape)[: a.dim() - a.dense_dim()]) if layout in (BSR, BSC) else None
    return a.to_sparse(layout=layout, blocksize=blocksize)


def _entries(t):
    """From the arrays that the public accessors give."""
    if t.layout == COO:
        return list(t._indices().cpu()), t._values().cpu()
    by_row = t.layout in (CSR, BSR)
    offsets, plain = (t.crow_indices(), t.col_indices()) if by_row else (t.ccol_indices(), t.row_indices())
    offsets, plain, values, batch_dims = (
        offsets.cpu(),
        plain.cpu().long(),
        t.values().cpu(),
        offsets.dim() - 1,
    )
    *batch, entry = torch.ones(plain.shape).nonzero().unbind(1)
    line = torch.searchsorted(
        offsets[..., 1:].long().contiguous(), entry.view(plain.shape).contiguous(), right=True
    ).flatten()
    row, col = (line, plain.flatten()) if by_row else (plain.flatten(), line)
    values = values.flatten(0, batch_dims)
    if t.layout in (CSR, CSC):
        return [*batch, row, col], values
    k, i, j = torch.ones(values.shape[:3]).nonzero().unbind(1)
    return [
        *(ids[k] for ids in batch),
        row[k] * values.size(1) + i,
        col[k] * values.size(2) + j,
    ], values.flatten(0, 2)


def widened(t):
    return t.to(torch.complex128 if t.is_complex() else torch.float64)


def _scattered(t, transform):
    ids, values = _entries(t.detach())
    values = transform(widened(values))
    total = values.new_zeros(t.shape).index_put(tuple(ids), values, accumulate=True) if ids else values.sum(0)
    return total.clamp_max(1) if t.dtype == torch.bool else total


def dense64(t):
    """Uses neither this package's to_dense nor that of torch.sparse."""
    return _scattered(t, lambda v: v) if sd.is_sparse(t) else widened(t.detach().cpu()).clone()


def stored_mask(t):
    if isinstance(t, sd.SparseTensor) and t.dim() > t.sparse_dim() + t.dense_dim():
        t = t.to_sparse_coo()  # the accessors would pad an uneven batch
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
        weight = torch.randn(expected.shape, dtype=expected.dtype).to(result.dtype)
        sd.wrap(result).to_dense().backward(weight.to(result.device))
    expected.backward(widened(weight))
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
