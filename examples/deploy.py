"""Trains a graph attention network, and packages it to run on any graph without Python.

python examples/deploy.py gat.pt2
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

import sparse_dispatch as sd

FEATURES, CLASSES = 16, 4


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(FEATURES, 32), nn.Linear(32, 2)
        self.classify = nn.Linear(32, CLASSES)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        (source, target), h = edges, self.project(x)
        left, right = self.score(h).tanh().unbind(1)
        weights = (left[source] + right[target]).exp()
        weights = weights / torch.zeros_like(left).index_add(0, target, weights)[target]
        return self.classify(torch.zeros_like(h).index_add(0, target, weights[:, None] * h[source]).relu())


def communities(nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features that only hint at a node's class, edges that mostly stay within one, and the classes."""
    classes = torch.arange(nodes) % CLASSES
    edges = torch.randint(nodes, (2, 40 * nodes))
    is_kept = (classes[edges[0]] == classes[edges[1]]) | (torch.rand(edges.size(1)) < 0.05)
    return torch.randn(nodes, FEATURES) + F.one_hot(classes, FEATURES), edges[:, is_kept], classes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="of the package to write, ending with .pt2")
    path = parser.parse_args().path

    torch.manual_seed(0)
    model, (x, edges, classes) = Attention(), communities(2000)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(model(x, edges), classes).backward()
        optimizer.step()

    program = sd.export(model.eval(), (x, edges), dynamic_shapes=({0: Dim("nodes")}, {1: Dim("edges")}))
    sd.package(program, path)

    # From here on, torch alone would do.
    packaged, (x, edges, classes) = torch._inductor.aoti_load_package(path), communities(50_000)
    scores = packaged(x, edges)
    torch.testing.assert_close(scores, model(x, edges), rtol=1e-4, atol=1e-4)
    print(f"{path} is right on {(scores.argmax(1) == classes).float().mean():.1%} of {len(x):,} new nodes")


if __name__ == "__main__":
    main()
