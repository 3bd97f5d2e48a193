"""Random message passing on random graphs, against eager mode in float64."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from support import agree, compiled

SEEDS = range(*map(int, os.environ.get("FUSION_SEEDS", "0:5").split(":")))
UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.neg,
    torch.sin,
    torch.square,
    F.silu,
    F.elu,
    lambda x: F.leaky_relu(x, 0.1),
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(a > 0, a, b),
]


def scatter(x, ids, rows, how):
    index = ids.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
    return x.new_zeros(rows, *x.shape[1:]).scatter_reduce(0, index, x, how, include_self=False)


def program(draw, nodes, edges, depth):
    """A function of the operands that gives a value for each edge."""
    kind, ids = draw.choice(["unary", "binary", "binary", "dot", "softmax", "reduced"]), draw.choice(edges)
    if not depth:
        which = draw.choice([0, 0, 1, 1, 2, 3, 4])
        return lambda x: x[which][ids] if which < 3 else x[which]
    a, b = (program(draw, nodes, edges, draw.randrange(depth) if side else depth - 1) for side in range(2))
    unary, binary, how = draw.choice(UNARY), draw.choice(BINARY), draw.choice(["sum", "mean"])

    def softmax(s):
        powers = (s - scatter(s.detach(), ids, nodes, "amax")[ids]).exp()
        return powers / (scatter(powers, ids, nodes, "sum") + 1e-16)[ids]

    return {
        "unary": lambda x: unary(a(x)),
        "binary": lambda x: binary(a(x), b(x)),
        "dot": lambda x: a(x).sum(-1, keepdim=True) * b(x),
        "softmax": lambda x: softmax(a(x).sum(-1, keepdim=True)) * b(x),
        "reduced": lambda x: scatter(a(x), ids, nodes, how)[edges[0]] + b(x),
    }[kind]


@pytest.mark.parametrize("seed", SEEDS)
def test_against_eager(lowered, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    nodes, count = draw.randint(2, 30), draw.choice([1, 50, 200, 5000])
    heads, width = draw.choice([1, 2, 4]), draw.choice([1, 3, 8, 20])
    edges = list((torch.rand(2, count) ** draw.choice([1, 9]) * nodes).long())  # skewed, or not
    messages, how = (
        program(draw, nodes, edges, draw.randint(1, 3)),
        draw.choice(["sum", "mean", "amax", "amin"]),
    )
    shapes = [
        (nodes, heads, width),
        (nodes, heads, width),
        (nodes, heads, 1),
        (count, heads, 1),
        (count, 1, 1),
    ]

    def function(*x):
        # Only the last term differs between duplicates, so that no maximum is a near tie.
        out = scatter(messages(x) * x[0][edges[0]] + x[4], edges[1], nodes, how)
        return out + sum(operand.mean() for operand in x)

    agree(compiled(function), *(torch.randn(shape, dtype=torch.float64) for shape in shapes), oracle=function)
