"""An edge program as a Triton kernel; see Note [Edge programs].

A program of the grid takes one head of a tile of rows x columns, and steps through those rows' entries
together. A narrow value is one column. Where a row's columns would not fill a warp, it takes several rows of
the tile, its lanes, which share its entries and are combined at the end.
"""

from collections.abc import Callable, Sequence

import triton

from sparse_dispatch.lowering.ir.edge_program import AXES, COMBINED_BY, ENTRY, IDENTITY_OF, ROW
from sparse_dispatch.lowering.ir.operations import SUM_WIDTH
from sparse_dispatch.lowering.ir.program import WHOLE, Argument, Program, Step
from sparse_dispatch.lowering.kernels.triton.pointwise import indented, step_source
from sparse_dispatch.lowering.kernels.triton.schedule import lanes_for

_TILE_ELEMENTS, _MOST_COLUMNS, _MOST_ROWS = 256, 128, 128

PARAMETERS = (
    "spans, start, count, offsets, order, heads, indices, operands, partials, outputs, last_outputs, "
    "extras, strides, EPILOGUE: tl.constexpr, ACC: tl.constexpr, IS_FINAL: tl.constexpr"
)


def _tile_of(width: int) -> int:
    return int(min(triton.next_power_of_2(width), _MOST_COLUMNS))


def _constant(number: Argument, columns: int = 1, rows: int = 1) -> str:
    return f"tl.full(({rows}, {columns}), float('{number}'), ACC)"


