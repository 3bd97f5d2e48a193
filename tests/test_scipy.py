"""Against SciPy, on generated matrices and on the Matrix Market files in the folder given as `--matrices`."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import torch

import sparse_dispatch as sd
from support import LAYOUTS, close, every_layout, in_layout, sparse

GENERATED = {
    "real": ((12, 12), np.float64),
    "complex": ((6, 9), np.complex128),
    "integer": ((9, 4), np.int32),
    "empty": ((0, 4), np.float64),
}


def pytest_generate_tests(metafunc):
    if "source" in metafunc.fixturenames:
        folder = metafunc.config.getoption("matrices")
        sources = [*GENERATED, *(sorted(folder.glob("*.mtx")) if folder else [])]
        metafunc.parametrize("source", sources, ids=lambda source: getattr(source, "stem", source))


def read(source):
    if source not in GENERATED:
        return scipy.sparse.coo_array(scipy.io.mmread(source))
    (shape, dtype), random = GENERATED[source], np.random.default_rng(0)
    x = random.normal(0, 5, shape) * (random.random(shape) < 0.3) + 30 * np.eye(*shape)
    return scipy.sparse.coo_array((x * (1 + 2j) if dtype == np.complex128 else x).astype(dtype))


def same(actual, expected):
    actual, expected = (
        x.toarray() if scipy.sparse.issparse(x) else np.asarray(x)
        for x in (sd.to_scipy(actual) if sd.is_sparse(actual) else actual, expected)
    )
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12 * scale)


@every_layout
def test_operations(source, layout):
    matrix = read(source)
    a, random = in_layout(matrix, layout), np.random.default_rng(0)
    # Blocks store zeros, which an infinity turns into NaN in SciPy too.
    m = sd.to_scipy(a).tocsr()
    rows = random.integers(max(m.shape[0], 1), size=min(m.shape[0], 7))
    x = random.integers(1, 9, (m.shape[1], 3)).astype(m.dtype)
    with sd.strict():
        same(a, matrix)
        same(a.to_dense(), matrix)
        same(sd.unwrap(a), matrix)
        for other in LAYOUTS:
            same(in_layout(a.t(), other), matrix.T)
        same(a @ torch.from_numpy(x), m @ x)
        same(a @ a.mH, m @ m.conj().T)
        same(a + a.flip(0), m + m[::-1])
        same(a * a, m * m)
        same(a.sum(0), m.sum(0))
        same(a[torch.from_numpy(rows)][:, 1::2], m[rows][:, 1::2])
        same(a.triu(1), scipy.sparse.triu(m, 1))
        same(a.diagonal(), m.diagonal())
        same(torch.cat([a, a], 1), scipy.sparse.hstack([m, m]))
        if min(m.shape):
            same(a.abs().amax(1), abs(m).max(1).toarray().ravel())


@every_layout
def test_solves(source, layout):
    matrix = read(source).tocsc()
    matrix = matrix.astype(np.promote_types(matrix.dtype, np.float64))
    if (
        matrix.shape[0] != matrix.shape[1]
        or not matrix.nnz
        or not np.isfinite(matrix.data).all()
        or len(matrix.indptr) > 2000
    ):
        pytest.skip("not a finite square matrix that is small enough to check")
    if np.linalg.cond(matrix.toarray()) > 1e13:
        pytest.skip("singular")
    b = matrix @ np.ones(matrix.shape[0])
    x = torch.linalg.solve(in_layout(matrix, layout), torch.from_numpy(b)).numpy()
    assert np.abs(matrix @ x - b).max() <= 1e-12 * scipy.sparse.linalg.norm(matrix, np.inf) * np.abs(x).max()


@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "lil", "dok", "dia"])
def test_every_format_and_back(name):
    matrix = read("real").asformat(name)
    back = sd.to_scipy(sd.wrap(matrix))
    assert back.format == (name if name in ("csr", "csc", "bsr") else "coo")
    assert (back != matrix).nnz == 0 and not np.shares_memory(back.data, getattr(matrix, "data", 0))


def test_what_scipy_lacks():
    a = in_layout(sparse(2, 4, 6, dtype=torch.bfloat16), torch.sparse_bsc)
    close(torch.from_numpy(sd.to_scipy(a).toarray()), a, torch.float32)
    with pytest.raises(ValueError, match="needs a sparse tensor"):
        sd.to_scipy(torch.ones(2))
