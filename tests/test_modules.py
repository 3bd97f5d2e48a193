import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparse_dispatch as sd
from support import close, compiled, run_python

IDS = torch.tensor([3, 1, 3])


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, 4))
        self.weight = nn.Parameter(torch.eye(4).to_sparse_csr())
        self.register_buffer("mixer", torch.eye(3).to_sparse())

    def forward(self, ids):
        return self.mixer @ F.linear(F.embedding(ids, self.table, sparse=True), self.weight)


def gradient_type(table):
    return type(torch.autograd.grad(F.embedding(IDS, table, sparse=True).sum(), table)[0])


def assigned(model):
    model.load_state_dict(Layer().state_dict(), assign=True)
    return model


def replaced(model):
    for name, x in [*(other := Layer()).named_parameters(), *other.named_buffers()]:
        setattr(model, name, x)
        assert name == "mixer" or getattr(model, name) is x  # an optimizer may hold it
    return model


def swapped(model):
    torch.utils.swap_tensors(model.table, nn.Parameter(torch.randn(5, 4)))  # as `to` may
    return model


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "first", [lambda model: model, copy.deepcopy, pickled], ids=["same", "copy", "pickle"]
)
@pytest.mark.parametrize("change", [assigned, replaced, swapped])
def test_wrapping_lasts_until_unwrap(first, change):
    model = change(first(sd.wrap(Layer())))
    assert type(model.weight) is type(model.mixer) is gradient_type(model.table) is sd.SparseTensor
    close(model(IDS), model.table[IDS])
    sd.unwrap(model)
    assert b"sparse_dispatch" not in pickle.dumps(model)
    for m in (model, replaced(model)):
        assert type(m.weight) is nn.Parameter and type(m.mixer) is gradient_type(m.table) is torch.Tensor


def test_a_table_built_on_meta():
    model = sd.wrap(nn.Embedding(5, 4, sparse=True, device="meta")).to_empty(device="cpu")
    assert gradient_type(model.weight) is sd.SparseTensor


def test_lent_parameters_are_left_alone():
    model, other = sd.wrap(Layer()), Layer()
    close(torch.func.functional_call(model, dict(other.named_parameters()), IDS), other.table[IDS])
    assert type(other.weight) is nn.Parameter and gradient_type(other.table) is torch.Tensor
    assert gradient_type(model.table) is sd.SparseTensor


@pytest.mark.parametrize("make", [Layer, lambda: nn.Embedding(5, 4), lambda: nn.Embedding(5, 4, sparse=True)])
def test_dense_matrices_stay_plain(make):
    model = sd.wrap(make())
    name, p = next(model.named_parameters())
    assert type(p) is type(nn.Parameter(p)) is nn.Parameter
    close(getattr(nn.utils.parametrizations.weight_norm(model, name), name), p)


def test_a_compiled_module_may_replace_its_buffers_and_list_its_parameters(fresh_compiler):
    class Counting(Layer):
        def forward(self, ids):
            self.count = self.count + 1
            return super().forward(ids) * len(list(self.parameters()))

    model = Counting()
    model.register_buffer("count", torch.zeros(()))
    run = compiled(sd.wrap(model))
    for _ in range(2):
        close(run(IDS), model.table[IDS] * 2)
    assert model.count == 2 and type(model.mixer) is sd.SparseTensor


def test_unpickled_in_a_fresh_process(tmp_path):
    torch.save(
        sd.wrap(nn.Embedding.from_pretrained(torch.zeros(2, 1), False, sparse=True)), tmp_path / "m.pt"
    )
    script = f"""
        import torch
        model = torch.load({str(tmp_path / "m.pt")!r}, weights_only=False)
        torch.optim.Adam(model.parameters(), lr=0.25).step(lambda: model(torch.tensor([1])).sum().backward())
        print(model.weight.round(decimals=4).tolist())
    """
    assert run_python(script) == "[[0.0], [-0.25]]\n"
