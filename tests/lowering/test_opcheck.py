"""torch.library.opcheck on every operator: its schema, its fake, and its tracing with dynamic sizes."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import sparse_dispatch._backend
import sparse_dispatch.distributed  # noqa: F401  (either may define operators)
from sparse_dispatch.lowering.kernels.features import Feature, Output, Plan
from sparse_dispatch.lowering.primitives.edge_program import arguments_of

F32 = torch.float32

# A 3 x 4 pattern that is unsorted, repeats an entry, and has an empty row.
OFFSETS, ROW, COL = torch.tensor([0, 3, 3, 5]), torch.tensor([0, 0, 0, 2, 2]), torch.tensor([1, 3, 1, 0, 2])
SORTED = torch.tensor([0, 1, 3, 0, 2])
CSR, COO = (OFFSETS, COL, "csr"), (ROW, COL, "coo")


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


WEIGHTS, BY_ROW, BY_COL = values(5), values(3, 2), values(4, 2)
SQUARE = (torch.tensor([0, 1, 2, 2]), torch.tensor([0, 1, 2, 0]), "coo", values(4))
SOURCES = ROW.clone()  # which must be int64
SCATTER = (values(4, 2), [COL], SOURCES, WEIGHTS, BY_ROW, 0.5)
PROGRAM = "t0 = mul(x0[i], x1[j]); return sum(t0)"
BAGS = Feature(0, 1, 2, 3, "sum", 1, True, False)
LOOKUPS = str(Plan((BAGS, BAGS._replace(weights=None, mode="max")), (Output(1, (0, 1)),)))
AXES = [(OFFSETS, "offsets", 3), (COL, "ids", 4)]
PACKED = torch.tensor([3, 4, 5, 0, 0, 3, 3, 5, 1 | 3 << 16, 1, 2], dtype=torch.int32)
# The tiles of a 3 x 4 mask.
WORDS, COUNTS = torch.tensor([[[[4, 1, 4, 1]]]]).int(), torch.tensor([4, 4, 0])
MASK = (WORDS[0, 0] >> torch.arange(3)[:, None]) % 2 == 1
HEADS = [values(1, 2, rows, 20).double() for rows in (3, 4, 4)]
ATTENTION = (*HEADS, MASK.double().log(), WORDS, COUNTS, None)

CASES = {
    "add_compressed": ([OFFSETS, SORTED] * 2, WEIGHTS, WEIGHTS + 1, 0.5, 4, torch.int64, True),
    "block_linear": (*CSR, values(5, 4, 3), values(2, 12), values(12), 12, False, F32),
    "check_indices": ([OFFSETS, COL], [3, 4], 0, False),
    "checked_ids": (COL, 4, "embedding"),
    "chosen_ids": (COL - 2, 4, 0, "index"),
    "claimed_offsets": (ROW.sort().values, 3),
    "coalesce": ([ROW, COL], [3, 4], WEIGHTS, torch.int32, False, True),
    "compress_ids": (ROW, 3),
    "deposit_gradients": (
        *(torch.tensor(-1.0, dtype=torch.float64), 0, LOOKUPS, [0, -1], [0, 0, 0, 3, 2, 5, 0, 0, 2, 3, 2, 5]),
        *([values(3, 4)], [torch.stack([COL, ROW]).repeat(1, 2), values(10), ROW[:3, None].repeat(1, 2)]),
    ),
    "edge_program": arguments_of(PROGRAM, AXES, 5, 1, [BY_ROW, BY_COL], F32, [F32]),
    "edge_tiles": (
        "t0 = product(x0[j], x1[0]); return sum_i(t0), each(t0), outer(t0, x0[j])",
        *([OFFSETS, COL], ["offsets", "ids"], [3, 4], 5, [BY_COL, values(2, 3)], F32, ["float32"] * 3),
    ),
    "expand_offsets": (OFFSETS, 5),
    "fused_block_linear": (
        *(*CSR, values(5, 4, 3), values(2, 12), values(12), 12, False, F32),
        "t0 = relu(acc); return t0",
    ),
    "fused_segment_reduce": (
        *(*CSR, WEIGHTS, BY_COL, 3),
        *("t0 = add(acc, x0); t1 = le(t0, 0.0); return t0, t1", [BY_ROW], ["float32", "bool"]),
    ),
    "group": ([ROW, COL], [3, 4]),
    "group_ids": (COL, "ids", 4, 5, torch.int32, False),
    "grouped_outer": (values(5, 2), [COL], ["ids"], [4], 5, values(5, 3)),
    "grouped_product": (values(5, 2), [COL], ["ids"], [4], 5, values(4, 2, 3)),
    "join_batches": (torch.stack([OFFSETS, OFFSETS]), 5),
    "list_ids": (OFFSETS, "offsets", 3, 5, torch.int32, torch.tensor([4, 0, 1, 3, 2])),
    "locate": ([ROW, COL], [torch.tensor([0, 2]), torch.tensor([1, 2])], [3, 4]),
    "look_up": ([BY_COL, COL, OFFSETS, WEIGHTS], LOOKUPS, True),
    "masked_attention": ATTENTION,
    "masked_attention_backward": (*ATTENTION, HEADS[0], values(1, 2, 3).double(), HEADS[0]),
    "masked_mm": (values(3, 4) * MASK, BY_COL, None, MASK, WORDS, COUNTS, "left", False, 0.5),
    "match": ([ROW], [COL], [4]),
    "occurrences": (COL,),
    "pack_pattern": (OFFSETS, COL, 3, 4),
    "packed_linear": (PACKED, values(5, 1, 1), values(2, 4), values(3), 3, "t0 = relu(acc); return t0"),
    "prepare": (COL, "ids", 4, 5, "column", torch.int32, False),
    "repeat_indices": (COL, [None, COL], [5, 1], [2, 5], 10),
    "require_format": (1,),
    "rounded": (BY_ROW.half(),),
    "sampled_blocks": (*CSR, values(2, 12), values(2, 12) + 1, 4, 3, F32),
    "sampled_dot": (*COO, BY_ROW, BY_COL, F32),
    "sampled_sparse_dot": (ROW, ROW.flip(0), "coo", *CSR, WEIGHTS, *COO, WEIGHTS + 1, 3, 4, 3),
    "scatter_add": SCATTER,
    "scatter_add_": SCATTER,
    "segment_argmax": (*CSR, WEIGHTS, BY_COL, 3, False),
    "segment_reduce": (*COO, WEIGHTS, BY_COL, 3, torch.float16),
    "solve": (*SQUARE, BY_ROW, "general", True),
    "log_determinant": (*SQUARE, 3),
    "sampled_inverse": (*SQUARE, 3),
    "columns_at_ranks": (ROW, SORTED, WEIGHTS, 3, 4, False, ROW[None]),
    "ranks_of_entries": (ROW, SORTED, WEIGHTS, 3, 4, True),
    "product_topk": (*CSR, WEIGHTS, COL, ROW, "coo", WEIGHTS + 1, 3, 4, 3, 2, True),
    "sparse_product": (*CSR, WEIGHTS, COL, ROW, "coo", WEIGHTS + 1, 3, 4, 3),
    "take_segments": (OFFSETS, torch.tensor([2, 1, 0, 2]), [COL, values(5, 2)], None),
    "tile_mask": (MASK, False, 0.5),
    "transpose_compressed": (OFFSETS, COL, WEIGHTS, 4, torch.int64, True),
    "true_positions": (BY_COL > 0,),
}


def test_every_operator_has_a_case():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    assert sorted(name for namespace, _, name in names if namespace == "sparse_dispatch") == sorted(CASES)


def int32_and_transposed(x):
    x = x.int() if x.dtype == torch.int64 and x is not SOURCES else x
    return x.mT.contiguous().mT if x.dim() > 1 else x.clone()


@pytest.mark.parametrize("form", [torch.clone, int32_and_transposed], ids=lambda form: form.__name__)
@pytest.mark.parametrize("name", CASES)
def test_opcheck(name, form):
    operator = getattr(torch.ops.sparse_dispatch, name).default
    results = torch.library.opcheck(operator, tree_map_only(torch.Tensor, form, tuple(CASES[name])))
    assert set(results.values()) == {"SUCCESS"}
