import copy
import io
import pickle

import pytest
import torch

import sparse_dispatch as sd
from support import close, dense64, every_layout, in_layout, run_python, sparse, stored_mask


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_layout
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_an_uneven_batch_keeps_its_pattern(layout, duplicate):
    a = in_layout(sparse(3, 4, 6, density=0.2), layout).mT
    twin = duplicate(torch.nn.Parameter(a))
    assert isinstance(twin, torch.nn.Parameter) and twin.layout == a.layout
    assert twin._pattern.nnz == a._pattern.nnz
    close(twin, a)


def test_format_1():
    saved = {
        "layout": "bsc",
        "shape": [2, 4],
        "indices": [torch.tensor([0]), torch.tensor([0, 0, 1])],
        "coalesced": True,
        "block": [2, 2, True],
        "values": torch.arange(1.0, 5),
        "requires_grad": False,
        "is_parameter": False,
    }
    assert sd._rules.serialization._load(1, saved).to_dense().tolist() == [[0, 0, 1, 3], [0, 0, 2, 4]]
    with pytest.raises(IndexError, match="out of range"):
        sd._rules.serialization._load(1, saved | {"indices": [torch.tensor([1]), torch.tensor([0, 0, 1])]})


def test_a_checkpoint_loads_without_the_package(tmp_path):
    weights = [sparse(4, 6, kind=kind) for kind in ("coo", "csr", "csc", "bsr", "bsc")]
    model = sd.wrap(torch.nn.ParameterList(weights))
    optimizer = sd.optim.Adam(model.parameters(), lr=0)
    sum(p.sum() for p in model).backward()
    optimizer.step()
    states = [
        model.state_dict(),
        {name: x.detach().cpu() for name, x in model.state_dict().items()},
        {name: x.detach().to("cpu", torch.float64).clone() for name, x in model.named_parameters()},
    ]
    torch.save((states, optimizer.state_dict(), list(map(dense64, weights))), tmp_path / "saved.pt")
    script = f"""
        import sys, torch
        sys.modules["sparse_dispatch"] = None
        states, _, dense = torch.load({str(tmp_path / "saved.pt")!r})
        print(all(torch.equal(a.to_dense().double(), x) for state in states for a, x in zip(state.values(), dense)))
    """
    assert run_python(script) == "True\n"


@every_layout
def test_a_module_takes_another_pattern_and_dtype(layout):
    first, second = (
        sd.wrap(torch.nn.ParameterList([in_layout(sparse(4, 6, density=d), layout)])) for d in (0.1, 0.8)
    )
    first.load_state_dict(saved_and_loaded(second.state_dict()))
    first[0].sum().backward()
    first.half()
    close(first[0], second[0], torch.float16)
    close(first[0].grad, stored_mask(second[0]), torch.float16)
