import contextlib
from types import SimpleNamespace

import pytest
import torch

from sparse_dispatch.lowering.kernels.select import Kernels, on_cpu_use


@pytest.fixture(params=["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    if request.param != "cpu":
        pytest.importorskip("triton")
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    name = "cpu" if request.param == "cpu" else "triton"
    with on_cpu_use("triton") if request.param == "interpreter" else contextlib.nullcontext():
        yield SimpleNamespace(
            kernels=Kernels(name),
            device=torch.device("cuda:0" if request.param == "gpu" else "cpu"),
            long_row=300 if request.param == "interpreter" else 9000,
        )
