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


def network(draw, nodes, edges, width, depth):
    """As `program`, for matrices, with products. Its operands are two tables, features, weights and a bias."""
    if not depth:
        which, ids = draw.choice([0, 0, 1, 2]), draw.choice(edges)
        return lambda x: x[which] if which == 2 else x[which][ids]
    a, b = (
        network(draw, nodes, edges, width, draw.randrange(depth) if side else depth - 1) for side in range(2)
    )
    unary, binary, ids = draw.choice([*UNARY, F.softplus, F.gelu]), draw.choice(BINARY), draw.choice(edges)
    how, heads = draw.choice(["sum", "mean"]), draw.choice([n for n in (1, 2, 3, 4) if width % n == 0])

    def attention(scores, values):
        scores = scores.unflatten(1, (heads, -1)).sum(2, keepdim=True)
        powers = (scores - scatter(scores.detach(), ids, nodes, "amax")[ids]).exp()
        weights = powers / (scatter(powers, ids, nodes, "sum") + 1e-16)[ids]
        return (weights * values.unflatten(1, (heads, -1))).flatten(1)

    return draw.choice(
        [
            lambda x: unary(a(x) @ x[3][:width, :width]),
            lambda x: a(x) @ x[3][width:, width:] - b(x),
            lambda x: F.linear(torch.cat([a(x), b(x)], 1), x[3][:width], x[4]),
            lambda x: binary(*(torch.cat([a(x), a(x) - b(x)], 1) @ x[3]).chunk(2, 1)),
            lambda x: (a(x) @ x[3][:width, :1]).tanh() * b(x),
            lambda x: binary(a(x), b(x)),
            lambda x: F.layer_norm(a(x) + x[2], [width], x[3][0, :width], x[4], eps=0.1),
            lambda x: (a(x) * b(x)).sum(1, keepdim=True).sin() * a(x),
            lambda x: attention(a(x), b(x)),
            lambda x: (scatter(a(x), ids, nodes, how) @ x[3][width:, :width])[edges[0]] + b(x),
        ]
    )


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("seed", SEEDS)
def test_networks_and_second_derivatives(lowered, monkeypatch, seed, order):
    draw = random.Random(f"{seed} {order}")
    torch.manual_seed(seed)
    nodes, count, width = draw.randint(2, 30), draw.choice([1, 50, 200, 1500]), draw.choice([3, 9, 12, 16])
    if draw.random() < 0.5:  # the nodes get tiles too
        monkeypatch.setattr("sparse_dispatch.lowering.passes.edges.forms._CACHED_BYTES", 0)
    edges = list((torch.rand(2, count) ** draw.choice([1, 9]) * nodes).long())
    messages = network(draw, nodes, edges, width, draw.randint(1, 4 - order))
    how = draw.choice(["sum", "mean", "amax", "amin"])
    shapes = (nodes, width), (nodes, width), (count, width), (2 * width, 2 * width), (width,)

    def function(*x):
        out = scatter(messages(x) + x[2][:, :1], edges[1], nodes, how)
        out = (torch.cat([out, x[0]], 1) @ x[3]).sin() * sum(operand.mean() for operand in x)
        return out if order == 1 else torch.autograd.grad(out.square().sum(), x[0], create_graph=True)[0]

    operands = (torch.randn(shape, dtype=torch.float64) / 2 for shape in shapes)
    agree(compiled(function, dynamic=draw.random() < 0.25), *operands, oracle=function)
