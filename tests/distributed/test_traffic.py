import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparse_dispatch.distributed import _overlap
from sparse_dispatch.distributed._traffic import Sizes, bytes_by_algorithm, bytes_sent, choose, uniform_union
from support import run_python

SYMBOLS = Sizes(*sympy.symbols("P n u N v i", positive=True))


def test_formulas():
    assert {name: str(sent) for name, sent in bytes_by_algorithm(SYMBOLS).items()} == {
        "all_gather": "n*(P - 1)*(i + v)",
        "by_owner": "(P - 1)*(i + v)*(n + u)/P",
        "dense": "2*N*(P - 1)*(v + 1)/P",
    }


@given(st.sampled_from([1, 2, 8, 1024]), st.sampled_from([0, 10, 5000, 10**6]), st.sampled_from([4, 256]))
def test_symbols_give_what_numbers_do(ranks, entries, value_bytes):
    sizes = Sizes(ranks, entries, uniform_union(ranks, entries, 10**6), 10**6, value_bytes, 4)
    substituted = bytes_sent(SYMBOLS).xreplace(dict(zip(SYMBOLS, map(sympy.Float, sizes), strict=True)))
    assert float(substituted) == pytest.approx(bytes_sent(sizes))


def test_choice():
    assert choose(Sizes(2, 5000, 5000, 10**6, 256, 4)) == "all_gather"
    assert choose(Sizes(8, 5000, 40_000, 10**6, 256, 4)) == "all_gather"
    assert choose(Sizes(8, 5000, 10_000, 10**6, 256, 4)) == "by_owner"
    assert choose(Sizes(8, 800_000, 10**6, 10**6, 4, 4)) == "dense"


@pytest.mark.parametrize("spread", [20, 3000, 10**9])
def test_sketches_estimate_the_union(spread):
    keys = [torch.randint(spread, (2000,)).unique()[None] * 64 for _ in range(8)]
    size, padded = _overlap.sketch_size(8), [torch.cat([k, torch.full((1, 50), -1)], 1) for k in keys]
    sketches = [_overlap.sketch(p, size, k.size(1)).tolist() for k, p in zip(keys, padded, strict=True)]
    estimate = _overlap.union_size(sketches, [k.numel() for k in keys])
    assert estimate == pytest.approx(len(torch.cat(keys, 1).unique()), rel=0.4)


def test_importing_the_package_changes_and_loads_nothing_distributed():
    script = """
        import sys, torch
        kinds = torch.nn.parallel.DistributedDataParallel, torch.optim.Optimizer, torch.nn.utils.clip_grad
        state = lambda: ([dict(vars(kind)) for kind in kinds], list(sys.meta_path))
        before, loaded = state(), set(sys.modules)
        import sparse_dispatch
        sparse_dispatch.distributed.all_reduce
        heavy = ("torch.distributed", "torch._dynamo", "sympy", "deepspeed")
        print(state() == before, [name for name in set(sys.modules) - loaded if name.startswith(heavy)])
    """
    assert run_python(script) == "True []\n"
