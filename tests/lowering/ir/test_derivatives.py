import pytest
import torch

from sparse_dispatch.lowering.ir.derivatives import gradients
from sparse_dispatch.lowering.ir.edge_program import parse
from sparse_dispatch.lowering.ir.expressions import Expressions, Layout
from sparse_dispatch.lowering.ir.operations import OPERATIONS, POINTWISE, SUM_WIDTH
from sparse_dispatch.lowering.ir.program import numbered_text_of
from support import close


@pytest.mark.parametrize("name", [*POINTWISE, SUM_WIDTH])
@pytest.mark.parametrize("widths", [(4, 4, 4), (4, 1, 1), (1, 4, 1)], ids=str)
@pytest.mark.parametrize("seed_width", [1, 4])
def test_against_autograd(name, widths, seed_width):
    load, widths = Expressions().load, widths[: OPERATIONS[name].arity]
    seed_width = 1 if name == SUM_WIDTH else min(seed_width, max(widths))
    least = 1 if name in ("log", "log1p", "sqrt", "div") else -2  # few values, so that there are ties
    tensors = [torch.randint(least, 3, (30, n)).double().requires_grad_() for n in (*widths, seed_width)]
    *inputs, seed = (load(n, "e", Layout(1, x.size(1))) for n, x in enumerate(tensors))
    found = gradients({inputs[0].apply(name, *inputs[1:]): seed}, inputs)
    program = parse(numbered_text_of([("each", [term]) for term in found]))
    unit = torch.empty(1, 1, dtype=torch.float64)
    actual = program.evaluate(program.terms, lambda read: tensors[program.reads[read].operand], unit)
    total = (OPERATIONS[name].reference(*tensors[:-1]) * tensors[-1]).sum()
    expected = torch.autograd.grad(total, tensors[:-1], allow_unused=True, materialize_grads=True)
    for x, oracle in zip(actual, expected, strict=True):
        close(x.expand_as(oracle), oracle)
