"""What `pytest --ptx` adds. Tests that would use Triton's interpreter run compiled kernels instead, and so do
those of the fusions, and those that take any `device`.
"""

import zlib
from pathlib import Path

import pytest

from ptx import driver, inductor

HERE = Path(__file__).parent
PASSES = HERE.parent / "lowering" / "passes"
# A GPU fails an assertion where these expect an IndexError, and keeps other things between calls. The
# last five hold the CPU's graphs, which fuse more pooling and derive no arrays from indices.
ABOUT_THE_CPU = {
    "test_ids_out_of_range_raise_and_negative_ones_act_as_in_eager_mode",
    "test_layers_and_steps_share_the_grouping_until_the_edges_change",
    "test_pooling_and_an_embeddings_gradient_follow_message_passing",
    "test_message_passing.py::test_golden",
    "test_two_layers_forward_and_backward",
    "test_cast",
    "test_work_that_waits_for_a_reduction_stays_outside",
}


def _tests_a_fusion(item):
    if ABOUT_THE_CPU & {item.originalname, f"{item.path.name}::{item.originalname}"}:
        return False
    return PASSES in item.path.parents and item.path.parent.name != "workarounds"


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_moved_to_the_gpu_path(item):
    """The processes of a distributed test would not follow."""
    is_for_any_device = _parameters(item).get("device") == "cpu" and item.path.parent.name != "distributed"
    return is_for_any_device or _tests_a_fusion(item)


def _takes_the_gpu_path(item):
    return (
        "interpreted" in item.fixturenames
        or "interpreter" in map(_parameters(item).get, ("gpu", "target"))
        or _is_moved_to_the_gpu_path(item)
        or (item.path.parent == HERE and item.path.name != "test_sample.py")
    )


def pytest_sessionstart():
    driver.install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _takes_the_gpu_path(item)])
    items[:] = filter(_takes_the_gpu_path, items)


@pytest.fixture(autouse=True)
def compiled_for_a_gpu(request):
    driver.seed_order(zlib.crc32(f"{request.node.nodeid} {request.config.option.sample_seed}".encode()))
    if _is_moved_to_the_gpu_path(request.node):
        request.getfixturevalue("interpreted")
    with inductor.generating_triton():
        yield
