import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--every-sample", action="store_true", help="run all of OpInfo, not a seeded sample")
    parser.addoption("--matrices", type=Path, help="a folder of Matrix Market files to check against SciPy")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def every_fallback_is_the_first(monkeypatch):
    monkeypatch.setattr("sparse_dispatch._fallback._warned", set())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def fresh_compiler():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    return counters
