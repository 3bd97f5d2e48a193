"""A tile program as the Config of csrc/edge_tiles.h.

The products cut a program into stages. A stage is a loop over the tile's entries that keeps its values in
registers, and leaves in the tile those that a product or a later stage reads.
"""

from collections.abc import Iterator, Sequence

import torch

from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY, OUTER, SCATTERS, SUM_ALL
from sparse_dispatch.lowering.ir.operations import PRODUCT, REPEAT, SUM_GROUPS
from sparse_dispatch.lowering.ir.program import WHOLE, Argument, Program
from sparse_dispatch.lowering.kernels.build import CPP_TYPES, instruction_set
from sparse_dispatch.lowering.kernels.cpu.pointwise import step_source, value_source

_MOST_PREFETCHED = 1024  # bytes of one row; the hardware follows on from there


class Source:
    def __init__(
        self, program: Program, widths: Sequence[int], operands: Sequence[torch.dtype], acc: torch.dtype
    ) -> None:
        self.program, self.operands, self.acc = program, operands, acc
        self.lanes = instruction_set()[0] // acc.itemsize
        self.widths = {name: shape.width for name, shape in program.shapes(widths).items()}
        self.products = {name: step for name, step in program.steps.items() if step.operation == PRODUCT}
        self._earliest: dict[Argument, int] = {}
        for name, (_, arguments) in program.steps.items():
            self._earliest[name] = self._stage_of(arguments) + (name in self.products)
        self._terms = [a for kind, terms in program.results if kind == OUTER for a in terms]
        self._terms += [step.arguments[0] for step in self.products.values()]
        self._kept = dict.fromkeys([*self._terms, *self.products])

    def _stage_of(self, values: Sequence[Argument]) -> int:
        return max(self._earliest.get(a, 0) for a in values)

    def _name(self, a: Argument) -> str:
        return f"r{list(self.program.reads).index(a)}" if a in self.program.reads else str(a)

    def _vectors(self, a: Argument) -> int:
        return -(-self.widths[a] // self.lanes)

    def _vector(self, a: Argument) -> str:
        return (
            f"{self._name(a)}[{'v' if self.widths[a] > 1 else 0}]" if isinstance(a, str) else value_source(a)
        )

    def _for_vectors(self, a: Argument, statement: str) -> str:
        return f"SD_UNROLL for (int v = 0; v < {self._vectors(a)}; ++v) {statement};"

    def _read(self, name: str) -> Iterator[str]:
        (operand, place, _), width = self.program.reads[name], self.widths[name]

        def address(k: str) -> str:
            row = (
                k if place == ENTRY else "0" if place == WHOLE else f"int64_t(index{AXES.index(place)}[{k}])"
            )
            return f"in{operand} + {row} * {width}"

        if place != WHOLE:
            size = min(width * self.operands[operand].itemsize, _MOST_PREFETCHED)
            yield f"sd::prefetch<{size}>({address('sd::min(k + sd::tiles::kAhead, nnz - 1)')});"
        yield f"sd::tiles::load_row<{width}>({self._name(name)}, {address('k')});"

    def _step(self, name: str) -> str:
        operation, arguments = step = self.program.steps[name]
        if operation in (REPEAT, SUM_GROUPS):
            sizes = f"{self.widths[arguments[0]]}, {int(arguments[1])}"
            return f"sd::tiles::{operation}<{sizes}>({name}, {self._name(arguments[0])});"
        return self._for_vectors(name, f"{name}[v] = {step_source(step, self._vector, same_bits=True)}")

    def _result(self, n: int) -> str:
        kind, (term, *_) = self.program.results[n]
        if kind in SCATTERS:
            return self._for_vectors(term, f"staged.{self._name(term)}[at + t][v] = {self._vector(term)}")
        if kind == SUM_ALL:
            return self._for_vectors(term, f"staged.sum{n}[0][v] += {self._vector(term)}")
        width = self.widths[term]
        return f"sd::tiles::store_row<{width}>(out{n} + k * {width}, {self._name(term)});"

    def _stages(self) -> list[str]:
        """A step runs in the first stage that needs it. Reads are repeated in each."""
        program, computed, stages = self.program, set(self.products), []
        for stage in range(max(self._earliest.values(), default=0) + 1):
            results = [
                n for n, r in enumerate(program.results) if r[0] != OUTER and self._stage_of(r[1]) == stage
            ]
            terms = [a for a in self._terms if self._stage_of([a]) == stage]
            wanted = [*terms, *(program.results[n].arguments[0] for n in results)]
            own = program.needed_for(wanted, within={*program.reads, *program.steps} - computed)
            inputs = [*wanted, *(a for name in own if name in program.steps for a in program.steps[name][1])]
            earlier = [a for a in dict.fromkeys(inputs) if a in computed]
            self._kept |= dict.fromkeys(earlier)
            stages.append((earlier, own, results))
            computed |= program.steps.keys() & own
        lines = []
        for stage, (earlier, own, results) in enumerate(stages):
            for name, (_, (left, _)) in self.products.items():
                if self._earliest[name] == stage:
                    arguments = f"tile.{name}, tile.{self._name(left)}, weights.{self._weights(name)}, count"
                    lines.append(f"sd::tiles::product({arguments});")
            lines += ["for (int t = 0; t < count; ++t) {", "const int64_t k = first + t;"]
            lines += [f"V {self._name(a)}[{self._vectors(a)}];" for a in (*earlier, *own)]
            lines += [self._for_vectors(a, f"{a}[v] = tile.{a}[t][v]") for a in earlier]
            for name in own:
                lines += self._read(name) if name in program.reads else [self._step(name)]
                if name in self._kept:
                    lines.append(
                        self._for_vectors(name, f"tile.{self._name(name)}[t][v] = {self._vector(name)}")
                    )
            lines += [*dict.fromkeys(map(self._result, results)), "}"]
        return lines

    def _weights(self, product: str) -> str:
        return f"of_{product}"

    def config(self, indices: Sequence[torch.dtype], outputs: Sequence[torch.dtype]) -> str:
        """Its fields are nnz, each index, operand and output, and then the size of each output."""
        weights, staged, begin, stage, outers, add = [], {}, [], {}, [], []
        for name, (_, (left, right)) in self.products.items():
            member, operand = self._weights(name), self.program.reads[str(right)].operand
            weights.append(f"V {member}[{self.widths[left]}][{self._vectors(name)}];")
            begin.append(f"sd::tiles::load_matrix<{self.widths[name]}>(weights.{member}, in{operand});")
        for n, (kind, terms) in enumerate(self.program.results):
            last, start = self._name(terms[-1]), "0"
            width, vectors = self.widths[terms[-1]], self._vectors(terms[-1])
            if kind in SCATTERS:
                how, axis = SCATTERS[kind]
                start = "-__builtin_inf()" if how == "max" else start
                staged[f"V {last}[sd::tiles::kSpan][{vectors}];"] = staged[
                    f"sd::tiles::Buckets by{axis};"
                ] = n
                stage[f"staged.by{axis}.fill(index{axis} + start, count, workers);"] = n
                arguments = f"out{n}, staged.{last}, index{axis} + start, staged.by{axis}, worker"
                add.append(f"sd::tiles::scatter<{width}, {how == 'max':d}>({arguments});")
            elif kind in (SUM_ALL, OUTER):
                staged[f"V sum{n}[{self.widths[terms[0]] if kind == OUTER else 1}][{vectors}];"] = n
                stage[f"std::memset(staged.sum{n}, 0, sizeof staged.sum{n});"] = n
                add.append(f"sd::tiles::add_share<{width}>(out{n}, staged.sum{n}, worker, workers);")
                if kind == OUTER:
                    both = f"tile.{self._name(terms[0])}, tile.{last}"
                    outers.append(f"sd::tiles::add_outer(staged.sum{n}, {both}, count);")
            else:
                begin.append(f"sd::advise_huge_pages(out{n}, size{n} * sizeof *out{n});")
                continue
            begin.append(f"sd::tiles::fill(out{n}, size{n}, Acc({start}), threads);")
        stages = self._stages()
        return "\n".join(
            [
                f"using Acc = {CPP_TYPES[self.acc]}; static constexpr int kLanes = {self.lanes};",
                "using V = sd::Vec<Acc, kLanes>;",
                "struct Program {",
                *("struct Weights {", *weights, "};"),
                "struct Tile {",
                *(f"V {self._name(a)}[sd::tiles::kTile][{self._vectors(a)}];" for a in self._kept),
                "};",
                *("struct Staged {", *staged, "};"),
                "int64_t nnz;",
                *(f"const {CPP_TYPES[dtype]}* index{n};" for n, dtype in enumerate(indices)),
                *(f"const {CPP_TYPES[dtype]}* in{n};" for n, dtype in enumerate(self.operands)),
                *(f"{CPP_TYPES[dtype]}* out{n};" for n, dtype in enumerate(outputs)),
                *(f"int64_t size{n};" for n in range(len(outputs))),
                *("void begin(Weights& weights, int64_t threads) const {", *begin, "}"),
                *("void stage(Staged& staged, int64_t start, int count, int workers) const {", *stage, "}"),
                "__attribute__((noinline)) void compute(const Weights& weights, Tile& __restrict tile,",
                "Staged& __restrict staged, int64_t first, int at, int count) const __restrict {",
                *(*stages, *outers, "}"),
                *(
                    "void add(const Staged& staged, int64_t start, int worker, int workers) const {",
                    *add,
                    "}",
                ),
                "};",
            ]
        )
