"""The operators of PyTorch's OpInfo database that have a rule, and their check against dense float64."""

import warnings
from unittest import mock

import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.testing._internal.opinfo.core import UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import sparse_dispatch as sd
from sparse_dispatch._core.registry import RULES
from support import COO, close, dense64, in_layout, stored_mask, widened

DTYPES = {
    "float": (torch.float64, torch.float32),
    "half": (torch.float16, torch.bfloat16),
    "complex": (torch.complex128, torch.complex64),
    "integer": (torch.int64, torch.int32, torch.uint8),
    "bool": (torch.bool,),
}

# Their samples are sparse already, need a GPU, or ask for singular values. tests/rules has the first kind.
LEFT_OUT = {"sparse.sampled_addmm", "bmm.triton_optimized", "norm.nuc"}
LEFT_OUT |= {"nn.functional.scaled_dot_product_attention"}  # only its mask may be sparse
LEFT_OUT |= {"eye"}  # only its `out` may be
LEFT_OUT |= {"resize_", "resize_as_", "chalf"}  # they do what stock does; see tests/rules/test_stock.py
LEFT_OUT |= {
    "nn.functional.alpha_dropout",
    "nn.functional.feature_alpha_dropout.with_train",
}  # dense in training
ANY_OF_TIES = {"topk", "kthvalue"}  # tests/rules/test_sorting.py holds their indices
NO_FIXED_VALUES = {"empty_like", "new_empty", "rand_like", "randn_like", "nn.functional.dropout"}
SOLVES = {"linalg.solve", "linalg.solve_triangular", "triangular_solve", "linalg.inv", "linalg.matrix_power"}
SOLVES |= {"logdet", "linalg.slogdet", "linalg.det"}
# Where an absent entry meets a zero, an infinity or NaN, these give zero, and dense tensors NaN.
ABSORBING = {
    "addr",
    "div",
    "true_divide",
    "floor_divide",
    "fmod",
    "remainder",
    "xlogy",
    "special.xlog1py",
    "ldexp",
    "mul",
}


def rule_name(op):
    name = op.name.removeprefix("nn.functional.").replace("logsigmoid", "log_sigmoid")
    name = name if name.startswith("masked.") else name.replace(".", "_")
    return name if name in RULES else f"{name}.__get__"


OPS = [op for op in op_db if rule_name(op) in RULES and op.full_name not in LEFT_OUT]


def dtypes_of(op, device="cpu"):
    return [dtype for kind in DTYPES.values() for dtype in kind if op.supports_dtype(dtype, device)]


def _needs_singular_values(op, sample):
    if op.name not in ("linalg.norm", "linalg.matrix_norm"):
        return False
    ord = sample.args[0] if sample.args else sample.kwargs.get("ord")
    dim = sample.args[1] if len(sample.args) > 1 else sample.kwargs.get("dim")
    dims = sample.input.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    return ord in (2, -2, "nuc") and (dims == 2 or op.name == "linalg.matrix_norm")


def _falls_back(op, sample):
    options = sample.kwargs
    if op.name == "nn.functional.embedding":
        return any(map(options.get, ("max_norm", "scale_grad_by_freq", "sparse")))
    if op.name == "repeat_interleave":
        return options.get("dim") is None and isinstance(options["repeats"], torch.Tensor)
    return _needs_singular_values(op, sample)


def samples_of(op, dtype, device="cpu"):
    """Each as the arguments of a call."""
    torch.manual_seed(0)
    no_test = {"extract_test_fn": lambda: None}  # it reads the source of every frame, to find a unittest
    with mock.patch.multiple(common_utils, **no_test), mock.patch.multiple(core, **no_test):
        samples = op.sample_inputs(device, dtype)
    for sample in samples:
        first = sample.input
        if isinstance(op, UnaryUfuncInfo) and first.dim() == 1:  # so that every layout can hold it
            first = first.view(2, -1) if len(first) % 2 == 0 else first[None]
        if not _falls_back(op, sample):
            yield (first, *sample.args), sample.kwargs


def _thinned(op, x):
    kept = torch.rand(x.shape).to(x.device) < 0.6
    if op.name in SOLVES and x.dim() > 1 and x.size(-1) == x.size(-2):
        return x * kept + 40 * torch.eye(x.size(-1)).to(x)
    return x.where(kept, x.new_zeros(()))


def _sparse(x, layout):
    a = sd.wrap(x.to_sparse())
    return in_layout(a, layout) if x.dim() > 1 else a


def _results(op, spec, operands):
    args, kwargs = tree_unflatten(operands, spec)
    torch.manual_seed(1)
    results = tree_leaves(op(*args, **kwargs))
    return results[:1] if op.name in ANY_OF_TIES else results


