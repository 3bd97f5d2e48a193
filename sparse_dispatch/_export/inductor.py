"""AOTInductor, set up through its private APIs to call recorded operators and to link them in."""

import functools
import shlex
import tempfile
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._inductor import config, cpu_vec_isa, ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import InductorError
from torch._inductor.graph import SubgraphLowering
from torch._inductor.virtualized import V
from torch.export import ExportedProgram
from torch.fx import Graph
from torch.utils._pytree import tree_map_only

from sparse_dispatch._backend.inductor import configured, is_narrow_product, spare_constant_folding
from sparse_dispatch._export import instruction_sets, on_gpu, stored_format
from sparse_dispatch._export.native import objects
from sparse_dispatch._export.native.expressions import dtype_code
from sparse_dispatch._export.native.function import Function, Operand, record
from sparse_dispatch._export.native.modules import copy_of, implementation_of
from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.kernels.build import instruction_set
from sparse_dispatch.lowering.kernels.cpu import small_product
from sparse_dispatch.lowering.kernels.select import runs_cpp, runs_cpp_on
from sparse_dispatch.lowering.torch_internals import leaves


class _NeedsPython(NotImplementedError):
    pass


def _simplified(x: Any) -> Any:
    return V.graph.sizevars.simplify(sympy.sympify(x.node.expr if isinstance(x, torch.SymInt) else x))


class _Examples(dict[Any, Any]):
    def __missing__(self, symbol: sympy.Symbol) -> int | None:
        shapes: Any = V.graph.sizevars.shape_env
        value = (getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val).get(symbol)
        return None if value is None else int(value)


def _operand(x: Any) -> Operand:
    return Operand(x.get_dtype(), [*map(_simplified, x.get_size())], [*map(_simplified, x.get_stride())])


def _is_its_own_result(call: Any) -> bool:
    """From torch 2.14, a call that returns one tensor lists no outputs."""
    return not call.outputs and isinstance(call.layout, ir.Layout)


def _recorded(call: Any) -> tuple[Function, list[Any]]:
    """And the inputs of the call, in the order in which the function takes them."""
    name = call.op_overload.name().partition("::")[2]
    operands = {_operand(x): x for x in call.inputs}
    arguments = call.unflatten_args(list(operands), call.constant_args)
    arguments = tree_map_only((torch.SymInt, sympy.Expr), _simplified, arguments)
    if not all(runs_cpp_on(x.get_device()) for x in call.inputs):
        raise _NeedsPython(f"package: on a GPU, the operator {name} cannot run without Python")
    if (run := implementation_of(name)) is None:
        raise _NeedsPython(f"package: {name} serves training, and a package only inference")
    try:
        function = record(name, run, arguments, len(call.outputs) + _is_its_own_result(call), _Examples())
    except Exception as error:
        raise _NeedsPython(
            f"package: the operator {name} cannot run without Python: {error}. Only numbers of rows and "
            "entries may be dynamic."
        ) from error
    return function, [operands[x] for x in leaves(arguments) if isinstance(x, Operand)]


def _generate(call: Any, function: Function, inputs: list[Any], wrapper: Any) -> None:
    wrapper.header.writeline(f"{function.declaration};")
    call.cpp_kernel_name = function.name
    arguments = [*(x.codegen_reference() for x in inputs), *map(cexpr, function.symbols)]
    if _is_its_own_result(call):
        wrapper.generate_c_shim_extern_kernel_alloc(call, arguments)
    else:
        wrapper.generate_c_shim_fallback_kernel(call, arguments)
    call.codegen_unbacked_symbol_defs(wrapper)


def _recorded_product(call: Any) -> Function:
    """Our kernel for a narrow dense product, as under the backend."""
    run = getattr(copy_of(small_product.__name__), name := call.python_kernel_name.rpartition(".")[2])
    arguments = [*map(_operand, call.inputs)], {**call.kwargs, "out": _operand(call)}
    return record(name, run, arguments, 0, _Examples())


def _generate_product(call: Any, function: Function, wrapper: Any) -> None:
    wrapper.header.writeline(f"{function.declaration};")
    arguments = [*(x.codegen_reference() for x in (*call.inputs, call)), *map(cexpr, function.symbols)]
    wrapper.writeline(f"{function.name}({', '.join(arguments)});")


