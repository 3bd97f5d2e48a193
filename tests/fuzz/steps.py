"""The steps of which random programs are made."""

import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from fuzz.operands import SIZES, WIDTHS, random_dense, random_sparse
from support import LAYOUTS, TOLERANCE, dense64, in_layout, stored_mask


def _reduced_terms(a, x, stored, how):
    """torch.sparse.mm(a, x, how) on a dense `a`. The first of equal terms wins."""
    terms, stored = a[:, :, None] * x, stored[:, :, None]
    if how == "mean":
        return terms.where(stored, 0).sum(1) / stored.sum(1).clamp_min(1)
    sign = 1 if how == "amax" else -1
    return (sign * terms).where(stored, -torch.inf).max(1).values.where(stored.any(1), 0) * sign


class Steps:
    """Each method draws a step for a tensor of this shape: a function, then its other operands."""

    def __init__(self, chance, shape, dtype):
        self.chance, self.shape, self.rank, self.dtype = chance, tuple(shape), len(shape), dtype
        self.dim, self.other_dim = chance.randrange(self.rank), chance.randrange(self.rank)
        self.size, self.keepdim = shape[self.dim], chance.random() < 0.5
        self.dims = chance.sample(range(self.rank), chance.randint(1, self.rank))

    def _dense(self, shape):
        return random_dense(self.chance, shape, self.dtype)

    def _sparse(self, shape, hybrid=True):
        return random_sparse(self.chance, shape, self.dtype, hybrid)

    def _operand(self, shape):
        return self._sparse(shape) if self.chance.random() < 0.6 else self._dense(shape)

    def _grown(self):
        grown = [self.chance.choice(SIZES) if n == 1 else n for n in self.shape]
        return [2] * (self.rank < 4 and self.chance.random() < 0.5) + grown

    def _fitting_shape(self):
        shape = [self.chance.choice([1, n, n]) for n in self._grown()]
        return shape[self.chance.randrange(len(shape)) * (self.chance.random() < 0.3) :]

    def _fitting(self):
        return self._operand(self._fitting_shape())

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
        return (
            lambda x: (
                in_layout(x, layout, self.shape) if sd.is_sparse(x) and x.dim() - x.dense_dim() > 1 else x
            ),
        )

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
        if self.dtype not in TOLERANCE:  # a sum over one operand alone gives dense integers an erratic dtype
            output += sorted(({*mine} ^ {*theirs}) - {*output})
        equation = f"{mine},{''.join(theirs)}->{''.join(output)}"
        return lambda x, y: torch.einsum(equation, x, y), self._operand([sizes[c] for c in theirs])

    def activation(self):
        functions = [torch.relu, torch.abs, F.silu, torch.expm1, torch.sign, torch.conj, torch.sigmoid]
        functions += [lambda x: F.leaky_relu(x, 0.25), lambda x: x.clamp(-0.3, 0.7), lambda x: x**3]
        functions += [lambda x: x / 4, lambda x: x - 1, torch.logical_not, lambda x: x * (x != 0)]
        return (self.chance.choice(functions),)

    def twice(self):
        """Its operand has two uses, whose gradients add."""
        first, last = self.dim, self.other_dim
        functions = [
            lambda x: x * x + x,
            lambda x: x - x.flip(self.dims),
            lambda x: x * x.sum(self.dims, True),
        ]
        functions += [lambda x: x.unsqueeze(0).transpose(0, 1).squeeze(1) * x.roll(1, last)]
        functions += [lambda x: x + x.transpose(first, last)] * (self.size == self.shape[last])
        return (self.chance.choice(functions),)

    def divide(self):
        return lambda x, y: x / (y.abs() + 1), self._dense(self._fitting_shape())

    def logic(self):
        functions = [torch.logical_and, torch.logical_or, torch.bitwise_xor, torch.bitwise_and, torch.minimum]
        return self.chance.choice(functions), self._fitting()

    def accumulate(self):
        alpha = self.chance.choice([1, -1, 2])
        functions = [
            lambda x, y: y.clone().add_(x, alpha=alpha),
            lambda x, y: torch.add(y * 2, x, alpha=alpha),
        ]
        return self.chance.choice(functions), self._dense(self.shape)

    def fill(self):
        mask = torch.rand([self.chance.choice([1, n]) for n in self.shape]) < 0.3
        return (lambda x: x.masked_fill(mask.to(x.device), 0),)

    def select(self):
        if not self.size:
            return self.unary()
        index, start = (
            torch.randint(self.size, (self.chance.choice(SIZES),)),
            self.chance.randrange(self.size),
        )
        counts = [1 + (dim == self.dim) for dim in range(self.rank)]
        functions = [
            lambda x: x.index_select(self.dim, index.to(x.device)),
            lambda x: x.narrow(self.dim, start, 1),
        ]
        return (self.chance.choice([*functions, lambda x: x.repeat(counts), lambda x: x.diag_embed()]),)

    def gather(self):
        if 0 in self.shape:
            return self.unary()
        shape = [self.chance.choice(SIZES) if d == self.dim else n for d, n in enumerate(self.shape)]
        index = torch.randint(self.size, shape)
        functions = [
            lambda x: x.gather(self.dim, index.to(x.device)),
            lambda x: x.take_along_dim(index.to(x.device), self.dim),
            lambda x: x.take(index.to(x.device)),
        ]
        return (self.chance.choice(functions),)

    def pad(self):
        widths = [self.chance.randint(-1, 2) for _ in range(2 * self.chance.randint(1, self.rank))]
        return (lambda x: F.pad(x, widths),)

    def scan(self):
        functions = [lambda x: x.cumsum(self.dim)]
        functions += [lambda x: x.logsumexp(self.dims, self.keepdim)] * (0 not in self.shape)
        return (self.chance.choice(functions),)

    def order(self):
        """Ties may share a gradient in any way, so these only scale the operand."""
        if 0 in self.shape:
            return self.unary()
        k = self.chance.randint(1, self.size)
        function = self.chance.choice(
            [
                lambda x: x.sort(dim=self.dim, descending=self.keepdim).values,
                lambda x: x.topk(k, self.dim, self.keepdim).values.sum(self.dim, True),
                lambda x: x.kthvalue(k, self.dim, True).values,
                lambda x: x.median(self.dim, True).values,
            ]
        )
        return (lambda x: x * function(x.detach()),)

    def normalise(self):
        if self.dtype not in TOLERANCE:  # dense tensors refuse it, unless they are empty
            return self.unary()
        order = self.chance.choice([1, 2, 3])
        functions = [lambda x: F.normalize(x, order, self.dim, 0.5), lambda x: x.softmax(self.dim)]
        return (self.chance.choice(functions),)

    def spread(self):
        functions = [torch.kron] + [torch.block_diag] * (self.rank < 3) + [torch.outer] * (self.rank == 1)
        function = self.chance.choice(functions)  # the dense kron fails on some strides
        return lambda x, y: function(
            *(t.clone(memory_format=torch.contiguous_format) for t in (x, y))
        ), self._operand([2] * min(self.rank, 2))

    def layer(self):
        outputs, activation = (
            self.chance.choice(WIDTHS),
            self.chance.choice([torch.relu, torch.tanh, torch.neg]),
        )
        weight, bias = self._operand((outputs, self.shape[-1])), self._dense((outputs,))
        return lambda x, w, b: activation(F.linear(x, w, b)), weight, bias

    def convolve(self):
        """As a graph layer does, whose products may change places and take in what follows."""
        rows, outputs = self.chance.choice(SIZES), self.chance.choice(WIDTHS)
        a, w = self._sparse((rows, self.shape[-2:][0])), self._dense((self.shape[-1], outputs))
        functions = [lambda x, a, w, b: (a @ x @ w + b).relu(), lambda x, a, w, b: (a @ (x @ w)).tanh() * b]
        functions += [lambda x, a, w, b: torch.addmm(b, a, x @ w, beta=2, alpha=-1)]
        return self.chance.choice(functions), a, w, self._dense((outputs,))

    def _stored_matrix(self, rows, columns):
        a = self._sparse((rows, columns), hybrid=False)
        return a, stored_mask(a)

    def sample(self):
        columns = self.chance.choice(SIZES)
        (a, stored), q = self._stored_matrix(self.shape[0], columns), self._dense((self.shape[-1], columns))

        def sampled_addmm(x, a, q):
            if sd.is_sparse(a):
                return torch.sparse.sampled_addmm(a, x.to_dense(), q, beta=2)
            return torch.addmm(a, x, q, beta=2).where(stored, 0)

        return self.chance.choice([sampled_addmm, lambda x, a, q: (x.to_dense() @ q).tanh() * a]), a, q

    def attend(self):
        a, stored = self._stored_matrix(self.chance.choice(SIZES), self.shape[-2:][0])

        if not a.is_floating_point():
            return self.unary()

        def attend(x, a):
            if sd.is_sparse(a):
                return torch.sparse.softmax(a, 1) @ x
            return a.where(stored, -1e4).softmax(1).where(stored, 0) @ x

        return attend, a

    def pool(self):
        a, stored = self._stored_matrix(self.chance.choice(SIZES), self.shape[0])
        how = self.chance.choice(["mean", "amax", "amin"])
        if self.rank != 2 or not a.is_floating_point():
            return self.unary()
        if how != "mean" and a.layout in LAYOUTS[3:]:  # which of equal terms is first depends on the blocks
            a = sd.unwrap(sd.wrap(a).to_sparse_coo().coalesce())

        def pool(x, a):
            if sd.is_sparse(a):
                return torch.sparse.mm(a, x.to_dense(), how)
            return _reduced_terms(a, x, stored, how)

        return pool, a

    def solve(self):
        size = self.shape[-2:][0]
        a, strong = self._sparse((size, size), hybrid=False), 16 * size * torch.eye(size, dtype=self.dtype)
        diagonal = sd.wrap(strong.to_sparse())

        def solve(x, a):
            system = a + (diagonal.to(a.device) if sd.is_sparse(a) else dense64(strong).to(a.dtype))
            return torch.linalg.solve(system, x.to_dense()) * 16

        return solve, a


NAMES = [name for name in vars(Steps) if not name.startswith("_")]
