"""Trains an interatomic potential on energies and forces through the backend, beside stock PyTorch.

The data are generated: jittered crystals of two elements, under a Morse potential. The model is a small
SchNet (Schütt et al., 2017), and takes its forces as usual, with `autograd.grad` inside `forward`.
"""

import argparse
import copy
import statistics
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparse_dispatch as sd

CUTOFF, GAUSSIANS, ELEMENTS = 2.0, 16, 2


class Crystal(NamedTuple):
    positions: Tensor
    elements: Tensor
    pairs: Tensor
    energy: Tensor
    forces: Tensor


def distances_of(positions: Tensor, pairs: Tensor) -> Tensor:
    return (positions[pairs[1]] - positions[pairs[0]]).square().sum(1, keepdim=True).sqrt()


def envelope(distances: Tensor) -> Tensor:
    return (1 - (distances / CUTOFF).square()).square()


def crystal(side: int) -> Crystal:
    lattice = torch.cartesian_prod(*[torch.arange(float(side))] * 3)
    positions = (lattice + 0.08 * torch.randn_like(lattice)).requires_grad_()
    elements = torch.randint(ELEMENTS, (len(positions),))
    pairs = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False).nonzero().t().contiguous()
    distances, depths = distances_of(positions, pairs), 0.5 + 0.25 * elements[pairs].sum(0)[:, None]
    energy = (depths * envelope(distances) * ((1 - (2 * (1.1 - distances)).exp()).square() - 1)).sum() / 2
    return Crystal(positions, elements, pairs, energy.detach(), -torch.autograd.grad(energy, positions)[0])


class Potential(nn.Module):
    """Plain PyTorch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.elements = nn.Embedding(ELEMENTS, width)
        self.centres = nn.Buffer(torch.linspace(0.5, CUTOFF, GAUSSIANS))
        self.filter = nn.Sequential(nn.Linear(GAUSSIANS, width), nn.SiLU(), nn.Linear(width, width))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, positions: Tensor, elements: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        distances, x = distances_of(positions, pairs), self.elements(elements)
        filters = self.filter((-30 * (distances - self.centres).square()).exp()) * envelope(distances)
        energy = self.readout(x.index_add(0, pairs[1], x[pairs[0]] * filters)).sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]


def train(model: nn.Module, data: list[Crystal], steps: int) -> tuple[list[float], float, float]:
    """The losses, the error of the forces on a held-out crystal, and a step's median milliseconds."""
    optimizer, losses, times = torch.optim.Adam(model.parameters(), 3e-3), [], []
    *known, unseen = data
    for step in range(steps):
        start, sample = time.perf_counter(), known[step % len(known)]
        optimizer.zero_grad()
        energy, forces = model(*sample[:3])
        loss = F.mse_loss(forces, sample.forces) + 0.1 * ((energy - sample.energy) / len(forces)).square()
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    error = (model(*unseen[:3])[1] - unseen.forces).norm() / unseen.forces.norm()
    return losses, error.item(), 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--side", type=int, default=12, help="atoms along a crystal's side")
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    if min(options.steps, options.width, options.side - 1) < 1:
        parser.error("--steps and --width must be at least 1, and --side at least 2")

    torch.manual_seed(0)
    data, stock = [crystal(options.side) for _ in range(9)], Potential(options.width)
    losses, error, ms = train(sd.compile(copy.deepcopy(stock)), data, options.steps)
    stock_losses, stock_error, stock_ms = train(stock, data, options.steps)

    print(f"{'':16}{'sparse_dispatch':>16}{'stock PyTorch':>16}")
    for step in sorted({*range(0, options.steps, 25), options.steps - 1}):
        print(f"{f'loss, step {step + 1}':16}{losses[step]:16.4f}{stock_losses[step]:16.4f}")
    print(f"{'error of forces':16}{error:16.1%}{stock_error:16.1%}")
    print(f"{'step, ms':16}{ms:16.2f}{stock_ms:16.2f}")


if __name__ == "__main__":
    main()
