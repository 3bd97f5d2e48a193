"""Chains of random steps, and their comparison with the oracle."""

import contextlib
import random
from typing import NamedTuple

import torch

import sparse_dispatch as sd
from fuzz.operands import DTYPES, random_shape, random_sparse, random_values
from fuzz.steps import NAMES, Steps
from lowered import without_inductor
from support import TOLERANCE, compiled, dense64, stored_mask, widened

MODES = ("eager", "lowered", "compiled")


def _twin(x):
    """Integers wrap around, so they keep their dtype."""
    return dense64(x) if x.dtype in TOLERANCE else dense64(x).long().to(x.dtype)


class Program(NamedTuple):
    steps: list  # a name, a function and the number of its other operands
    operands: list
    dtype: torch.dtype  # of the result

    def __call__(self, *tensors, after_step=lambda x: x):
        x, *rest = tensors
        for _, function, count in self.steps:
            x, rest = after_step(function(x, *rest[:count])), rest[count:]
        return x

    def __str__(self):
        operands = [f"{type(x).__name__} {tuple(x.shape)} {x.layout}" for x in self.operands]
        return f"{[step[0] for step in self.steps]} in {self.dtype} on {', '.join(operands)}"


def random_program(chance, length, for_graph):
    """Only steps that dense tensors take, and that keep the dtype."""
    dtype = chance.choice(DTYPES)
    operands, steps = [random_sparse(chance, random_shape(chance), dtype)], []
    x = _twin(operands[0]).to(dtype).requires_grad_(dtype in TOLERANCE)
    while len(steps) < length and 0 < x.dim() < 6 and x.numel() < 5000:
        function, *others = getattr(Steps(chance, x.shape, dtype), name := chance.choice(NAMES))()
        try:
            y = function(x, *(_twin(other).to(dtype) for other in others))
        except (RuntimeError, IndexError, TypeError):
            continue
        if y.dtype == dtype and (dtype not in TOLERANCE or widened(y).abs().le(1000).all()):
            x, operands = y.detach().requires_grad_(x.requires_grad), operands + others
            steps.append((name, function, len(others)))
            if name == "mask" and for_graph:  # which cannot broadcast a size that depends on the data
                break
    return Program(steps, operands, dtype)


class _Rounded(torch.autograd.Function):
    """Errs at random by as much as rounding does, forward and backward."""

    @staticmethod
    def forward(ctx, x, eps):
        ctx.eps = eps
        return x * (1 + eps * torch.randn_like(x))

    @staticmethod
    def backward(ctx, grad):
        return _Rounded.apply(grad, ctx.eps), None


def _oracle(program, operands, weight, eps=0):
    """The result, then the gradient of each operand that requires one."""
    twins = [_twin(x).requires_grad_(x.requires_grad) for x in operands]
    rounded = (lambda x: _Rounded.apply(x, eps)) if eps else lambda x: x
    result = program(*map(rounded, twins), after_step=rounded)
    leaves = [x for x in twins if x.requires_grad]
    if not result.requires_grad:
        return [result, *map(torch.zeros_like, leaves)]
    return [result, *torch.autograd.grad(result, leaves, widened(weight), materialize_grads=True)]


def _largest(x):
    return dense64(x).abs().max().item() if x.numel() else 0


def _tolerances(program, operands, weight, expected):
    """That of one operation, and below double precision what the roundings between steps grow into."""
    tolerance = TOLERANCE.get(program.dtype, 0)
    tolerances = [tolerance * max(_largest(x), 1) for x in expected]
    if tolerance > TOLERANCE[torch.float64]:
        trials = [_oracle(program, operands, weight, torch.finfo(program.dtype).eps) for _ in range(8)]
        for i, x in enumerate(expected):
            tolerances[i] += 2 * max(_largest(trial[i] - x) for trial in trials)
    return tolerances


def compare(program, function, operands):
    with sd.strict():
        result = function(*operands)
        assert result.dtype == program.dtype
        if sd.is_sparse(result) and (pattern := sd.wrap(result)._pattern).was_coalesced:
            assert pattern.is_coalesced
        weight, leaves = random_values(result.shape, result.dtype), [x for x in operands if x.requires_grad]
        grads = [None] * len(leaves)
        if result.requires_grad:
            grads = torch.autograd.grad(
                sd.wrap(result).to_dense(), leaves, weight.to(result.device), allow_unused=True
            )
    expected = _oracle(program, operands, weight)
    tolerances = _tolerances(program, operands, weight, expected)
    torch.testing.assert_close(_twin(result), expected[0].detach(), rtol=0, atol=tolerances[0])
    for x, grad, oracle, tolerance in zip(leaves, grads, expected[1:], tolerances[1:], strict=True):
        assert grad is None or (grad.layout, grad.dtype) == (x.layout, x.dtype)
        actual = torch.zeros_like(oracle) if grad is None else dense64(grad)
        oracle = oracle.where(stored_mask(x), 0) if sd.is_sparse(x) else oracle
        torch.testing.assert_close(actual, oracle, rtol=0, atol=tolerance)


def _leaves(chance, program, convert):
    may_need = program.dtype in TOLERANCE
    return [convert(x.clone()).requires_grad_(may_need and chance.random() < 0.8) for x in program.operands]


def _overwrite_values(operands):
    with torch.no_grad():
        for x in operands:
            values = sd.wrap(x)._stored if sd.is_sparse(x) else x
            values.copy_(values.flip(0) if values.dim() else values)


def check(mode, seed, device="cpu"):
    """Raises if the program of this seed goes wrong. A graph runs twice, the second time on other values."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    program = random_program(chance, chance.randint(1, 4), mode != "eager")
    operands = _leaves(chance, program, lambda x: (sd.wrap(x) if mode == "eager" else x).to(device))
    try:
        if mode == "eager":
            return compare(program, program, operands)
        torch.compiler.reset()
        with without_inductor() if mode == "lowered" else contextlib.nullcontext():
            function = compiled(lambda *tensors: program(*tensors), dynamic=chance.random() < 0.2)
            compare(program, function, operands)
            _overwrite_values(operands)
            compare(program, function, operands)
    except Exception as error:
        error.add_note(f"{mode} seed {seed}: {program}")
        raise
