"""`export` and `package`.

`export` traces a model whose sparse tensors are plain arrays (`arrays`, `plain_model`), and runs our passes.
`package` has AOTInductor compile that, with a native function in place of each of our operators (`native/`).
"""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from sparse_dispatch._export import stored_format  # noqa: F401  (a loaded program needs its operators)

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> "ExportedProgram":
    """`torch.export.export` for inference, with this package's kernels in the program.

    A sparse input or output becomes the tuple of its arrays: `(indices, values)` for COO, and
    `(compressed_indices, plain_indices, values)` for the other layouts. Its number of entries is dynamic.
    If `dynamic_shapes` frees its shape too, the tuple ends with `torch.empty(0, *shape)`.
    """
    from sparse_dispatch._export import tracing  # importing Dynamo takes seconds

    if not isinstance(args, tuple):
        raise TypeError(f"export: args must be a tuple of example inputs, not {type(args).__name__}")
    return tracing.export(model, args, dict(kwargs or {}), dynamic_shapes)


def package(program: "ExportedProgram", path: str | os.PathLike[str]) -> str:
    """Writes a result of `export` as an AOTInductor package, which runs without this package or Python.

    `path` ends with `.pt2`, and is returned.
    """
    from sparse_dispatch._export import inductor

    if not (path := os.fspath(path)).endswith(".pt2"):
        raise ValueError(f"package: the path must end with .pt2, but is {path!r}")
    return inductor.compile_package(program, path)
