import copy
import io

import numpy as np
import pytest
import scipy.sparse
import torch
from expecttest import assert_expected_inline
from torch import nn

import sparse_dispatch as sd
from support import close, dense64, every_float, every_kind, message_of, run_python, sparse, stored_mask


def test_wrap_shares_memory_and_is_idempotent():
    native = sparse(5, 6, kind="csr")
    a = sd.wrap(native)
    assert isinstance(a, sd.SparseTensor) and isinstance(a, torch.Tensor) and sd.wrap(a) is a
    for other in (a, sd.unwrap(a)):
        assert (other.layout, other.shape, other._nnz()) == (native.layout, native.shape, native._nnz())
        for part in ("crow_indices", "col_indices", "values"):
            assert getattr(other, part)().data_ptr() == getattr(native, part)().data_ptr()
    assert type(sd.unwrap(a)) is torch.Tensor


def test_dense_tensors_pass_through():
    x = torch.ones(2)
    assert sd.wrap(x) is x and sd.unwrap(x) is x
    assert "not list" in message_of(TypeError, sd.wrap, [x])


def test_is_sparse():
    x = torch.eye(4)
    natives = [
        x.to_sparse(),
        x.to_sparse_csr(),
        x.to_sparse_csc(),
        x.to_sparse_bsr((2, 2)),
        x.to_sparse_bsc((2, 2)),
    ]
    assert all(map(sd.is_sparse, [*natives, *map(sd.wrap, natives[:3])]))
    assert not any(map(sd.is_sparse, [x, x.to_mkldnn(), None, 1]))


@every_kind
def test_gradients_pass_both_ways(kind):
    native, weight = sparse(5, 6, kind=kind).requires_grad_(), torch.randn(5, 6)
    (sd.wrap(sd.unwrap(sd.wrap(native) * 2)).to_dense() * weight).sum().backward()
    assert type(native.grad) is torch.Tensor and native.grad.layout == native.layout
    close(native.grad, 2 * weight * stored_mask(native))


@every_kind
@every_float
def test_a_native_leaf_accumulates_native_gradients(kind, dtype):
    native, x = sparse(5, 6, kind=kind, dtype=dtype).requires_grad_(), torch.randn(6).to(dtype)
    for _ in range(2):
        (sd.wrap(native) @ x + sd.wrap(native) @ x).sum().backward()
    assert type(native.grad) is torch.Tensor and native.grad.layout == native.layout
    close(native.grad, 4 * x.double() * stored_mask(native), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_duplicate_value_gets_the_whole_gradient(dtype):
    values = torch.ones(3, dtype=dtype, requires_grad=True)
    a = sd.wrap(torch.sparse_coo_tensor([[1, 0, 1], [1, 0, 1]], values, (2, 2)))
    (a @ torch.tensor([3.0, 5], dtype=dtype)).sum().backward()
    assert values.grad.tolist() == [5, 3, 5]


def test_gradient_of_an_intermediate_and_of_values():
    a = sd.wrap(sparse(3, 4, kind="csr")).requires_grad_()
    doubled = a * 2
    (grad,) = torch.autograd.grad(doubled.values().square().sum(), doubled)
    close(grad, 4 * dense64(a))


@pytest.mark.parametrize("format", ["coo", "csr", "csc", "lil", "dok", "dia", "bsr"])
def test_scipy(format):
    array = scipy.sparse.random_array((5, 6), density=0.4, format=format, rng=0)
    close(sd.wrap(array) @ torch.eye(6).double(), torch.from_numpy(array.toarray()))


def test_scipy_csr_with_duplicates():
    array = scipy.sparse.csr_matrix((np.array([1.0, 2, -3]), [1, 0, 1], [0, 3]), shape=(1, 2))
    assert sd.wrap(array).abs().to_dense().tolist() == [[2, 2]]


def test_malformed_indices_are_named():
    def csr(offsets, ids):
        return torch.sparse_csr_tensor(offsets, ids, torch.ones(len(ids)), (2, 3), check_invariants=False)

    natives = [
        torch.sparse_coo_tensor([[0, 2], [0, 0]], [1.0, 1], (2, 3), check_invariants=False),
        torch.sparse_coo_tensor([[0, 1], [0, -1]], [1.0, 1], (2, 3), check_invariants=False),
        csr([0, 1, 2], [0, 2**32]),
        csr([0, 2, 1], [0]),
        csr([1, 1, 2], [0, 1]),
        csr([0, 1, 5], [0, 1]),
    ]
    assert_expected_inline(
        "\n".join(message_of(ValueError, sd.wrap, a) for a in natives),
        """\
row index 2 (entry 1) is out of range for a dimension of size 2
column index -1 (entry 1) is out of range for a dimension of size 3
column index 4294967296 (entry 1) is out of range for a dimension of size 3
row offsets must not decrease, but go from 2 to 1 at row 1
row offsets must start at 0, but start at 1
row offsets must end at the number of entries, 2, but end at 5""",
    )


def test_a_false_claim_of_being_coalesced_is_dropped():
    native = torch.sparse_coo_tensor([[0, 0]], [1.0, -1], (1,), is_coalesced=True, check_invariants=False)
    assert sd.wrap(native).abs().to_dense().tolist() == [0]


def test_repr():
    assert_expected_inline(
        repr(sd.wrap(torch.eye(2).to_sparse_csr())),
        """\
SparseTensor(size=(2, 2), nnz=2, layout=torch.sparse_csr, dtype=torch.float32,
             indices=tensor([[0, 1],
                             [0, 1]]),
             values=tensor([1., 1.]))""",
    )


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = self.tied = nn.Parameter(sparse(4, 5, kind="csr"))
        self.register_buffer("buffer", sparse(4, 4))
        self.attribute = sparse(4, 4, kind="csc")

    def forward(self, x):
        return self.attribute @ (self.buffer @ (self.weight @ x))


def test_modules_convert_in_place():
    layer, x = Layer(), torch.randn(5, 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    parts = layer.attribute, layer.buffer, layer.weight
    attribute, buffer, weight = (dense64(t).requires_grad_() for t in parts)
    (attribute @ buffer @ weight @ x.double()).sum().backward()

    assert sd.wrap(layer) is layer
    assert all(type(t) is sd.SparseTensor for t in (layer.attribute, layer.buffer, layer.weight))
    assert layer.tied is layer.weight
    layer(x).sum().backward()
    optimizer.step()
    close(layer.weight, weight - 0.5 * weight.grad * (weight != 0))

    assert (layer.double().weight @ x.double()).dtype == layer.weight.values().dtype == torch.float64
    assert not any(
        isinstance(t, sd.SparseTensor) for t in sd.unwrap(layer).state_dict(keep_vars=True).values()
    )


def test_checkpoints_are_native_and_load_with_another_pattern():
    source, target = sd.wrap(Layer()), sd.wrap(Layer())
    file = io.BytesIO()
    torch.save(copy.deepcopy(source.state_dict()), file)
    assert b"sparse_dispatch" not in file.getvalue()
    state = torch.load(io.BytesIO(file.getvalue()))
    assert all(type(t) is torch.Tensor and sd.is_sparse(t) for t in state.values())
    target.load_state_dict(state)
    close(target.weight, source.weight)


def test_importing_loads_no_compiler():
    script = (
        "import sys, sparse_dispatch; print([m for m in ('torch._dynamo', 'triton') if m in sys.modules])"
    )
    assert run_python(script) == "[]\n"
