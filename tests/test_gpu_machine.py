import pytest

from support import output_of, start_python


def start_collecting(root, hidden):
    script = f"""
        import sys
        sys.modules.update(dict.fromkeys({hidden}))  # importing one then fails
        import pytest
        sys.exit(pytest.main(["-q", "--gpu", "-m", "gpu", "--collect-only", {str(root / "tests")!r}]))
    """
    return start_python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)


def test_every_gpu_test_is_collected_with_only_torch_triton_and_pytest(request):
    pytest.importorskip("triton")
    hidden = ["expecttest", "hypothesis", "numpy", "scipy", "matplotlib", "torch_geometric", "deepspeed"]
    processes = [start_collecting(request.config.rootpath, names) for names in (hidden, [])]
    bare, full = ({line for line in output_of(p).splitlines() if "::" in line} for p in processes)
    of_other_packages = {line for line in full if "test_opinfo" in line or "test_pyg_table" in line}
    assert bare == full - of_other_packages and any("test_gpu_steps" in line for line in bare)