class Source:
    def __init__(self, program: Program, widths: Sequence[int]) -> None:
        self.program, self.shapes = program, program.shapes(widths)
        self.results = program.result_shapes(self.shapes)
        self.kinds = [result.operation for result in program.results]
        self.width = max(shape.width for shape in self.results)
        self.column_tiles = triton.cdiv(self.width, _tile_of(self.width))
        self.rows = min(_TILE_ELEMENTS // _tile_of(max(widths, default=1)), _MOST_ROWS)
        self.lanes = 1 if program.is_map else lanes_for(_tile_of(max(widths, default=1)))
        self._wide = [name for name, shape in self.shapes.items() if shape.width > 1]

    def _name(self, a: Argument, scope: str) -> str:
        """A wide value has a name for each set of columns that it is computed at."""
        if not isinstance(a, str):
            return _constant(a)
        name = f"r{list(self.program.reads).index(a)}" if a in self.program.reads else a
        return f"{name}_{scope}" if a in self._wide else name

    def _line(self, name: str, scope: str) -> str:
        if name in self.program.steps:
            value = step_source(self.program.steps[name], lambda a: self._name(a, scope), "ACC")
            return f"{self._name(name, scope)} = {value}"
        (operand, place, headed), width = self.program.reads[name], self.shapes[name].width
        row = {WHOLE: "slot * 0", ENTRY: "entry"}.get(place, f"id_{place}")
        address = f"operands[{operand}] + {f'({row} * heads + head)' if headed else row} * {width}"
        at = f"{address} + {scope}, live & ({scope} < {width})" if width > 1 else f"{address}, live"
        return f"{self._name(name, scope)} = tl.load({at}, other=0).to(ACC)"

    def _wide_lines(self, values: Sequence[Argument], scope: str) -> list[str]:
        return [self._line(name, scope) for name in self.program.needed_for(values, within=self._wide)]

    def _sum_width(self, name: str) -> list[str]:
        [term] = self.program.steps[name].arguments
        width, scope = self.shapes[term].width, f"columns_{name}"
        if width == 1:
            return [f"{name} = {self._name(term, scope)}"]
        body = [
            f"{scope} = start_{name} + tl.arange(0, {_tile_of(width)})[None, :]",
            *self._wide_lines([term], scope),
            f"parts_{name} += tl.where({scope} < {width}, {self._name(term, scope)}, 0.0)",
        ]
        return [
            f"parts_{name} = {_constant(0.0, _tile_of(width), self.rows)}",
            f"for start_{name} in range(0, {width}, {_tile_of(width)}):",
            *indented(body),
            f"{name} = tl.sum(parts_{name}, 1, keep_dims=True)",
        ]

    def _at_entry(self) -> tuple[list[str], list[str]]:
        """The lines for entry `k`, and each result's term."""
        terms = self.program.terms
        places = {read.place for read in self.program.reads.values()}
        lines = ["entry = k if order is None else tl.load(order + k, live, other=0).to(tl.int64)"] * (
            ENTRY in places
        )
        for number, place in enumerate(AXES):
            if place in places and (self.program.is_map or place != ROW):
                lines.append(f"id_{place} = tl.load(indices[{number}] + k, live, other=0).to(tl.int64)")
        for name in self.program.needed_for(terms):
            if name in self.program.steps and self.program.steps[name].operation == SUM_WIDTH:
                lines += self._sum_width(name)
            elif name not in self._wide:
                lines.append(self._line(name, ""))
        return lines + self._wide_lines(terms, "column"), [self._name(term, "column") for term in terms]

    def _combined(self, terms: Sequence[str]) -> list[str]:
        """Adds one entry, or one piece of a long row, to the states s0, s1, ..."""
        new = [
            step_source(Step(COMBINED_BY.get(k, "add"), (f"s{n}", terms[n])))
            for n, k in enumerate(self.kinds)
        ]
        lines = []
        if self.program.score is not None:
            lines = [
                f"peak = {new[0]}",
                "shift = tl.where(peak == float('-inf'), 0.0, peak)",
                f"scale, weight = tl.exp(s0 - shift), tl.exp({terms[0]} - shift)",
            ]
            new = ["peak", *(f"s{n} * scale + {terms[n]} * weight" for n in range(1, len(terms)))]
        return lines + [f"s{n} = tl.where(live, {value}, s{n})" for n, value in enumerate(new)]

    def _place(self, n: int, live: str) -> tuple[str, str, str]:
        """In result n's matrix: the column, whether this program has it, and the number of columns."""
        headed, width = self.results[n]
        column = f"{'head' if headed else 0} * {width} + {'column' if width > 1 else 0}"
        mine = [
            live,
            f"(column < {width})" if width > 1 else "(slot * 0 + tile == 0)",
            *["(slot * 0 + head == 0)"] * (not headed),
        ]
        return column, " & ".join(mine), f"({'heads' if headed else 1} * {width})"

    def _stores(self, target: str, value: Callable[[int], str], epilogue: bool) -> list[str]:
        lines = []
        for n in range(len(self.kinds)):
            column, mask, columns = self._place(n, "has_row")
            shape = self.rows // self.lanes, _tile_of(self.results[n].width)
            lines.append(f"v{n} = tl.broadcast_to({value(n)}, {shape})")
            if epilogue and n == len(self.kinds) - 1:
                lines.append(
                    f"EPILOGUE(v{n}, row, {column}, {mask}, {columns}, extras, strides, last_outputs)"
                )
            else:
                address = f"{target}[{n}] + row * {columns} + {column}"
                lines.append(f"tl.store({address}, v{n}.to({target}[{n}].dtype.element_ty), {mask})")
        return lines

    def _final(self, n: int) -> str:
        kind, (_, *constants) = self.program.results[n]
        total = "tl.where(s1 == 0, float('nan'), s1)"  # if every score is minus infinity, there is no softmax
        value = {"mean": f"s{n} / tl.maximum(length, 1)", "total": total}.get(kind, f"s{n}")
        if kind == "weighted":
            value = f"s{n} / ({total} + {_constant(constants.pop())})"
        return f"tl.where(length > 0, {value}, {_constant(constants[0] if constants else 0.0)})"

    def _loop(self, begin: str, end: str, body: Sequence[str]) -> list[str]:
        return [
            f"at, steps = {begin}.to(tl.int64) + lane, ({end} - {begin}).to(tl.int32) - lane",
            "longest, step = tl.max(steps), 0",
            "while step < longest:",
            *indented(["live, k = step < steps, at + step", *body, f"step += {self.lanes}"]),
        ]

    def _across_lanes(self) -> list[str]:
        """Leaves the states, and what the stores need, with one row for each span."""
        rows, lines = self.rows // self.lanes, []
        for n, kind in enumerate(self.kinds):
            lines.append(f"l{n} = tl.reshape(s{n}, {rows, self.lanes, _tile_of(self.results[n].width)})")
            extreme = {"maximum": "max", "minimum": "min"}.get(COMBINED_BY.get(kind, ""))
            if extreme:  # Triton's own would drop a NaN
                lines.append(f"s{n} = tl.{extreme}(tl.where(l{n} == l{n}, l{n}, 0.0), 1)")
                lines.append(f"s{n} += tl.sum(tl.where(l{n} == l{n}, 0.0, l{n}), 1)")
            elif self.program.score is not None:
                shift = "tl.where(s0 == float('-inf'), 0.0, s0)[:, None, :]"
                lines.append(f"s{n} = tl.sum(l{n} * tl.exp(l0 - {shift}), 1)")
            else:
                lines.append(f"s{n} = tl.sum(l{n}, 1)")
        return [
            *lines,
            f"slot = first_slot + tl.arange(0, {rows})[:, None]",
            "has_row = slot < count",
            "row = read_record(spans, start + slot, has_row)[0]",
        ]

    def _reduction(self) -> list[str]:
        lines, terms = self._at_entry()
        if self.program.score is not None:
            terms[1] = "1.0"
        pieces = []
        for n, shape in enumerate(self.results):
            column, _, columns = self._place(n, "live")
            mask = f"live & (column < {shape.width})" if shape.width > 1 else "live"
            pieces.append(f"p{n} = tl.load(partials[{n}] + k * {columns} + {column}, {mask}, other=0)")
        return [
            "row, begin, end, first, last = read_record(spans, start + slot, has_row)",
            f"lane = tl.arange(0, {self.rows})[:, None] % {self.lanes}",
            f"id_{ROW} = row",
            "if not IS_FINAL:  # a piece reads the operands at the row that it is cut from",
            f"    id_{ROW} = first.to(tl.int64)",
            *(
                f"s{n} = {_constant(IDENTITY_OF.get(kind, 0.0), _tile_of(self.results[n].width), self.rows)}"
                for n, kind in enumerate(self.kinds)
            ),
            "if IS_FINAL and partials is not None:",
            *indented(
                self._loop("first", "last", [*pieces, *self._combined([f"p{n}" for n in range(len(terms))])])
            ),
            *self._loop("begin", "end", [*lines, *self._combined(terms)]),
            *(self._across_lanes() if self.lanes > 1 else []),
            "if IS_FINAL:",
            "    length = tl.load(offsets + row + 1, has_row, other=0)",
            "    length -= tl.load(offsets + row, has_row, other=0)",
            *indented(self._stores("outputs", self._final, epilogue=True)),
            "else:",
            *indented(self._stores("partials", lambda n: f"s{n}", epilogue=False)),
        ]

    def body(self) -> list[str]:
        """`last_outputs` are those of the epilogue."""
        lines = [
            "head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads",
            f"tile = rest % {self.column_tiles}",
            f"first_slot = (rest // {self.column_tiles}).to(tl.int64) * {self.rows // self.lanes}",
            f"slot = first_slot + tl.arange(0, {self.rows})[:, None] // {self.lanes}",
            f"column = tile * {_tile_of(self.width)} + tl.arange(0, {_tile_of(self.width)})[None, :]",
            "has_row = slot < count",
        ]
        if not self.program.is_map:
            return lines + self._reduction()
        at_entry, terms = self._at_entry()
        stores = self._stores("outputs", terms.__getitem__, epilogue=True)
        return [*lines, "live, k, row = has_row, slot, slot", *at_entry, *stores]
