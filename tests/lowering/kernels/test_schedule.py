import pytest
import torch

from sparse_dispatch.lowering.kernels.axis import PIECE
from sparse_dispatch.lowering.kernels.ownership import axis_of


@pytest.mark.parametrize(
    "lengths",
    [[0], [127, 128, 0, 129, 1, 256, 0], [3, 40_000], [1] * 256, [0, 5, 200, 1, 0] * 110],
    ids=lambda lengths: f"{len(lengths)} rows",
)
def test_each_entry_is_taken_once_by_its_row(gpu, lengths):
    offsets = torch.tensor([0, *lengths], device=gpu).cumsum(0)
    table = axis_of(offsets, len(lengths), sum(lengths), True, "row").schedule.view(-1, 5).tolist()
    rows, pieces = table[: len(lengths)], table[len(lengths) :]
    assert sorted(line[0] for line in rows) == list(range(len(lengths)))
    for row, begin, end, first, last in rows:
        spans = [*(piece[1:3] for piece in pieces[first:last]), (begin, end)]
        assert [k for span in spans for k in range(*span)] == list(range(offsets[row], offsets[row + 1]))
        assert end - begin < PIECE and all(piece[3] == row for piece in pieces[first:last])
    used = {number for line in rows for number in range(*line[3:])}
    for number, (output, begin, end, first, last) in enumerate(pieces):
        assert (output, end - begin, last - first) == (number, PIECE * (number in used), 0)
    work = [end - begin + last - first for _, begin, end, first, last in rows[:256]]
    assert work == sorted(work, reverse=True)
