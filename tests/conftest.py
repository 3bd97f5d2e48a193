import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._functorch.config

import gpu_machine
import quick

# Inductor would start a process for each instruction set, to try it out.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# For the workers, whose idle threads would spin on the cores of the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if not torch.cuda.is_available():  # Triton reads this when it is imported, which may precede any hook
    os.environ.setdefault("TRITON_INTERPRET", "0" if "--ptx" in sys.argv else "1")


def needs_no_optional_package(config):
    return config.getoption("--gpu") or config.getoption("--ptx")


def pytest_configure(config):
    torch._functorch.config.error_on_custom_op_aliasing = True  # as users have it wherever CI is set
    if hasattr(config, "workerinput"):  # workers must collect the same, even if a commit is made meanwhile
        config.option.sample_seed = config.workerinput["sample_seed"]
    elif config.option.quick and config.option.sample_seed is None:
        config.option.sample_seed = quick.seed_of_commit(config.rootpath)
    if config.getoption("--ptx"):
        if torch.cuda.is_available():
            raise pytest.UsageError("--ptx stands in for the GPU; hide it with CUDA_VISIBLE_DEVICES=")
        config.pluginmanager.import_plugin("ptx.plugin")
    if config.getoption("--gpu") and not (torch.cuda.is_available() or config.option.collectonly):
        raise pytest.UsageError("--gpu needs a CUDA device, and torch finds none")
    if needs_no_optional_package(config):
        gpu_machine.stand_in_for_what_is_missing()
    from hypothesis import HealthCheck, settings

    few = {"derandomize": True, "max_examples": 40, "deadline": None, "database": None}
    settings.register_profile("quick", **few, suppress_health_check=HealthCheck)
    settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["sample_seed"] = node.config.option.sample_seed


def pytest_terminal_summary(terminalreporter, config):
    if (seed := config.option.sample_seed) is not None:
        terminalreporter.write_line(f"OpInfo sample: --sample-seed={seed}")


def pytest_pycollect_makemodule(module_path, parent):
    if needs_no_optional_package(parent.config):
        return gpu_machine.ModuleWithOptionalImports.from_parent(parent, path=module_path)
    return None


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="insist on a CUDA device, but on no optional package")
    parser.addoption("--ptx", action="store_true", help="run the GPU's tests as compiled PTX, on the CPU")
    parser.addoption("--quick", action="store_true", help="run only some cases of the costly tests")
    parser.addoption("--sample-seed", help="draws the sample of OpInfo; under --quick, the commit by default")
    parser.addoption("--every-sample", action="store_true", help="run all of OpInfo, not a seeded sample")
    parser.addoption("--matrices", type=Path, help="a folder of Matrix Market files to check against SciPy")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        left_out = quick.left_out(items, config.option.sample_seed)
        config.hook.pytest_deselected(items=[item for item in items if item in left_out])
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def every_fallback_is_the_first():
    # Not by `monkeypatch`, which would then be undone last, and put back what other fixtures had patched.
    with mock.patch("sparse_dispatch._core.fallback._warned", set()):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def short_pieces(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("sparse_dispatch.lowering.kernels.axis.PIECE", 8)


@pytest.fixture
def interpreted():
    """CPU tensors take the GPU's path, with its kernels in Triton's interpreter, or as PTX under --ptx."""
    from sparse_dispatch.lowering.kernels.select import on_cpu_use

    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    with on_cpu_use("triton"):
        yield


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """A device on which the GPU's path runs."""
    if request.param == "cuda":
        return torch.device("cuda:0")
    request.getfixturevalue("interpreted")
    return torch.device("cpu")


@pytest.fixture
def fresh_compiler():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    return counters
