"""`explain` and `spy`. All that they need is imported on first use, as sympy and Dynamo are slow to load.

`tracing` runs the function through the backend's passes, while `recorder` notes each kernel, `symbols` names
the sizes and `keeping` undoes every change. `updates` adds the optimizer, and `report` shows it all.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

if TYPE_CHECKING:
    from sparse_dispatch._explain.report import Report


def explain(
    f: Callable[..., Any],
    /,
    *args: Any,
    backward: bool = False,
    optimizer: Optimizer | None = None,
    ranks: int | None = None,
    fullgraph: bool = False,
    **kwargs: Any,
) -> "Report":
    """What the backend makes of `f(*args, **kwargs)`, and what that costs. It changes nothing.

    `backward` adds the gradients of all outputs, `optimizer` adds those and its step, and `ranks` adds them
    and their all-reduce over so many ranks. `fullgraph` is that of `torch.compile`. Tensors may be on the
    meta device.
    """
    from sparse_dispatch._explain.tracing import Job

    return Job.of(f, args, kwargs, backward, optimizer, ranks, fullgraph).report()


def spy(a: Tensor, ax: Any = None, *, resolution: int = 512) -> Any:
    """Draws where a sparse matrix has entries, and returns matplotlib's Axes.

    A side longer than `resolution` is binned, and a bin is darker the more entries it has.
    """
    from sparse_dispatch._explain.plots import draw_pattern

    return draw_pattern(a, ax, resolution)
