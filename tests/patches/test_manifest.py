"""The manifest lists all that is patched, and docs/patches.md shows it. EXPECTTEST_ACCEPT=1 rewrites the page."""

import functools
import gc
import importlib.util
import inspect
import itertools
import os
import re
import sys
import types
import warnings
from pathlib import Path

import torch.distributed as dist

import sparse_dispatch as sd
from sparse_dispatch._patches.manifest import FEATURES
from sparse_dispatch._patches.patching import located
from support import run_python

PAGE = Path(__file__).parents[2] / "docs" / "patches.md"

INTRODUCTION = """# Patches

Some parts of torch, DeepSpeed and Transformers never ask a tensor subclass what to do, or refuse sparse tensors
before it could answer. This package patches those in the running process. Importing it patches nothing, and patched code
acts as before on tensors and models that do not use it.

Each feature's targets are checked first, by name and leading parameters, and then patched all together or not
at all. If one does not fit your version, there is one warning, which names it, and only that feature is lost.
If your filters make that warning an error, the call raises it once, and a later call goes on with the rest.

The tables are generated from `sparse_dispatch/_patches/manifest.py`.
"""


def names(targets):
    """Those of one owner go together."""
    paths = [target.partition("(")[0].replace(":", ".").rpartition(".") for target in targets]
    return "<br>".join(
        f"`{owner}`: " + ", ".join(f"`{name}`" for *_, name in members)
        for owner, members in itertools.groupby(paths, lambda path: path[0])
    )


def table(*rows):
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def page():
    features = [(x.name, x.when[0].upper() + x.when[1:], x.otherwise) for x in FEATURES]
    targets = [(x.name, names(x.targets), names(x.adds)) for x in FEATURES]
    return "\n".join(
        [
            INTRODUCTION,
            "## Features\n",
            table(("Feature", "Patched at", "If it does not fit"), *features),
            "## Targets\n",
            table(("Feature", "Replaces", "Adds to"), *targets),
        ]
    )


def test_the_page_is_current():
    if os.environ.get("EXPECTTEST_ACCEPT"):
        PAGE.write_text(page(), encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == page(), "stale; run this test with EXPECTTEST_ACCEPT=1"


def is_ours(x, depth=4):
    """Whether it is, or closely holds, a function, class or object of this package."""
    kind, parts = type(x), []
    module = (x if issubclass(kind, type) else kind).__module__
    if kind is types.FunctionType:
        module = x.__globals__.get("__name__")
        parts = (
            [*inspect.getclosurevars(x).nonlocals.values(), x.__kwdefaults__]
            if x.__closure__
            else [x.__kwdefaults__]
        )
    elif kind is functools.partial:
        parts = [x.func, x.args, x.keywords]
    elif issubclass(kind, dict):
        parts = [*x, *dict.values(x)]
    elif issubclass(kind, list | set | tuple):
        parts = list(x)
    elif kind.__name__ == "Method":  # an entry of Dynamo's tables, from torch 2.14
        parts = [x.handler]
    elif kind in (types.MethodType, staticmethod, classmethod):
        parts = [x.__func__]
    return str(module).startswith("sparse_dispatch") or (
        depth > 0 and any(is_ours(y, depth - 1) for y in parts)
    )


def members():
    """Of torch's and DeepSpeed's modules and classes, by owner and name: the value, and what is in it."""
    modules = {
        name: x for name, x in sys.modules.items() if name.split(".")[0] in ("torch", "deepspeed") and x
    }
    owners = dict(modules)
    for module in modules.values():
        classes = [x for x in vars(module).values() if issubclass(type(x), type)]
        owners |= {f"{x.__module__}:{x.__qualname__}": x for x in classes if x.__module__ in modules}

    def contents(x):
        if type(x) is types.FunctionType:  # a patch may swap its code, or what one of its decorators calls
            cells = [y for cell in x.__closure__ or () for y in gc.get_referents(cell)]
            inner = vars(x).get("__wrapped__")
            return [x.__code__, *cells, *(x.__kwdefaults__ or {}).values(), *contents(inner)]
        if issubclass(type(x), dict):
            return [*dict.keys(x), *dict.values(x)]
        if type(x).__name__ == "KernelNamespace":  # Inductor's table of the functions that its code calls
            return list(vars(x).values())
        return list(x) if issubclass(type(x), list | set) else []

    return {
        (label, name): (owner, x, contents(x))
        for label, owner in owners.items()
        for name, x in list(vars(owner).items())
    }


def changes(before, after):
    """A function that was replaced, or anything that now holds something of ours."""
    for key, (owner, x, contents) in after.items():
        _, old, old_contents = before.get(key, (None, None, []))
        known = set(map(id, old_contents))
        added = [y for y in contents if id(y) not in known]
        if type(old) is types.FunctionType:
            is_changed = x is not old or x.__code__ is not old_contents[0] or is_ours(added)
        else:
            is_changed = (x is not old and is_ours(x)) or is_ours(added)
        if is_changed and not re.search("_cache$|^all_subclasses$", key[1]):  # torch fills those itself
            yield key, owner, x


def compare_with_the_manifest():
    """In a fresh process. Prints what is patched but not listed, and then the reverse."""
    import torch._inductor.compile_fx
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.fsdp

    features = [x for x in FEATURES if "until it returns" not in x.when and x.name != "save_pretrained"]
    if importlib.util.find_spec("deepspeed"):
        importlib.import_module("deepspeed")
    else:
        features = [x for x in features if x.name != "DeepSpeed"]
    a, x = torch.eye(4).to_sparse_csr(), torch.ones(4, 2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.init_device_mesh("cpu", (1,))
    torch.compile(lambda x: x.t() @ x)(x)  # torch's compiler and optimizers have patches of their own
    torch.optim.Adam([x])
    warnings.filterwarnings("error", "sparse_dispatch")

    before, kernels = members(), set(torch.library._impls)
    model = sd.wrap(torch.nn.Embedding(4, 2, sparse=True))
    model(torch.tensor([1])).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    sd.compile(lambda a, x: a @ x)(a, x)
    sd.explain(lambda a, x: a @ x, a, x)
    sd.distributed.ShardedEmbedding(4, 2, mesh)
    torch.compiler.reset()
    found = list(changes(before, members()))
    for kernel in torch.library._impls - kernels:  # registered from Python, as "aten/name.overload/key"
        namespace, name, *_ = re.split("[/.]", kernel)
        if namespace == "aten":
            found.append(((namespace, name), None, getattr(torch.ops.aten, name)))

    def is_at(target, owner, value):  # by value, as a module may import it from another
        listed = inspect.getattr_static(*located(target))
        return value is listed or owner is listed

    listed = [target for x in features for target in (*x.targets, *x.adds)]
    print("unlisted:", sorted(key for key, *rest in found if not any(is_at(x, *rest) for x in listed)))
    print("unpatched:", [x for x in listed if not any(is_at(x, *rest) for _, *rest in found)])


def test_the_manifest_is_complete():
    script = f"import runpy; runpy.run_path({__file__!r})['compare_with_the_manifest']()"
    path = os.pathsep.join(sys.path)
    output = run_python(
        script,
        PYTHONPATH=path,
        DS_ACCELERATOR="cpu",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    assert output.endswith("unlisted: []\nunpatched: []\n"), output
