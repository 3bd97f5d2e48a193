import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sparse_dispatch as sd
from ranks import assert_same_bits, bytes_written, counts_bytes, on_ranks
from sparse_dispatch.distributed import _traffic
from support import FLOATS, KINDS, TOLERANCE, dense64, sparse

ALGORITHMS = ("all_gather", "by_owner", "dense")


def forced(algorithm):
    return mock.patch.object(_traffic, "choose", lambda sizes: algorithm)


def each_ranks(size, kind, dtype=torch.float32):
    """The last rank's is empty, if there are more than two."""
    return [
        sparse(12, 8, kind=kind, dtype=dtype, density=0 if r == size - 1 > 1 else 0.3) for r in range(size)
    ]


def assert_near(x, expected, dtype=None):
    tolerance = TOLERANCE.get(dtype or x.dtype, 0)
    torch.testing.assert_close(dense64(x), expected, rtol=tolerance, atol=2 * tolerance)


def rows(ids, count, width, dtype=torch.float32):
    values = torch.randn(len(ids), width).to(dtype)
    return torch.sparse_coo_tensor(torch.as_tensor(ids)[None], values, (count, width))


@on_ranks(2, 3, 4)
def test_all_reduce_in_every_layout_and_algorithm(rank, size):
    cases = [(kind, torch.float32) for kind in KINDS] + [("messy_coo", dtype) for dtype in FLOATS]
    for algorithm, (kind, dtype), wrap in itertools.product(ALGORITHMS, cases, (sd.wrap, lambda x: x)):
        terms = each_ranks(size, kind, dtype)
        expected, x = sum(map(dense64, terms)), wrap(terms[rank])
        before = (type(x), x.layout, x.dtype)
        with forced(algorithm), sd.strict():
            assert sd.distributed.all_reduce(x) is None
        assert (type(x), x.layout, x.dtype) == before
        assert_near(x, expected)
        assert x.layout != torch.sparse_coo or x.is_coalesced()
        assert_same_bits(x.values())


@on_ranks(3)
def test_all_reduce_of_unusual_tensors(rank, size):
    def nowhere(*shape):
        return torch.sparse_coo_tensor(torch.empty(1, 0).long(), torch.empty(0, *shape[1:]), shape)

    makers = [
        lambda r: sparse(3, 4, 5),
        lambda r: rows([r, 4, 4], 6, 3),
        lambda r: rows([r], 6, 0),
        lambda r: nowhere(0, 3),
        lambda r: nowhere(5),
        lambda r: torch.tensor(r + 1.0).to_sparse(),
        lambda r: sparse(5, 4, dtype=torch.complex64),
        lambda r: (sparse(5, 4) * 9).long(),
        lambda r: torch.randn(2, 4, 6, 3).tril().to_sparse_csr(dense_dim=1),
        lambda r: sd.wrap(sparse(2, 4, 6)).to_sparse_csc(),
        lambda r: sd.wrap(sparse(6, 4, kind="bsc")).t() if r else sd.wrap(sparse(4, 6, kind="bsr")),
        lambda r: torch.randn(4, 5).t(),
        lambda r: torch.randn(2).half(),
    ]
    for algorithm, make in itertools.product(ALGORITHMS, makers):
        terms = [make(r) for r in range(size)]
        expected = sum(map(dense64, terms))
        with forced(algorithm):
            sd.distributed.all_reduce(terms[rank])
        assert_near(terms[rank], expected)

    for algorithm in ALGORITHMS[:2]:  # far more positions than memory holds
        x = torch.sparse_coo_tensor([[2**30, rank], [5, 2**31]], [1.0, 2.0], (2**31, 2**32 - 1))
        with forced(algorithm):
            sd.distributed.all_reduce(x)
        assert x.indices().tolist() == [[0, 1, 2, 2**30], [2**31] * 3 + [5]]
        assert x.values().tolist() == [2, 2, 2, 3]


