import copy
import io
import pickle

import pytest
import torch

import sparse_dispatch as sd
from support import agree, close, dense64, every_kind, message_of, sparse


def through_a_file(a):
    torch.save(a, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@every_kind
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a)), through_a_file]
)
def test_copies_share_no_values(kind, duplicate):
    native = sparse(5, 6, kind=kind)
    original = torch.nn.Parameter(sd.wrap(native.clone()))
    other = duplicate(original)
    original.data.mul_(2)
    assert type(other) is sd.SparseTensor and isinstance(other, torch.nn.Parameter) and other.requires_grad
    assert other.layout == native.layout
    close(other, native)
    close(original, 2 * dense64(native))


def test_a_newer_format_is_refused():
    load, (version, *fields) = sd.wrap(sparse(2, 2)).__reduce_ex__(2)
    assert "upgrade sparse_dispatch" in message_of(ValueError, load, version + 1, *fields)


@every_kind
def test_in_place_operators_are_differentiable(kind):
    def function(a, b, scale):
        a = a * 2
        a *= scale
        a += b
        return a.tanh_()

    agree(function, sparse(5, 6, kind=kind), sparse(5, 6), torch.randn(6), sparse_result=True)


def test_aliases_see_a_new_pattern():
    a, b = sparse(5, 6), sparse(5, 6)
    wrapped = sd.wrap(a.clone())
    wrapped.detach().add_(b)
    close(wrapped, dense64(a) + dense64(b))


@pytest.mark.parametrize("kind", ["coo", "csr", "csc"])
def test_a_native_tensor_can_be_the_target(kind):
    a, b = sparse(5, 6, kind=kind), sparse(5, 6)
    target = a.clone()
    assert target.add_(sd.wrap(b)) is target
    close(target, dense64(a) + dense64(b))
    close(target.copy_(sd.wrap(b)), b)


def test_changing_saved_values_is_noticed():
    a, x = sd.wrap(sparse(3, 4)), torch.ones(4, requires_grad=True)
    result = a @ x
    a.mul_(2)
    assert "modified by an inplace" in message_of(RuntimeError, result.sum().backward)


def test_refused_writes_change_nothing():
    native = sparse(3, 4)
    a = sd.wrap(native.clone())
    assert "result is dense" in message_of(RuntimeError, a.add_, 1)
    assert "no rule for changing" in message_of(NotImplementedError, a.fill_, 1)
    assert "does not fit" in message_of(RuntimeError, a.copy_, sparse(4, 3))
    assert "leaf" in message_of(RuntimeError, a.requires_grad_().mul_, 2)
    close(a, native)


def test_inference_mode():
    native, x = sparse(3, 4, kind="csr"), torch.randn(4)
    a = sd.wrap(native)
    with torch.inference_mode():
        close((a.detach() * 2).relu_() @ x, (2 * dense64(native)).relu() @ x.double())
        close(sd.wrap(native.clone()) @ x, dense64(native) @ x.double())
    agree(lambda x: a.t() @ x, torch.randn(3), oracle=lambda x: dense64(native).t() @ x)


def test_changing_shape_and_dtype_in_inference_mode():
    original = sparse(4, 6, kind="csr")
    with torch.inference_mode(), sd.strict():
        model = sd.wrap(torch.nn.ParameterList([original.clone()])).double().share_memory()
        close(model[0].t_(), dense64(original).t(), torch.float64)
    assert model[0].is_shared()
