import ctypes
import shutil

import pytest
import torch

from sparse_dispatch._selfcheck.report import compile_cuda
from sparse_dispatch.lowering.kernels import cub
from sparse_dispatch.lowering.kernels.indices import find_runs, sort_keys


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_source_builds_and_reports_errors(tmp_path, capsys):
    assert compile_cuda([90], tmp_path / "group.so") == 0
    assert "DeviceRadixSortOnesweepKernel" in capsys.readouterr().out
    library, no_such_device = cub.declared(ctypes.CDLL(tmp_path / "group.so")), 10**6
    for function, rest in ((library.sort_keys, [None] * 4 + [8]), (library.find_runs, [None] * 3)):
        with pytest.raises(RuntimeError, match=r"group: CUDA error \d+, \w+"):
            cub.raise_if_failed(library, function(None, ctypes.c_size_t(), no_such_device, None, 4, 1, *rest))


def test_without_nvcc_there_is_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("sparse_dispatch.lowering.errors._warned", set())
    with pytest.warns(UserWarning, match="has no bin/nvcc. ATen's slower sort runs instead"):
        assert cub.library_for.__wrapped__(torch.device("cuda:0")) is None


@pytest.mark.parametrize("has_nvcc", [True, False])
@pytest.mark.parametrize(("count", "bound"), [(0, 5), (1, 1), (999, 7), (200_000, 2**31), (200_000, 2**40)])
def test_sort_and_runs(gpu, monkeypatch, has_nvcc, count, bound):
    if not has_nvcc:
        monkeypatch.setattr(cub, "library_for", lambda _: None)
    elif gpu.type != "cuda" or cub.library_for(gpu) is None:
        pytest.skip("needs a CUDA device and nvcc")
    keys = torch.randint(bound, (count,), device=gpu).repeat(2)
    ordered, order = sort_keys(keys, bound)
    assert torch.equal(order.long(), keys.argsort(stable=True)) and torch.equal(ordered, keys[order])
    (offsets, runs), lengths = find_runs(ordered), keys.unique(return_counts=True)[1].tolist()
    assert runs == len(lengths) and offsets.diff().tolist() == lengths + [0] * (len(keys) - len(lengths))
