"""Has Inductor write its code for an H100, and stops before any of it is loaded."""

import contextlib
import re
import textwrap
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map

import sparse_dispatch as sd
from ptx import driver
from sparse_dispatch._backend import inductor

H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block_optin=227 * 2**10,
    gcnArchName="",
)
_ANSWERS = {
    "torch._C._ensureCUDADeviceGuardSet": None,  # which would replace that of device.cpp
    "torch.cuda._lazy_init": None,
    "torch.cuda.current_device": 0,
    "torch.cuda.get_device_capability": (9, 0),
    "torch.cuda.get_device_properties": H100,
    "torch.cuda.is_bf16_supported": True,
    "torch.cuda.amp.common.amp_definitely_not_available": False,
    "torch._inductor.scheduler.has_triton": True,
    "torch.utils._triton.has_triton": True,
    "torch.utils._triton.triton_hash_with_backend": "fake",
}


def pretend_to_have_a_gpu():
    driver.install()  # tracing a Triton kernel asks for its target
    for name, answer in _ANSWERS.items():
        mock.patch(name, lambda *_, answer=answer, **__: answer).start()
    CudaInterface.get_device_properties = torch.cuda.get_device_properties
    CudaInterface.Worker.get_device_properties = torch.cuda.get_device_properties
    CudaInterface.current_device = torch.cuda.current_device
    CudaInterface.is_bf16_supported = torch.cuda.is_bf16_supported
    torch.autograd.set_multithreading_enabled(False)
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._functorch.config.enable_autograd_cache = torch._inductor.config.fx_graph_cache = False
    # These two compute on the device.
    torch._inductor.config.shape_padding = torch._inductor.config.joint_graph_constant_folding = False


class _Generated(BaseException):
    """Passes through Dynamo, which catches the others."""


def generated_code(model, inputs, **options):
    """Of forward and of backward."""
    codes, compile_with_passes = [], inductor.compile_with_passes

    def generate(graph):
        codes.append(graph.codegen()[0].value)
        return SimpleNamespace(call=lambda _: None, key="", runner=None, __file__="")

    def compile_and_stop(*arguments):
        compile_with_passes(*arguments)
        raise _Generated

    torch.compiler.reset()
    with (
        mock.patch.object(GraphLowering, "compile_to_module", generate),
        mock.patch.object(CompiledFxGraph, "post_compile"),
        mock.patch.object(inductor, "compile_with_passes", compile_and_stop),
        contextlib.suppress(_Generated),
    ):
        sd.compile(model, fullgraph=True, **options)(*inputs)
    return codes


def packaged_calls(model, inputs):
    """What AOTInductor schedules. Its next step would run the kernels, to tune them."""
    calls = []

    def call(parameters, inputs):
        """Fake parameters could not be written into a package, and a native tensor cannot be fake."""
        inputs = [
            torch.sparse_csr_tensor(*x, (inputs[1].size(0),) * 2) if type(x) is tuple else x for x in inputs
        ]
        return torch.func.functional_call(model, parameters, tuple(inputs))

    inputs = [(*x._pattern.indices, x._stored) if isinstance(x, sd.SparseTensor) else x for x in inputs]
    example = {name: x.detach() for name, x in model.named_parameters()}, inputs
    shapes = tree_map(lambda x: {x.shape.index(max(x.shape)): torch.export.Dim.AUTO}, inputs)

    def list_and_stop(_):
        for node in V.graph.operations:
            if isinstance(node, ir.UserDefinedTritonKernel):
                calls.append(kernel_side_table.get_kernel(node.kernel_idx).__name__)
            elif isinstance(node, ir.ExternKernel) and node.op_overload:
                calls.append(str(node.op_overload))
        raise _Generated

    with (
        mock.patch("sparse_dispatch._export.inductor._Linker._build", list_and_stop),
        contextlib.suppress(_Generated),
    ):
        sd.package(sd.export(call, example, dynamic_shapes=(None, shapes)), "never_written.pt2")
    return " ".join(calls)


_CALL = re.compile(
    r"^ +(?:\w+ = )?(?:(triton|cpp)_[.\w]+|(\w+)\.run|(?:extern_kernels|torch\.ops\.\w+|aten)\.(\w+)[.\w]*)\("
    r"|self\.partitions\[(\d+)\]",
    re.MULTILINE,
)


def launches_in(code):
    """In order. "triton" is a kernel of Inductor's, and brackets enclose what one CUDA graph holds."""
    partitions = re.findall(r"(?ms)^def partition_\d+\(.*?(?=^\S)", code)

    def calls(text):
        names = ("".join(groups) for groups in _CALL.findall(text))
        return " ".join(f"[{calls(partitions[int(name)])}]" if name.isdigit() else name for name in names)

    return textwrap.fill(
        calls(re.search(r"(?ms)^ *def call\(.*?(?=^\S)", code)[0]), 100, subsequent_indent="  "
    )
