"""A feature is patched once, all or none, and one that does not fit costs a warning and nothing else."""

import functools
import importlib
import sys
import threading
import time
import types
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from expecttest import assert_expected_inline

from sparse_dispatch._patches import patching
from sparse_dispatch._patches.after_import import after_import
from sparse_dispatch._patches.manifest import Feature
from support import run_python

TOY = Feature("toy", "now", "Do without.", ("toy:f(x)", "toy:_g(x)"), reads=("toy:h",))


@pytest.fixture
def toy(monkeypatch):
    module = types.ModuleType("toy")
    vars(module).update(f=lambda x: x, _g=lambda x, y=0: x, h=None)
    monkeypatch.setitem(sys.modules, "toy", module)
    monkeypatch.setattr(patching, "_fits", {})
    return module


def edits():
    def add_one(stock, x):
        return stock(x) + 1

    for edit in patching.wrapping(TOY, patching.calling, f=add_one, g=add_one):
        time.sleep(0.01)  # so that other threads get their turn
        yield edit


def together(function, count=8):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: (barrier.wait(), function())[1], range(count)))


def test_threads_and_retries_stack_no_patch(toy):
    assert all(together(lambda: patching.patch(TOY, edits))) and patching.patch(TOY, edits)
    assert (toy.f(0), toy._g(0)) == (1, 1)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("_g", lambda toy: delattr(toy, "_g")),
        ("_g", lambda toy: setattr(toy, "_g", lambda new, x: x)),
        ("_g", lambda toy: setattr(toy, "_g", 3)),
        ("h", lambda toy: delattr(toy, "h")),
        ("f", lambda toy: sys.modules.update(toy=None)),
    ],
)
def test_a_changed_target_warns_once_and_nothing_is_patched(toy, name, change):
    change(toy)
    with pytest.warns(UserWarning) as caught:
        assert not any(together(lambda: patching.patch(TOY, edits))) and not patching.patch(TOY, edits)
    assert [str(x.message) for x in caught] == [
        f"sparse_dispatch: toy is not supported with this version of toy, where toy.{name} has changed. Do without."
    ]
    assert toy.f(0) == 0


def test_a_change_that_no_signature_shows(toy):
    def failing():
        yield from edits()
        yield toy.f.registry, "key", 1

    with pytest.warns(UserWarning, match="internals have changed.*registry"):
        assert not patching.patch(TOY, failing)
    assert toy.f(0) == 0


def test_a_warning_that_is_an_error_is_raised_once(toy):
    del toy.h
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning):
            patching.patch(TOY, edits)
        assert not patching.patch(TOY, edits)


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """Two modules with one loader."""
    with zipfile.ZipFile(tmp_path / "modules.zip", "w") as archive:
        archive.writestr("slow.py", "import time; time.sleep(0.2); is_whole = True")
        archive.writestr("other.py", "")
    monkeypatch.syspath_prepend(tmp_path / "modules.zip")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    sys.modules.pop("slow", None), sys.modules.pop("other", None)


def test_a_module_is_adapted_once_when_it_is_imported(importable):
    seen, finders = [], list(sys.meta_path)
    together(functools.partial(after_import, "slow", seen.append))
    assert importlib.util.find_spec("slow") and seen == [] and len(sys.meta_path) == len(finders) + 1
    slow, _ = map(importlib.import_module, ("slow", "other"))
    assert set(seen) == {slow} and sys.meta_path == finders


def test_a_module_that_another_thread_is_importing_is_waited_for(importable):
    seen = []
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(importlib.import_module, "slow")
        while "slow" not in sys.modules and not loading.done():
            time.sleep(0.001)
        after_import("slow", lambda module: seen.append(module.is_whole))
    assert seen == [True]