@on_ranks(4)
def test_sums_are_exact_in_float32_and_keep_zeros(rank, size):
    for algorithm in ALGORITHMS:
        with forced(algorithm):
            # In bfloat16, 256 + 1 is 256. The second row sums to zero along itself, and the third over the ranks.
            values = [[1.0 if rank else 256.0, 0.0], [1.0, -1.0], [(-1.0) ** rank] * 2]
            x = torch.sparse_coo_tensor([[0, 2, 5]], values, (7, 2), dtype=torch.bfloat16)
            sd.distributed.all_reduce(x)
            assert x.indices().tolist() == [[0, 2, 5]]
            assert x.values().tolist() == [[260, 0], [4, -4], [0, 0]]

            x = torch.sparse_coo_tensor([[1]], [60000.0], (3,), dtype=torch.float16)
            sd.distributed.all_reduce(x, dist.ReduceOp.AVG)
            assert x.values().tolist() == [60000]

            terms = each_ranks(size, "csr")
            expected = sum(map(dense64, terms))
            sd.distributed.all_reduce(terms[rank], communication_dtype=torch.bfloat16)
            assert terms[rank].dtype == torch.float32
            assert_near(terms[rank], expected, torch.bfloat16)
            assert_same_bits(terms[rank].values())

    torch.set_num_threads(1 + rank % 2)
    terms = [rows(torch.randint(9000, (8000,)), 9000, 16) for _ in range(size)]
    with forced("all_gather"):
        sd.distributed.all_reduce(terms[rank])
    assert_same_bits(terms[rank].values())


@on_ranks(3)
def test_conventions_of_torch_distributed(rank, size):
    for algorithm in ALGORITHMS:
        terms = [each_ranks(size, kind) for kind in ("coo", "csr", "bsc")]
        expected, mine = [sum(map(dense64, x)) for x in terms], [sd.wrap(x[rank]) for x in terms]
        with forced(algorithm):
            works = [dist.all_reduce(x, async_op=True) for x in mine]
        dist.all_reduce(count := torch.ones(()))
        assert works[2].wait() and works[2].is_completed() and count == size
        assert works[1].get_future().wait()[0] is mine[1]
        while not works[0].is_completed():
            pass
        for x, total in zip(mine, expected, strict=True):
            assert_near(x, total)

    table = sd.wrap(torch.nn.Embedding(9, 2, sparse=True))
    table(torch.tensor([rank, 7, 7])).sum().backward()
    dist.all_reduce(table.weight.grad, dist.ReduceOp.AVG)
    assert_near(
        table.weight.grad, torch.tensor([1, 1, 1, 0, 0, 0, 0, 6, 0]).double()[:, None].expand(9, 2) / 3
    )

    pair, terms = dist.new_group([1, 2]), each_ranks(size + 1, "coo")
    x, y = terms[rank].clone(), terms[rank].clone()
    with (
        pytest.warns(UserWarning, match="rank 0 is not in the group")
        if rank == 0
        else contextlib.nullcontext()
    ):
        sd.distributed.all_reduce(x, group=pair)
        sd.distributed.broadcast(y, src=2, group=pair)
    assert_near(x, dense64(terms[1]) + dense64(terms[2]) if rank else dense64(terms[0]))
    assert_near(y, dense64(terms[2 if rank else 0]))

    with pytest.raises(NotImplementedError, match="reduce"):
        dist.reduce(sd.wrap(x), 0)


@on_ranks(2, 3)
def test_all_gather_and_broadcast(rank, size):
    stock = dist
    if torch.__version__ < "2.12":  # where only all_reduce asks a subclass
        stock = sd.distributed
        with pytest.raises(NotImplementedError, match=r"broadcast_: .* use those of sparse_dispatch"):
            dist.broadcast(sd.wrap(torch.eye(2).to_sparse()), 0)
    for kind, (module, wrap) in itertools.product(KINDS, [(stock, sd.wrap), (sd.distributed, lambda x: x)]):
        terms = each_ranks(size, kind, torch.float16)
        gathered = [wrap(x) for x in each_ranks(size, kind, torch.float16)]
        module.all_gather(gathered, wrap(terms[rank]))
        made = [None] * size
        module.all_gather(made, wrap(terms[rank]), async_op=True).wait()
        for x, expected in zip(gathered + made, terms * 2, strict=True):
            assert (type(x), x.layout) == (type(wrap(expected)), expected.layout)
            assert_near(x, dense64(expected))
        for source in (0, size - 1):
            module.broadcast(x := wrap(terms[rank].clone()), source)
            assert_near(x, dense64(terms[source]))
            assert_same_bits(x.values())

    x = torch.full((2,), rank + 1 / 3)
    sd.distributed.all_gather(made := [None] * size, x)
    assert [y[0].item() for y in made] == pytest.approx([r + 1 / 3 for r in range(size)])
    sd.distributed.broadcast(x, 1, communication_dtype=torch.float16)
    assert x.tolist() == [torch.tensor(4 / 3).half().item()] * 2


