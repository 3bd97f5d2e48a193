"""The values of an edge program at one entry, as C++. csrc/edge_program.h says how they are laid out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY, ROW
from sparse_dispatch.lowering.ir.operations import SUM_WIDTH
from sparse_dispatch.lowering.ir.program import WHOLE, Argument, Program
from sparse_dispatch.lowering.kernels.build import instruction_set
from sparse_dispatch.lowering.kernels.cpu.config import MOST_VECTORS, lanes_for, tile_for
from sparse_dispatch.lowering.kernels.cpu.pointwise import step_source, value_source

_AHEAD = 12  # entries between a prefetch and its use
_MOST_PREFETCHED = 1024  # bytes of one row; the hardware follows on from there
_MOST_VECTORS_BESIDE_SUMS = 256


class Signature(NamedTuple):
    """All that the generated code depends on, but for the outputs."""

    program: Program
    widths: tuple[int, ...]
    operands: tuple[torch.dtype, ...]
    indices: tuple[torch.dtype | None, ...]  # None for the row, which a reduction knows
    order: torch.dtype | None
    acc: torch.dtype
    group: int


def entries_for(nnz: int, acc: torch.dtype) -> int:
    """How many entries share a vector, in a map without heads."""
    most = instruction_set()[0] // acc.itemsize
    return most if nnz >= most else 1


def group_for(heads: int, widest: int, acc: torch.dtype) -> int:
    """How many heads share a vector. Their columns should fit in the registers."""
    most = instruction_set()[0] // acc.itemsize
    fitting = [
        group
        for group in (2, 4, 8, 16)
        if group * acc.itemsize >= 16 and group <= most and heads % group == 0
        if group * -(-widest // lanes_for(widest, acc)) <= 2 * MOST_VECTORS
    ]
    return max(fitting, default=1)


class Values:
    """Its code sees `k`, `head`, `start` and, in a reduction, `row`."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.program, self.group = signature, signature.program, signature.group
        self.shapes = self.program.shapes(signature.widths)
        self.results = self.program.result_shapes(self.shapes)
        self.width = max(shape.width for shape in self.results)
        self.lanes, self.vectors = tile_for(self.width, signature.acc)
        steps = self.program.steps.values()
        if self.group > 1 or self.program.score is not None or any(s.operation == SUM_WIDTH for s in steps):
            # Narrow values are costly here, and each tile would compute them again.
            self.vectors = min(-(-self.width // self.lanes), _MOST_VECTORS_BESIDE_SUMS)
        self.of_entries = (
            self.program.is_map and self.group > 1 and not any(shape.headed for shape in self.shapes.values())
        )
        self._entry = "(k + g)" if self.of_entries else "k"
        self._wide = [name for name, shape in self.shapes.items() if shape.width > 1]
        self._computed_with = {
            a for operation, arguments in steps if operation != SUM_WIDTH for a in arguments
        }

    def _id(self, place: str, k: str) -> str:
        if place == ENTRY:
            return k if self.signature.order is None else f"int64_t(order[{k}])"
        if place == WHOLE:
            return "0"
        return (
            "row" if place == ROW and not self.program.is_map else f"int64_t(index{AXES.index(place)}[{k}])"
        )

    def _address(self, name: str, k: str = "") -> str:
        (operand, place, headed), k = self.program.reads[name], k or self._entry
        row = f"({self._id(place, k)} * heads() + head)" if headed else self._id(place, k)
        return f"in{operand} + {row} * {self.signature.widths[operand]}"

    def _variable(self, name: str) -> str:
        return f"r{list(self.program.reads).index(name)}" if name in self.program.reads else name

    def narrow(self, a: Argument) -> str:
        return self._variable(a) if isinstance(a, str) else value_source(a, "N")

    def spread(self, narrow: str) -> str:
        return f"sd::splat<V>({narrow}[{'g' if self.group > 1 else 0}])"

    def wide(self, a: Argument) -> str:
        if not isinstance(a, str):
            return value_source(a, "V")
        return self._variable(a) if a in self._wide else self.spread(self._variable(a))

    def _step(self, name: str, wide: bool) -> str:
        return step_source(
            self.program.steps[name], self.wide if wide else self.narrow, name in self._computed_with
        )

    def wide_lines(self, values: Sequence[Argument]) -> list[str]:
        """For vector `V` at `column` of head `g`."""
        lines = []
        for name in self.program.needed_for(values, within=self._wide):
            if name in self.program.reads:
                at = f"g * {self.shapes[name].width} + column" if self.shapes[name].headed else "column"
                value = f"sd::load<Acc, sizeof(V) / sizeof(Acc)>({self._address(name)} + {at})"
            else:
                value = self._step(name, wide=True)
            lines.append(f"const V {self._variable(name)} = {value};")
        return lines

    def over_vectors(
        self, heads: int, width: int, vectors: int, start: str, body: Sequence[str]
    ) -> list[str]:
        lanes = lanes_for(width, self.signature.acc)
        return [
            '_Pragma("GCC unroll 16")',
            f"for (int g = 0; g < {heads}; ++g) {{",
            f'_Pragma("GCC unroll {16 if vectors <= 16 else 4}")',
            f"for (int v = 0; v < {vectors}; ++v) {{",
            f"using V = sd::Vec<Acc, {lanes}>;",
            f"const int64_t column = {start} + sd::vector_start<{lanes}, {min(width, lanes * vectors)}>(v);",
            *body,
            "}}",
        ]

    def _sum_width(self, name: str) -> list[str]:
        [term] = self.program.steps[name].arguments
        headed, width = self.shapes[term]
        if width == 1:
            return [f"const N {name} = {self.narrow(term)};"]
        heads, lanes = self.group if headed or self.of_entries else 1, lanes_for(width, self.signature.acc)
        add = f"{name}_parts[g] += sd::new_lanes<{lanes}, {width}>(v, {self.wide(term)});"
        return [
            f"sd::Vec<Acc, {lanes}> {name}_parts[{heads}] = {{}};",
            *self.over_vectors(heads, width, -(-width // lanes), "0", [*self.wide_lines([term]), add]),
            f"const N {name} = sd::sum_each<N>({name}_parts);",
        ]

    def _prefetch(self, name: str, is_summed: bool) -> str:
        headed, width = self.shapes[name]
        whole = is_summed or width <= self.lanes * self.vectors
        count = width * (self.group if headed else 1) if whole else self.lanes * self.vectors
        size = min(
            count * self.signature.operands[self.program.reads[name].operand].itemsize, _MOST_PREFETCHED
        )
        address = self._address(name, f"sd::min({self._entry} + {_AHEAD}, nnz - 1)") + (
            "" if whole else " + start"
        )
        return f"__builtin_prefetch({address});" if width == 1 else f"sd::prefetch<{size}>({address});"

    def _for_each_entry(self, statement: str) -> str:
        return (
            f'_Pragma("GCC unroll 16") for (int g = 0; g < kGroup; ++g) {statement}'
            if self.of_entries
            else statement
        )

    def _read(self, name: str, is_summed: bool) -> list[str]:
        variable, (_, place, headed), address = (
            self._variable(name),
            self.program.reads[name],
            self._address(name),
        )
        lines = [self._for_each_entry(self._prefetch(name, is_summed))] * ("[" in self._id(place, "k"))
        if name in self._wide:
            return lines
        if self.of_entries and place not in (ENTRY, WHOLE):
            return [
                *lines,
                f"N {variable};",
                self._for_each_entry(f"{variable}[g] = sd::load_one<Acc>({address});"),
            ]
        lanes = "kGroup" if headed or (self.of_entries and place == ENTRY) else 1
        return [*lines, f"const N {variable} = sd::load_narrow<N, {lanes}>({self._address(name, 'k')});"]

    def narrow_lines(self, values: Sequence[Argument]) -> list[str]:
        """All that these values need, but for what `wide_lines` adds."""
        needed, program = self.program.needed_for(values), self.program
        sums = [name for name in needed if name in program.steps and program.steps[name][0] == SUM_WIDTH]
        lines, summed = [], program.needed_for(sums)
        for name in needed:
            if name in program.reads:
                lines += self._read(name, name in summed)
            elif name in sums:
                lines += self._sum_width(name)
            elif name not in self._wide:
                lines.append(f"const N {name} = {self._step(name, wide=False)};")
        return lines
