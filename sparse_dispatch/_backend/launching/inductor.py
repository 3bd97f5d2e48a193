"""Lowerings for the operators on patterns; see Note [Prepared patterns].

An operator's own Python runs once, on fake tensors, and its allocations, copies and launches become
Inductor's. If it does anything else, or if what it launches depends on a size that varies, it stays a call.
"""

import contextlib
import functools
import logging
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx.experimental import symbolic_shapes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sparse_dispatch._patches.manifest import LAUNCHES
from sparse_dispatch._patches.patching import Edit, patch
from sparse_dispatch.lowering.errors import OperandError, PatternError
from sparse_dispatch.lowering.primitives import prepare
from sparse_dispatch.lowering.primitives.library import ON_PATTERNS
from sparse_dispatch.lowering.torch_internals import is_traced, storage_of

aten = torch.ops.aten
_log = logging.getLogger(__name__)
_ALLOCATIONS = (aten.new_empty.default, aten.new_empty_strided.default)
_OPERATORS = ChainMap[Any, Any](ON_PATTERNS, {prepare.GROUP_IDS: prepare.grouped})
_COPIES = (aten.clone.default, aten._to_copy.default)


class _NotOnlyLaunches(Exception):
    pass


class _Launch(ir.UserDefinedTritonKernel):
    fuses_arithmetic = True

    def codegen(self, wrapper: Any) -> None:
        """Inductor's launcher takes `enable_fp_fusion`, but only its own kernels have a way to set it."""
        define, setting = (
            wrapper.define_kernel,
            f"triton_meta={{'enable_fp_fusion': {self.fuses_arithmetic}, ",
        )
        wrapper.define_kernel = lambda name, code, *rest: define(
            name, code.replace("triton_meta={", setting), *rest
        )
        try:
            super().codegen(wrapper)
        finally:
            del wrapper.define_kernel


def _number(x: Any) -> Any:
    return x.node.expr if isinstance(x, torch.SymInt) else x


class _Recording(TorchDispatchMode):
    """Leaves Inductor's graph alone until its `steps` are run."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        self._buffers: dict[int, Any] = {}  # by storage
        self._wholes: dict[int, Tensor] = {}

    def stand_in(self, box: Any) -> Tensor:
        realized = ir.ExternKernel.realize_input(box)
        if not ir.is_storage_and_layout(realized):
            raise _NotOnlyLaunches
        ir.as_storage_and_layout(realized, freeze=True)
        x = ir.ir_node_to_tensor(realized)
        self._wholes[storage_of(x)], self._buffers[storage_of(x)] = x, ir.TensorBox(realized)
        return x

    def lowered(self, x: Tensor) -> Any:
        whole, buffer = self._wholes[storage_of(x)], self._buffers[storage_of(x)]
        if x is whole:
            return buffer
        storage, layout = ir.as_storage_and_layout(buffer)
        size, stride = map(convert_shape_to_inductor, (x.shape, x.stride()))
        offset = layout.offset + _number(x.storage_offset())
        view = ir.FixedLayout(x.device, x.dtype, size, stride, offset)
        return ir.TensorBox(ir.ReinterpretView(data=storage, layout=view))

    def _allocate(self, x: Tensor) -> None:
        size, stride = map(convert_shape_to_inductor, (x.shape, x.stride()))
        self._buffers[storage_of(x)] = lowering.empty_strided(size, stride, dtype=x.dtype, device=x.device)

    def _copy(self, x: Tensor, source: Tensor) -> None:
        copy = lowering.to_dtype(lowering.clone(self.lowered(source)), x.dtype)
        self._buffers[storage_of(x)] = ir.ExternKernel.require_exact_strides(copy, x.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATIONS:
            self.steps.append(functools.partial(self._allocate, result))
        elif func in _COPIES and result.device == args[0].device:
            self.steps.append(functools.partial(self._copy, result, args[0]))
        elif func.is_view or not any(isinstance(x, Tensor) for x in tree_leaves(result)):
            return result
        else:
            raise _NotOnlyLaunches(func)
        self._wholes[storage_of(result)] = result
        return result

    def launch(self, kernel: Any, programs: Any, arguments: Any, options: dict[str, Any]) -> None:
        from sparse_dispatch._backend.launching.flat_kernels import flattened

        def step() -> None:
            caller, flat = flattened(kernel, arguments, options)
            _Launch(
                kernel_idx=kernel_side_table.add_kernel(caller),
                grid=[(_number(torch.sym_max(programs, 1)), 1, 1)],
                tma_descriptor_metadata={},
                kernel_args={
                    k: self.lowered(x) if isinstance(x, Tensor) else _number(x) for k, x in flat.items()
                },
            ).fuses_arithmetic = options["enable_fp_fusion"]

        self.steps.append(step)


@contextlib.contextmanager
def _without_new_guards() -> Iterator[None]:
    def refuse(*guard: Any) -> None:
        raise _NotOnlyLaunches(*guard)

    shapes: Any = V.graph.sizevars.shape_env
    shapes._check_frozen = refuse  # it is asked before each new guard
    try:
        yield
    finally:
        del shapes._check_frozen


def _launched_by_inductor(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    from sparse_dispatch.lowering.kernels.triton.launch import launching_with

    recording = _Recording()

    def launch(*arguments: Any) -> None:
        is_fake = any(isinstance(x, Tensor) and is_traced(x) for x in tree_leaves(arguments[2]))
        (recording.launch if is_fake else really)(*arguments)  # other threads go on, and so does tuning

    def symbol(x: Any) -> Any:
        return int(x) if x.is_number else V.graph.sizevars.shape_env.create_symintnode(x, hint=None)

    with V.fake_mode:
        args, kwargs = tree_map_only(ir.IRNode, recording.stand_in, (args, kwargs))
        args = tree_map_only(sympy.Expr, symbol, args)
        with _without_new_guards(), launching_with(launch) as really, recording:
            results = run(*args, **kwargs)
    for step in recording.steps:
        step()
    return tree_map_only(Tensor, recording.lowered, results)


def _lower(operator: Any, *args: Any, **kwargs: Any) -> Any:
    device = next(x for x in tree_leaves(args) if isinstance(x, ir.IRNode)).get_device()
    has_no_indices = isinstance(args[1], list | tuple) and not args[1]
    # A package has no Python that could keep a schedule.
    is_stateless = (
        V.graph.aot_mode if operator is prepare.GROUP_IDS else kwargs.get("prepared") or has_no_indices
    )
    if is_stateless and ir.is_triton(device):
        # The operator raises the last two when it is called.
        reasons = _NotOnlyLaunches, symbolic_shapes.GuardOnDataDependentSymNode, OperandError, PatternError
        try:
            return _launched_by_inductor(_OPERATORS[operator], args, kwargs)
        except reasons:
            _log.debug("%s stays a call", operator, exc_info=True)
    return lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)


def _lowerings() -> Iterator[Edit]:
    ours: dict[Any, Any] = {}
    for operator in _OPERATORS:
        register = lowering.register_lowering(operator, type_promotion_kind=None, lowering_dict=ours)
        register(functools.partial(_lower, operator))
    return ((lowering.lowerings, *item) for item in ours.items())


def register_lowerings() -> None:
    if patch(LAUNCHES, _lowerings):
        lowering.add_needs_realized_inputs(list(ON_PATTERNS))
