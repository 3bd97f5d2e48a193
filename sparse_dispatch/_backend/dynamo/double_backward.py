"""A compiled backward has no derivative. Says what to write instead, where torch would only say so."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.torch_internals import leaves

_ADVICE = """\
sparse_dispatch: a compiled function does not support double backward from outside. Take the first \
derivative inside it:

    @sd.compile
    def forces(positions, *rest):
        return -torch.autograd.grad(energy(positions, *rest), positions, create_graph=True)[0]

If it is inside already, the graph breaks before it; fullgraph=True names the line."""


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise RuntimeError(_ADVICE)


def _ancestors(nodes: Sequence[Any], known: Sequence[Any] = ()) -> Iterator[Any]:
    seen, pending = {None, *known}, list(nodes)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def _refusing(backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(ctx: Any, *grads: Any) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        try:
            results = backward(ctx, *grads)
        except RuntimeError as error:
            if "donated buffers" not in str(error):
                raise
            raise RuntimeError(_ADVICE) from error
        # Unless it leads to the parameters, autograd.grad would leave the refusal out, and its term too.
        sources = [node.variable for node in _ancestors([ctx]) if hasattr(node, "variable")]
        return tuple(x if x is None else _Refusal.apply(x, *sources) for x in results)

    return run


def refusing_double_backward(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The graph's own autograd Function shows only in the history of a result, so the first call finds it."""
    is_first = True

    def run(*inputs: Any) -> Any:
        nonlocal is_first
        results = compiled(*inputs)
        if is_first:
            is_first = False
            given, made = ([x.grad_fn for x in leaves(xs) if type(x) is Tensor] for xs in (inputs, results))
            for function in {getattr(node, "_forward_cls", None) for node in _ancestors(made, given)}:
                if function and function.__name__ == "CompiledFunction":
                    function.backward = staticmethod(_refusing(function.backward))
        return results

    return run
