"""Compiles what the Triton launchers would launch, for the architecture given, with no GPU."""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparse_dispatch.lowering import epilogue
from sparse_dispatch.lowering.dtypes import FLOATS, HALF, accumulation_dtype
from sparse_dispatch.lowering.kernels.select import Kernels
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.updates import Terms, Update, row_mean


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(self, grid):
    def run(*arguments, **options):
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.warmup(*arguments, grid=grid, **options).asm["cubin"])
            file.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        print(self.__name__, *re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())

    return run


def program_of(names):
    arguments = {
        "where": "x1, acc, -inf",
        "add": "acc, x0",
        "maximum": "acc, x0",
        "div": "acc, x0",
        "le": "acc, 0.0",
    }
    steps = [f"t{i} = {name}({arguments.get(name, 'acc')})" for i, name in enumerate(names)]
    return epilogue.parse("; ".join([*steps, "return " + ", ".join(f"t{i}" for i in range(len(names)))]))


def adaptive(g, table, by_element, by_row, rate):
    by_element, by_row = by_element.maximum(g), by_row + row_mean(g * g)
    return table - by_element * rate / by_row.sqrt(), by_element, by_row


def main():
    kernels = Kernels("triton")
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = compile_only
    row, col = Entries((torch.arange(400) % 9 == 0).long(), torch.arange(400) % 5).axes(
        2, 5, torch.device("cpu")
    )
    for ids in (row.ids, row.ids.long()):
        kernels.repeat_indices([None, ids, ids], [400, 1, 1], [2, 400, 400], ids.new_empty((3, 800)))
    for dtype in FLOATS:
        acc = accumulation_dtype(dtype)
        for width in (1, 64, 200):
            x, out, weights = (torch.ones(shape, dtype=dtype) for shape in [(5, width), (2, width), (400,)])
            kernels.segment_reduce(row, col, weights, x, acc, epilogue.IDENTITY, (), [out])
            kernels.sampled_dot(row, col, out, x, acc, weights)
            kernels.segment_argmax(row, col, weights, x, 1, acc, out.long())
            terms = Terms(row.ids.long(), col.ids.long(), weights, x)
            tables, seed = [out, out.to(acc), out[:, 0].to(acc)], 1 if dtype in HALF else None
            kernels.update_rows(adaptive, [Update(terms, tables, [0.1], seed)], acc)
        operands = x[0].expand(2, -1), torch.ones(2, 1, dtype=torch.bool).expand(2, width)
        for names in (
            ["le", "add", "relu", "where", "maximum", "div", "to_float16", "to_bfloat16"],
            ["le", "tanh", "sigmoid", "erf", "sqrt"],
        ):
            outputs = [out.bool(), *[out] * (len(names) - 1)]
            kernels.segment_reduce(row, col, weights, x, acc, program_of(names), operands, outputs)


if __name__ == "__main__":
    main()
