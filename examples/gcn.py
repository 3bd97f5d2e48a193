"""Trains a two-layer GCN (Kipf and Welling, 2017) through the backend, beside stock PyTorch.

The .npz file holds `edge_index` (2 x edges, both directions), the features as CSR (`x_indptr`, `x_indices`,
`x_data`, `x_shape`), `labels`, and the node ids `train_idx` and `test_idx`.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparse_dispatch as sd

KEYS = ("edge_index", "x_indptr", "x_indices", "x_data", "x_shape", "labels", "train_idx", "test_idx")


class GCN(nn.Module):
    """Plain PyTorch on native sparse tensors."""

    def __init__(self, adjacency: Tensor, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.adjacency = nn.Buffer(adjacency)
        self.first = nn.Parameter(nn.init.xavier_uniform_(torch.empty(features, hidden)))
        self.second = nn.Parameter(nn.init.xavier_uniform_(torch.empty(hidden, classes)))
        self.first_bias, self.second_bias = (
            nn.Parameter(torch.zeros(hidden)),
            nn.Parameter(torch.zeros(classes)),
        )

    def forward(self, x: Tensor) -> Tensor:
        values = F.dropout(x.values(), 0.5, self.training)
        x = torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), values, x.shape)
        h = F.dropout(F.relu(self.adjacency @ (x @ self.first) + self.first_bias), 0.5, self.training)
        return self.adjacency @ (h @ self.second) + self.second_bias


def load(path: Path) -> dict[str, Tensor]:
    try:
        with np.load(path) as file:
            if missing := [key for key in KEYS if key not in file]:
                sys.exit(f"{path} lacks the arrays {', '.join(missing)}")
            return {key: torch.from_numpy(file[key]) for key in KEYS}
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"cannot read {path} as an .npz file: {error}")


def normalised_adjacency(edges: Tensor, nodes: int) -> Tensor:
    ids = torch.cat([edges, torch.arange(nodes).expand(2, -1)], 1)
    scale = ids[0].bincount().rsqrt()
    return torch.sparse_coo_tensor(
        ids, scale[ids].prod(0), (nodes, nodes), check_invariants=True
    ).to_sparse_csr()


def normalised_features(data: dict[str, Tensor]) -> Tensor:
    offsets, values, shape = data["x_indptr"], data["x_data"], data["x_shape"].tolist()
    row = torch.repeat_interleave(offsets.diff())
    totals = values.new_zeros(shape[0]).index_add_(0, row, values)
    return torch.sparse_csr_tensor(
        offsets, data["x_indices"], values / totals[row], shape, check_invariants=True
    )


def train(
    model: nn.Module, x: Tensor, data: dict[str, Tensor], epochs: int, seed: int
) -> tuple[list[float], float, float]:
    """The losses, the test accuracy, and the median milliseconds of a step."""
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    labels, train_ids, test_ids = data["labels"], data["train_idx"], data["test_idx"]
    losses, times = [], []
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x)[train_ids], labels[train_ids])
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    with torch.no_grad():
        right = model.eval()(x).argmax(1)[test_ids] == labels[test_ids]
    return losses, right.float().mean().item(), 1000 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")

    data = load(options.file)
    x = normalised_features(data)
    torch.manual_seed(options.seed)
    adjacency = normalised_adjacency(data["edge_index"], len(x))
    stock = GCN(adjacency, x.size(1), options.hidden, int(data["labels"].max()) + 1)
    ours = GCN(adjacency, x.size(1), options.hidden, len(stock.second_bias))
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        mine.detach().copy_(theirs.detach())
    # With fallback_random, both models draw the same dropout masks, so their losses can be compared.
    ours = torch.compile(ours, backend="sparse_dispatch", fullgraph=True, options={"fallback_random": True})

    with sd.strict():
        losses, accuracy, ms = train(ours, x, data, options.epochs, options.seed)
    stock_losses, stock_accuracy, stock_ms = train(stock, x, data, options.epochs, options.seed)

    print(f"{'':16}{'sparse_dispatch':>16}{'stock PyTorch':>16}")
    for epoch in sorted({*range(0, options.epochs, 25), options.epochs - 1}):
        print(f"{f'loss, epoch {epoch + 1}':16}{losses[epoch]:16.4f}{stock_losses[epoch]:16.4f}")
    print(f"{'test accuracy':16}{accuracy:16.1%}{stock_accuracy:16.1%}")
    print(f"{'step, ms':16}{ms:16.2f}{stock_ms:16.2f}")


if __name__ == "__main__":
    main()
