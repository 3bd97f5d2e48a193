"""Random dense programs that make zeros and multiply by them, against eager mode in float64.

A program is written as text, line by line, while it runs. The cost model is told to skip all that it can.
"""

import contextlib
import math
import random
import textwrap
from unittest import mock

import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from lowered import without_inductor
from sparse_dispatch.lowering.cost import zeros

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8)
LETTERS = "abcdefgh"
UNARY = (
    *("{}.relu()", "F.silu({})", "F.gelu({})", "{}.tanh()", "{}.square()", "-{}", "{} * 0.5", "{} / 3"),
    *("{}.abs()", "{}.cos()", "1 - (1 - {})", "{}.exp() - 1", "{}.clamp(-0.5, 0.5)", "{}.detach()"),
    *("({} > 0).double()", "({} != 0).double()", "{}.sigmoid()", "{}.clone()"),
)
BINARY = (
    *("{0} * {1}", "{1} * {0}", "{0} * {1}", "{0} / ({1}.square() + 1)", "{0} + {1}", "{0} - {1}"),
    *("torch.where({0} != 0, {1}, 0.0)", "{1}.masked_fill({0} == 0, 0)", "torch.where({1} > 0, {0}, 0.0)"),
)


@contextlib.contextmanager
def skipping_all():
    """Small tensors then take the paths of large ones."""
    with (
        mock.patch.multiple(zeros, _MARGIN=0, _ROWS_FOR_A_PASS=2),
        mock.patch("sparse_dispatch.lowering.passes.zeros.analysis._MOST_SHARE", 2),
    ):
        yield


