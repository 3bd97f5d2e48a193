"""Random writes to tensors, their views and their copies. All that is alive is compared after each step."""

import contextlib
import random
import warnings

import torch

import sparse_dispatch as sd
from fuzz.operands import random_dense, random_shape, random_sparse
from fuzz.steps import Steps
from lowered import without_inductor
from support import compiled, dense64, stored_mask

DTYPE = torch.float64


class Twin:
    """Dense, as places in a flat buffer, since a dense reshape is not always a view."""

    def __init__(self, x):
        self.buffer, self.places = [x.flatten()], torch.arange(x.numel()).view(x.shape)

    def view(self, function):
        other = Twin(self.places)
        other.buffer, other.places = self.buffer, function(self.places)
        return other

    def read(self):
        return self.buffer[0][self.places]

    def write(self, x):
        self.buffer[0] = self.buffer[0].index_put((self.places.flatten(),), x.flatten())


def _assigning(key):
    def assign(x, value):
        x[key] = value
        return x

    return assign


class Writes(Steps):
    """Each method draws a kind of step, a function, and its other operands."""

    needs_grad = False

    def view(self):
        functions = [self.permute()[0], self.reshape()[0], lambda x: x[...], lambda x: x[None][:], torch.conj]
        functions += [lambda x: x.transpose(0, -1), lambda x: x.movedim(0, -1), lambda x: x.flatten()]
        return "view", self.chance.choice(functions + [torch.detach] * (not self.needs_grad))

    def copy(self):
        functions = [torch.clone, torch.neg, lambda x: x * 2, lambda x: x + x, lambda x: x.flip(self.dims)]
        functions += [lambda x: x[1:], lambda x: x[..., ::2], lambda x: x.roll(1, self.dim)]
        convert = self.convert()[0]
        functions += [lambda x: y.clone() if (y := convert(x)) is x else y, lambda x: torch.stack([x])]
        return "copy", self.chance.choice(functions)

    def unary_(self):
        functions = [lambda x: x.mul_(3), lambda x: x.div_(2), torch.relu_, torch.tanh_, torch.neg_]
        functions += [lambda x: x.zero_(), lambda x: x.fill_(0), lambda x: x.clamp_(-0.3, 0.7)]
        return "write", self.chance.choice(functions)

    def binary_(self):
        functions = [lambda x, y: x.add_(y), lambda x, y: x.copy_(y), lambda x, y: x.mul_(y)]
        functions += [lambda x, y: torch.mul(y, 2, out=x)] * (not self.needs_grad)
        return "write", self.chance.choice(functions), self._sparse(self.shape)

    def scale_(self):
        return "write", lambda x, y: x.mul_(y), self._dense(self.shape[self.dim :])

    def _key(self):
        if self.chance.random() < 0.25:
            mask = torch.rand(self.shape[self.dim : self.dim + self.chance.choice([1, 2, 4])]) < 0.5
            return (*[slice(None)] * self.dim, mask) if self.dim else mask
        key = [self._index(size) for size in self.shape[: self.chance.randint(1, self.rank)]]
        if self.chance.random() < 0.3:
            key.insert(
                self.chance.randint(0, len(key)),
                self.chance.choice([None, True, ... if len(key) == self.rank else None]),
            )
        return tuple(key)

    def assign_number(self):
        assign, value = _assigning(self._key()), self.chance.choice([0, 2.5])
        return "write", lambda x: assign(x, value)

    def assign(self):
        key = self._key()
        places = torch.arange(torch.Size(self.shape).numel()).view(self.shape)[key]
        if places.unique().numel() < places.numel():  # dense tensors leave open which repeat counts
            return self.assign_number()
        shape = [self.chance.choice([1, n, n]) for n in places.shape][self.chance.choice([0, 0, 1]) :]
        value = self._operand(shape) if shape else self._dense(shape)
        return "write", _assigning(key), value

    def update(self):
        key = self._index(self.shape[0])
        if isinstance(key, torch.Tensor):
            key = (key % self.shape[0]).unique()

        def triple(x):
            x[key] *= 3
            return x

        return "write", triple

    def put_(self):
        if 0 in self.shape:
            return self.unary_()
        ids = tuple(torch.randint(n, (5,)) for n in self.shape[: self.dim + 1])
        values = self._dense((5, *self.shape[self.dim + 1 :]))
        functions = [
            lambda x, y: x.index_put_(ids, y, accumulate=True),
            lambda x, y: x.index_fill_(self.dim, ids[-1].to(x.device), 0),
            lambda x, y: x.index_fill_(self.dim, ids[-1].unique().to(x.device), y.sum()),
            lambda x, y: x.masked_fill_(x > 0.5, 2),
            lambda x, y: x.masked_fill_(y[0] > 0, -1),
        ]
        functions += [lambda x, y: x.fill_diagonal_(4), lambda x, y: x.fill_diagonal_(0)] * (self.rank == 2)
        return "write", self.chance.choice(functions), values


