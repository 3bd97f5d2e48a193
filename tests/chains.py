"""Random programs over sparse tensors of every form."""

import math

import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from support import COO, LAYOUTS, close, dense64, in_layout, stored_mask

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 6, 6)


def random_tensor(chance, shape=None):
    """Wrapped, in float64. COO is unsorted, and has duplicates and stored zeros."""
    if shape is None:
        shape = [chance.choice(SIZES) for _ in range(chance.choice((1, 2, 2, 2, 3, 3, 4)))]
    sparse_dims = chance.choice([len(shape)] * 2 + [chance.randint(min(len(shape), 1), len(shape))])
    nnz = chance.randint(0, math.prod(shape[:sparse_dims]))
    ids = torch.tensor(
        [[chance.randrange(n) for _ in range(nnz)] for n in shape[:sparse_dims]], dtype=torch.int64
    )
    values = torch.randn(nnz, *shape[sparse_dims:], dtype=torch.float64)
    values[::5] = 0
    a = sd.wrap(torch.sparse_coo_tensor(ids.view(sparse_dims, nnz), values, shape))
    layout = chance.choice(LAYOUTS) if sparse_dims > 1 else COO
    return in_layout(a, layout) if layout != COO else a


class Steps:
    """Each method draws a step for a tensor of this shape: a function, then its other operands."""

    def __init__(self, chance, shape):
        self.chance, self.shape, self.rank = chance, tuple(shape), len(shape)
        self.dim, self.other_dim = chance.randrange(self.rank), chance.randrange(self.rank)
        self.size, self.keepdim = shape[self.dim], chance.random() < 0.5
        self.dims = chance.sample(range(self.rank), chance.randint(1, self.rank))

    def _operand(self, shape):
        if self.chance.random() < 0.6:
            return random_tensor(self.chance, shape)
        return torch.randn(shape, dtype=torch.float64)

    def _grown(self):
        grown = [self.chance.choice(SIZES) if n == 1 else n for n in self.shape]
        return [2] * (self.rank < 4 and self.chance.random() < 0.5) + grown

    def _fitting(self):
        shape = [self.chance.choice([1, n, n]) for n in self._grown()]
        return self._operand(shape[self.chance.randrange(len(shape)) * (self.chance.random() < 0.3) :])

    def _index(self, size):
        kinds = [
            slice(None),
            slice(self.chance.randint(-3, 3), self.chance.choice([None, -1, 3]), self.chance.randint(1, 2)),
        ]
        if size:
            kinds += [
                self.chance.randrange(-size, size),
                torch.randint(-size, size, self.chance.choice([(2,), (3, 1)])),
            ]
        return self.chance.choice(kinds)

    def unary(self):
        return (
            self.chance.choice([torch.sin, torch.tanh, torch.neg, torch.square, F.gelu, lambda x: x * 3]),
        )

    def binary(self):
        return self.chance.choice(
            [torch.add, torch.sub, torch.mul, torch.mul, torch.maximum]
        ), self._fitting()

    def reflected(self):
        function = self.chance.choice([torch.sub, torch.mul])
        return lambda x, y: function(y, x), self._fitting()

    def where(self):
        return lambda x, y, z: torch.where(y > 0, x, z), self._operand(self.shape), self._fitting()

    def in_place(self):
        return lambda x, y: x.clone().mul_(y).neg_(), self._operand(self.shape)

    def convert(self):
        layout = self.chance.choice(LAYOUTS)
        # Blocks would add stored zeros, whose gradient does not reach the operand anyway.
        return (lambda x: in_layout(x, layout) if sd.is_sparse(x) and x.dim() - x.dense_dim() > 1 else x,)

    def expand(self):
        shape = self._grown()
        return (lambda x: x.expand(shape),)

    def permute(self):
        order = self.chance.sample(range(self.rank), self.rank)
        return (lambda x: x.permute(order),)

    def reshape(self):
        shape = self.chance.sample(self.shape, self.rank)
        first, last = sorted((self.dim, self.other_dim))
        steps = [lambda x: x.reshape(shape), lambda x: x.flatten(first, last), lambda x: x.squeeze(first)]
        return (self.chance.choice(steps + [lambda x: x.unsqueeze(last + self.keepdim)] * (self.rank < 4)),)

    def index(self):
        key = [self._index(size) for size in self.shape[: self.chance.randint(1, self.rank)]]
        if self.chance.random() < 0.3:
            key.insert(self.chance.randint(0, len(key)), None)
        return (lambda x: x[tuple(key)],)

    def mask(self):
        mask = torch.rand(self.shape[self.dim : self.dim + self.chance.randint(1, 2)]) < 0.5
        return (lambda x: x[(*[slice(None)] * self.dim, mask)],)

    def cat(self):
        shape = [self.chance.choice(SIZES) if d == self.dim else n for d, n in enumerate(self.shape)]
        return lambda x, y: torch.cat([x, y], self.dim), self._operand(shape)

    def stack(self):
        return lambda x, y: torch.stack([y, x], self.dim).flatten(0, int(self.rank > 3)), self._operand(
            self.shape
        )

    def move(self):
        return (
            self.chance.choice(
                [
                    lambda x: x.flip(self.dims),
                    lambda x: x.roll(2, self.dim),
                    lambda x: x.chunk(2, self.dim)[-1],
                ]
            ),
        )

    def triangle(self):
        if self.dim == self.other_dim:
            return self.unary()
        offset = self.chance.randint(-1, 1)
        return (
            self.chance.choice(
                [lambda x: x.tril(offset), lambda x: x.diagonal(offset, self.dim, self.other_dim)]
            ),
        )

    def reduce(self):
        functions = [
            torch.sum,
            lambda x, *rest: torch.linalg.vector_norm(x, 2, *rest),
            lambda x, *_: x.prod(self.dim),
        ]
        if 0 not in self.shape:
            functions += [
                torch.mean,
                torch.amax,
                torch.amin,
                lambda x, dims, keepdim: x.var(dims, False, keepdim),
            ]
            functions += [
                lambda x, *_: (found := x.max(self.dim, self.keepdim)).values * (found.indices.to_dense() + 1)
            ]
        function = self.chance.choice(functions)
        return (lambda x: function(x, self.dims, self.keepdim),)

    def matmul(self):
        batch = self.chance.choice([(), (1,), self.shape[:-2]])
        if self.chance.random() < 0.5:
            return torch.matmul, self._operand(
                self.chance.choice([(*batch, self.shape[-1], 2), self.shape[-1:]])
            )
        return lambda x, y: y @ x, self._operand((*batch, 4, self.shape[-2:][0]))

    def einsum(self):
        sizes = dict(zip("abcdefgh", self.shape, strict=False))
        mine, sizes["z"] = "".join(sizes), 2
        theirs = self.chance.sample(sorted(sizes), self.chance.randint(1, min(len(sizes), 3)))
        both = sorted({*mine, *theirs})
        output = self.chance.sample(both, self.chance.randint(0, min(len(both), 4)))
        equation = f"{mine},{''.join(theirs)}->{''.join(output)}"
        return lambda x, y: torch.einsum(equation, x, y), self._operand([sizes[c] for c in theirs])


