"""Triton interprets or compiles for the whole of a process, so the sample of `make test-ptx` gets its own."""

import subprocess
import sys

import pytest
import torch

SAMPLE = {
    "ptx/test_checks.py": "one_element_too_many or alignment or two_stores or sad",
    "lowering/kernels/test_schedule.py": "each_entry_is_taken_once",
    "test_gpu_steps.py": "eager_gcn",
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU instead")
def test_a_sample_runs_as_ptx(request, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    files = [request.config.rootpath / "tests" / name for name in SAMPLE]
    command = [sys.executable, "-m", "pytest", "-q", "--ptx", *files, "-k", " or ".join(SAMPLE.values())]
    result = subprocess.run(command, text=True, capture_output=True, check=False)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
