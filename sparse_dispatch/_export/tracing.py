"""From a model to an exported program that our passes have rewritten."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from sparse_dispatch._export import stored_format
from sparse_dispatch._export.inputs import PlainInputs
from sparse_dispatch._export.plain_model import PlainModel, holding_arrays
from sparse_dispatch._export.torch_internals import rewritten, uncompiled
from sparse_dispatch.lowering.passes import run_joint_passes


def export(model: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    model = uncompiled(model)
    with torch.no_grad():
        inputs = PlainInputs(model, args, kwargs, dynamic_shapes)
        with holding_arrays(model) as held:
            plain, shapes = PlainModel(model, inputs, held), inputs.dynamic_shapes
            program = torch.export.export(
                plain, inputs.args, inputs.kwargs, dynamic_shapes=shapes, strict=False
            )
        program = rewritten(program, run_joint_passes)
    stored_format.mark(program.graph)
    program.graph_module.recompile()
    return program
