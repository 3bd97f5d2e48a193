"""Damaged indices, however they arrive, get a clear error or the right result. `make test-sanitize` runs this."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import sparse_dispatch as sd
from sparse_dispatch._rules import serialization
from sparse_dispatch.lowering.errors import PatternError
from support import KINDS, close, dense64, sparse

ROWS, COLUMNS = 6, 8
WILD = [-(2**63), -(2**31), -1, 0, 1, 5, 6, 8, 9, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1]


def damaged(chance, indices):
    indices = indices.long().clone(memory_format=torch.contiguous_format)
    if chance.random() < 0.2 or not indices.numel():
        return indices[..., : chance.randint(0, indices.size(-1))].clone()
    indices.view(-1)[chance.randrange(indices.numel())] = chance.choice(WILD)
    return indices


def some_damaged(chance, parts):
    which = chance.randrange(len(parts))
    return [damaged(chance, x) if n == which else x.long() for n, x in enumerate(parts)]


def from_constructor(chance, a):
    if a.layout == torch.sparse_coo:
        unchecked = torch.ops.aten._sparse_coo_tensor_unsafe
        return sd.wrap(unchecked(damaged(chance, a._indices()), a._values(), a.shape))
    by_row = a.layout in (torch.sparse_csr, torch.sparse_bsr)
    parts = (a.crow_indices(), a.col_indices()) if by_row else (a.ccol_indices(), a.row_indices())
    return sd.wrap(
        torch.sparse_compressed_tensor(*some_damaged(chance, parts), a.values(), a.shape, layout=a.layout)
    )


def from_scipy(chance, a):
    array = sd.to_scipy(a)
    parts = array.coords if array.format == "coo" else (array.indptr, array.indices)
    parts = [x.numpy() for x in some_damaged(chance, [torch.from_numpy(np.array(x)) for x in parts])]
    if array.format == "coo":
        array.coords = tuple(parts)
    else:
        array.indptr, array.indices = parts
    return sd.wrap(array)


def from_checkpoint(chance, a):
    _, (version, saved) = serialization.reduce(sd.wrap(a), 2)
    key = chance.choice(["indices", "indices", "indices", "shape", "block", "values"])
    saved[key] = {
        "indices": lambda: some_damaged(chance, saved["indices"]),
        "shape": lambda: chance.choice(
            [[ROWS - 1, COLUMNS], [ROWS, 2], [-ROWS, COLUMNS], [ROWS], [ROWS, COLUMNS, 2]]
        ),
        "block": lambda: chance.choice([None, [0, 2, False], [4, 1, False], [-2, -2, True], [1, 4, False]]),
        "values": lambda: saved["values"][1:],
    }[key]()
    return serialization._load(version, saved)


@pytest.mark.parametrize("arrive", [from_constructor, from_scipy, from_checkpoint])
@settings(max_examples=150)
@given(st.integers(0, 2**31), st.sampled_from(KINDS))
def test_damage(arrive, seed, kind):
    torch.manual_seed(seed)
    try:
        a = arrive(random.Random(seed), sparse(ROWS, COLUMNS, kind=kind))
    except PatternError:
        return
    except RuntimeError as error:
        assert "indices and values must have same nnz" in str(error)  # torch's own constructor
        return
    dense, x = dense64(a), torch.randn(a.size(-1), 8)
    close(a.to_dense(), dense)
    close(a @ x, dense @ x.double())
    close(a + a.flip(0), dense + dense.flip(0))
    if a.dim() == 2:
        close(a @ a.t(), dense @ dense.t())
        close(a[torch.tensor([1, 0])], dense[[1, 0]])
        close(F.linear(x.t(), a), F.linear(x.double().t(), dense))


@pytest.mark.parametrize("width", [(), (8,)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@settings(max_examples=60)
@given(st.integers(0, 2**31), st.sampled_from([(ROWS, COLUMNS), (40, 300), (2, 200_000)]))
def test_damage_after_wrapping(width, dtype, seed, shape):
    """A product reads these indices themselves, and no checked copy."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    native = (torch.rand(shape) < 0.05 + 2 / shape[1]).double().to_sparse_csr()
    parts = [native.crow_indices().to(dtype), native.col_indices().to(dtype)]
    a = sd.wrap(torch.sparse_csr_tensor(*parts, native.values(), shape))
    x = torch.randn(shape[1], *width, dtype=torch.float64)
    close(a @ x, native.to_dense() @ x)
    offsets, ids = a.crow_indices(), a.col_indices()
    part = chance.choice([offsets, ids] if len(ids) else [offsets])
    part[chance.randrange(len(part))] = torch.tensor(chance.choice(WILD)).to(dtype)
    in_order = offsets[0] == 0 and offsets[-1] == len(ids) and (offsets[1:] >= offsets[:-1]).all()
    if in_order and ((ids >= 0) & (ids < shape[1])).all():
        rows = torch.repeat_interleave(offsets.diff().long())
        close(a @ x, x.new_zeros(shape[0], *width).index_add_(0, rows, x[ids]))
    else:
        with pytest.raises(PatternError):
            a @ x
