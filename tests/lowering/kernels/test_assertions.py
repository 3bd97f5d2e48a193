"""On the GPU's path, bad indices fail an assertion. On the CPU that raises at once, so it can be tested."""

import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from sparse_dispatch.lowering.kernels.ownership import axis_of
from sparse_dispatch.lowering.primitives.indices import CHECK
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from support import close, message_of, run_python


@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1, -(2**62)])
def test_a_bad_id_fails(interpreted, bad):
    ids = torch.arange(1200) % 5
    ids[1100] = bad
    message = message_of(RuntimeError, axis_of, ids[::2], 5, 600, False, "row")
    assert "device-side assertion: a row index is out of range" in message
    entries = Entries(torch.tensor([0, 1090, 1200]), ids, "csr")  # which the product checks as it reads
    message = message_of(RuntimeError, segment_reduce, entries, None, torch.ones(5, 3), 2)
    assert "device-side assertion: a column index is out of range" in message


def test_ids_from_the_end(interpreted):
    assert axis_of(torch.tensor([-5, -1, 4]), 5, 3, False, "row", from_end=True).ids.tolist() == [0, 4, 4]
    assert "out of range" in message_of(RuntimeError, axis_of, torch.tensor([-6]), 5, 1, False, "row", True)
    assert "size 0" in message_of(IndexError, axis_of, torch.tensor([0]), 0, 1, False, "row")


@pytest.mark.parametrize(
    "offsets", [[1, 2, 3, 4], [0, 3, 2, 4], [0, 1, 2, 3], [0, 1, 9, 4], [0, -1, 2, 4]], ids=str
)
def test_bad_offsets(interpreted, offsets):
    message = message_of(RuntimeError, axis_of, torch.tensor(offsets), 3, 4, True, "row")
    assert "row offsets must run from 0 to the number of entries, and not decrease" in message
    entries = Entries(torch.tensor(offsets), torch.arange(4), "csr")
    assert "row offsets must run" in message_of(RuntimeError, segment_reduce, entries, None, torch.ones(4), 3)


@pytest.mark.parametrize(
    ("indices", "compressed", "holds"),
    [
        ([[0, 0, 1], [1, 2, 0]], None, True),
        ([[0, 0, 1], [1, 1, 2]], None, False),
        ([[1, 0, 1], [0, 1, 2]], None, False),
        ([[0, 2, 2, 3], [1, 2, 2]], 0, True),
        ([[1, 1, 0], [0, 2, 2, 3]], 1, False),
    ],
)
def test_a_claim_of_order_in_a_graph(interpreted, indices, compressed, holds):
    arguments = list(map(torch.tensor, indices)), [3, 3], compressed, True
    assert CHECK(*arguments) if holds else "unsorted" in message_of(RuntimeError, CHECK, *arguments)


def test_a_native_tensor_is_read_once_and_then_asserted(interpreted):
    def native(ids):
        return torch.sparse_csr_tensor(torch.tensor([0, 2]), ids, torch.ones(2), (1, 3))

    assert "column index 7 (entry 1)" in message_of(IndexError, sd.wrap, native(torch.tensor([0, 7])))
    close(sd.wrap(native(torch.tensor([1, 1]))).square(), torch.tensor([[0, 4, 0]]))
    a = native(ids := torch.tensor([0, 2]))
    wrapped = sd.wrap(a)
    ids[1] = 0
    assert "no longer" in message_of(RuntimeError, sd.wrap, a)
    ids[0] = -1
    assert "out of range" in message_of(RuntimeError, sd.wrap, a)
    ids[0] = 10**9
    assert "column index is out of range" in message_of(RuntimeError, torch.mv, wrapped, torch.ones(3))


def test_bad_lookups(interpreted):
    table, ids = sd.wrap(torch.nn.Embedding(4, 2)).weight, torch.tensor([0, 3])
    assert "id is out of range" in message_of(RuntimeError, F.embedding, ids + 1, table, sparse=True)
    assert "bag offsets" in message_of(RuntimeError, F.embedding_bag, ids, table, ids, sparse=True)


@pytest.mark.gpu
def test_a_bad_id_fails_on_the_device():
    script = """
        import torch, sparse_dispatch as sd
        table = sd.wrap(torch.nn.Embedding(4, 2, sparse=True).cuda())
        try:
            table(torch.tensor([4], device="cuda")).cpu()
        except RuntimeError as error:
            print(error)
    """
    assert "device-side assert" in run_python(script)
