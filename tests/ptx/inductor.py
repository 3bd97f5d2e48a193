"""Inductor writes Triton kernels for CPU tensors, as it would for a GPU's, and they too run as PTX."""

import contextlib
from unittest import mock

from torch._inductor import config
from torch._inductor.runtime import triton_helpers, triton_heuristics


def _take_the_first_tiling(autotuner, *_, **__):
    autotuner.launchers = autotuner.launchers[:1]


@contextlib.contextmanager
def generating_triton():
    with (
        config.patch(cpu_backend="triton", compile_threads=1, autotune_local_cache=False),
        config.patch({"triton.autotune_pointwise": False}),
        mock.patch.object(triton_helpers, "set_driver_to_cpu"),
        mock.patch.object(
            triton_heuristics.CachingAutotuner, "autotune_to_one_config", _take_the_first_tiling
        ),
    ):
        yield