def test_a_deleted_target_and_a_changed_signature_cost_only_their_features():
    script = """
        import warnings, torch, sparse_dispatch as sd
        from concurrent.futures import ThreadPoolExecutor
        from torch._dynamo.output_graph import OutputGraph
        from torch._dynamo.variables.builder import VariableBuilder
        from torch._functorch import eager_transforms

        a, x = torch.eye(3).to_sparse_csr(), torch.arange(6.0).view(3, 2)
        stock, stock_wrap, stock_grad = OutputGraph.call_user_compiler, VariableBuilder._wrap, eager_transforms.grad_and_value_impl
        OutputGraph.call_user_compiler = lambda self, graph, *rest: stock(self, graph, *rest)
        del eager_transforms._vjp_with_argnums
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "sparse_dispatch")
            for wrapped in ThreadPoolExecutor(4).map(sd.wrap, [a] * 8):
                assert torch.equal(wrapped @ x, x)
            for _ in range(2):
                assert torch.equal(sd.compile(lambda a, x: a @ x)(a, x), x)
        assert VariableBuilder._wrap is stock_wrap
        assert stock_grad in [cell.cell_contents for cell in eager_transforms.grad_and_value_impl.__closure__]
        assert torch.equal(torch.func.grad(lambda a: (a @ x).sum())(wrapped).to_dense(), x.sum(1).diag())
        print(*(x.message for x in caught if "sparse_dispatch" in str(x.message)), sep="\\n", end="")
    """
    assert_expected_inline(
        run_python(script),
        """\
sparse_dispatch: torch.func.vjp is not supported with this version of torch, where torch._functorch.eager_transforms._vjp_with_argnums has changed. It takes and returns dense tensors only; pass values().
sparse_dispatch: tracing of sparse tensors is not supported with this version of torch, where torch._dynamo.output_graph.OutputGraph.call_user_compiler has changed. Graphs break around sparse work; sparse_dispatch.compile and wrap(model) run it on the eager kernels.""",
    )


def test_every_target_may_be_missing_and_every_warning_an_error():
    script = """
        import importlib, warnings, torch, torch._inductor.compile_fx
        import runpy, importlib.util

        folder, = importlib.util.find_spec("sparse_dispatch").submodule_search_locations
        features = runpy.run_path(f"{folder}/_patches/manifest.py")["FEATURES"]
        features = [feature for feature in features if feature.name not in ("DeepSpeed", "save_pretrained")]  # slow imports
        import sparse_dispatch._embeddings.functional  # it names public functions, which torch cannot lack
        deleted = []
        for feature in features:
            # Dynamo's classes are needed to import Dynamo itself.
            for target in (*feature.targets, *feature.reads) or feature.adds:
                module, _, path = target.partition("(")[0].partition(":")
                owner, (*owners, name) = importlib.import_module(module), path.split(".")
                for step in owners:
                    owner = getattr(owner, step)
                value, bases = getattr(owner, name), getattr(owner, "__mro__", ())[1:]
                deleted += [(x, name, value) for x in (owner, *[x for x in bases if vars(x).get(name) is value])]
        for owner, name, _ in deleted:
            delattr(owner, name)

        import sparse_dispatch as sd, sparse_dispatch.distributed
        from sparse_dispatch._core.activation import first_shard

        a, x, errors = torch.eye(3).to_sparse_csr(), torch.arange(6.0).view(3, 2), []
        warnings.filterwarnings("error", "sparse_dispatch")

        def retried(function, *arguments):
            for _ in features:
                try:
                    return function(*arguments)
                except UserWarning as error:
                    errors.append(str(error))
            raise AssertionError(errors)

        assert torch.equal(retried(sd.wrap, a) @ x, x)
        retried(first_shard)
        compiled = retried(sd.compile, lambda a, x: a @ x)
        importlib.import_module("sparse_dispatch._explain.dynamo")
        for owner, name, value in deleted:  # torch's own compiler needs them
            setattr(owner, name, value)
        assert torch.equal(compiled(a, x), x)
        counts = {x.name: sum(f": {x.name} is not" in error for error in errors) for x in features}
        print({name: count for name, count in counts.items() if count != 1})
    """
    assert run_python(script) == "{'graph breaks in explain': 0}\n"  # which only explain applies
