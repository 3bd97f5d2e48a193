"""Every operator, recorded and compiled, against itself in Python. No AOTInductor is needed for that."""

import ctypes
import runpy
from pathlib import Path

import pytest
import sympy
import torch
from torch.utils._pytree import tree_leaves, tree_map

from sparse_dispatch._export.native import objects
from sparse_dispatch._export.native.expressions import Unrecordable
from sparse_dispatch._export.native.function import Operand, record
from sparse_dispatch._export.native.modules import implementation_of
from sparse_dispatch.lowering.kernels.build import compile_with, compiler
from sparse_dispatch.lowering.primitives.edge_program import arguments_of
from support import close, message_of

OPCHECK = runpy.run_path(str(Path(__file__).parents[2] / "lowering" / "test_opcheck.py"))["CASES"]
NOT_IN_CPU_PACKAGES = {
    "claimed_offsets",
    "deposit_gradients",
    "group_ids",
    "list_ids",
    "log_determinant",
    "require_format",
    "sampled_inverse",
    "solve",
}
N, ROWS, F32 = *sympy.symbols("n rows", integer=True), torch.float32


def with_symbols(arguments, symbols):
    """Each size or number that is a key of `symbols` is dynamic."""

    def symbolic(x):
        if isinstance(x, torch.Tensor):
            return Operand(
                x.dtype, [symbols.get(n, n) for n in x.shape], [symbols.get(n, n) for n in x.stride()]
            )
        return symbols.get(x, x) if type(x) is int else x

    return tree_map(symbolic, tuple(arguments)), {}


def results_of(name, arguments):
    results = getattr(torch.ops.sparse_dispatch, name)(*arguments)
    return [x for x in tree_leaves(results) if x is not None]


def copied(arguments):
    return tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, tuple(arguments))


def recorded(name, arguments, symbols):
    examples, count = {s: n for n, s in symbols.items()}, len(results_of(name, copied(arguments)))
    return record(name, implementation_of(name), with_symbols(arguments, symbols), count, examples), count


def built(functions, folder):
    """For each, a Python function of its arguments and the values of its symbols."""
    lines = [
        "#include <stdexcept>",
        "#include <string>",
        '#include "package/runtime.h"',
        "static thread_local std::string error;",
    ]
    for n, (function, _) in enumerate(functions):
        kinds = [x.rpartition(" ")[0] for x in function.declaration.partition("(")[2][:-1].split(", ")]
        call = f"{function.name}({', '.join(f'({kind})x[{i}]' for i, kind in enumerate(kinds))})"
        lines += [f"{function.declaration};", f'extern "C" const char* call{n}(int64_t* x) {{']
        lines.append(
            f"try {{ {call}; return nullptr; }} catch (std::exception& e) {{ return (error = e.what()).c_str(); }} }}"
        )
    files = objects.compile_units(objects.units_of([f for f, _ in functions], 4), folder)
    root = Path(torch.__file__).parent
    flags = [
        *map(str, files),
        "-shared",
        "-fPIC",
        "-fopenmp",
        f"-I{root}/include",
        f"-L{root}/lib",
        "-ltorch_cpu",
        "-lc10",
    ]
    compile_with(compiler(), "calls.cpp", "\n".join(lines), flags, folder / "calls.so")
    library, python = ctypes.CDLL(str(folder / "calls.so")), ctypes.PyDLL(None)
    python.PyCapsule_GetPointer.restype, python.PyCapsule_New.restype = ctypes.c_void_p, ctypes.py_object

    def caller(native, function, count):
        def call(arguments, sizes):
            tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
            handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)
            results = (ctypes.c_int64 * count)()
            fields = [python.PyCapsule_GetPointer(ctypes.py_object(x), None) for x in handles]
            fields += [sizes[s] for s in function.symbols] + [
                ctypes.addressof(results) + 8 * n for n in range(count)
            ]
            error = native((ctypes.c_int64 * len(fields))(*fields))
            torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(handles)
            if error:
                raise RuntimeError(error.decode())
            handles = [python.PyCapsule_New(ctypes.c_void_p(x), None, None) for x in results]
            return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(handles)

        native.restype = ctypes.c_char_p
        return call

    return [caller(getattr(library, f"call{n}"), *pair) for n, pair in enumerate(functions)]


def test_every_operator_can_be_recorded():
    for name in sorted(OPCHECK.keys() - NOT_IN_CPU_PACKAGES):
        assert "return 0;" in recorded(name, OPCHECK[name], {5: N})[0].body, name


def test_every_operator_gives_what_it_gives_in_python(tmp_path):
    names = sorted(OPCHECK.keys() - NOT_IN_CPU_PACKAGES)
    for name, call in zip(
        names, built([recorded(x, OPCHECK[x], {5: N}) for x in names], tmp_path), strict=True
    ):
        for _ in range(2):  # the second time, what was derived from the indices is kept
            ours, theirs = copied(OPCHECK[name]), copied(OPCHECK[name])
            expected = results_of(name, theirs)
            actual = call(ours, {N: 5})
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True, msg=name)
            tensors = [
                [x for x in tree_leaves(side) if isinstance(x, torch.Tensor)] for side in (ours, theirs)
            ]
            torch.testing.assert_close(*tensors, rtol=0, atol=0, msg=name)


def product(row, col, weights, x):
    return row, col, "coo", weights, x, len(x), F32


def program(row, col, weights, x):
    axes = [(row, "wrapping", len(x)), (col, "wrapping", len(x))]
    return arguments_of("t0 = mul(x0[e], x1[j]); return sum(t0)", axes, len(row), 1, [weights, x], F32, [F32])


def entries(rows, nnz, kind="random"):
    row = torch.randint(1 if kind == "one row" else rows, (nnz,))
    row = row.sort().values if kind == "sorted" else row
    return row, torch.randint(rows, (nnz,)), torch.randn(nnz), torch.randn(rows, 8)


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    forms = {"segment_reduce": product, "edge_program": program}
    functions = [recorded(name, form(*entries(13, 50)), {13: ROWS, 50: N}) for name, form in forms.items()]
    calls = built(functions, tmp_path_factory.mktemp("products"))

    def on_entries(call, form):
        return lambda *given: call(form(*given), {ROWS: len(given[3]), N: len(given[0])})[0]

    return list(map(on_entries, calls, forms.values()))


def dense_product(row, col, weights, x):
    return torch.zeros_like(x).double().index_add(0, row, weights.double()[:, None] * x.double()[col])


def test_any_sizes_and_orders(products):
    for rows, nnz in [(1, 0), (1, 1), (7, 0), (500, 3), (40, 5000), (30_000, 90_000)]:
        for kind in ("random", "sorted", "one row"):
            given = entries(rows, nnz, kind)
            for call in products * 2:
                close(call(*given), dense_product(*given))


def test_indices_that_are_rewritten_in_place(products):
    given = entries(20, 200)
    for call in products * 3:
        given[0][-1], given[1][100] = torch.randint(20, (2,))
        close(call(*given), dense_product(*given))


def test_bad_indices(products):
    row, col, weights, x = entries(20, 200)
    col[7] = -3
    close(products[1](row, col, weights, x), dense_product(row, col, weights, x))
    assert message_of(RuntimeError, products[0], row, col, weights, x) == (
        "column index -3 (entry 7) is out of range for a dimension of size 20"
    )
    row[199] = 2**32
    assert "node index 4294967296 (entry 199)" in message_of(RuntimeError, products[1], row, col, weights, x)


def test_a_dynamic_width_is_refused():
    with pytest.raises(Unrecordable, match="such as a width"):
        recorded("edge_program", program(*entries(13, 50)), {8: N})
