import numpy as np
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from support import CSR, agree, agree_compiled, close, dense64, every_kind, in_layout, message_of, sparse

ROWS = torch.tensor([5, 0, 5, -1])
MASK = torch.arange(48).view(8, 6) % 5 == 0
KEYS = [
    *(3, -1, (..., 2), (2, 3), (None, slice(1, None, 3), None), (slice(-20, 20), slice(4, 2)), ..., True),
    *(ROWS, ROWS.int(), ROWS.view(2, 2), (..., ROWS), (ROWS, ROWS), (ROWS[:, None], ROWS), ROWS[0], ROWS[:0]),
    *([1, 1, 7], [], np.array([2, 0]), np.int64(4), range(2, 5), MASK, MASK[:, 0], (slice(2), MASK[0])),
]


@every_kind
def test_every_kind_of_key(kind):
    a = sparse(8, 6, kind=kind)
    for key in KEYS:
        agree(lambda a, key=key: a[key], a)


@every_kind
def test_rows_keep_a_layout_without_blocks(kind):
    a = sparse(8, 6, kind=kind)
    assert sd.wrap(a)[ROWS].layout == sd.wrap(a)[2:6].layout == a.layout
    assert sd.wrap(a)[3].layout == torch.sparse_coo


def test_a_sparse_mask():
    a, x = sparse(8, 6, kind="csc"), torch.randn(8, 6)
    agree(lambda a: a[a > 0], a)
    agree(lambda a, x: x[a > 0] * a.sum(), a, x)


def test_a_slice_is_a_copy():
    original = sparse(8, 6, kind="csr")
    a = sd.wrap(original.clone())
    close(a[2:6].mul_(2), 2 * dense64(original)[2:6])
    close(a, original)


def test_compiled(fresh_compiler):
    agree_compiled(
        lambda a: a[ROWS][:, 1:5][1:].to_sparse(layout=CSR),
        sparse(8, 6, kind="csr"),
        oracle=lambda a: a[ROWS][1:, 1:5],
    )


def test_bad_keys():
    a = sd.wrap(sparse(8, 6, kind="csr"))
    keys = [8, torch.tensor([1, -9]), (0, 0, 0), MASK.t(), torch.ones(2), (ROWS, ROWS[:3]), "a"]
    messages = [message_of(IndexError, a.__getitem__, key) for key in keys]
    messages += [message_of(IndexError, a.index_select, 1, ROWS), message_of(IndexError, a.narrow, 0, 5, 4)]
    assert_expected_inline(
        "\n".join(messages),
        """\
select: index 8 is out of range for dimension 0, of size 8
index: index -9 is out of range for dimension 0, of size 8
index: too many indices for a tensor with 2 dimensions
index: a mask of shape (6, 8) does not fit a tensor of shape (8, 6) from dimension 0
index: an index must be int32, int64 or bool, not torch.float32
index: shapes (4,) and (3,) do not broadcast; dimension 0 has sizes 4 and 3
index: a str cannot index a tensor
index_select: index -1 is out of range for dimension 1, of size 6
narrow: 4 elements from 5 do not fit dimension 0, of size 8""",
    )


def test_a_graph_with_a_size_that_only_an_intermediate_has(fresh_compiler):
    agree_compiled(lambda a: a[ROWS[1:2], 2:-1], sd.unwrap(in_layout(sparse(2, 6, 4), CSR)), grad=False)
