"""What the tests of dense code with zeros share."""

import torch

import sparse_dispatch as sd
from fuzz.dense import values_and_gradients


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def agrees(function, *inputs, compiled=None, **options):
    """With eager mode, in values and gradients."""
    compiled = compiled or sd.compile(function, fullgraph=True, **options)
    actual, expected = (values_and_gradients(lambda *x, f=f: (f(*x),), inputs) for f in (compiled, function))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def products_in(lowered):
    """Our kernels and ATen's products, in alphabetical order."""
    calls = [node.target for node in lowered.nodes if hasattr(node.target, "namespace")]
    names = [
        call.__name__.partition(".")[0]
        for call in calls
        if call.namespace == "sparse_dispatch" or "mm" in call.__name__
    ]
    return " ".join(sorted(name for name in names if name not in ("prepare", "checked_ids")))
