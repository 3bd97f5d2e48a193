"""Makes the optimizers of `torch.optim` work on SparseTensor gradients and parameters.

A global hook hands `step` a stand-in for the optimizer, with stand-ins for the parameters concerned. They
share memory and state with the originals, and have the kind of gradient that this optimizer takes. So nothing
of the user's is swapped out, and an exception leaves nothing to put back.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sparse_dispatch._core.entries import coalesced, to_dense
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import never_compiled
from sparse_dispatch.optim import _sparse_parameters

# LBFGS reads sparse gradients as they are.
_STOCK = tuple(
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind not in (Optimizer, torch.optim.LBFGS)
)


def _table_gradient(optimizer: Optimizer, group: dict[str, Any], grad: SparseTensor) -> Tensor:
    """Sparse where that gives the dense result, and for SparseAdam. The others write every row anyway."""
    stays_sparse = not (group.get("weight_decay") or group.get("fused") or group.get("differentiable"))
    if isinstance(optimizer, torch.optim.SGD) and stays_sparse:
        return grad
    if isinstance(optimizer, torch.optim.SparseAdam | torch.optim.Adagrad) and stays_sparse:
        return unwrap_tensor(coalesced(grad))
    return to_dense(grad)


def _stand_in(optimizer: Optimizer, group: dict[str, Any], p: Tensor, state: Any) -> Tensor:
    grad = p.grad
    if grad is None:
        return p
    if isinstance(p, SparseTensor):
        stand_in, gradient = _sparse_parameters.values_and_gradient(p, wrap_tensor(grad))
        state[stand_in] = _sparse_parameters.state_as_values(p, state.pop(p, {}))
    else:
        gradient = _table_gradient(optimizer, group, grad) if isinstance(grad, SparseTensor) else grad
        if is_sparse(momentum := state.get(p, {}).get("momentum_buffer")):
            momentum = wrap_tensor(momentum)
            state[p]["momentum_buffer"] = momentum if is_sparse(gradient) else momentum.to_dense()
        if gradient is grad:
            return p
        stand_in = p.detach()
        state[stand_in] = state.pop(p, {})
    stand_in.grad = gradient
    return stand_in


def _concerns_us(optimizer: Optimizer, p: Tensor) -> bool:
    momentum = optimizer.state.get(p, {}).get("momentum_buffer")
    return any(isinstance(x, SparseTensor) for x in (p, p.grad, momentum))


@never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not isinstance(optimizer, _STOCK) or torch.compiler.is_compiling():
        return None
    closure = args[1] if len(args) == 2 else kwargs.get("closure")
    if callable(closure) and type(optimizer).step in [kind.step for kind in _STOCK]:
        # A stock step starts with this call, and the gradients do not exist before it.
        with torch.enable_grad():
            loss = closure()
        args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
    if not any(_concerns_us(optimizer, p) for group in optimizer.param_groups for p in group["params"]):
        return args, kwargs
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), state=optimizer.state.copy())
    with torch.no_grad():
        stand_in.param_groups = [
            {**group, "params": [_stand_in(optimizer, group, p, stand_in.state) for p in group["params"]]}
            for group in optimizer.param_groups
        ]
    return (stand_in, *args[1:]), kwargs


@never_compiled
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    stand_in = args[0]
    if stand_in is optimizer or type(stand_in) is not type(optimizer):
        return
    for group, used in zip(optimizer.param_groups, stand_in.param_groups, strict=True):
        group.update({key: value for key, value in used.items() if key != "params"})
        for p, q in zip(group["params"], used["params"], strict=True):
            state = stand_in.state.get(q)
            if isinstance(p, SparseTensor) and q is not p:
                state = _sparse_parameters.state_as_sparse(p, state or {})
            if state:
                if isinstance(momentum := state.get("momentum_buffer"), SparseTensor):
                    momentum._is_saved_natively = True
                optimizer.state[p] = state
    vars(optimizer).update({k: v for k, v in vars(stand_in).items() if k not in ("state", "param_groups")})


@functools.cache
def install() -> None:
    """Called when the first sparse tensor or gradient is made, so that other programs never see the hooks."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
