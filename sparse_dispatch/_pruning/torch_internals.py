"""The private parts of torch's two ways to mask a parameter."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from sparse_dispatch.lowering.torch_internals import tensor_slots


def _prune_hooks(module: nn.Module) -> dict[str, int]:
    hooks: dict[int, Any] = module._forward_pre_hooks
    return {x._tensor_name: key for key, x in hooks.items() if isinstance(x, prune.BasePruningMethod)}


def masked_parameters(module: Any) -> Iterator[tuple[str, Tensor, list[Tensor]]]:
    """The name, the unmasked parameter and the masks of each that has no other parametrization."""
    for name in _prune_hooks(module):
        if (original := tensor_slots(module)[0].get(f"{name}_orig")) is not None:
            yield name, original, [getattr(module, f"{name}_mask")]
    pruning = sys.modules.get("torch.ao.pruning")
    for name, steps in module.parametrizations.items() if parametrize.is_parametrized(module) else ():
        if pruning and all(isinstance(step, pruning.FakeSparsity) for step in steps):
            yield name, steps.original, [step.mask for step in steps]


def unmask(module: Any, name: str) -> None:
    """Gives the parameter its name back, and leaves its values as they are."""
    if (key := _prune_hooks(module).get(name)) is not None:
        del module._forward_pre_hooks[key]
        delattr(module, name)
        delattr(module, f"{name}_mask")
        module.register_parameter(name, module._parameters.pop(f"{name}_orig"))
        return
    # Deep copies share their parametrized class, from which torch is about to delete the property.
    module.__class__ = type(type(module).__name__, type(module).__bases__, dict(vars(type(module))))
    parametrize.remove_parametrizations(module, name, leave_parametrized=False)
