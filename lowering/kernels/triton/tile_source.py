"""A tile program as a Triton kernel; see Note [Tile programs].

A value is a tile of entries by a power of two of columns, with anything past its own rows and columns.
A program of the grid takes one span of entries. It keeps its sums over all of them in registers, and adds
those, like its scatters, atomically.
"""

import itertools
from collections.abc import Sequence

import triton
import triton.language as tl

from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY, OUTER, SCATTERS, SUM_ALL
from sparse_dispatch.lowering.ir.operations import PRODUCT, REPEAT, SUM_GROUPS
from sparse_dispatch.lowering.ir.program import WHOLE, Argument, Program
from sparse_dispatch.lowering.kernels.triton.pointwise import indented, step_source

TILE, SPAN = 16, 256
_LEAST_SIDE = 16  # of tl.dot


@triton.jit
def picked(x: tl.tensor, columns: tl.tensor, is_kept: tl.tensor) -> tl.tensor:
    ids = tl.broadcast_to(tl.minimum(columns, x.shape[1] - 1), (x.shape[0], columns.shape[1]))
    if x.shape[1] < 8:  # Triton 3.6 cannot compile a gather from fewer numbers than there are threads
        is_it = ids[:, :, None] == tl.arange(0, x.shape[1])[None, None, :]
        found = tl.sum(tl.where(is_it, x[:, None, :], 0.0), 2)
    else:
        found = tl.gather(x, ids, 1)
    return tl.where(is_kept, found, 0.0)


def _padded(width: int, least: int = 1) -> int:
    return max(int(triton.next_power_of_2(width)), least)


def _columns(count: int) -> str:
    return f"tl.arange(0, {count})[None, :]"


def _matrix(base: str, rows: int, columns: int) -> tuple[str, str]:
    """Its addresses and their mask, as large as a product needs."""
    row, column = (
        f"tl.arange(0, {_padded(rows, _LEAST_SIDE)})[:, None]",
        _columns(_padded(columns, _LEAST_SIDE)),
    )
    return f"{base} + {row} * {columns} + {column}", f"({row} < {rows}) & ({column} < {columns})"


