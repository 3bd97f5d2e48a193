"""Makes the optimizers of `torch.optim` work on SparseTensor gradients and parameters.

It acts innermost, around the stock arithmetic and after the closure. So hooks, subclasses, schedulers and
closures run in their stock order, and see the real parameters and gradients.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparse_dispatch._core.entries import coalesced, to_dense
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import OPTIMIZERS
from sparse_dispatch._patches.patching import Edit, Function, located, patch
from sparse_dispatch.lowering.torch_internals import never_compiled
from sparse_dispatch.optim import _sparse_parameters


def _table_gradient(optimizer: Optimizer, group: dict[str, Any], grad: SparseTensor) -> Tensor:
    """Sparse where that gives the dense result, and for SparseAdam. The others write every row anyway."""
    stays_sparse = not (group.get("weight_decay") or group.get("fused") or group.get("differentiable"))
    if isinstance(optimizer, torch.optim.SGD) and stays_sparse:
        return grad
    if isinstance(optimizer, torch.optim.SparseAdam | torch.optim.Adagrad) and stays_sparse:
        return unwrap_tensor(coalesced(grad))
    return to_dense(grad)


@contextlib.contextmanager
def _with_stock_gradient(optimizer: Optimizer, group: dict[str, Any], p: Tensor) -> Iterator[None]:
    grad, state = p.grad, optimizer.state.get(p, {})
    taken = _table_gradient(optimizer, group, grad) if isinstance(grad, SparseTensor) else grad
    if is_sparse(momentum := state.get("momentum_buffer")):
        momentum = wrap_tensor(momentum)
        state["momentum_buffer"] = momentum if is_sparse(taken) else momentum.to_dense()
    p.grad = taken
    try:
        yield
    finally:
        p.grad = grad
        if isinstance(momentum := optimizer.state.get(p, {}).get("momentum_buffer"), SparseTensor):
            momentum._is_saved_natively = momentum._may_load_into_dense = True


@contextlib.contextmanager
def _as_values(optimizer: Optimizer, parameters: list[Any], position: int) -> Iterator[None]:
    """A sparse parameter takes the step as the dense vector of its values."""
    p, states = parameters[position], optimizer.state
    values, gradient = _sparse_parameters.values_and_gradient(p, wrap_tensor(p.grad))
    values.grad = gradient
    states[values] = _sparse_parameters.state_as_values(p, states.get(p, {}))
    parameters[position] = values
    try:
        yield
    finally:
        parameters[position] = p
        if state := states.pop(values):
            states[p].update(_sparse_parameters.state_as_sparse(p, state))


@never_compiled
def _holds_ours(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for p in group["params"]:
            if type(p) is SparseTensor or type(p.grad) is SparseTensor:
                return True
    # A table's momentum may outlast its sparse gradients.
    return isinstance(optimizer, torch.optim.SGD) and any(
        type(state) is dict and type(state.get("momentum_buffer")) is SparseTensor
        for state in optimizer.state.values()
    )


@never_compiled
def _step_on_ours(stock: Function, optimizer: Optimizer) -> None:
    with contextlib.ExitStack() as lent:
        with torch.no_grad():
            for group in optimizer.param_groups:
                for position, p in enumerate(group["params"]):
                    if p.grad is not None and isinstance(p, SparseTensor):
                        lent.enter_context(_as_values(optimizer, group["params"], position))
                    elif is_sparse(p.grad) or (p.grad is not None and group.get("momentum")):
                        lent.enter_context(_with_stock_gradient(optimizer, group, p))
        stock(optimizer)


def _around(stock: Function) -> Function:
    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return stock(self, closure)
        loss = None
        if closure is not None:  # as every stock step starts; the gradients do not exist before
            with torch.enable_grad():
                loss = closure()
        if _holds_ours(self):
            _step_on_ours(stock, self)
        else:
            stock(self)
        return loss

    return never_compiled(step, below=False)  # torch.compile then finds the stock frame, as it always did


def _edits() -> Iterator[Edit]:
    """Each `step` has a decorator, which subclasses share. We replace the function in its closure."""
    for owner, name in map(located, OPTIMIZERS.targets):
        stock = inspect.unwrap(decorated := getattr(owner, name))
        while decorated.__wrapped__ is not stock:
            decorated = decorated.__wrapped__
        cells = {id(cell.cell_contents): cell for cell in decorated.__closure__}
        yield cells[id(stock)], "cell_contents", _around(stock)


def install() -> None:
    patch(OPTIMIZERS, _edits)