def _is_inexact(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _compare(op, results, narrow, wide, absent):
    for result, same_dtype, expected in zip(results, narrow, wide, strict=True):
        if not isinstance(expected, torch.Tensor):
            assert result == same_dtype
            continue
        assert (result.shape, result.dtype) == (same_dtype.shape, same_dtype.dtype)
        if op.name in NO_FIXED_VALUES:
            continue
        # Rounding and comparing depend on the precision, and every correct result overflows alike.
        is_exact = not _is_inexact(result) or torch.allclose(
            dense64(result), dense64(same_dtype), 0, 0, equal_nan=True
        )
        expected = dense64(same_dtype) if is_exact else dense64(expected.to_dense().to(result.dtype))
        if op.name in ABSORBING and sd.is_sparse(result):
            expected = expected.masked_fill(expected.isnan() & absent & ~stored_mask(result), 0)
        if op.name == "masked.prod" and result.is_floating_point() | result.is_complex():
            expected = expected.masked_fill(expected.isnan() & (dense64(result) == 0) & absent.any(), 0)
        close(result, expected)


def _check_gradients(op, spec, dense, chosen, layout):
    inputs = [i for i, x in enumerate(dense) if _is_inexact(x)]
    twins = [x.clone().requires_grad_() if i in inputs else x for i, x in enumerate(dense)]
    expected = _results(op, spec, twins)
    outputs = [i for i, y in enumerate(expected) if _is_inexact(y) and y.requires_grad]
    finite = [dense64(expected[i]).isfinite() for i in outputs]
    if not any(kept.any() for kept in finite):
        return

    def finite_part(operands):
        results = _results(op, spec, operands)
        return torch.cat(
            [
                widened(results[i].to_dense()[kept.to(results[i].device)])
                for i, kept in zip(outputs, finite, strict=True)
            ]
        )

    leaves = [_sparse(x, layout).requires_grad_() if i in chosen else twins[i] for i, x in enumerate(dense)]
    weight = torch.randn_like(finite_part(dense)).to(
        torch.complex64 if expected[outputs[0]].is_complex() else torch.half
    )
    grads = [
        torch.autograd.grad(
            y := finite_part(operands), [operands[i] for i in inputs], weight.to(y), allow_unused=True
        )
        for operands in (leaves, twins)
    ]
    for i, grad, oracle in zip(inputs, *grads, strict=True):
        oracle = torch.zeros_like(dense[i]) if oracle is None else oracle
        if grad is None:
            assert not oracle.any()
            continue
        oracle, operand = oracle.cpu(), dense[i].cpu()
        usable = oracle.isfinite() & ~operand.isnan()
        if i in chosen:
            assert grad.layout == leaves[i].layout
            assert not dense64(grad)[~stored_mask(leaves[i])].any()
            usable &= operand != 0  # blocks store zeros, where the function may have no derivative
        torch.testing.assert_close(dense64(grad)[usable], oracle[usable], rtol=1e-9, atol=1e-9)

    def from_nonzeros(*values):
        operands = list(dense)
        for i, x in zip(chosen, values, strict=True):
            a = sd.wrap(torch.sparse_coo_tensor(dense[i].nonzero().t(), x, dense[i].shape))
            operands[i] = in_layout(a, layout) if a.dim() > 1 else a
        return finite_part(operands)

    def on_dense(*values):
        operands = list(dense)
        for i, x in zip(chosen, values, strict=True):
            operands[i] = torch.zeros_like(dense[i]).masked_scatter(dense[i] != 0, x)
        return finite_part(operands)

    values = [dense[i][dense[i] != 0].requires_grad_() for i in chosen]
    options = {"fast_mode": True, "check_undefined_grad": False, "check_batched_grad": False}
    options["nondet_tol"] = 1e-12 * values[0].is_cuda  # ATen's scatters use atomics there
    if not torch.autograd.gradcheck(from_nonzeros, values, raise_exception=False, **options):
        # Some samples sit on a kink, or round to a narrower dtype, where dense tensors fail too.
        assert not torch.autograd.gradcheck(on_dense, values, raise_exception=False, **options)


def check(op, call, dtype, layout, all_sparse, gradients=True):
    """With the first operand sparse, or all of its dtype. Returns whether an operand had the layout."""
    dense, spec = tree_flatten(call)
    candidates = [i for i, x in enumerate(dense) if isinstance(x, torch.Tensor) and x.dtype == dtype]
    chosen = candidates if all_sparse else candidates[:1]
    if not chosen or (all_sparse and len(chosen) == 1):
        return False
    has_layout = layout == COO or any(dense[i].dim() > 1 for i in chosen)
    if not has_layout:
        return False
    torch.manual_seed(0)
    dense = [_thinned(op, x.detach()) if i in chosen else x for i, x in enumerate(dense)]

    def copies(convert):
        return [
            convert(i, x.detach().clone()) if isinstance(x, torch.Tensor) else x for i, x in enumerate(dense)
        ]

    with warnings.catch_warnings(), sd.strict():
        warnings.simplefilter("ignore")
        try:
            narrow = _results(op, spec, copies(lambda _, x: x))
        except (RuntimeError, ValueError):  # as when an integer is divided by a zero that thinning made
            return False
        try:
            wide = _results(op, spec, copies(lambda _, x: widened(x) if _is_inexact(x) else x))
        except RuntimeError:  # the sample names a narrower dtype
            wide = narrow
        results = _results(op, spec, copies(lambda i, x: _sparse(x, layout) if i in chosen else x))
        _compare(op, results, narrow, wide, dense[chosen[0]].cpu() == 0)
        if (
            gradients
            and op.supports_autograd
            and dtype in op.supported_backward_dtypes(dense[chosen[0]].device.type)
            and dtype in (torch.float64, torch.complex128)
            and op.name not in NO_FIXED_VALUES
        ):
            _check_gradients(op, spec, dense, chosen, layout)
    return True