NAMES = ["view", "view", *(name for name in vars(Writes) if name[0] != "_" and name != "needs_grad")]


def _run(steps, live, operands):
    live = list(live)
    for (kind, function, target), others in zip(steps, operands, strict=True):
        result = function(live[target], *others)
        live += [] if kind == "write" else [result]
    return live


class Session:
    """The live tensors, the leaves that they come from, and the twins of both."""

    def __init__(self, chance, device):
        self.chance, self.device, self.needs_grad = chance, device, chance.random() < 0.5
        self.leaves, self.history = [], []
        a, twin = self._leaf(random_sparse(chance, random_shape(chance), DTYPE))
        self.live, self.twins = [a * 1], [Twin(twin)]

    def _leaf(self, x):
        needs_grad = self.needs_grad and self.chance.random() < 0.7
        self.leaves.append([t.requires_grad_(needs_grad) for t in (sd.wrap(x).to(self.device), dense64(x))])
        return self.leaves[-1]

    def draw(self):
        """A step and its operands. The twins take it at once."""
        while True:
            target, name = self.chance.randrange(len(self.twins)), self.chance.choice(NAMES)
            twin = self.twins[target]
            writes = Writes(self.chance, twin.places.shape, DTYPE)
            writes.needs_grad = self.needs_grad
            try:
                kind, function, *others = getattr(writes, name)()
                pairs = list(map(self._leaf, others))
                result = function(twin.read().clone(), *(pair[1] for pair in pairs))
            except (RuntimeError, IndexError):
                continue
            if 0 < result.dim() < 6:
                break
        if kind == "write":
            twin.write(result)
        else:
            self.twins.append(twin.view(function) if kind == "view" else Twin(result))
        self.history.append(
            f"{name} on {target} at line {getattr(getattr(function, '__code__', 0), 'co_firstlineno', function)}"
        )
        return (kind, function, target), [pair[0] for pair in pairs]

    def compare_values(self):
        for i, (a, twin) in enumerate(zip(self.live, self.twins, strict=True)):
            assert isinstance(a, sd.SparseTensor)
            assert a._pattern.is_coalesced or not a._pattern.was_coalesced
            torch.testing.assert_close(
                dense64(a), twin.read().detach(), msg=lambda text, i=i: f"tensor {i}: {text}"
            )

    def compare_gradients(self):
        weights = [random_dense(self.chance, a.shape, DTYPE) for a in self.live]
        for tensors in ([a.to_dense() for a in self.live], [twin.read() for twin in self.twins]):
            if (
                loss := sum((x.cpu() * w).sum() for x, w in zip(tensors, weights, strict=True))
            ).requires_grad:
                loss.backward()
        for x, twin in self.leaves:
            actual, expected = (
                dense64(torch.zeros(t.shape) if t.grad is None else t.grad) for t in (x, twin)
            )
            torch.testing.assert_close(
                actual, expected.where(stored_mask(x), 0) if sd.is_sparse(x) else expected
            )


def check_writes(mode, seed, device="cpu"):
    """Outside eager mode, runs of steps are compiled, so that views and copies cross graphs both ways."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    session = Session(chance, device)
    try:
        with (
            sd.strict(),
            without_inductor() if mode == "lowered" else contextlib.nullcontext(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "a slice, selection or diagonal")
            for _ in range(chance.randint(2, 8) if mode == "eager" else 3):
                is_compiled = mode != "eager" and chance.random() < 0.6
                steps, operands = zip(
                    *(session.draw() for _ in range(chance.randint(1, 4) if is_compiled else 1)), strict=True
                )
                session.history.append("(compiled)" if is_compiled else "(eager)")
                if is_compiled:
                    torch.compiler.reset()
                run = compiled(_run, fullgraph=False) if is_compiled else _run
                session.live = run(steps, session.live, operands)
                session.compare_values()
            session.compare_gradients()
            session.live.clear()
    except Exception as error:
        error.add_note(f"{mode} seed {seed} on {session.leaves[0][0].layout}: {', '.join(session.history)}")
        raise