class Program:
    def __init__(self, seed):
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.names = {"torch": torch, "F": F, "device": "cpu"}
        self.inputs, self.lines, self.made = {}, [], []
        self.choices = []  # of ids, for another source to use: their name, their dimension and its size

    def shape(self, name):
        return list(self.names[name].shape)

    def sizes(self, count):
        return self.rng.choices(SIZES, k=count)

    def given(self, x):
        self.names[name := f"x{len(self.inputs)}"] = self.inputs[name] = x
        return name

    def leaf(self, shape):
        x = torch.randn(shape, dtype=torch.float64, generator=self.generator)
        x = x.mT.contiguous().mT if x.dim() > 1 and self.rng.random() < 0.3 else x
        return self.given(x.requires_grad_(self.rng.random() < 0.8))

    def integers(self, low, high, shape):
        return self.given(torch.randint(low, high, shape, generator=self.generator))

    def let(self, expression):
        self.names[name := f"t{len(self.lines)}"] = eval(expression, self.names)
        self.lines.append(f"{name} = {expression}")
        return name

    def dense(self, shape):
        """Often one that comes from products, of which only a part may be needed."""
        kind, inner = self.rng.randrange(6 if shape else 1), self.rng.choice(SIZES)
        if kind < 2:
            return self.leaf(shape)
        if kind == 2:
            weights = self.leaf([shape[-1], inner]), self.leaf(shape[-1:])
            return self.let("F.linear({}, {}, {})".format(self.dense([*shape[:-1], inner]), *weights))
        if kind == 3:
            wide = self.dense([*shape[:-1], 2 * shape[-1]])
            return self.let(
                self.rng.choice(("torch.mul(*{}.tanh().chunk(2, -1))", "{}[..., 1::2]")).format(wide)
            )
        if kind == 4:
            reduction = self.rng.choice(("sum", "mean", "amax")) if len(shape) < 4 else None
            return (
                self.let(f"{self.dense([*shape, inner])}.{reduction}(-1)") if reduction else self.leaf(shape)
            )
        own = LETTERS[: len(shape)]
        sides = self.rng.choices(("left", "right", "both"), k=len(shape))
        left, right = (
            [n for n, side in zip(own, sides, strict=True) if side != other] for other in ("right", "left")
        )
        size = dict(zip(own, shape, strict=True))
        x, y = self.dense([*map(size.get, left), inner]), self.leaf([inner, *map(size.get, right)])
        return self.let(f"torch.einsum('{''.join(left)}z,z{''.join(right)}->{own}', {x}, {y}).tanh()")

    def ids(self):
        if self.choices and self.rng.random() < 0.4:
            return self.rng.choice(self.choices)
        shape, size = self.sizes(self.rng.randint(1, 3)), self.rng.choice((3, 4, 6, 12))
        dim = self.rng.randrange(len(shape))
        shape[dim] = self.rng.randint(1, 3)
        if self.rng.random() < 0.5:
            ids = self.integers(0, size, shape)
        else:
            scores = self.leaf([*shape[:dim], size, *shape[dim + 1 :]])
            ids = self.let(f"{scores}.round().topk({shape[dim]}, {dim}).indices")  # with ties
        self.choices.append((ids, dim, size))
        return self.choices[-1]

    def source(self):
        ids, dim, size = self.ids()
        short = self.shape(ids)
        long = [*short[:dim], size, *short[dim + 1 :]]
        zeros = f"torch.zeros({long}, dtype=torch.float64, device=device)"
        match self.rng.randrange(11):
            case 0:
                return self.let(f"F.one_hot({ids}, {size}).double()")
            case 1:
                return self.let(
                    f"(({ids} - 1)[..., None] == torch.arange({max(size - 2, 1)}, device=device)).double()"
                )
            case 2:
                return self.let(f"(F.one_hot({ids}, {size}) * {self.dense(short)}[..., None]).sum({dim})")
            case 3:
                return self.let(f"{zeros}.scatter({dim}, {ids}, {self.dense(short)})")
            case 4:
                return self.let(f"{zeros}.scatter_add_({dim}, {ids}, {self.dense(short)})")
            case 5:
                mask = f"torch.zeros({long}, dtype=torch.bool, device=device).scatter_({dim}, {ids}, True)"
                return self.let(f"{self.dense(long)}.masked_fill(~{mask}, 0)")
            case 6:
                return self.let(
                    f"torch.full_like({zeros}, -torch.inf).scatter({dim}, {ids}, {self.dense(short)}).softmax({dim})"
                )
            case 7:
                return self.let(f"{self.dense(long)}.gather({dim}, {ids})")
            case 8:
                shape = self.sizes(self.rng.randint(2, 3))
                dims = sorted(self.rng.sample(range(len(shape)), self.rng.randint(1, 2)))
                lists = {
                    at: self.integers(-shape[at], shape[at], self.rng.choice(([3], [2, 1]))) for at in dims
                }
                if len(dims) == 2 and self.rng.random() < 0.5:
                    lists[dims[0]] = f"torch.arange({shape[dims[0]]}, device=device)[:, None, None]"
                return self.let(
                    f"{self.dense(shape)}[{', '.join(lists.get(at, ':') for at in range(len(shape)))}]"
                )
            case 9:
                other = self.integers(0, 3, short)
                return self.let(
                    f"F.one_hot({ids}, {size}).double()[..., None] * F.one_hot({other}, 3)[..., None, :]"
                )
        other = self.integers(0, size, short)
        return self.let(f"F.one_hot({ids}, {size}) * {self.dense([*short, 1])} + F.one_hot({other}, {size})")

    def product(self, x):
        shape = self.shape(x)
        own, size = LETTERS[: len(shape)], dict(zip(LETTERS, shape, strict=False))
        size |= dict(zip("yz", self.sizes(2), strict=True))
        if self.rng.random() < 0.25:
            return self.let(f"F.linear({x}, {self.dense([size['z'], shape[-1]])}, {self.leaf([size['z']])})")
        theirs = [n for n in own + "yz" if self.rng.random() < 0.5][:4] or [own[-1]]
        self.rng.shuffle(theirs)
        kept = [
            n
            for n in dict.fromkeys([*own, *theirs])
            if not (n in own and n in theirs) or self.rng.random() < 0.3
        ]
        self.rng.shuffle(kept)
        y = self.like([size[n] for n in theirs])
        operands = [(own, x), ("".join(theirs), y)][:: self.rng.choice((1, -1))]
        (a, p), (b, q) = operands
        return self.let(f"torch.einsum('{a},{b}->{''.join(kept[:4])}', {p}, {q})")

    def like(self, shape):
        alike = [x for x in self.made if self.shape(x) == shape]
        return self.rng.choice(alike) if alike and self.rng.random() < 0.6 else self.dense(shape)

    def view(self, x):
        shape, rng = self.shape(x), self.rng
        dim, total = rng.randrange(len(shape)), math.prod(shape)
        first = rng.choice([n for n in range(1, total + 1) if total % n == 0])
        forms = (
            f".permute({rng.sample(range(len(shape)), len(shape))})",
            f".flatten({dim})",
            f".reshape({first}, -1)",
            f".unsqueeze({dim}).expand({[*shape[:dim], 2, *shape[dim:]]})" if len(shape) < 4 else ".mT",
            f".sum({dim}, keepdim={rng.random() < 0.5 or len(shape) == 1})",
            f".chunk(2, {dim})[-1]",
            f".mean({dim}, keepdim=True)",
            f".index_select({dim}, {self.integers(0, shape[dim], [3])})",
            "[..., ::2]",
        )
        return self.let(x + rng.choice(forms))

    def step(self, x):
        shape = self.shape(x)
        match self.rng.randrange(10):
            case 0 | 1:
                return self.let(self.rng.choice(UNARY).format(x))
            case 2 | 3:
                form = self.rng.choice(BINARY)
                sizes = (
                    shape
                    if "fill" in form or self.rng.random() < 0.6
                    else [self.rng.choice((n, 1)) for n in shape]
                )
                return self.let(form.format(x, self.like(sizes)))
            case 4 | 5:
                return self.view(x)
            case 6:
                return self.let(f"torch.cat([{x}, {x}.tanh()], {self.rng.randrange(len(shape))})")
        return self.product(x)

    def write(self):
        outputs = []
        for _ in range(self.rng.randint(1, 2)):
            x = self.source()
            for left in reversed(range(self.rng.randint(1, 6))):
                if not self.shape(x) or self.names[x].numel() > 3000:
                    break
                self.made.append(x)
                x = self.step(x) if left else self.product(x)
            outputs.append(x)
        outputs += self.rng.sample(self.made, min(len(self.made), self.rng.random() < 0.2))
        body = "\n".join([*self.lines, f"return {', '.join(outputs)},"])
        return f"def program({', '.join(self.inputs)}):\n{textwrap.indent(body, '    ')}"


