"""A launch as that of a kernel with only tensors and integers for arguments, which is all Inductor takes."""

import functools
from typing import Any

import triton
import triton.language as tl

from sparse_dispatch.lowering.kernels.triton.pointwise import jit_from_source


@functools.cache
def _caller(name: str, count: int, call: str, *functions: Any) -> Any:
    parameters = ", ".join(f"a{n}" for n in range(count))
    return jit_from_source(name, parameters, [call], **{f.__name__: f for f in functions})


def flattened(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A kernel that calls this one with its tuples and constants, and that kernel's arguments by name."""
    flat: dict[str, Any] = {}
    functions = [kernel]

    def constant(x: Any) -> str:
        if isinstance(x, triton.JITFunction):
            functions.append(x)
            return str(x.__name__)
        return f"tl.{x.codegen_name().rpartition('.')[2]}" if isinstance(x, tl.dtype) else repr(x)

    def argument(x: Any) -> str:
        if isinstance(x, tuple):
            return f"({''.join(f'{argument(part)}, ' for part in x)})"
        if x is None:
            return "None"
        flat[name := f"a{len(flat)}"] = x
        return name

    constants = [f"{name}={constant(x)}" for name, x in options.items() if name in kernel.arg_names]
    call = f"{kernel.__name__}({', '.join([*map(argument, arguments), *constants])})"
    return _caller(kernel.__name__.removesuffix("_kernel"), len(flat), call, *functions), flat
