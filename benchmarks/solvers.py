"""Linear algebra and retrieval on the CPU, and products beside MKL when it is called by itself."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse.linalg
import torch

import sparse_dispatch as sd
from graphs import as_torch, narrow
from harness import OURS, Comparison, Workload
from small_calls import CPU, TORCH, documents
from structure import fingerprint


def _solving_again(scale: int, _: bool) -> Workload:
    side = round(200 * scale**0.5)
    second_difference = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    a, b = narrow(scipy.sparse.kronsum(second_difference, second_difference)), torch.randn(side**2).double()
    wrapped, factors = sd.wrap(a), scipy.sparse.linalg.splu(a.tocsc())
    contenders = {
        OURS: partial(torch.linalg.solve, wrapped, b),
        "SciPy's factors": partial(factors.solve, b.numpy()),
    }
    return Workload(contenders, [wrapped, b])


def _low_rank(scale: int, _: bool) -> Workload:
    def singular_values(a: torch.Tensor) -> torch.Tensor:
        torch.manual_seed(0)
        return torch.svd_lowrank(a, 16)[1]

    a = as_torch(documents(30_000 * scale, 30_000, 30), torch.int64, CPU).to_sparse_coo()
    return Workload({OURS: partial(singular_values, sd.wrap(a)), TORCH: partial(singular_values, a)}, [a])


def _nearest(scale: int, _: bool) -> Workload:
    from sparse_dot_topn import sp_matmul_topn

    corpus = documents(30_000 * scale, 100_000, 20)
    queries, words = (scipy.sparse.csr_matrix(x) for x in (corpus[:2000], corpus.T))
    best, wrapped = sd.compile(lambda q, w: (q @ w).topk(10).values.sum(1)), [*map(sd.wrap, (queries, words))]
    threads = torch.get_num_threads()
    contenders = {
        OURS: partial(best, *wrapped),
        "sparse-dot-topn": lambda: np.ravel(sp_matmul_topn(queries, words, 10, n_threads=threads).sum(1)),
    }
    return Workload(contenders, wrapped)


def _directed(nodes: int, edges: int) -> scipy.sparse.csr_array:
    """Sources and targets are drawn apart, from a power law."""
    random, weights = np.random.default_rng(0), np.arange(1, nodes + 1) ** -0.6
    ids = [random.permutation(nodes)[random.choice(nodes, edges, p=weights / weights.sum())] for _ in "ij"]
    return narrow(scipy.sparse.coo_array((random.random(edges, np.float32), tuple(ids)), (nodes, nodes)))


def _beside_mkl(nodes: int, edges: int, width: int | None, scale: int, _: bool) -> Workload:
    """Without a width, the matrix is squared."""
    library = next(x for x in importlib.metadata.files("mkl") or () if x.name.startswith("libmkl_rt.so"))
    # Intel's own pool of threads would spin beside torch's.
    os.environ.update(MKL_RT=str(library.locate()), MKL_THREADING_LAYER="GNU")
    from sparse_dot_mkl import dot_product_mkl

    native = as_torch(a := _directed(nodes * scale, edges * scale), torch.int32, CPU)
    wrapped, x = sd.wrap(native), torch.randn(len(native), width or 0)
    contenders = {
        OURS: lambda: wrapped @ (x if width else wrapped),
        TORCH: lambda: native @ (x if width else native),
        "MKL": partial(dot_product_mkl, a, x.numpy() if width else a),
    }
    return Workload(contenders, [native, x], fingerprint)


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    if device != CPU:
        return
    yield Comparison("Solving again with the same matrix", _solving_again, 0.8)
    yield Comparison("svd_lowrank", _low_rank, 1.5)
    yield Comparison("Top 10 of each row of sparse @ sparse", _nearest, 1.5)
    if importlib.util.find_spec("sparse_dot_mkl"):  # it is for x86 alone
        yield Comparison(
            "SpMM, directed power law, width 64", partial(_beside_mkl, 170_000, 2_400_000, 64), 1.6
        )
        yield Comparison(
            "Sparse @ sparse, directed power law", partial(_beside_mkl, 60_000, 300_000, None), 1.1
        )
