import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.data import DataLoader

import sparse_dispatch as sd
from support import agree, agree_compiled, close, dense64, every_layout, in_layout, message_of, sparse


@every_layout
def test_mixed_members_take_the_first_layout(layout):
    operands = in_layout(sparse(4, 6), layout), sparse(4, 6, kind="messy_csr"), torch.randn(4, 6)
    for join in (torch.cat, lambda x: torch.cat(x, 1), torch.stack, lambda x: torch.block_diag(*x)):
        assert agree(lambda *x, join=join: join(x), *operands).layout == layout


def test_a_native_member():
    a, b = sparse(4, 6), sparse(2, 6, kind="csc")
    close(torch.cat([a, sd.wrap(b)]), torch.cat([dense64(a), dense64(b)]))


def test_compiled(fresh_compiler):
    agree_compiled(
        lambda a, b: torch.cat(torch.stack([a, b]).split(4, 2)[::-1], 2),
        sparse(4, 6, kind="csr"),
        sparse(4, 6),
    )


@every_layout
@pytest.mark.parametrize("workers", [0, 2])
def test_the_default_collate(layout, workers):
    samples = [{"a": in_layout(sparse(4, 6, density=i / 4), layout), "label": i} for i in range(4)]
    (batch,) = DataLoader(samples, batch_size=4, num_workers=workers, timeout=60 * workers)
    assert batch["a"].layout == layout
    assert batch["a"]._pattern.nnz == sum(sample["a"]._pattern.nnz for sample in samples)
    close(batch["a"], torch.stack([dense64(sample["a"]) for sample in samples]))


def test_shapes_that_do_not_fit():
    pair = sd.wrap(sparse(4, 6)), sd.wrap(sparse(4, 5))
    assert_expected_inline(
        "\n".join(message_of(RuntimeError, join, pair) for join in (torch.cat, torch.stack)),
        """\
cat: shapes (4, 6) and (4, 5) differ outside dimension 0
stack: shapes (4, 6) and (4, 5) differ""",
    )
