"""What every later version must keep, and the rules of the source tree."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import sparse_dispatch as sd
from support import LAYOUTS, dense64, in_layout, run_python

ROOT, SAVED = Path(__file__).parent.parent, Path(__file__).parent / "saved"


def public_api(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from (f"{name}.{line}" for line in public_api(member))
        elif member is sd.SparseTensor or (inspect.isclass(member) and issubclass(member, BaseException)):
            yield f"{name}: {member.__base__.__name__}"
        else:
            signature = inspect.signature(member)
            parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            yield f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def test_public_names_and_signatures():
    """Lines may be added, and arguments with a default. Nothing else may change."""
    assert_expected_inline(
        "\n".join(public_api(sd)),
        """\
FallbackError: RuntimeError
FallbackWarning: UserWarning
SparseTensor: Tensor
compile(model=None, **options)
distributed.ShardedEmbedding(num_embeddings, embedding_dim, mesh, padding_idx=None, *, average_gradients=True, device=None, dtype=None)
distributed.ShardedEmbeddingBag(num_embeddings, embedding_dim, mesh, padding_idx=None, *, mode='mean', include_last_offset=False, average_gradients=True, device=None, dtype=None)
distributed.ShardedMatrix(rows, mesh)
distributed.all_gather(tensor_list, tensor, group=None, async_op=False, *, communication_dtype=None)
distributed.all_reduce(tensor, op=<RedOpType.SUM: 0>, group=None, async_op=False, *, communication_dtype=None)
distributed.broadcast(tensor, src=None, group=None, async_op=False, group_src=None, *, communication_dtype=None)
distributed.look_up(tables, inputs)
explain(f, /, *args, backward=False, optimizer=None, ranks=None, fullgraph=False, **kwargs)
export(model, args, kwargs=None, *, dynamic_shapes=None)
is_sparse(x)
optim.SGD(params, lr=0.001, momentum=0, dampening=0, weight_decay=0, nesterov=False, *, maximize=False, foreach=None, differentiable=False, fused=None, stochastic_rounding=False)
optim.Adagrad(params, lr=0.01, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10, foreach=None, *, maximize=False, differentiable=False, fused=None, stochastic_rounding=False)
optim.Adam(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0, amsgrad=False, *, foreach=None, maximize=False, capturable=False, differentiable=False, fused=None, decoupled_weight_decay=False, stochastic_rounding=False)
optim.AdamW(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, amsgrad=False, *, maximize=False, foreach=None, capturable=False, differentiable=False, fused=None, stochastic_rounding=False)
optim.RowwiseAdagrad(params, lr=0.01, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10, foreach=None, *, maximize=False, differentiable=False, fused=None, stochastic_rounding=False)
optim.SparseAdam(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0, amsgrad=False, *, foreach=None, maximize=False, capturable=False, differentiable=False, fused=None, decoupled_weight_decay=False, stochastic_rounding=False)
package(program, path)
sparsify(model, *, report=True)
spy(a, ax=None, *, resolution=512)
strict()
to_scipy(x)
unwrap(x)
wrap(x)""",
    )


DENSE = torch.arange(24.0).view(4, 6) % 5 * (torch.arange(6) % 3 != 1)


def trained_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 6, sparse=True), nn.Linear(6, 4))
    model[0].weight.data = torch.arange(30.0).view(5, 6) / 30
    model[1].weight, model[1].bias = nn.Parameter(DENSE.to_sparse_csr()), nn.Parameter(torch.zeros(4))
    optimizer = sd.optim.Adam(sd.wrap(model).parameters(), lr=0.1)
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.tensor([1, 3, 3])).square().sum().backward()
    optimizer.step()


def save_fixtures(folder):
    """For a new format: `python tests/test_promises.py tests/saved/NAME`. Older folders never change."""
    model, optimizer = trained_model()
    folder.mkdir(parents=True)
    torch.save([in_layout(DENSE.to_sparse(), layout) for layout in LAYOUTS], folder / "tensors.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "training.pt")
    optimizer.zero_grad()
    torch.save(model, folder / "module.pt")


@pytest.mark.parametrize("version", ["format_1"])
def test_saved_files_still_open(version):
    tensors = torch.load(SAVED / version / "tensors.pt")
    assert [(type(a), a.layout) for a in tensors] == [(sd.SparseTensor, layout) for layout in LAYOUTS]
    assert all(torch.equal(dense64(a), DENSE.double()) for a in tensors)

    (model, optimizer), state = trained_model(), torch.load(SAVED / version / "training.pt")
    resumed = torch.load(SAVED / version / "module.pt", weights_only=False)
    resumed.load_state_dict(state["model"])
    (resumed_optimizer := sd.optim.Adam(resumed.parameters())).load_state_dict(state["optimizer"])
    step(model, optimizer), step(resumed, resumed_optimizer)
    for p, q in zip(model.parameters(), resumed.parameters(), strict=True):
        torch.testing.assert_close(dense64(p), dense64(q), rtol=1e-5, atol=1e-6)


def test_importing_changes_nothing_and_loads_nothing_heavy():
    script = """
        import sys, warnings, torch

        def state():
            owners = [m for name, m in sys.modules.items() if name in watched]
            owners += [torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.nn.parallel.DistributedDataParallel]
            members = {(repr(o), k): (id(v), getattr(v, "__code__", None) if type(v) is type(state) else None) for o in owners for k, v in vars(o).items()}
            hooks = sys.modules["torch.optim.optimizer"]
            return members, len(hooks._global_optimizer_pre_hooks), len(torch.nn.modules.module._global_module_registration_hooks), list(warnings.filters), list(sys.meta_path), torch.get_num_threads(), torch.get_rng_state().tolist()

        watched = {name for name in sys.modules if name.startswith("torch") and name.count(".") < 3} - {"torch.ops", "torch.classes"}
        watched.remove("torch._weights_only_unpickler")  # told of the function that loads a saved tensor
        before, loaded = state(), set(sys.modules)
        import sparse_dispatch
        after = state()
        print([key for key, value in before[0].items() if after[0][key] != value], before[1:] == after[1:])
        heavy = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "sympy", "scipy", "triton", "matplotlib")
        print([name for name in heavy if name in set(sys.modules) - loaded])
    """
    assert run_python(script) == "[] True\n[]\n"


def test_a_flop_counter_from_before_the_first_wrap_counts():
    script = """
        import torch, sparse_dispatch as sd
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            sd.wrap(torch.eye(5).to_sparse_csr()) @ torch.ones(5, 8)
        print(counter.get_total_flops())
    """
    assert run_python(script) == f"{2 * 5 * 8}\n"


def sources():
    folders = [ROOT / "sparse_dispatch", ROOT / "lowering"]
    return {path.relative_to(ROOT).as_posix(): path.read_text() for f in folders for path in f.rglob("*.py")}


def test_the_root_of_the_package_stays_small():
    assert len(list((ROOT / "sparse_dispatch").glob("*.py"))) <= 10


NAMED_FOR_PRIVATE_APIS = re.compile(r"(torch_internals|dynamo|inductor)(\.py$|/)")


def private_names_of_others(text, ours):
    """Those that it imports from torch, and the attributes that no file of this package defines."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names]
            yield from (path for path in paths if re.match(r"torch(\.\w+)*\._[^_]", path))
        elif isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr) and node.attr not in ours:
            is_operator = ast.unparse(node.value) == "aten"  # which a pass must match by its name
            yield from [] if is_operator else [node.attr]


def test_private_torch_apis_stay_in_the_files_named_for_them():
    others = {path: text for path, text in sources().items() if not NAMED_FOR_PRIVATE_APIS.search(path)}
    nodes = [node for text in others.values() for node in ast.walk(ast.parse(text))]
    stored = [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
    ours = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    ours |= {getattr(x, "id", None) or ast.unparse(x).removeprefix("self.") for x in stored}
    ours |= {"_replace", "_asdict", "_fields", "_getframe", "_nnz"}  # documented, despite their names
    found = {path: sorted(set(private_names_of_others(text, ours))) for path, text in others.items()}
    assert {path: names for path, names in found.items() if names} == {}
    planted = "import torch._C\nfrom torch.utils import _pytree\nx._version"
    assert len(list(private_names_of_others(planted, ours))) == 3


def test_there_is_a_single_layout_check():
    others = re.compile(r"\.is_sparse(_csr)?\b(?!\()|\.layout ([=!]=|is|is not) torch\.strided")
    found = [
        path for path, text in sources().items() if others.search(re.sub(r'(?s)""".*?"""|#[^\n]*', "", text))
    ]
    assert found == []


if __name__ == "__main__":
    import sys

    save_fixtures(Path(sys.argv[1]))