@on_ranks(3)
def test_every_rank_is_told_of_a_disagreement(rank, size):
    usual = sparse(4, 6)
    odd_ones = {
        r"rank 0 has shape \(4, 6\), .*; rank 1 has shape \(4, 6, 2\)": sparse(4, 6, 2),
        "rank 1 has shape .* dtype float64": usual.double(),
        "rank 1 has shape .* layout csr": usual.to_sparse_csr(),
        "rank 1 has shape .* layout dense": usual.to_dense(),
        "row index 9 .* out of range": torch.sparse_coo_tensor([[9], [0]], [1.0], (4, 6)),
    }
    collectives = [
        sd.distributed.all_reduce,
        lambda x: sd.distributed.broadcast(x, 0),
        lambda x: sd.distributed.all_gather([None] * size, x),
    ]
    for (message, odd), collective in itertools.product(odd_ones.items(), collectives):
        with pytest.raises(ValueError, match=message):
            collective(odd if rank == 1 else usual)
    with pytest.raises(ValueError, match=r"rank 1 has .* source 1"):
        sd.distributed.broadcast(usual, rank)
    with pytest.raises(ValueError, match="the op must be SUM"):
        sd.distributed.all_reduce(usual, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    with pytest.raises(ValueError, match=r"cannot travel as torch.int8"):
        sd.distributed.all_reduce(usual, communication_dtype=torch.int8)
    with pytest.raises(ValueError, match="the list has 2 places for 3 ranks"):
        sd.distributed.all_gather([None] * (2 if rank == 2 else 3), usual)
    expected = size * dense64(usual)
    sd.distributed.all_reduce(usual)
    assert_near(usual, expected)


@counts_bytes
@on_ranks(2, 4)
def test_the_formulas_give_the_bytes_sent(rank, size):
    count, width = 40_000, 32
    draws = {
        "all_gather": lambda: torch.randperm(count)[:2000],
        "by_owner": lambda: torch.randperm(5000)[:4000] * 8,
        "dense": lambda: torch.arange(count),
    }
    for (best, draw), dtype in itertools.product(draws.items(), (torch.float32, torch.bfloat16)):
        ids, wide = [draw() for _ in range(size)], 1 if best == "dense" else width
        union, value_bytes = len(torch.cat(ids).unique()), wide * dtype.itemsize
        sizes = _traffic.Sizes(size, len(ids[0]), union, count, value_bytes, 4)
        x = rows(ids[rank], count, wide, dtype)
        for algorithm, predicted in _traffic.bytes_by_algorithm(sizes).items():
            with forced(algorithm):
                counted = bytes_written(lambda: sd.distributed.all_reduce(x.clone())) / size  # noqa: B023
            assert abs(counted - predicted) <= predicted * 0.01 + 1500 * size, (
                sizes,
                algorithm,
                counted,
                predicted,
            )
        if size > 2 and dtype == torch.float32:
            assert _traffic.choose(sizes) == best
            counted = bytes_written(lambda: sd.distributed.all_reduce(x.clone())) / size  # noqa: B023
            assert counted == pytest.approx(_traffic.bytes_sent(sizes), rel=0.03)


@on_ranks(2)
def test_messages_under_way_keep_their_buffers(rank, size):
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            terms = [[rows(torch.randint(900, (600,)), 900, 32) for _ in range(size)] for _ in range(4)]
            expected = [sum(map(dense64, each)) for each in terms]
            for work in [sd.distributed.all_reduce(each[rank], async_op=True) for each in terms]:
                work.wait()
            sd.distributed.all_reduce(rows(torch.arange(400), 900, 32))
            for each, total in zip(terms, expected, strict=True):
                assert_near(each[rank], total)