def values_and_gradients(function, inputs):
    outputs, generator = function(*inputs), torch.Generator().manual_seed(0)
    loss = sum((y.cpu() * torch.randn(y.shape, dtype=y.dtype, generator=generator)).sum() for y in outputs)
    leaves = [x for x in inputs if x.requires_grad]
    if not (leaves and loss.requires_grad):
        return outputs
    return outputs, torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)


def check_dense(mode, seed, device="cpu"):
    """Eager mode is the oracle, so in its turn the program is lowered with dynamic sizes."""
    text = (program := Program(seed)).write()
    exec(text, names := {"torch": torch, "F": F, "device": device})
    inputs = [x.detach().to(device).requires_grad_(x.requires_grad) for x in program.inputs.values()]
    torch.compiler.reset()
    uncached = torch._inductor.config.patch(force_disable_caches=True)
    try:
        with skipping_all(), uncached if mode == "compiled" else without_inductor():
            compiled = sd.compile(names["program"], fullgraph=True, dynamic=mode == "eager")
            actual = values_and_gradients(compiled, inputs)
        torch.testing.assert_close(
            actual, values_and_gradients(names["program"], inputs), rtol=1e-9, atol=1e-9
        )
    except Exception as error:
        error.add_note(f"{text}\nshapes: {[tuple(x.shape) for x in inputs]}")
        raise
