"""Pruned weights in float32: eager F.linear, and a feed-forward block that is sparsified and compiled."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparse_dispatch as sd
from harness import OURS, Comparison, Workload


class Case(NamedTuple):
    side: int  # of a block
    share: float  # that is kept
    rows: int = 1024
    backward: bool = False
    outputs: int = 3072
    inputs: int = 768

    def __str__(self) -> str:
        kept = f"{self.share:.0%} of " + (f"{self.side} x {self.side} blocks" if self.side > 1 else "weights")
        details = [f"{self.rows} row{'s' * (self.rows > 1)}"] * (self.rows != 1024) + [
            "backward"
        ] * self.backward
        return ", ".join(["Linear", kept, *details, *[f"{self.inputs} inputs"] * (self.inputs != 768)])


CASES = [
    Case(32, 0.1),
    Case(32, 0.1, outputs=768, inputs=3072),
    Case(32, 0.5),
    Case(4, 0.1),
    Case(32, 0.1, 16),
    Case(32, 0.1, 1),
    Case(32, 0.1, backward=True),
    Case(1, 0.1),
    Case(1, 0.01),
    Case(1, 0.1, 16),
    Case(1, 0.1, 1),
    Case(1, 0.1, backward=True),
]


# The share that is kept, the rows, and the target.
SERVING = [(0.1, 512, 3.5), (0.1, 1, 3), (0.3, 512, 1.4), (0.5, 1, 1.2), (0.5, 16, 0.95), (0.5, 512, 0.95)]


def pruned(outputs: int, inputs: int, side: int, share: float) -> Tensor:
    count = outputs * inputs // side**2
    kept = (torch.randperm(count) < round(share * count)).view(outputs // side, 1, inputs // side, 1)
    return (torch.randn(outputs // side, side, inputs // side, side) * kept).view(outputs, inputs)


def step(x: Tensor, weight: Tensor, bias: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(F.linear(x, weight, bias), (x, weight, bias), grad)


def _make(case: Case, device: torch.device, scale: int, with_peers: bool) -> Workload:
    side, share, rows, backward, outputs, inputs = case
    dense = pruned(outputs, inputs, side, share).to(device)
    native = dense.to_sparse_csr() if side == 1 else dense.to_sparse_bsr((side, side))
    weights = {OURS: sd.wrap(native.clone())}
    if with_peers:
        weights["torch, dense"] = dense
        if not (backward and side > 1 and dense.is_cpu):  # stock PyTorch lacks that backward
            weights["torch, sparse"] = native
    x, bias = torch.randn(rows * scale, inputs, device=device), torch.randn(outputs, device=device)
    if not backward:
        return Workload({name: partial(F.linear, x, w, bias) for name, w in weights.items()}, [native, x])
    grad, mask = torch.randn(len(x), outputs, device=device), dense != 0
    for leaf in (x, bias, *weights.values()):
        leaf.requires_grad_()
    contenders = {name: partial(step, x, w, bias, grad) for name, w in weights.items()}
    return Workload(
        contenders, [native, x, grad], lambda _, found: [found[0], found[1].to_dense() * mask, found[2]]
    )


def _serving(share: float, rows: int, device: torch.device, scale: int, with_peers: bool) -> Workload:
    dense = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)).requires_grad_(False)
    for layer in dense[::2]:
        layer.weight.copy_(pruned(*layer.weight.shape, 1, share))
    sparse = sd.sparsify(copy.deepcopy(dense.to(device)), report=False)
    models = {OURS: sd.compile(sparse), f"{OURS}, eager": sparse}
    if with_peers:
        models |= {"torch, dense": dense, "Inductor, dense": torch.compile(dense)}
    x = torch.randn(rows * scale, 768, device=device)
    return Workload({name: partial(model, x) for name, model in models.items()}, [*sparse.parameters(), x])


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    for case in CASES:
        yield Comparison(str(case), partial(_make, case, device), 3 if case is CASES[0] else None)
    for share, rows, target in SERVING:
        name = f"Sparsified, {1 - share:.0%} zeros, {rows} row{'s' * (rows > 1)}"
        yield Comparison(name, partial(_serving, share, rows, device), target)
