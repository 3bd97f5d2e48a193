import pytest
import torch
import torch.nn.functional as F

from support import agree, compiled

ROWS, TYPES, INNER, COLUMNS = 90, 5, 6, 7

SPELLINGS = {
    "bmm": lambda x, w, t: torch.bmm(x.unsqueeze(1), w[t]).squeeze(1),
    "einsum": lambda x, w, t: torch.einsum("ei,eio->eo", x, w.index_select(0, t)),
    "columns": lambda x, w, t: (w[t].mT @ x[:, :, None]).squeeze(2),
    "transposed table": lambda x, w, t: torch.einsum("eoi,ei->eo", w.mT.contiguous()[t], x),
    "flat table": lambda x, w, t: x[:, None] @ w.flatten(1)[t].view(-1, INNER, COLUMNS),
    "embedding": lambda x, w, t: x[:, None] @ F.embedding(t, w.flatten(1)).view(-1, INNER, COLUMNS),
}


def check(spelling, device="cpu"):
    types = torch.randint(TYPES - 1, (ROWS,))
    on_device, operands = types.to(device), (torch.randn(ROWS, INNER), torch.randn(TYPES, INNER, COLUMNS))
    run = compiled(lambda x, w: spelling(x, w, on_device))
    agree(run, *(x.to(device) for x in operands), oracle=lambda x, w: spelling(x, w, types))


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_row_gets_a_copy_of_the_weights(lowered, name):
    check(SPELLINGS[name])
    assert "grouped_product" in lowered.after[0]
    if name != "embedding":  # whose gradient leaves the padding out by a mask
        assert not lowered.wide_tensors(ROWS, columns=COLUMNS)


def test_on_the_gpus_path(lowered, gpu):
    check(SPELLINGS["bmm"], gpu)
    assert "grouped_outer" in lowered.after[0]


def test_through_inductor(fresh_compiler):
    check(SPELLINGS["einsum"])


def test_a_matrix_for_each_row_is_left_alone(lowered):
    types = torch.randint(TYPES, (ROWS,))

    def layer(x, w):
        return x @ w[types]

    agree(compiled(layer), torch.randn(ROWS, 2, INNER), torch.randn(TYPES, INNER, COLUMNS), oracle=layer)
    assert "grouped" not in lowered.after[0]
