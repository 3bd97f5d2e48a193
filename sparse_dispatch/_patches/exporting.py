"""`torch.export` knows nothing of our passes, and cannot save a sparse tensor. Both now name our `export`."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import EXPORT
from sparse_dispatch._patches.patching import Edit, Function, located, patch, swapping_code
from sparse_dispatch.lowering.torch_internals import backends_of, leaves


def _export(stock: Function, /, mod: Any, *args: Any, **kwargs: Any) -> Any:
    is_stock = isinstance(mod, nn.Module) and not getattr(mod, "is_for_our_passes", False)
    if is_stock and any("sparse_dispatch" in backends_of(module) for module in mod.modules()):
        warnings.warn(
            "torch.export.export ignores the backend of a compiled module, so the kernels that the passes of "
            "sparse_dispatch would add are left out. Use sparse_dispatch.export to keep them.",
            stacklevel=3,
        )
    return stock(mod, *args, **kwargs)


def _save(stock: Function, /, ep: Any, *args: Any, **kwargs: Any) -> Any:
    held = {**getattr(ep, "state_dict", {}), **getattr(ep, "constants", {})}
    inputs = [("an example input", x) for x in leaves(getattr(ep, "example_inputs", None))]
    for name, x in (*held.items(), *inputs):
        if isinstance(x, SparseTensor):
            raise NotImplementedError(
                f"torch.export.save: {name} is a sparse tensor, which it cannot save. Export the model with "
                "sparse_dispatch.export, which turns those into plain arrays."
            )
    return stock(ep, *args, **kwargs)


def _edits() -> Iterator[Edit]:
    for (owner, name), ours in zip(map(located, EXPORT.targets), (_export, _save), strict=True):
        yield from swapping_code(getattr(owner, name), ours)


def install() -> None:
    patch(EXPORT, _edits)
