import io

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.export import Dim

import sparse_dispatch as sd
from export_models import CASES, arrays
from support import close, dense64, message_of, sparse


def operators_of(program):
    return {str(x.target).split(".")[1] for x in program.graph.nodes if str(x.target).startswith("sparse_d")}


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


@pytest.mark.parametrize("name", CASES)
def test_models(name):
    case = CASES[name]()
    before = case.model.state_dict(keep_vars=True)
    program = sd.export(case.model, case.inputs(40), dynamic_shapes=case.dynamic_shapes)
    assert operators_of(program) >= case.operators
    assert not any(map(sd.is_sparse, program.state_dict.values()))
    after = case.model.state_dict(keep_vars=True)
    assert list(before) == list(after) and all(before[name] is after[name] for name in before)
    run = reloaded(program)
    for size in (77, 3):
        inputs = case.inputs(size)
        close(run(*inputs), case.expected(*inputs))


def propagate(a, x):
    return (a @ x).relu()


@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "bsr", "messy_coo"])
def test_a_sparse_input_has_any_number_of_entries(kind):
    x, other = torch.randn(8, 3), sparse(6, 8, kind=kind, density=0.9)
    run = reloaded(sd.export(propagate, (sd.wrap(sparse(6, 8, kind=kind)), x)))
    close(run(arrays(other), x), propagate(dense64(other), x.double()))


@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_a_sparse_input_with_a_dynamic_shape(kind):
    rows, columns = Dim("rows"), Dim("columns")
    example, shapes = (
        {"a": sparse(6, 8, kind=kind), "x": torch.randn(8, 3)},
        ({0: rows, 1: columns}, {0: columns}),
    )
    run = reloaded(sd.export(propagate, (), example, dynamic_shapes=shapes))
    a, x = sparse(11, 5, kind=kind), torch.randn(5, 3)
    close(run(a=(*arrays(a), torch.empty(0, 11, 5)), x=x), propagate(dense64(a), x.double()))


def test_nested_inputs_constants_constructors_and_a_sparse_result():
    constant = sparse(8, 8, kind="csr")

    def model(batch, scale=2):
        a, (ids, values) = batch["matrix"], batch["entries"]
        built = torch.sparse_coo_tensor(ids, values, (6, 8))
        return a * scale if a.layout == torch.sparse_csr else None, built @ (constant @ batch["x"])

    def batch():
        return {
            "matrix": sparse(6, 8, kind="csr"),
            "entries": arrays(sparse(6, 8, density=1)),
            "x": torch.randn(8, 3),
        }

    given = batch()
    scaled, product = reloaded(sd.export(model, (batch(),)))(given | {"matrix": arrays(given["matrix"])})
    close(torch.sparse_csr_tensor(*scaled, (6, 8)).to_dense(), 2 * dense64(given["matrix"]))
    built = dense64(torch.sparse_coo_tensor(*given["entries"], (6, 8)))
    close(product, built @ dense64(constant) @ given["x"].double())


def test_a_program_checks_what_it_assumed_of_its_example():
    ids, values = torch.tensor([[0, 0, 1], [1, 1, 0]]), torch.tensor([1.0, -3, 2])
    relies = sd.export(lambda a: a.abs().sum(), (sparse(2, 2, density=1),)).module()
    assert "unsorted or hold duplicates" in message_of(ValueError, relies, (ids, values))
    does_not = sd.export(lambda a: a @ torch.ones(2), (sparse(2, 2, density=1),)).module()
    assert does_not((ids, values)).tolist() == [-2, 2]
    assert "index 2" in message_of(IndexError, does_not, (ids + 1, values))


def test_parameters_keep_their_names_and_ties():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    model[0].weight = model[1].weight = nn.Parameter(weight := sparse(8, 8, kind="csr"))
    program, x = sd.export(model, (torch.randn(3, 8),)), torch.randn(3, 8)
    assert_expected_inline(
        " ".join(sorted(program.state_dict)),
        """0.bias 0.weight_col_indices 0.weight_crow_indices 0.weight_values 1.weight_col_indices 1.weight_crow_indices 1.weight_values""",
    )
    close(reloaded(program)(x), (x.double() @ dense64(weight).T + model[0].bias) @ dense64(weight).T)


def test_errors():
    a, x = sparse(6, 8), torch.randn(8, 3)
    empty = torch.zeros(6, 8).to_sparse()
    program = sd.export(propagate, (a, x))
    messages = [
        message_of(TypeError, sd.export, propagate, a),
        message_of(ValueError, sd.export, propagate, (empty, x)),
        message_of(ValueError, sd.export, propagate, (a, x), dynamic_shapes={"y": None}),
        message_of(ValueError, sd.export, propagate, (a, x), dynamic_shapes=(None,)),
        message_of(ValueError, sd.package, program, "model.so"),
        message_of(TypeError, sd.package, torch.export.export(nn.ReLU(), (x,)), "model.pt2"),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
export: args must be a tuple of example inputs, not Tensor
export: a sparse example needs 2 entries for their number to be dynamic, but has 0
export: dynamic_shapes names ['y'], not ['a', 'x']
export: dynamic_shapes needs one entry for each of ['a', 'x']
package: the path must end with .pt2, but is 'model.so'
package: needs a program from sparse_dispatch.export, which puts our kernels in it""",
    )


def test_zeros_in_dense_code_are_skipped_for_any_batch():
    def decode(x, weight):
        values, ids = x.topk(4)
        return torch.zeros_like(x).scatter(1, ids, values) @ weight

    weight = torch.randn(4096, 64)
    program = sd.export(decode, (torch.randn(512, 4096), weight), dynamic_shapes=({0: Dim("batch")}, None))
    assert "segment_reduce" in operators_of(program)
    x = torch.randn(7, 4096)
    close(reloaded(program)(x, weight), decode(x.double(), weight.double()))


class Scaling(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.a, self.change = nn.Buffer(sparse(6, 8, kind="csr")), change

    def forward(self, x):
        self.change(self)
        return self.a @ x


def test_a_write_is_kept_or_refused():
    x, other = torch.randn(8, 3), sparse(6, 8, kind="csr")
    model = Scaling(lambda self: self.a.mul_(2))
    expected, run = dense64(model.a) @ x.double(), reloaded(sd.export(model, (x,)))
    close(run(x), 2 * expected)
    close(run(x), 4 * expected)
    for change in (lambda self: self.a.add_(other), lambda self: setattr(self, "a", self.a * 2)):
        model = Scaling(change)
        assert "gives a new entries" in message_of(NotImplementedError, sd.export, model, (x,))
        assert list(model.state_dict()) == ["a"]
    assert "gives an input new" in message_of(
        NotImplementedError, sd.export, lambda a: a.add_(other) @ x, (other,)
    )
