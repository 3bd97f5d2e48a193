"""Prunes the layers of distilgpt2, sparsifies it, and runs it beside the dense model of its checkpoint."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

import sparse_dispatch as sd

TEXT = "A pruned network keeps only its largest weights, so most of its arithmetic can be skipped. "


def largest_blocks(weight: Tensor, side: int, share: float) -> Tensor:
    """A mask that keeps the square blocks with the largest norms."""
    norms = weight.unflatten(1, (-1, side)).unflatten(0, (-1, side)).square().sum((1, 3))
    kept = torch.zeros(norms.numel(), dtype=torch.bool, device=weight.device)
    kept[norms.flatten().topk(round(share * norms.numel())).indices] = True
    return kept.view_as(norms).repeat_interleave(side, 0).repeat_interleave(side, 1)


def median_ms(run: Callable[[nn.Module], Tensor], models: list[nn.Module], rounds: int) -> list[float]:
    def seconds(model: nn.Module) -> float:
        start = time.perf_counter()
        run(model).flatten()[0].item()  # waits for a GPU
        return time.perf_counter() - start

    times = [[seconds(model) for model in models] for _ in range(rounds)]
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
    parser.add_argument("--block", type=int, default=1, help="the side of a block; 1 is unstructured")
    parser.add_argument("--keep", type=float, default=0.1, help="the share of the weights that stays")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if not 0 <= options.keep <= 1 or min(options.block, options.tokens, options.rounds) < 1:
        parser.error("--keep must lie between 0 and 1, and --block, --tokens and --rounds be at least 1")

    sparse = AutoModelForCausalLM.from_pretrained(options.model).to(options.device).eval()
    width, longest = sparse.config.n_embd, sparse.config.n_positions
    if width % options.block or options.tokens > longest:
        parser.error(f"--block must divide {width}, and --tokens be at most {longest}")
    for layer in sparse.modules():
        if isinstance(layer, Conv1D):
            prune.custom_from_mask(layer, "weight", largest_blocks(layer.weight, options.block, options.keep))
    sd.sparsify(sparse)
    with tempfile.TemporaryDirectory() as folder:
        sparse.save_pretrained(folder)
        dense = AutoModelForCausalLM.from_pretrained(folder).to(options.device).eval()
    sentence = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids
    ids = sentence.repeat(1, options.tokens)[:, : options.tokens].to(options.device)
    hidden = torch.randn(1, options.tokens, width, device=options.device)

    with sd.strict():
        expected, logits = dense(ids).logits, sparse(ids).logits
        largest, difference = expected.abs().max().item(), (logits - expected).abs().max().item()
        print(f"\nLogits reach {largest:.1f}, and differ by at most {difference:.1e}.")
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * largest)
        print(f"\n{f'ms for {options.tokens} tokens':24}{'dense':>14}{'sparse':>10}{'speed-up':>10}")
        for name, run in {
            "feed-forward blocks": lambda model: sum(block.mlp(hidden) for block in model.transformer.h),
            "all layers": lambda model: model.transformer(ids).last_hidden_state,
            "all layers, one token": lambda model: model.transformer(ids[:, :1]).last_hidden_state,
            "with every logit": lambda model: model(ids).logits,
        }.items():
            before, after = median_ms(run, [dense, sparse], options.rounds)
            print(f"{name:24}{before:14.1f}{after:10.1f}{before / after:9.2f}x")


if __name__ == "__main__":
    main()
