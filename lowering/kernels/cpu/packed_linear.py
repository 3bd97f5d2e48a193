"""The launcher of csrc/packed_linear.h."""

import functools
import math
import re
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, declarations
from sparse_dispatch.lowering.kernels.cpu.panels import lanes_of, with_unit_stride
from sparse_dispatch.lowering.kernels.cpu.pointwise import step_source, value_source
from sparse_dispatch.lowering.kernels.reference import packed_linear as reference
from sparse_dispatch.lowering.torch_internals import empty_on_cpu, has_amx

PreparedLayer = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]
FIELDS, TILE_SIDE = 13, 16
_AMX = "using Tiles = sd::Amx;"
_NO_MEMORY = 2  # as in the kernel's Status


def _activation_source(activation: Program, acc: torch.dtype) -> str:
    if activation is IDENTITY:
        return "using Activation = sd::Unchanged;"
    body = " ".join(f"const V {name} = {step_source(step)};" for name, step in activation.steps.items())
    body = re.sub(r"op::(erf|tanh)\(", r"quick::\1(", body) if acc == torch.float32 else body
    call = f"SD_INLINE V operator()(V acc) const {{ {body} return {value_source(activation.terms[0])}; }}"
    return f"struct Activation {{ using V = sd::Vec<Acc, kLanes>; {call} }};"


def config_for(dtype: torch.dtype, height: int, breadth: int, activation: Program) -> str:
    acc = accumulation_dtype(dtype)
    members = declarations(
        Value=dtype, Acc=acc, kLanes=lanes_of(acc), kHeight=height, kBreadth=breadth, kBlock=BLOCK
    )
    fits_tiles = dtype == torch.bfloat16 and height % TILE_SIDE == breadth % TILE_SIDE == 0
    tiles = _AMX if fits_tiles and sys.platform == "linux" and has_amx(dtype) else "using Tiles = void;"
    return f"{members} {tiles} {_activation_source(activation, acc)}"


@functools.cache
def _kernel(dtype: torch.dtype, height: int, breadth: int, activation: Program) -> Kernel | None:
    return build("packed_linear", config_for(dtype, height, breadth, activation), FIELDS, returns=True)


def packed_linear(
    packed: Tensor, blocks: Tensor, x: Tensor, bias: Tensor | None, activation: Program, output: Tensor
) -> bool:
    """Whether the pattern fits the operands. All but `x` are contiguous."""
    count, height, breadth = blocks.shape
    if (kernel := _kernel(x.dtype, height, breadth, activation)) is None:
        return reference.packed_linear(packed, blocks, x, bias, activation, output)
    x = x if x.is_contiguous() else with_unit_stride(x)
    status = kernel(
        *(packed.data_ptr(), blocks.data_ptr(), 0 if bias is None else bias.data_ptr()),
        *(x.data_ptr(), *x.stride(), output.data_ptr()),
        *(packed.numel(), count, *x.shape, output.shape[1], torch.get_num_threads()),
    )
    if status == _NO_MEMORY:
        raise MemoryError(f"packed_linear: no memory for the panels of a {tuple(x.shape)} input")
    return not status


def prepared_layer(packed: Tensor, blocks: Sequence[int], like: Tensor, outputs: int) -> PreparedLayer | None:
    """For contiguous operands that fit the pattern, and inputs of this shape; see Note [Prepared calls]."""
    (count, height, breadth), (*batch, inputs), dtype = blocks, like.shape, like.dtype
    if (kernel := _kernel(dtype, height, breadth, IDENTITY)) is None:
        return None
    shape, words, samples = (*batch, outputs), packed.numel(), math.prod(batch)
    strides = torch.empty(shape, device="meta").stride()

    def call(values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor | None:
        output = empty_on_cpu(shape, strides, dtype)
        addresses = packed.data_ptr(), values.data_ptr(), 0 if bias is None else bias.data_ptr(), x.data_ptr()
        sizes = words, count, samples, inputs, outputs, torch.get_num_threads()
        return None if kernel(*addresses, inputs, 1, output.data_ptr(), *sizes) else output

    return call