NAMES = [name for name in vars(Steps) if not name.startswith("_")]


def random_program(chance, length):
    """A function, its operands, and the names of its steps."""
    torch.manual_seed(chance.randrange(2**31))
    operands, steps, names = [random_tensor(chance)], [], []
    x = dense64(operands[0])
    while len(steps) < length and 0 < x.dim() < 6:
        names.append(chance.choice(NAMES))
        function, *others = getattr(Steps(chance, x.shape), names[-1])()
        x = function(x, *map(dense64, others))
        steps.append((function, len(operands), len(others)))
        operands += others

    def program(*tensors):
        x = tensors[0]
        for function, start, count in steps:
            x = function(x, *tensors[start : start + count])
        return x

    return program, operands, names


def check_program(program, operands, prepare=lambda function: function):
    leaves = [x.detach().clone().requires_grad_() for x in operands]
    twins = [dense64(x).requires_grad_() for x in operands]
    with sd.strict():
        result, expected = prepare(program)(*leaves), program(*twins)
        close(result, expected)
        if sd.is_sparse(result) and result.is_coalesced():
            assert result._pattern.checked().is_coalesced
        weight = torch.randn_like(expected)
        grads = torch.autograd.grad(result.to_dense(), leaves, weight, allow_unused=True)
    oracles = torch.autograd.grad(expected, twins, weight, materialize_grads=True)
    for x, grad, oracle in zip(operands, grads, oracles, strict=True):
        if grad is not None:
            assert grad.layout == x.layout
            assert not (sd.is_sparse(x) and dense64(grad)[~stored_mask(x)].any())
        kept = stored_mask(x) if sd.is_sparse(x) else ...
        actual = torch.zeros_like(oracle) if grad is None else dense64(grad)
        torch.testing.assert_close(actual[kept], oracle[kept], rtol=1e-9, atol=1e-9)
