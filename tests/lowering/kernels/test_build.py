import pytest
import torch

from support import run_python

PRODUCT = """
    import warnings, torch, sparse_dispatch as sd
    a, x = torch.eye(9).to_sparse_csr() * 2, torch.ones(9, 8, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (sd.wrap(a) @ x).sum().backward()
        {more}
    assert x.grad.unique().tolist() == [2]
    print(*[w.message for w in caught if "sparse_dispatch" in str(w.message)], sep="\\n", end="")
"""


def test_without_a_compiler_there_is_one_warning(tmp_path):
    more = "assert sd.compile(lambda a, x: (a @ x).relu() + 1, fullgraph=True)(a, x).unique().tolist() == [3]"
    output = run_python(PRODUCT.format(more=more), SPARSE_DISPATCH_CACHE_DIR=tmp_path, CXX="no-such-compiler")
    assert output == (
        "sparse_dispatch: cannot build the CPU kernels: CXX is no-such-compiler, which was not found. The slower "
        "reference path runs instead. Install g++ or clang++, or point CXX at a C++ compiler."
    )


def test_an_unusable_cache_folder_is_explained(tmp_path):
    (tmp_path / "file").touch()
    output = run_python(PRODUCT.format(more=""), SPARSE_DISPATCH_CACHE_DIR=tmp_path / "file" / "cache")
    assert output.startswith("sparse_dispatch: cannot keep kernels in") and "\n" not in output


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86")
def test_other_instruction_sets(tmp_path):
    """AVX-512 is compiled, and its 64-byte vectors and the portable code are run, whatever this CPU has."""
    script = """
        import sys, torch
        from sparse_dispatch.lowering import errors
        from sparse_dispatch.lowering.kernels import build, disk_cache
        from sparse_dispatch.lowering.primitives.sampled_dot import OPERATOR as sampled_dot
        from sparse_dispatch.lowering.primitives.segment_reduce import FUSED_OPERATOR as fused

        avx512, load = build._INSTRUCTION_SETS["AVX512"], build._load
        build._INSTRUCTION_SETS[torch.backends.cpu.get_cpu_capability()] = avx512[0], ()

        def load_and_compile_for_avx512(source, name):
            build.compile_source(source, [*build.flags_for(source), *avx512[1]], disk_cache.folder() / "avx512")
            return load(source, name)

        build._load = load_and_compile_for_avx512
        ids = torch.arange(3)
        for name in ("float64", "float32", "float16", "bfloat16"):
            x = torch.randint(-4, 4, (3, 35)).to(getattr(torch, name))
            y, mask = fused(ids, ids, "coo", None, x, 3, "t0 = tanh(acc); t1 = gt(t0, 0.0); return t0, t1", [], [name, "bool"])
            torch.testing.assert_close((y, mask), (x.tanh(), x > 0))
            torch.testing.assert_close(sampled_dot(ids, ids, "coo", x, x, torch.float64), x.double().square().sum(1))
        print(errors._warned)
    """
    assert run_python(script, SPARSE_DISPATCH_CACHE_DIR=tmp_path) == "set()\n"
