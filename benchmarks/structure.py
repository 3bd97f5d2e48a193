"""Operations that make or read a pattern, in float32 on the CPU. No result of ours comes from a cache."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

import sparse_dispatch as sd
from graphs import POWER_LAW, adjacency, as_torch, narrow, power_law
from harness import OURS, Comparison, Workload, bytes_of

TORCH, SCIPY = "torch", "SciPy"
CPU = torch.device("cpu")


def fingerprint(_: str, result: Any) -> list[Any]:
    """A sparse result times a random vector, computed by SciPy."""
    if sd.is_sparse(result):
        result = sd.to_scipy(sd.wrap(result).flatten(0, -2))
    if scipy.sparse.issparse(result):
        result = result @ np.random.default_rng(0).random(result.shape[1])
    return [result]


def _alike(function: Callable[..., Any], *matrices: Any) -> Workload:
    native = [as_torch(a, torch.int32, CPU) for a in matrices]
    operands = {OURS: list(map(sd.wrap, native)), TORCH: native, SCIPY: matrices}
    return Workload({name: partial(function, *x) for name, x in operands.items()}, native, fingerprint)


def _large(scale: int) -> scipy.sparse.csr_array:
    return narrow(adjacency(POWER_LAW, scale))


def _small(scale: float) -> scipy.sparse.csr_array:
    return narrow(power_law(round(30_000 * scale), round(300_000 * scale)))


def _coalescing(scale: int, _: bool) -> Workload:
    coo = _large(scale).tocoo()
    chosen = np.random.default_rng(0).integers(coo.nnz, size=2_400_000 * scale)  # a third are duplicates
    coo = scipy.sparse.coo_array((coo.data[chosen], (coo.row[chosen], coo.col[chosen])), coo.shape)
    native = torch.sparse_coo_tensor(np.stack(coo.coords), coo.data, coo.shape)
    # SciPy's conversion to CSR sums duplicates several times as fast as its sum_duplicates().
    contenders = {OURS: sd.wrap(native).coalesce, TORCH: native.coalesce, SCIPY: coo.tocsr}
    return Workload(contenders, [native], fingerprint)


def _broadcasting(scale: int, _: bool) -> Workload:
    native = as_torch(_small(scale), torch.int64, CPU).to_sparse_coo()
    shape = (16, *native.shape)
    contenders = {
        OURS: partial(sd.wrap(native).expand, shape),
        TORCH: partial(torch._sparse_broadcast_to, native, shape),
    }
    return Workload(contenders, [native], fingerprint)


def _transposing(scale: int, _: bool) -> Workload:
    return _alike(lambda a: a.t().to_sparse_csr() if torch.is_tensor(a) else a.T.tocsr(), _large(scale))


def _adding(scale: int, _: bool) -> Workload:
    a = _large(scale)
    order = np.random.default_rng(0).permutation(a.shape[0])
    return _alike(operator.add, a, narrow(a[order][:, order]))


def _multiplying(scale: int, _: bool) -> Workload:
    """The result is what grows by `scale`. With these degrees it has about entries ** (4 / 3)."""
    return _alike(lambda a: a @ a, _small(scale**0.75))


def _selecting(scale: int, with_peers: bool) -> Workload:
    a = _large(scale)
    rows = np.random.default_rng(0).integers(a.shape[0], size=a.shape[0] // 2)
    native, index = as_torch(a, torch.int32, CPU), torch.from_numpy(rows)
    contenders = {OURS: partial(operator.getitem, sd.wrap(native), index), SCIPY: lambda: a[rows]}
    if with_peers:
        contenders[TORCH] = partial(native.to_sparse_coo().index_select, 0, index)  # it takes COO alone
    return Workload(contenders, [index, bytes_of(native) // 2], fingerprint)


def _with_vector(scale: int, _: bool) -> Workload:
    x = torch.randn((large := _large(scale)).shape[1])
    return _alike(lambda a: a @ (x if torch.is_tensor(a) else x.numpy()), large)


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    if device == CPU:
        yield Comparison("Coalesce 2.4 million unsorted entries", _coalescing, 2)
        yield Comparison("Broadcast 300,000 entries 16 times", _broadcasting, 1.5)
        yield Comparison("Transpose to CSR", _transposing, 1)
        yield Comparison("Sparse + sparse", _adding, 1)
        yield Comparison("Sparse @ sparse, 300,000 entries each", _multiplying, 1)
        yield Comparison("Select half the rows", _selecting, 1)
        yield Comparison("Sparse @ vector", _with_vector, 1)
