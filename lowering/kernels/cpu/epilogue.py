"""An epilogue, or an update of rows, as C++."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparse_dispatch.lowering.ir.operations import ROW_MEAN
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.ir.updates import needs_whole_rows
from sparse_dispatch.lowering.kernels.build import CPP_TYPES
from sparse_dispatch.lowering.kernels.cpu.pointwise import step_source, value_source


class Operand(NamedTuple):
    dtype: torch.dtype
    varies_in_row: bool


def epilogue_struct(epilogue: Program, operands: Sequence[Operand], outputs: Sequence[torch.dtype]) -> str:
    """Its fields are each operand's address and row stride, then each output's address."""
    fields, body, prepare = [], [], []
    for i, (dtype, varies_in_row) in enumerate(operands):
        fields.append(f"const {CPP_TYPES[dtype]}* in{i}; int64_t stride{i};")
        if varies_in_row:
            body.append(f"const V x{i} = sd::load<Acc, kLanes>(in{i} + row * stride{i} + column);")
        else:
            body.append(f"const V x{i} = sd::splat<V>(sd::load_one<Acc>(in{i} + row * stride{i}));")
    body += [f"const V {name} = {step_source(step)};" for name, step in epilogue.steps.items()]
    for i, (result, dtype) in enumerate(zip(map(value_source, epilogue.terms), outputs, strict=True)):
        fields.append(f"{CPP_TYPES[dtype]}* out{i};")
        body.append(f"sd::store(out{i} + row * width + column, {result});")
        prepare.append(f"sd::advise_huge_pages(out{i}, count * sizeof *out{i});")
    return "\n".join(
        [
            "struct Epilogue {",
            "using V = sd::Vec<Acc, kLanes>;",
            *fields,
            "void prepare_outputs(int64_t count) const {",
            *prepare,
            "}",
            "SD_INLINE void operator()(V acc, int64_t row, int64_t column, int64_t width) const {",
            *body,
            "}};",
        ]
    )


def _over_the_row(body: Sequence[str]) -> list[str]:
    return [
        "sd::for_each_vector<Acc, kLanes>(begin, end, [&](int64_t column, auto zeros) SD_INLINE_LAMBDA {",
        "using V = decltype(zeros); constexpr int N = sizeof(V) / sizeof(Acc);",
        *body,
        "});",
    ]


def rule_struct(program: Program, tables: Sequence[Operand], scalars: int, stochastic: bool) -> str:
    """Its fields are each table's address and row stride, the scalars, the seed and the width."""
    fields, prefetches, before, stores = [], [], [], []
    body = ["const V acc = sd::load<Acc, N>(g + column);"]
    body += [f"const V s{i} = sd::splat<V>(Acc(scalar{i}));" for i in range(scalars)]
    for i, ((dtype, varies_in_row), result) in enumerate(zip(tables, program.terms, strict=True)):
        row = f"table{i} + row * stride{i}"
        fields.append(f"{CPP_TYPES[dtype]}* table{i}; int64_t stride{i};")
        prefetches.append(f"sd::prefetch_for_writing({row}, {'columns' if varies_in_row else 1});")
        if stochastic and i == 0:
            floats = f"__builtin_convertvector({result}, sd::Vec<float, N>)"
            result = f"sd::round_stochastically<{CPP_TYPES[dtype]}, N>({floats}, seed, row * width + column)"
        if varies_in_row:
            body.append(f"const V x{i} = sd::load<Acc, N>({row} + column);")
            stores.append(f"sd::store({row} + column, {result});")
        else:
            before.append(f"const Acc old{i} = sd::load_one<Acc>({row});")
            body.append(f"const V x{i} = sd::splat<V>(old{i});")
            stores.append(f"sd::store({row}, sd::Vec<Acc, 1>{{{result}[0]}});")
    for name, step in program.steps.items():
        if step.operation == ROW_MEAN:  # takes a pass of its own over the row
            add = f"{name}_total += sd::sum_lanes<Acc, N>({step.arguments[0]});"
            before += [f"Acc {name}_total = 0;", *_over_the_row([*body, add])]
            body.append(f"const V {name} = sd::splat<V>({name}_total / Acc(width));")
        else:
            body.append(f"const V {name} = {step_source(step)};")
    return "\n".join(
        [
            "struct Rule {",
            f"static constexpr bool kNeedsWholeRows = {needs_whole_rows(program):d};",
            *fields,
            *(f"double scalar{i};" for i in range(scalars)),
            "int64_t seed, width;",
            "SD_INLINE void prefetch(int64_t row, int64_t columns) const {",
            *prefetches,
            "}",
            "template <class G>",
            "SD_INLINE void operator()(const G* g, int64_t row, int64_t begin, int64_t end) const {",
            *before,
            *_over_the_row([*body, *stores]),
            "}};",
        ]
    )
