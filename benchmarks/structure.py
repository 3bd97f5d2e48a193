"""Operations that make or read a pattern, in float32 on the CPU. No result of ours comes from a cache."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch

import harness
import sparse_dispatch as sd
from graphs import as_torch, power_law

TORCH, SCIPY = "torch", "SciPy"
CPU = torch.device("cpu")

Contenders = dict[str, Callable[[], Any]]


def _narrow(a: Any) -> scipy.sparse.csr_array:
    """With 32-bit indices, on which the peers are quickest."""
    a = a.tocsr().sorted_indices()
    return scipy.sparse.csr_array((a.data, a.indices.astype(np.int32), a.indptr.astype(np.int32)), a.shape)


def _alike(function: Callable[..., Any], *matrices: Any) -> Contenders:
    native = [as_torch(a, torch.int32, CPU) for a in matrices]
    wrapped = [sd.wrap(a) for a in native]
    return {
        TORCH: lambda: function(*native),
        SCIPY: lambda: function(*matrices),
        harness.OURS: lambda: function(*wrapped),
    }


def _coalescing(a: Any, random: np.random.Generator) -> Contenders:
    coo, chosen = a.tocoo(), random.integers(a.nnz, size=2_400_000)  # a third are duplicates
    coo = scipy.sparse.coo_array((coo.data[chosen], (coo.row[chosen], coo.col[chosen])), a.shape)
    native = torch.sparse_coo_tensor(np.stack(coo.coords), coo.data, a.shape)
    # SciPy's conversion to CSR sums duplicates several times as fast as its sum_duplicates().
    return {TORCH: native.coalesce, SCIPY: coo.tocsr, harness.OURS: sd.wrap(native).coalesce}


def _broadcasting(a: Any) -> Contenders:
    native, shape = as_torch(a, torch.int64, CPU).to_sparse_coo(), (16, *a.shape)
    wrapped = sd.wrap(native)
    return {
        TORCH: lambda: torch._sparse_broadcast_to(native, shape),
        harness.OURS: lambda: wrapped.expand(shape),
    }


def _selecting(a: Any, random: np.random.Generator) -> Contenders:
    rows = random.integers(a.shape[0], size=a.shape[0] // 2)
    native, index = as_torch(a, torch.int32, CPU), torch.from_numpy(rows)
    coo, wrapped = native.to_sparse_coo(), sd.wrap(native)  # torch selects from COO alone
    return {
        TORCH: lambda: coo.index_select(0, index),
        SCIPY: lambda: a[rows],
        harness.OURS: lambda: wrapped[index],
    }


def workloads() -> dict[str, Contenders]:
    random = np.random.default_rng(0)
    large, small = _narrow(power_law()), _narrow(power_law(30_000, 300_000))
    order = random.permutation(large.shape[0])
    x = torch.randn(large.shape[1])
    return {
        "Coalesce 2.4 million unsorted entries": _coalescing(large, random),
        "Broadcast 300,000 entries 16 times": _broadcasting(small),
        "Transpose to CSR": _alike(
            lambda a: a.t().to_sparse_csr() if torch.is_tensor(a) else a.T.tocsr(), large
        ),
        "Sparse + sparse": _alike(lambda a, b: a + b, large, _narrow(large[order][:, order])),
        "Sparse @ sparse, 300,000 entries each": _alike(lambda a: a @ a, small),
        "Select half the rows": _selecting(large, random),
        "Sparse @ vector": _alike(lambda a: a @ (x if torch.is_tensor(a) else x.numpy()), large),
    }


def _fingerprint(result: Any) -> list[Any]:
    """A sparse result times a random vector, computed by SciPy."""
    if sd.is_sparse(result):
        result = sd.to_scipy(sd.wrap(result).flatten(0, -2))
    if scipy.sparse.issparse(result):
        result = result @ np.random.default_rng(0).random(result.shape[1])
    return [torch.as_tensor(result)]


def _peak_over_result(function: Callable[[], Any]) -> float:
    result = sd.unwrap(function())
    arrays = (
        (result._indices(), result._values())
        if result.is_sparse
        else (result.crow_indices(), result.col_indices(), result.values())
    )
    return harness.allocations(function).peak / sum(t.nbytes for t in arrays)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    table = harness.Table("Operations on patterns", CPU, ["Work"], [TORCH, SCIPY])
    for name, contenders in workloads().items():
        harness.check_agreement({peer: _fingerprint(run()) for peer, run in contenders.items()})
        table.add([name], harness.median_ms(contenders, options.seconds))
    small = sd.wrap(as_torch(power_law(30_000, 300_000), torch.int64, CPU))
    peaks = [_peak_over_result(lambda a=a: a.expand(16, -1, -1)) for a in (small.to_sparse_coo(), small)]
    print(
        f"\nBroadcasting peaks at {peaks[0]:.2f}x its result's memory for COO, and {peaks[1]:.2f}x for CSR."
    )


if __name__ == "__main__":
    main()
