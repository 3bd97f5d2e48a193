"""An edge program as the Config of csrc/edge_program.h."""

import math
from collections.abc import Callable, Sequence

import torch

from sparse_dispatch.lowering.ir.edge_program import COMBINED_BY, IDENTITY_OF
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.build import CPP_TYPES
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, declarations
from sparse_dispatch.lowering.kernels.cpu.edge_values import Values
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, epilogue_struct
from sparse_dispatch.lowering.kernels.cpu.pointwise import value_source

_CHUNK = 32  # scores that are kept between the two loops of the online softmax

# The result's number, the name of its state, and what turns a narrow value into the state's type.
Statement = Callable[[int, str, Callable[[str], str]], str]


class Source:
    def __init__(self, values: Values) -> None:
        self.values, self.program = values, values.program
        self.kinds = [result.operation for result in self.program.results]
        self.terms = self.program.terms
        self.is_wide = [shape.width > 1 for shape in values.results]
        self.all = range(len(self.kinds))

    @property
    def state_bytes(self) -> int:
        values = self.values
        tile = values.group * values.vectors * values.lanes * values.signature.acc.itemsize
        return sum(-(-tile // 64) * 64 if wide else 64 for wide in self.is_wide)

    def _for_states(
        self, results: Sequence[int], statement: Statement, first: Sequence[str] = ()
    ) -> list[str]:
        """`first` comes before the statements on each wide vector."""
        values = self.values
        narrow = [statement(n, f"s{n}", str) for n in results if not self.is_wide[n]]
        wide = [statement(n, f"s{n}[g][v]", values.spread) for n in results if self.is_wide[n]]
        loops = values.over_vectors(values.group, values.width, values.vectors, "start", [*first, *wide])
        return ["{", "using V = N;", *narrow, "}", *(loops if wide else [])]

    def _term(self, n: int) -> str:
        return (self.values.wide if self.is_wide[n] else self.values.narrow)(self.terms[n])

    def _combined(self, n: int, state: str, term: str) -> str:
        return f"state.{state} = sd::op::{COMBINED_BY.get(self.kinds[n], 'add')}(state.{state}, {term});"

    def _reduce(self) -> list[str]:
        add = self._for_states(
            self.all,
            lambda n, state, _: self._combined(n, state, self._term(n)),
            self.values.wide_lines(self.terms),
        )
        return ["for (int64_t k = begin; k < end; ++k) {", *self.values.narrow_lines(self.terms), *add, "}"]

    def _rescale(self, plus: Statement) -> list[str]:
        """The sums, from the old peak to `peak`."""
        scaled = self._for_states(
            self.all[1:], lambda n, s, of: f"state.{s} = state.{s} * {of('scale')}{plus(n, s, of)};"
        )
        return ["const N scale = sd::op::exp(state.s0 - sd::shift_for(peak));", *scaled]

    def _reduce_softmax(self) -> list[str]:
        values, weighted = self.values, self.terms[2:]
        add = self._for_states(
            self.all[2:],
            lambda n, state, of: f"state.{state} += {of('weight')} * {self._term(n)};",
            values.wide_lines(weighted),
        )
        return [
            f"Acc scores[{_CHUNK} * kGroup + 64 / sizeof(Acc)];",
            f"for (int64_t first = begin; first < end; first += {_CHUNK}) {{",
            f"const int64_t last = sd::min(first + {_CHUNK}, end);",
            "std::memset(scores + (last - first) * kGroup, 0, 64);",
            "N peak = state.s0;",
            "for (int64_t k = first; k < last; ++k) {",
            *values.narrow_lines(self.terms[:1]),
            f"const N score = sd::rounded({self._term(0)});",
            "sd::store_narrow<kGroup>(scores + (k - first) * kGroup, score);",
            "peak = sd::op::maximum(score, peak);",
            "}",
            "if (first > begin) {",
            *self._rescale(lambda *_: ""),
            "}",
            "sd::exponentiate<kGroup>(scores, last - first, sd::shift_for(state.s0 = peak));",
            "for (int64_t k = first; k < last; ++k) {",
            "const N weight = sd::load_narrow<N, kGroup>(scores + (k - first) * kGroup);",
            "state.s1 += weight;",
            *values.narrow_lines(weighted),
            *add,
            "}}",
        ]

    def _merge(self) -> list[str]:
        if self.program.score is None:
            return self._for_states(self.all, lambda n, state, _: self._combined(n, state, f"other.{state}"))
        return [
            "const N peak = sd::op::maximum(state.s0, other.s0);",
            "const N others = sd::op::exp(other.s0 - sd::shift_for(peak));",
            *self._rescale(lambda _, state, of: f" + other.{state} * {of('others')}"),
            "state.s0 = peak;",
        ]

    def _store(self, n: int, value: str, row: str) -> str:
        headed, width = self.values.results[n]
        columns, column = (f"heads() * {width}", "head") if headed else (str(width), "0")
        if self.is_wide[n]:
            column = f"(head + g) * {width} + column" if headed else "column"
        elif not (self.values.of_entries or (headed and self.values.group > 1)):
            value = f"sd::Vec<Acc, 1>{{({value})[0]}}"
        if n == self.all[-1]:
            return f"epilogue({value}, {row}, {column}, {columns});"
        return f"sd::store(out{n} + {row} * {columns} + {column}, {value});"

    def _finish(self) -> list[str]:
        def store(n: int, state: str, of: Callable[[str], str]) -> str:
            kind, constants = self.kinds[n], self.program.results[n].arguments[1:]
            value = {"mean": f"state.{state} / Acc(count)", "total": "total"}.get(kind, f"state.{state}")
            if kind == "weighted":
                value, constants = f"{value} * {of(f'share{n}')}", ()
            if kind != "sum":
                value = f"count ? {value} : {value_source(constants[0] if constants else 0.0, 'V')}"
            return self._store(n, value, "row")

        lines = []
        if self.program.score is not None:  # if every score is minus infinity, there is no softmax
            lines.append(f"const N total = state.s1 == 0 ? {value_source(math.nan, 'N')} : state.s1;")
            for n in self.all[2:]:
                lines.append(
                    f"const N share{n} = 1 / (total + {value_source(self.program.results[n][1][1], 'N')});"
                )
        return lines + self._for_states(self.all, store)

    def _methods(self) -> list[str]:
        if self.program.is_map:
            stores = [self._store(n, self._term(n), "k") for n in self.all]
            body = [*self.values.narrow_lines(self.terms), *stores]
            return [
                "SD_INLINE void map(int64_t k, int64_t head) const {",
                "const int64_t start = 0;",
                *body,
                "}",
            ]
        part = "int64_t row, int64_t head, int64_t start"
        clear = self._for_states(
            self.all,
            lambda n, state, _: f"state.{state} = {value_source(IDENTITY_OF.get(self.kinds[n], 0.0), 'V')};",
        )
        return [
            f"SD_INLINE State reduce({part}, int64_t begin, int64_t end) const {{",
            "State state;",
            *clear,
            *(self._reduce() if self.program.score is None else self._reduce_softmax()),
            "return state;",
            "}",
            "SD_INLINE void merge(State& state, const State& other) const {",
            "const int64_t start = 0;",
            *self._merge(),
            "}",
            f"SD_INLINE void finish(const State& state, {part}, int64_t count) const {{",
            *self._finish(),
            "}",
        ]

    def config(
        self,
        offset: torch.dtype,
        epilogue: Program,
        extras: Sequence[Operand],
        outputs: Sequence[torch.dtype],
    ) -> str:
        """Its fields are nnz, the heads, the order, each index, operand and output, then the epilogue's."""
        values, last = self.values, self.all[-1]
        signature, group = values.signature, values.group
        stored = (
            values.lanes
            if self.is_wide[last]
            else group
            if values.results[last].headed or values.of_entries
            else 1
        )
        tile = f"sd::Vec<Acc, {values.lanes}> s{{}}[{group}][{values.vectors}];"
        columns = [f"rows * {width}{' * heads()' * headed}" for headed, width in values.results]
        has_heads = any(shape.headed for shape in values.shapes.values())
        constants = {"kGroup": group, "kTile": values.lanes * values.vectors, "kWidth": values.width}
        constants |= {"kBlock": BLOCK, "kStateBytes": self.state_bytes, "kIsMap": self.program.is_map}
        constants["kOfEntries"] = values.of_entries
        return "\n".join(
            [
                declarations(Offset=offset, Acc=signature.acc, kLanes=stored, **constants),
                epilogue_struct(epilogue, extras, outputs[last:]),
                "struct Program {",
                f"using N = sd::Vec<Acc, {max(group, 16 // signature.acc.itemsize)}>;",
                "struct State {",
                *((tile if wide else "N s{};").format(n) for n, wide in enumerate(self.is_wide)),
                "};",
                f"int64_t nnz, head_count; const {CPP_TYPES[signature.order]}* order;",
                *(f"const {CPP_TYPES[dtype]}* index{n};" for n, dtype in enumerate(signature.indices)),
                *(f"const {CPP_TYPES[dtype]}* in{n};" for n, dtype in enumerate(signature.operands)),
                *(f"{CPP_TYPES[dtype]}* out{n};" for n, dtype in enumerate(outputs[:last])),
                "Epilogue epilogue;",
                f"SD_INLINE int64_t heads() const {{ return {'head_count' if has_heads else 1}; }}",
                "void prepare_outputs(int64_t rows) const {",
                *(f"sd::advise_huge_pages(out{n}, {columns[n]} * sizeof *out{n});" for n in range(last)),
                f"epilogue.prepare_outputs({columns[last]});",
                "}",
                *self._methods(),
                "};",
            ]
        )
