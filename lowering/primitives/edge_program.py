"""edge_program: gathers, pointwise work and reductions in one kernel; see Note [Edge programs].

It has no derivative. The compiler emits it after differentiation, and `attention.py` writes its own.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, count_arithmetic, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype, name_of
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir import epilogue as epilogues
from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY, ROW, parse
from sparse_dispatch.lowering.ir.operations import SUM_WIDTH
from sparse_dispatch.lowering.ir.program import WHOLE, Program, Shape
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.cpu.edge_program import Launch
from sparse_dispatch.lowering.kernels.ownership import axis_of
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_cpp
from sparse_dispatch.lowering.primitives.library import define_on_pattern
from sparse_dispatch.lowering.primitives.matrix import Entries, broadcast_operand, with_epilogue
from sparse_dispatch.lowering.torch_internals import empty_on_cpu, guard_for

# What an index tensor holds. Of ids that wrap, the negative ones count from the end.
IDS, WRAPPING_IDS, OFFSETS = "ids", "wrapping", "offsets"


def widths_of(program: Program, heads: int, operands: Sequence[Tensor]) -> list[int]:
    widths = [1] * len(operands)
    for operand, place, headed in program.reads.values():
        columns = math.prod(operands[operand].shape[place != WHOLE :])
        widths[operand] = columns // heads if headed else columns
    return widths


@functools.lru_cache(maxsize=1024)
def _result_shapes(program: Program, widths: tuple[int, ...]) -> list[Shape]:
    return program.result_shapes(program.shapes(widths))


def _new_outputs(
    program: Program, shapes: list[Shape], like: Tensor, rows: int, heads: int, dtypes: Sequence[str]
) -> list[Tensor]:
    """The epilogue's outputs stand for the last result."""
    shapes = shapes + shapes[-1:] * (len(dtypes) - len(program.results))
    return [
        like.new_empty((rows, shape.columns(heads)), dtype=getattr(torch, dtype))
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def axes_of(indices: Sequence[Tensor], forms: Sequence[str], sizes: Sequence[int], nnz: int) -> list[Axis]:
    return [
        axis_of(
            ids if ids.dim() == 1 else ids.flatten(), size, nnz, form == OFFSETS, "node", form == WRAPPING_IDS
        )
        for ids, form, size in zip(indices, forms, sizes, strict=True)
    ]


def check_operands(program: Program, axes: Sequence[Axis], nnz: int, operands: Sequence[Tensor]) -> None:
    rows = {ENTRY: nnz} | {name: axis.size for name, axis in zip(AXES, axes, strict=False)}
    devices = {axis.device for axis in axes} | {x.device for x in operands}
    if len(devices) > 1:
        raise OperandError(f"edge_program: the operands are on {' and '.join(sorted(map(str, devices)))}")
    for name, (operand, place, _) in program.reads.items():
        if place != WHOLE and operands[operand].shape[:1] != (rows[place],):
            shape = tuple(operands[operand].shape)
            raise OperandError(f"edge_program: {name} needs {rows[place]} rows, but has shape {shape}")


class _Prepared(NamedTuple):
    """For later calls that differ in their numbers of rows and entries; see Note [Prepared calls]."""

    fits: Callable[..., bool]
    lengths: list[tuple[int, int]]  # a tensor's position, and that of its length in (*sizes, nnz)
    outputs: list[tuple[int, torch.dtype]]
    launch: Launch

    def run(self, axes: list[Axis], sizes: Any, operands: Any, extras: Any) -> list[Tensor] | None:
        tensors, rows = (*operands, *extras), sizes[-1 if self.launch.is_map else 0]
        if not rows or not self.fits(*tensors):
            return None
        for tensor, size in self.lengths:
            if tensors[tensor].shape[0] != sizes[size]:
                return None
        outputs = [empty_on_cpu((rows, columns), (columns, 1), dtype) for columns, dtype in self.outputs]
        return outputs if self.launch(axes, rows, operands, extras, outputs) else None


_MOST_PREPARED = 8  # for one program, which layers of different widths share
_prepared: dict[Hashable, tuple[_Prepared, ...]] = {}


def _prepare(
    launch: Launch, given: Sequence[Tensor], read: Sequence[Tensor], outputs: Sequence[Tensor]
) -> _Prepared | None:
    """`read` is what the kernel got of the `given` operands and epilogue operands."""
    if any(x.data_ptr() != y.data_ptr() or not x.numel() for x, y in zip(given, read, strict=True)):
        return None
    places = {(operand, place) for operand, place, _ in launch.program.reads.values() if place != WHOLE}
    lengths = [(operand, -1 if place == ENTRY else AXES.index(place)) for operand, place in places]
    extras = range(len(launch.operands), len(given))
    lengths += [
        (n, -1 if launch.is_map else 0) for n in extras if given[n].shape[:-1] == outputs[0].shape[:1]
    ]
    if any(len(given[n]) == 1 for n, _ in lengths) or len(outputs[0]) == 1:  # its stride could be anything
        return None
    fits = guard_for(*given, any_length=[n for n, _ in lengths])
    return _Prepared(fits, lengths, [(x.size(1), x.dtype) for x in outputs], launch)


def _implementation(
    text: str,
    indices: Sequence[Tensor],
    forms: Sequence[str],
    sizes: Sequence[int],
    nnz: int,
    heads: int,
    operands: Sequence[Tensor],
    acc: torch.dtype,
    epilogue: str,
    epilogue_operands: Sequence[Tensor],
    dtypes: Sequence[str],
) -> list[Tensor]:
    axes = axes_of(indices, forms, sizes, nnz)
    key = text, epilogue, heads, acc, len(axes), len(operands), len(epilogue_operands), *dtypes
    if all(map(runs_cpp, indices or operands)):
        for prepared in _prepared.get(key, ()):
            if outputs := prepared.run(axes, (*sizes, nnz), operands, epilogue_operands):
                return outputs
    program, like, given = parse(text), [*indices, *operands][0], [*operands, *epilogue_operands]
    # A number may come as a tensor on the CPU.
    operands = [x.contiguous() if x.dim() else x.to(like.device) for x in operands]
    check_operands(program, axes, nnz, operands)
    widths, rows = tuple(map(int, widths_of(program, heads, operands))), nnz if program.is_map else sizes[0]
    outputs = _new_outputs(program, _result_shapes(program, widths), like, rows, heads, dtypes)
    if outputs[-1].numel():
        extras = [broadcast_operand(x, outputs[-1].shape, like.device) for x in epilogue_operands]
        launch = kernels_on(like.device).edge_program(
            program, axes, heads, operands, widths, acc, epilogues.parse(epilogue), extras, outputs
        )
        if isinstance(launch, Launch) and (new := _prepare(launch, given, [*operands, *extras], outputs)):
            _prepared[key] = (new, *_prepared.get(key, ()))[:_MOST_PREPARED]
    return outputs


def _fake(text: str, indices: Any, forms: Any, sizes: Any, nnz: int, heads: int, *rest: Any) -> list[Tensor]:
    program, (operands, *_, dtypes) = parse(text), rest
    shapes = program.result_shapes(program.shapes(widths_of(program, heads, operands)))
    rows = nnz if program.is_map else sizes[0]
    return _new_outputs(program, shapes, [*indices, *operands][0], rows, heads, dtypes)


OPERATOR = define_on_pattern(
    "edge_program(str program, Tensor[] indices, str[] forms, SymInt[] sizes, SymInt nnz, SymInt heads, "
    "Tensor[] operands, ScalarType acc, str epilogue, Tensor[] epilogue_operands, str[] dtypes) -> Tensor[]",
    _implementation,
    _fake,
)


def arguments_of(
    program: str,
    axes: Sequence[tuple[Any, str, Any]],
    nnz: Any,
    heads: Any,
    operands: Sequence[Any],
    acc: torch.dtype,
    dtypes: Sequence[torch.dtype],
) -> tuple[Any, ...]:
    """For OPERATOR, with no epilogue. An axis is an index tensor, its form and the size that it indexes."""
    indices, forms, sizes = ([axis[part] for axis in axes] for part in range(3))
    names = [name_of(dtype) for dtype in dtypes]
    return program, indices, forms, sizes, nnz, heads, list(operands), acc, str(epilogues.IDENTITY), [], names


def axes_for(entries: Entries, rows: int, columns: int = 0) -> list[tuple[Any, str, int]]:
    return [
        (entries.row, OFFSETS if entries.layout == "csr" else IDS, rows),
        (entries.col, OFFSETS if entries.layout == "csc" else IDS, columns),
    ]


def run_program(
    program: str,
    axes: Sequence[tuple[Any, str, int]],
    nnz: int,
    heads: int,
    operands: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
) -> list[Tensor]:
    operands = [x.detach() for x in operands]
    acc = accumulation_dtype(*dtypes)
    results: list[Tensor] = OPERATOR(*arguments_of(program, axes, nnz, heads, operands, acc, dtypes))
    return results


# For each element of a term. `total` subtracts, exponentiates and adds, and `weighted` multiplies and adds.
_RESULT_FLOPS = {"each": 0, "total": 3, "weighted": 2}


def _flops_of_entry(program: Program, shapes: dict[Any, Shape], heads: Any) -> Any:
    steps = sum(
        count_arithmetic([step])
        * shapes[step.arguments[0] if step.operation == SUM_WIDTH else name].columns(heads)
        for name, step in program.steps.items()
    )
    results = zip(program.results, program.result_shapes(shapes), strict=True)
    return steps + sum(_RESULT_FLOPS.get(step.operation, 1) * shape.columns(heads) for step, shape in results)


@cost_of(OPERATOR)
def _cost(results: Any, text: str, indices: Any, forms: Any, sizes: Any, nnz: Any, *rest: Any) -> Cost:
    """A reduction holds the rows at index i while it visits their entries."""
    program, (heads, operands, _, epilogue, epilogue_operands, _) = parse(text), rest
    shapes = program.shapes(widths_of(program, heads, operands))
    once = (ENTRY, WHOLE) if program.is_map else (ENTRY, WHOLE, ROW)
    reads = {(read.operand, read.place) for read in program.reads.values()}
    scattered = [operands[operand] for operand, place in reads if place not in once]
    gathered = nnz * sum(math.prod(x.shape[1:]) * x.itemsize for x in scattered)
    cost = Cost(
        nnz * _flops_of_entry(program, shapes, heads),
        gathered + size_of(indices, [operands[operand] for operand, place in reads if place in once]),
        size_of(results),
        lookups=nnz * max(len(scattered), 1),
        gathered=gathered,
        footprint=size_of(scattered),
    )
    return with_epilogue(cost, results[-1], epilogue, epilogue_operands)