def _check_inputs(wrapper: Any) -> None:
    parameters = "AtenTensorHandle, int64_t, int32_t, int64_t, const int64_t*, bool"
    wrapper.header.writeline(f'extern "C" AtenTensorHandle sd_like_example({parameters});')
    for number, name in enumerate(V.graph.graph_inputs):
        if (x := V.graph.graph_inputs_original.get(name)) is None:
            continue
        layout = [cexpr(_simplified(n)) for n in (*x.get_size(), *x.get_stride(), 0)]
        example = (
            f"{dtype_code(x.get_dtype())}, {len(x.get_size())}, layout, {name in V.graph.mutated_inputs:d}"
        )
        wrapper.writeline(
            f"{{ const int64_t layout[] = {{{', '.join(layout)}}}; "
            f"if (auto copy = sd_like_example({name}, {number}, {example})) "
            f"{name} = RAIIAtenTensorHandle(copy); }}"
        )


class _Linker(CustomGraphPass):
    """A pass over the scheduled nodes of each graph. The last to run builds for them all."""

    def __init__(self, folder: Path, backends_pass: Any) -> None:
        self.folder, self.backends_pass = folder, backends_pass
        self.functions: list[Function] = []
        self.index_arrays = 2  # it keeps as many axes, and an operator may make some of its own
        self.users_libraries = config.aot_inductor.custom_op_libs

    def __call__(self, nodes: Any) -> Any:
        nodes = self.backends_pass(nodes)
        calls = [x.node for x in nodes if x.is_extern()]
        ours = [x for x in calls if getattr(x.op_overload, "namespace", None) == "sparse_dispatch"]
        for call in ours:
            function, inputs = _recorded(call)
            call.codegen = functools.partial(_generate, call, function, inputs)
            self.functions.append(function)
            self.index_arrays += sum(x.get_dtype() in INDICES for x in inputs)
        for call in filter(is_narrow_product, calls if ours else ()):
            if runs_cpp_on(call.get_device()):
                self.functions.append(function := _recorded_product(call))
                call.codegen = functools.partial(_generate_product, call, function)
        if not (isinstance(V.graph, SubgraphLowering) or V.graph.is_const_graph):
            _check_inputs(V.graph.wrapper_code)
            V.graph.wrapper_code.header._lines.insert(0, instruction_sets.RENAMING)
        self._build()
        return nodes

    def _build(self) -> None:
        flags = [*instruction_set()[1], *cpu_vec_isa.pick_vec_isa().build_arch_flags().split()]
        units = objects.units_of(self.functions, self.index_arrays)
        files = objects.compile_units(
            [*units, (instruction_sets.check_source(flags), objects.PLAIN_FLAGS)], self.folder
        )
        # Inductor puts -l before each, and has no setting for the folders that the linker searches.
        ours = [f":{file.name} -L{shlex.quote(str(self.folder))}" for file in files]
        config.aot_inductor.custom_op_libs = [*(self.users_libraries or ()), *ours]

    def uuid(self) -> None:
        return None


class _Unmarking(CustomGraphPass):
    """Takes the place of the backend's joint passes, which `export` has run."""

    def __call__(self, graph: Graph) -> None:
        for mark in stored_format.marks_in(graph):
            graph.erase_node(mark)
        spare_constant_folding(graph)

    def uuid(self) -> None:
        return None


def compile_package(program: ExportedProgram, path: str) -> str:
    if not isinstance(program, ExportedProgram) or not (marks := stored_format.marks_in(program.graph)):
        raise TypeError("package: needs a program from sparse_dispatch.export, which puts our kernels in it")
    stored_format.require_version(*marks[0].args)  # type: ignore[arg-type]
    values = leaves([node.meta.get("val") for node in program.graph.nodes])
    if not all(runs_cpp(x) for x in values if isinstance(x, torch.Tensor)):
        program = program.run_decompositions(on_gpu.DECOMPOSITIONS)
    settings = configured(None, None).config
    settings["joint_custom_pre_pass"] = _Unmarking()
    with tempfile.TemporaryDirectory() as folder:
        settings["_pre_fusion_custom_pass"] = _Linker(Path(folder), settings["_pre_fusion_custom_pass"])
        settings["aot_inductor.custom_op_libs"] = config.aot_inductor.custom_op_libs  # so that it is restored
        if getattr(config.cpp, "march", "") is None:
            settings["cpp.march"] = ""  # not native: it is to need only the instructions that it checks for
        try:
            return torch._inductor.aoti_compile_and_package(
                program, package_path=path, inductor_configs=settings
            )
        except InductorError as error:
            if isinstance(error.inner_exception, _NeedsPython):
                raise error.inner_exception from error.inner_exception.__cause__
            raise