class Source:
    def __init__(self, program: Program, widths: Sequence[int]) -> None:
        self.program = program
        self.widths = {name: shape.width for name, shape in program.shapes(widths).items()}

    def _name(self, a: Argument) -> str:
        if isinstance(a, float):
            return f"tl.full((1, 1), float('{a}'), tl.float32)"
        return f"r{list(self.program.reads).index(a)}" if a in self.program.reads else a

    def _tile(self, a: Argument) -> str:
        return f"tl.broadcast_to({self._name(a)}, ({TILE}, {_padded(self.widths[a])}))"

    def _zero_padded(self, a: Argument, least: int = 1) -> str:
        width = self.widths[a]
        columns = _columns(_padded(width, least))
        is_own = f"live & ({columns} < {width})"
        if 1 < _padded(width) < least:
            return f"picked({self._tile(a)}, {columns}, {is_own})"
        return f"tl.where({is_own}, {self._name(a)}, 0.0)"

    def _row(self, base: str, row: str, width: int) -> tuple[str, str]:
        columns = _columns(_padded(width))
        return f"{base} + {row} * {width} + {columns}", f"live & ({columns} < {width})"

    def _read(self, name: str) -> str:
        (operand, place, _), width = self.program.reads[name], self.widths[name]
        if place == WHOLE:
            at = f"operands[{operand}] + {_columns(_padded(width))}", f"{_columns(_padded(width))} < {width}"
        else:
            at = self._row(f"operands[{operand}]", "k" if place == ENTRY else f"id_{place}", width)
        return f"tl.load({', '.join(at)}, other=0).to(tl.float32)"

    def _product(self, name: str) -> str:
        left, right = self.program.steps[name].arguments
        width, operand = self.widths[name], self.program.reads[str(right)].operand
        at = ", ".join(_matrix(f"operands[{operand}]", self.widths[left], width))
        weights = f"tl.load({at}, other=0).to(tl.float32)"
        product = f"tl.dot({self._zero_padded(left, _LEAST_SIDE)}, {weights}, input_precision='ieee')"
        return (
            f"picked({product}, {_columns(_padded(width))}, live)"
            if _padded(width) < _LEAST_SIDE
            else product
        )

    def _step(self, name: str) -> str:
        operation, (a, *others) = step = self.program.steps[name]
        width = _padded(self.widths[name])
        if operation == PRODUCT:
            return self._product(name)
        if operation == REPEAT and self.widths[a] == 1:
            return f"tl.broadcast_to({self._name(a)}, ({TILE}, {width}))"
        if operation == REPEAT:
            return f"picked({self._tile(a)}, {_columns(width)} // {int(others[0])}, live)"
        if operation != SUM_GROUPS:
            return step_source(step, self._name, "tl.float32")
        count = int(others[0])
        group, spread = _padded(count), self._tile(a)
        if group != count:
            place = _columns(width * group)
            column = f"{place} // {group} * {count} + {place} % {group}"
            spread = f"picked({spread}, {column}, {place} % {group} < {count})"
        return f"tl.sum(tl.reshape({spread}, ({TILE}, {width}, {group})), 2)"

    def _result(self, n: int) -> tuple[list[str], str, list[str]]:
        """Before the loop over the tiles, in it, and after it."""
        kind, terms = self.program.results[n]
        output, term, width = f"outputs[{n}]", terms[-1], self.widths[terms[-1]]
        if kind == OUTER:
            left, right = (self._zero_padded(a, _LEAST_SIDE) for a in terms)
            shape = tuple(_padded(self.widths[a], _LEAST_SIDE) for a in terms)
            address, mask = _matrix(output, self.widths[terms[0]], width)
            add = f"s{n} = tl.dot(tl.trans({left}), {right}, s{n}, input_precision='ieee')"
        elif kind == SUM_ALL:
            shape, columns = (1, _padded(width)), _columns(_padded(width))
            address, mask = f"{output} + {columns}", f"{columns} < {width}"
            add = f"s{n} += tl.sum({self._zero_padded(term)}, 0, keep_dims=True)"
        elif kind in SCATTERS:
            (how, axis), value = SCATTERS[kind], self._zero_padded(term)
            address, mask = self._row(output, f"id_{AXES[axis]}", width)
            if how == "max":  # which compares bits, so that only a NaN without a sign wins
                value = f"tl.where({value} == {value}, {value}, float('nan'))"
            return (
                [],
                f"tl.atomic_{'max' if how == 'max' else 'add'}({address}, {value}, {mask}, 'relaxed')",
                [],
            )
        else:
            address, mask = self._row(output, "k", width)
            return [], f"tl.store({address}, {self._tile(term)}.to({output}.dtype.element_ty), {mask})", []
        return (
            [f"s{n} = tl.zeros({shape}, tl.float32)"],
            add,
            [f"tl.atomic_add({address}, s{n}, {mask}, 'relaxed')"],
        )

    def body(self, indices: int) -> list[str]:
        program = self.program
        before, adds, after = zip(*map(self._result, range(len(program.results))), strict=True)
        steps = [*program.steps.values(), *program.results]
        values = {a for operation, given in steps for a in given[: 1 if operation == PRODUCT else None]}
        reads = [name for name in program.reads if name in values]  # a product loads its own weights
        tile = [
            f"k = start + tl.arange(0, {TILE})[:, None]",
            "live = k < nnz",
            *(
                f"id_{AXES[n]} = tl.load(indices[{n}] + k, live, other=0).to(tl.int64)"
                for n in range(indices)
            ),
            *(f"{self._name(name)} = {self._read(name)}" for name in reads),
            *(f"{name} = {self._step(name)}" for name in program.steps),
            *adds,
            f"start += {TILE}",
        ]
        return [
            f"start = tl.program_id(0).to(tl.int64) * {SPAN}",
            f"end = tl.minimum(start + {SPAN}, nnz)",
            *itertools.chain(*before),
            "while start < end:",
            *indented(tile),
            *itertools.chain(*after),
        ]
