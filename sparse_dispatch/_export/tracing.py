"""From a model to an exported program that our passes have rewritten."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from sparse_dispatch._export import stored_format
from sparse_dispatch._export.plain_model import PlainModel, holding_arrays
from sparse_dispatch._export.torch_internals import rewritten, uncompiled
from sparse_dispatch.lowering.passes import run_joint_passes


def export(model: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    model = uncompiled(model)
    with torch.no_grad():
        plain = PlainModel(model, args, kwargs, dynamic_shapes)
        args, kwargs, dynamic_shapes = plain.example()
        with holding_arrays(model, plain):
            program = torch.export.export(plain, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        program = rewritten(program, run_joint_passes)
    stored_format.mark(program.graph)
    program.graph_module.recompile()
    return program
