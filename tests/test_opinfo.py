"""PyTorch's own samples, on every layout. `make test-opinfo` runs them all, in every dtype."""

import itertools
import random

import pytest
from torch.testing._internal.common_methods_invocations import op_db

from opinfos import OPS, check, dtypes_of, samples_of
from support import COO, LAYOUTS

ON_VECTORS_ONLY = {"dot", "vdot", "outer", "item"}


def cases(op, dtypes, device):
    for dtype in dtypes:
        for (number, call), all_sparse in itertools.product(
            enumerate(samples_of(op, dtype, device)), (False, True)
        ):
            yield f"{dtype}, sample {number}, all_sparse={all_sparse}", call, dtype, all_sparse


def passes(op, case, layout):
    label, call, dtype, all_sparse = case
    try:
        return check(op, call, dtype, layout, all_sparse)
    except Exception as error:
        error.add_note(f"{op.full_name} on {layout}, {label}")
        raise


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_against_dense(op, device, request):
    chance = random.Random(op.full_name + (request.config.getoption("sample_seed") or ""))
    first, *others = dtypes_of(op, device)
    every = request.config.getoption("every_sample")
    groups = [
        list(cases(op, [dtype], device))
        for dtype in [first, *(others if every else chance.sample(others, len(others) > 0))]
    ]
    for layout in [COO] if op.name in ON_VECTORS_ONLY else LAYOUTS:
        ran = [
            list(
                itertools.islice(
                    filter(lambda case: passes(op, case, layout), chance.sample(group, len(group))),
                    None if every else 1,
                )
            )
            for group in groups
        ]
        assert ran[0], f"no sample fits {layout}"


def test_every_operator_that_is_sparse_in_stock_is_covered():
    flags = [f"supports_sparse{suffix}" for suffix in ("", "_csr", "_csc", "_bsr", "_bsc")]
    claimed = {op.full_name for op in op_db if any(getattr(op, flag) for flag in flags)}
    assert claimed <= {op.full_name for op in OPS}


def test_at_least_215_operators_are_covered():
    assert len({op.name for op in OPS} - ON_VECTORS_ONLY) >= 215
