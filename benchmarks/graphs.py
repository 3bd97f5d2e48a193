"""The graphs of the benchmarks, as normalised adjacency matrices."""

import functools
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

POWER_LAW = None  # in place of a file
WIDTHS = (16, 64, 256)


def _normalised(row: np.ndarray, col: np.ndarray, nodes: int) -> scipy.sparse.csr_array:
    """D^-1/2 (A + I) D^-1/2 of the undirected graph."""
    loops = np.arange(nodes)
    ids = np.concatenate([row, col, loops]), np.concatenate([col, row, loops])
    a = scipy.sparse.csr_array((np.ones(len(ids[0]), np.float32), ids), (nodes, nodes))
    degree = np.diff(a.indptr)
    a.data = ((np.repeat(degree, degree) * degree[a.indices].astype(float)) ** -0.5).astype(np.float32)
    return a


@functools.cache
def power_law(nodes: int, edges: int) -> scipy.sparse.csr_array:
    """Chung-Lu, with degrees of exponent 2.5. Node ids are shuffled, so that they give no locality."""
    random = np.random.default_rng(0)
    weights = random.permutation(np.arange(1, nodes + 1) ** (-2 / 3))
    row, col = random.choice(nodes, (2, (edges - nodes) // 2), p=weights / weights.sum())
    return _normalised(row, col, nodes)


def _from_file(path: Path) -> scipy.sparse.csr_array:
    data = np.load(path)
    if "edge_index" in data:
        return _normalised(*data["edge_index"], len(data["labels"]))
    users, items = data["shape"]
    row = np.repeat(np.arange(users), np.diff(data["train_indptr"]))
    return _normalised(row, users + data["train_indices"].astype(np.int64), users + items)


def adjacency(source: Path | None, scale: int = 1) -> scipy.sparse.csr_array:
    """Only the generated graph has other sizes."""
    return power_law(170_000 * scale, 2_400_000 * scale) if source is POWER_LAW else _from_file(source)


def label_of(source: Path | None) -> str:
    return "power law" if source is POWER_LAW else source.stem


def as_torch(a: scipy.sparse.csr_array, index_dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    offsets, ids = (torch.from_numpy(x).to(index_dtype) for x in (a.indptr, a.indices))
    values = torch.from_numpy(a.data)
    return torch.sparse_csr_tensor(offsets, ids, values, a.shape, device=device, check_invariants=True)


def narrow(a: scipy.sparse.sparray) -> scipy.sparse.csr_array:
    """With 32-bit indices, on which the peers are quickest."""
    a = a.tocsr().sorted_indices()
    return scipy.sparse.csr_array((a.data, a.indices.astype(np.int32), a.indptr.astype(np.int32)), a.shape)
