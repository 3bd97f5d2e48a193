"""Eager F.linear with a pruned weight and a bias, in float32."""

from functools import partial

import torch
import torch.nn.functional as F

import harness
import sparse_dispatch as sd

# Outputs, inputs, the side of a block, the share that is kept, and the rows of the input.
CASES = [
    (3072, 768, 32, 0.1, 1024),
    (768, 3072, 32, 0.1, 1024),
    (3072, 768, 32, 0.5, 1024),
    (3072, 768, 4, 0.1, 1024),
    (3072, 768, 32, 0.1, 16),
    (3072, 768, 32, 0.1, 1),
    (3072, 768, 1, 0.1, 1024),
    (768, 3072, 1, 0.1, 1024),
    (3072, 768, 1, 0.05, 1024),
    (3072, 768, 1, 0.01, 1024),
    (3072, 768, 1, 0.1, 16),
    (3072, 768, 1, 0.1, 1),
]
PEERS = ["Dense", "torch BSR or CSR"]


def pruned(outputs: int, inputs: int, side: int, share: float) -> torch.Tensor:
    count = outputs * inputs // side**2
    kept = (torch.randperm(count) < round(share * count)).view(outputs // side, 1, inputs // side, 1)
    return (torch.randn(outputs // side, side, inputs // side, side) * kept).view(outputs, inputs)


def step(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, grad: torch.Tensor) -> tuple:
    return torch.autograd.grad(F.linear(x, weight, bias), (x, weight, bias), grad)


def forward_times(x: torch.Tensor, weights: dict, bias: torch.Tensor, seconds: float) -> dict[str, float]:
    contenders = {name: partial(F.linear, x, weight, bias) for name, weight in weights.items()}
    harness.check_agreement({name: [run()] for name, run in contenders.items()})
    return harness.median_ms(contenders, seconds)


def training_times(x: torch.Tensor, weights: dict, bias: torch.Tensor, seconds: float) -> dict[str, float]:
    x, bias, grad = x.requires_grad_(), bias.requires_grad_(), torch.randn(len(x), len(bias), device=x.device)
    mask, contenders, results = weights["Dense"] != 0, {}, {}
    for name, weight in weights.items():
        run = partial(step, x, weight.requires_grad_(), bias, grad)
        try:
            by_x, by_weight, by_bias = run()
        except RuntimeError:  # stock PyTorch lacks the backward of some layouts
            if name != PEERS[1]:
                raise
            continue
        contenders[name], results[name] = run, [by_x, by_weight.to_dense() * mask, by_bias]
    harness.check_agreement(results)
    return harness.median_ms(contenders, seconds)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)), help="lines, from 0")
    parser.add_argument("--backward", action="store_true", help="time all three gradients too")
    options = parser.parse_args()
    device, measure = options.device, training_times if options.backward else forward_times
    title = "Eager F.linear" + ", forward and backward" * options.backward
    table = harness.Table(title, device, ["Weight", "Blocks", "Kept", "Rows"], PEERS)
    torch.manual_seed(0)
    for outputs, inputs, side, share, rows in (CASES[i] for i in options.cases):
        dense = pruned(outputs, inputs, side, share).to(device)
        native = dense.to_sparse_csr() if side == 1 else dense.to_sparse_bsr((side, side))
        weights = {PEERS[0]: dense, PEERS[1]: native, harness.OURS: sd.wrap(native.clone())}
        x, bias = torch.randn(rows, inputs, device=device), torch.randn(outputs, device=device)
        labels = [f"{outputs} × {inputs}", f"{side} × {side}" if side > 1 else "none", f"{share:.0%}", rows]  # noqa: RUF001
        table.add(labels, measure(x, weights, bias, options.seconds))


if __name__ == "__main__":
    main()
