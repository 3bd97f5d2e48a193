"""The sum of the gradients of many tables, on the GPU's path."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sparse_dispatch as sd
from gpu_path import aten_work, never_waiting
from ranks import assert_same_bits, on_ranks
from sparse_dispatch.distributed import _messages, _traffic
from sparse_dispatch.distributed._gradients import set_gradient, summed_gradients
from sparse_dispatch.lowering.kernels.select import on_cpu_use
from support import close, dense64, dense_twin

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@on_ranks(3)
def test_one_exchange_of_sizes_serves_all_tables(rank, size):
    tables = sd.wrap(nn.ModuleList(nn.Embedding(12, n, sparse=True, padding_idx=2) for n in (4, 3, 4)))
    twins, ids, parameters = dense_twin(tables), torch.randint(12, (size, 3, 7)), list(tables.parameters())

    def loss(tables, rank):  # one rank lacks the second table, and none has the third
        return sum(tables[i](ids[rank, i]).square().sum() for i in range(2 if rank else 1))

    (sum(loss(twins, other) for other in range(size)) / size).backward()
    for algorithm, expected_reads in (("all_gather", 1), ("by_owner", 3), ("dense", 1)):
        with on_cpu_use("triton"), mock.patch.object(_traffic, "choose", return_value=algorithm):
            tables.zero_grad()
            loss(tables, rank).backward()
            with aten_work() as (_, reads):
                sums = summed_gradients(parameters, [p.grad for p in parameters], dist.group.WORLD, size)
            # Each exchange copies a list to the device, and reads one.
            assert [name for name in reads if name != "lift_fresh"] == ["tolist"] * expected_reads
            for p, gradient in zip(parameters, sums, strict=True):
                set_gradient(p, gradient)
            with never_waiting(torch.device("cpu")):
                norm = nn.utils.get_total_norm(sums[:2])
        assert sums[2] is None
        close(norm, nn.utils.get_total_norm([twin.weight.grad for twin in twins[:2]]))
        for p, twin in zip(parameters[:2], twins, strict=False):
            close(p.grad, twin.weight.grad)
            assert p.grad.indices().tolist() == twin.weight.grad.any(1).nonzero().t().tolist()
            assert_same_bits(dense64(p.grad))


@on_ranks(3)
def test_a_gather_holds_each_payload_once(rank, size):
    for counts, room in (((64, 60, 52), 3 * 64), ((64, 0, 4), 68), ((0, 0, 0), 0)):
        payloads = [torch.randn(count) for count in counts]
        parts = [[_messages.Part(x.shape, x.dtype)] for x in payloads]
        with on_cpu_use("triton"):
            found = _messages.gather([payloads[rank]], parts, dist.group.WORLD, torch.device("cpu")).result()
        assert [x.tolist() for (x,) in found] == [x.tolist() for x in payloads]
        assert found[0][0].untyped_storage().nbytes() == 4 * room
