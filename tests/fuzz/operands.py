"""Random tensors of every layout and dtype."""

import math

import torch

import sparse_dispatch as sd
from sparse_dispatch._core.native import compressed_arrays
from support import COO, FLOATS, LAYOUTS, in_layout

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 6, 6)
WIDTHS = (1, 3, 4, 8, 9, 17, 36)  # around the lengths of vectors
DTYPES = (
    *FLOATS,
    *FLOATS,
    torch.complex128,
    torch.complex64,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.bool,
)


def random_values(shape, dtype):
    """Below float64 they lie on a grid, so that duplicates add up exactly."""
    if dtype.is_complex:
        return torch.complex(*(random_values(shape, dtype.to_real()) for _ in range(2)))
    if dtype == torch.float64:
        return torch.randn(shape, dtype=dtype)
    whole = torch.randint(-12, 13, shape)
    return (whole / 8 if dtype.is_floating_point else whole > -6 if dtype == torch.bool else whole).to(dtype)


def random_dense(chance, shape, dtype):
    order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.3 else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=dtype).copy_(random_values(shape, dtype))


def random_shape(chance):
    shape = [chance.choice(SIZES) for _ in range(chance.choice((1, 2, 2, 2, 2, 3, 3, 4)))]
    return [*shape[:-1], chance.choice(WIDTHS)] if chance.random() < 0.2 else shape


def _narrowed(native):
    offsets, ids, values = compressed_arrays(native)
    return torch.sparse_compressed_tensor(
        offsets.int(), ids.int(), values, native.shape, layout=native.layout
    )


def random_sparse(chance, shape, dtype, hybrid=True):
    """Wrapped or native. COO is unsorted, and has duplicates and stored zeros."""
    sparse_dims = len(shape)
    if hybrid and chance.random() < 0.3:
        sparse_dims = chance.randint(min(len(shape), 1), len(shape))
    nnz = chance.randint(0, math.prod(shape[:sparse_dims]))
    ids = torch.tensor(
        [[chance.randrange(n) for _ in range(nnz)] for n in shape[:sparse_dims]], dtype=torch.int64
    )
    values = random_values((nnz, *shape[sparse_dims:]), dtype)
    values[::5] = 0
    a = sd.wrap(torch.sparse_coo_tensor(ids.view(sparse_dims, nnz), values, shape))
    layout = chance.choice(LAYOUTS) if sparse_dims > 1 else COO
    a = in_layout(a, layout) if layout != COO else a.coalesce() if chance.random() < 0.3 else a
    if chance.random() < 0.6:
        return a
    return _narrowed(sd.unwrap(a)) if layout != COO and chance.random() < 0.5 else sd.unwrap(a)
