"""Whether a model uses this library. DDP and DeepSpeed treat every other model as they always did."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.table import is_wrapped

# A compiled model bears no mark, and may have been compiled after it was made parallel. So it is known by
# this count, which rises during its forward pass.
graphs_run = 0


def counted(graph: Callable[..., Any]) -> Callable[..., Any]:
    """For each graph that our backend compiles."""

    def run(*inputs: Any) -> Any:
        global graphs_run
        graphs_run += 1
        return graph(*inputs)

    return run


def any_is_wrapped(parameters: Iterable[Tensor]) -> bool:
    return any(type(p) is SparseTensor or is_wrapped(p) for p in parameters)
