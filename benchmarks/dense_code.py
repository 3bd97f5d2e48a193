"""Code with no sparse tensor in it, whose work is mostly on zeros: forward and backward, in float32."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import prune

import sparse_dispatch as sd
from harness import OURS, Comparison, Workload

Program = tuple[Callable[..., Tensor], Sequence[Tensor]]
EXPERTS, WIDTH, HIDDEN = 16, 256, 512


def _trained(*shape: int, deviation: float = 0.05) -> Tensor:
    return (deviation * torch.randn(shape)).requires_grad_()


def one_hot(scale: int) -> Program:
    def embed(ids: Tensor, table: Tensor) -> Tensor:
        return F.one_hot(ids, len(table)).float() @ table

    return embed, [torch.randint(8192, (1024 * scale,)), _trained(8192, 128)]


def autoencoder(scale: int) -> Program:
    """Its decoder is laid out as that of an `nn.Linear`."""

    def reconstruct(x: Tensor, encoder: Tensor, decoder: Tensor) -> Tensor:
        scores = F.linear(x, encoder)
        kept = scores.topk(32)
        return F.linear(torch.zeros_like(scores).scatter(-1, kept.indices, kept.values.relu()), decoder)

    return reconstruct, [torch.randn(4 * scale, 64, 512), _trained(8192, 512), _trained(512, 8192)]


def _expert_operands(tokens: int) -> list[Tensor]:
    shapes = (EXPERTS, WIDTH), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    return [_trained(tokens, WIDTH, deviation=1), *(_trained(*shape) for shape in shapes)]


def dispatched_experts(scale: int) -> Program:
    """Each token goes to one expert, which has room for twice its share."""
    room = 256 * scale

    def layer(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
        best = F.linear(x, router).softmax(1).max(1)
        routed = F.one_hot(best.indices, EXPERTS)
        place = (routed.cumsum(0) * routed).sum(1) - 1
        dispatch = (
            routed[:, :, None] * (place[:, None, None] == torch.arange(room, device=x.device))
        ).float()
        results = F.silu(torch.einsum("tec,td->ecd", dispatch, x) @ up) @ down
        return torch.einsum("tec,ecd->td", best.values[:, None, None] * dispatch, results)

    return layer, _expert_operands(2048 * scale)


def all_experts(scale: int) -> Program:
    """Each is computed for every token, and two are used."""

    def layer(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
        logits = F.linear(x, router)
        kept = logits.topk(2)
        gates = torch.full_like(logits, -torch.inf).scatter(1, kept.indices, kept.values).softmax(1)
        return (gates.T[:, :, None] * (F.silu(x @ up) @ down)).sum(0)

    return layer, _expert_operands(512 * scale)


def _written_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return (q @ k.mT / 8).masked_fill(~mask, -torch.inf).softmax(-1) @ v


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask)


def attention(attend: Callable[..., Tensor], sees: Callable[[Tensor, Tensor], Tensor], scale: int) -> Program:
    keys = torch.arange(2048)
    return attend, [*(_trained(scale, 4, 2048, 64, deviation=1) for _ in "qkv"), sees(keys[:, None], keys)]


def _window(query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & ((key > query - 64) | (key < 4))


def pruned(zeros: float, scale: int) -> Program:
    model = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
    for layer in (model[0], model[2]):
        prune.random_unstructured(layer, "weight", zeros)
    return model, [torch.randn(512 * scale, 768)]


PROGRAMS: dict[str, tuple[Callable[[int], Program], float | None]] = {
    "one_hot @ W": (one_hot, 20),
    "Top-k autoencoder": (autoencoder, 2.3),
    "Experts by a dispatch tensor": (dispatched_experts, 3.5),
    "Experts, all computed": (all_experts, 3.5),
    "Attention, 3% of a dense mask": (partial(attention, _fused, _window), 3.5),
    "Attention written out, 3% of a mask": (partial(attention, _written_out, _window), 3.5),
    "Attention, causal dense mask": (partial(attention, _fused, torch.ge), None),
    "Attention, mask mostly true": (partial(attention, _fused, lambda i, j: (i + j) % 10 > 0), 0.97),
    "Prune hooks, 90% zeros": (partial(pruned, 0.9), 2.5),
    "Prune hooks, mask mostly true": (partial(pruned, 0.1), 0.97),
}


def _step(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], leaves: Sequence[Tensor]
) -> list[Tensor]:
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output.square().mean(), leaves)]


def _workload(make: Callable[[int], Program], device: torch.device, scale: int, with_peers: bool) -> Workload:
    with device:
        function, inputs = make(scale)
    held = list(function.parameters()) if isinstance(function, nn.Module) else []
    functions: dict[str, Any] = {OURS: sd.compile(function, fullgraph=True)}
    if with_peers:
        functions |= {"torch": function, "Inductor": torch.compile(function, fullgraph=True)}
    leaves = [x for x in (*inputs, *held) if x.requires_grad]
    return Workload(
        {name: partial(_step, f, inputs, leaves) for name, f in functions.items()}, [*inputs, *held]
    )


def comparisons(_: list[Path], device: torch.device) -> Iterator[Comparison]:
    for name, (make, target) in PROGRAMS.items():
        yield Comparison(name, partial(_workload, make, device), target)
