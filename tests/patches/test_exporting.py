import io
import warnings

import pytest
import torch
from torch import nn

import sparse_dispatch as sd
from support import close, message_of, sparse

X = (torch.ones(3, 8),)


def compiled_in_place(model):
    model.compile(backend="sparse_dispatch")
    return model


@pytest.mark.parametrize("compile", [sd.compile, compiled_in_place, lambda x: nn.Sequential(sd.compile(x))])
def test_exporting_a_compiled_module_says_what_is_left_out(compile):
    model = compile(nn.Linear(8, 4))
    with pytest.warns(UserWarning, match="are left out. Use sparse_dispatch.export") as found:
        torch.export.export(model, X)
    assert __file__ in [x.filename for x in found]
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        close(sd.export(model, X).module()(*X), nn.Linear.forward([*model.modules()][-1], *X).double())
        torch.export.export(torch.compile(nn.Linear(8, 4)), X)
    assert not [x for x in found if "left out" in str(x.message)]


def test_saving_a_sparse_tensor_names_our_export():
    layer = nn.Linear(8, 4)
    layer.weight = nn.Parameter(sparse(4, 8, kind="csr"))
    program = torch.export.export(sd.wrap(layer), X)
    message = message_of(NotImplementedError, torch.export.save, program, io.BytesIO())
    assert "weight is a sparse tensor" in message and "sparse_dispatch.export" in message


def test_a_wrapped_table_is_saved():
    table, ids = sd.wrap(nn.EmbeddingBag(10, 4, sparse=True)), torch.randint(10, (3, 2))
    torch.export.save(torch.export.export(table, (ids,)), file := io.BytesIO())
    close(torch.export.load(file).module()(ids), table.weight.double()[ids].mean(1))
