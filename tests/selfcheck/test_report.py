"""`python -m sparse_dispatch check`, and its cases on the GPU's path."""

import re
from pathlib import Path

import pytest
import torch

import sparse_dispatch
from sparse_dispatch.__main__ import main
from sparse_dispatch._selfcheck.cases import compare, variants
from sparse_dispatch.lowering.kernels.select import kernels_on
from support import run_python


def test_it_describes_the_machine_and_passes(capsys):
    assert main(["check", "--only", "sampled_dot"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output and "C++ compiler" in output and output.endswith("All passed\n")
    assert re.search(r"sampled_dot, bfloat16, width \d+ +ok", output)


def test_a_mismatch_fails(capsys, monkeypatch):
    monkeypatch.setattr(
        kernels_on(torch.device("cpu")), "sampled_dot", lambda *arguments: arguments[-1].zero_()
    )
    assert main(["check", "--only", "sampled_dot"]) == 1
    assert capsys.readouterr().out.endswith("4 FAILED\n")


def test_a_bad_architecture_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--arch", "hopper"])
    assert "'hopper' is not sm_80 or a later architecture" in capsys.readouterr().err


@pytest.mark.parametrize("variant", [v for v in variants() if v.dtype == torch.float32], ids=str)
def test_cases(gpu, short_pieces, variant):
    compare(variant, gpu)


def every_kernel():
    folder = Path(sparse_dispatch.lowering.__file__).parent / "kernels" / "triton"
    return {
        name
        for path in folder.glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.M)
    }


# A kernel takes a second to compile, so the architectures share the dtypes out. Each gets every kernel.
@pytest.mark.parametrize(("architecture", "dtypes"), [(80, "float64 float16"), (90, "float32 bfloat16")])
def test_kernels_compile_without_spills(architecture, dtypes):
    pytest.importorskip("triton")
    script = f"""
        from sparse_dispatch._selfcheck.report import compile_triton
        from sparse_dispatch._selfcheck.cases import variants

        names = [v.name for v in variants()]
        dtypes = {dtypes.split()}
        compile_triton({architecture}, [v for v in variants() if str(v.dtype)[6:] in dtypes or names.count(v.name) == 1])
    """
    output = run_python(script, TRITON_INTERPRET=None)
    assert "FAILED" not in output and not re.findall(r".* [1-9]\d* bytes spilled.*", output), output
    assert set(re.findall(r"(\w+) +\d+ registers", output)) >= {*every_kernel(), "edge_program_kernel"}
