"""The numbers of a step: options, counts of steps and GradScaler's verdict.

Note [Numbers on the device]
The host works out a step's scalars and passes them by value. It cannot if one that it needs is on the GPU,
which it would have to wait for, or if a CUDA graph is to replay the step. Then the counts of steps move to
the GPU, a few small operators work out the scalars of all parameters at once, and the kernels load them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.updates import Scalar
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.torch_internals import add_to_each

Group = dict[str, Any]
Scalars = list[Sequence[Scalar]]  # of each parameter


class Scaling(NamedTuple):
    """From GradScaler. Its tensors are on a GPU."""

    scale: Scalar = 1.0  # times a gradient, it gives the true one
    skip: Tensor | None = None

    @property
    def scales(self) -> bool:
        return isinstance(self.scale, Tensor) or self.scale != 1

    def to(self, device: torch.device) -> "Scaling":
        return Scaling(*(x.to(device) if isinstance(x, Tensor) else x for x in self))  # type: ignore[arg-type]


def needs_device(group: Group, scaling: Scaling, device: torch.device) -> bool:
    """See Note [Numbers on the device]."""
    if not runs_triton(device):
        return False
    numbers = group["lr"], group["weight_decay"], *group.get("betas", ()), *scaling
    is_there = any(isinstance(x, Tensor) and x.device.type == device.type for x in numbers)
    return is_there or bool(group.get("capturable"))


def _converted(group: Group, convert: Any) -> Group:
    group = {**group, "lr": convert(group["lr"]), "weight_decay": convert(group["weight_decay"])}
    if "betas" in group:
        group["betas"] = tuple(map(convert, group["betas"]))
    return group


def on_host(optimizer: Any, group: Group, taken: Sequence[float], is_first: bool, scale: Scalar) -> Scalars:
    """For parameters that have `taken` so many steps."""
    group, scale = _converted(group, float), -scale if group["maximize"] else scale
    by_count = {count: (scale, *optimizer._scalars(group, count + 1, is_first)) for count in set(taken)}
    return [by_count[count] for count in taken]


def on_device(
    optimizer: Any, group: Group, taken: Sequence[Any], is_first: bool, scale: Scalar, device: torch.device
) -> Scalars:
    def convert(x: Any) -> Scalar:
        is_there = isinstance(x, Tensor) and x.device.type == device.type
        return x.detach().to(device, torch.float64).reshape(()) if is_there else float(x)

    steps = torch.stack(list(taken)).double() + 1 if optimizer._counts_steps else 1.0
    scalars = (
        -scale if group["maximize"] else scale,
        *optimizer._scalars(_converted(group, convert), steps, is_first),
    )
    columns = [x.unbind() if isinstance(x, Tensor) and x.dim() else [x] * len(taken) for x in scalars]
    return list(zip(*columns, strict=True))


def count_step(counts: list[Tensor], skip: Tensor | None) -> None:
    """In place, as a replay needs."""
    steps = counts[0].new_ones(()) if skip is None else (skip == 0).to(counts[0].dtype)
    with torch.inference_mode():  # in which an earlier step may have made them
        add_to_each(counts, steps, alpha=1)
