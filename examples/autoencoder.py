"""Trains a top-k autoencoder on distilgpt2's activations, as stock PyTorch runs it and as `sd.compile` does.

The model is plain dense code. The text is the reference manual that comes with Python.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import sparse_dispatch as sd

CONTEXT = 128


class TopKAutoencoder(nn.Module):
    def __init__(self, width: int, features: int, k: int) -> None:
        super().__init__()
        self.k, self.encoder, self.decoder = k, nn.Linear(width, features), nn.Linear(features, width)
        with torch.no_grad():
            self.decoder.weight.copy_(self.encoder.weight.T)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.encoder(x - self.decoder.bias).relu()
        values, features = scores.topk(self.k)
        return self.decoder(torch.zeros_like(scores).scatter(-1, features, values))


@torch.no_grad()
def activations(name: str, layer: int, tokens: int, device: torch.device) -> Tensor:
    """Shuffled and centred, with a variance of 1. A context's first token is far larger, and is left out."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(device)
    ids = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    contexts = ids[: len(ids) // CONTEXT * CONTEXT].view(-1, CONTEXT).to(device)
    contexts = contexts[torch.randperm(len(contexts))[: -(-tokens // (CONTEXT - 1))]]
    states = [model(batch, output_hidden_states=True).hidden_states[layer] for batch in contexts.split(16)]
    x = torch.cat(states)[:, 1:].flatten(0, 1)
    x = x[torch.randperm(len(x))] - x.mean(0)
    return x / x.std()


def trainer(model: nn.Module, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)

    def step(x: Tensor) -> float:
        """Returns its seconds."""
        start = time.perf_counter()
        loss = F.mse_loss(forward(x), x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        return time.perf_counter() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="by name or folder")
    parser.add_argument("--layer", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=16384, help="of which an eighth is held out")
    parser.add_argument("--features", type=int, default=6144)
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if not 1 <= options.k <= options.features or min(options.batch, options.steps, options.tokens // 8) < 1:
        parser.error(
            "--k must lie between 1 and --features, --batch and --steps be at least 1, and --tokens 8"
        )

    torch.manual_seed(0)
    x = activations(options.model, options.layer, options.tokens, options.device)
    held_out, training = x.tensor_split([len(x) // 8])
    stock = TopKAutoencoder(x.size(1), options.features, options.k).to(options.device)
    ours = copy.deepcopy(stock)
    steps = trainer(stock, stock), trainer(ours, sd.compile(ours, fullgraph=True))

    print(f"{len(training):,} activations. The share of held-out variance that is unexplained:\n")
    print(f"{'step':>8}{'stock':>10}{'ours':>10}")
    seconds = []
    for number in range(1, options.steps + 1):
        batch = training[torch.randint(len(training), (options.batch,))]
        seconds.append([step(batch) for step in steps])
        if number % 20 == 0 or number in (1, options.steps):
            with torch.no_grad():
                errors = [F.mse_loss(model(held_out), held_out) / held_out.var() for model in (stock, ours)]
            print(f"{number:8}{errors[0]:10.4f}{errors[1]:10.4f}")
    before, after = (1000 * statistics.median(column) for column in zip(*seconds, strict=True))
    print(f"{'ms':>8}{before:10.1f}{after:10.1f}   {before / after:.2f}x, with the optimizer")


if __name__ == "__main__":
    main()
