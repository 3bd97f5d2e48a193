"""The sparse all-reduce beside gloo's own, and a DDP step beside stock DDP.

`report.py` starts it on two processes. By itself, under torchrun, it also prints the bytes that a step sends.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import harness
import sparse_dispatch as sd
import table
from harness import OURS, Line
from sparse_dispatch.distributed import _traffic

BAG = 10


def bytes_sent(function: Callable[[], Any]) -> int:
    """By a rank in one call, on average: what Linux counts as written by the processes."""

    def written() -> int:
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    dist.barrier()
    before = written()
    function()
    dist.barrier()
    dist.all_reduce(total := torch.tensor(written() - before))
    return int(total) // dist.get_world_size()


def sample_times(contenders: harness.Contenders, rounds: int) -> dict[str, list[float]]:
    """Each contender prepares a call, which is timed until the last rank is done.

    The harness's own loop would let each rank choose its number of calls.
    """
    times = torch.empty(len(contenders), rounds)
    for turn in range(rounds):
        for i, prepare in enumerate(contenders.values()):
            function = prepare()
            dist.barrier()
            times[i, turn] = harness.seconds_of(function)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(contenders, times.tolist(), strict=True))


def all_reduce(ids: Tensor, rows: int, width: int, device: torch.device, rounds: int) -> Iterator[Line]:
    def gradient(ids: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(ids[None], torch.randn(len(ids), width), (rows, width)).to(device)

    gradients = {
        "each row twice": gradient(ids.repeat(2)[torch.randperm(2 * len(ids))]),
        "each row once": gradient(ids),
        "coalesced": gradient(ids).coalesce(),
    }

    def reduced(reduce: Callable[[Tensor], Any], x: Tensor) -> Callable[[], Tensor]:
        """Makes a copy, which is not timed, and gives the call that reduces it."""
        copy = x.clone()
        return lambda: reduce(copy) or copy

    for label, x in gradients.items():
        contenders = {OURS: partial(reduced, sd.distributed.all_reduce, sd.wrap(x))}
        contenders["gloo"] = partial(reduced, dist.all_reduce, x)
        harness.check_agreement({name: [f()().coalesce().values()] for name, f in contenders.items()})
        yield Line(f"All-reduce, {label}", 1.5, sample_times(contenders, rounds), {}, None)


class Model(nn.Module):
    def __init__(self, weight: Tensor, sparse: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.EmbeddingBag.from_pretrained(weight.clone(), freeze=False, mode="sum", sparse=sparse)
        self.head = nn.Linear(weight.size(1), 1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.table(ids)).square().mean()


def step(ids: Tensor, rows: int, width: int, device: torch.device, rounds: int) -> Iterator[Line]:
    weight, bags = torch.randn(rows, width) / 10, ids.view(-1, BAG).to(device)

    def trainer(model: nn.Module, optimizer_type: Any, **options: Any) -> Callable[[], list[Tensor]]:
        parallel = DistributedDataParallel(model.to(device), **options)
        optimizer = optimizer_type(parallel.parameters(), lr=0.01)

        def call() -> list[Tensor]:
            optimizer.zero_grad()
            (loss := parallel(bags)).backward()
            optimizer.step()
            return [loss.detach()]

        return call

    contenders = {
        "dense DDP": trainer(Model(weight, False), torch.optim.SGD, gradient_as_bucket_view=True),
        "sparse DDP": trainer(Model(weight, True), torch.optim.SGD),
        OURS: trainer(sd.wrap(Model(weight, True)), sd.optim.SGD),
    }
    for _ in range(3):
        harness.check_agreement({name: f() for name, f in contenders.items()})
    for peer, target, turns in (("dense DDP", 10, rounds // 10), ("sparse DDP", None, rounds)):
        times = sample_times({name: partial(contenders.get, name) for name in (peer, OURS)}, turns)
        yield Line(f"SGD step, beside {peer}", target, times, {}, None)
    sent = {name: bytes_sent(f) for name, f in contenders.items()}
    print("Bytes that a rank sends in a step:", ", ".join(f"{name} {n:,}" for name, n in sent.items()))
    formula = _traffic.bytes_sent(sizes_of(dist.get_world_size(), len(ids), rows, width))
    print(f"{sent['dense DDP'] / sent[OURS]:.0f}x fewer than dense DDP")
    print(f"The formula, for the table: {formula:,.0f}")


def sizes_of(ranks: int, touched: int, rows: int, width: int) -> _traffic.Sizes:
    return _traffic.Sizes(ranks, touched, _traffic.uniform_union(ranks, touched, rows), rows, 4 * width, 4)


def projection(touched: int, rows: int, width: int) -> None:
    print("\nProjected MB that a rank sends.\n")
    print("| Ranks | Rows in the union | All-gather | By owner | Dense | Chosen | Fewer than dense DDP |")
    print("|---" * 7 + "|")
    for ranks in (8, 32, 128, 512, 1024):
        sizes = sizes_of(ranks, touched, rows, width)
        cells = [f"{sent / 1e6:,.1f}" for sent in _traffic.bytes_by_algorithm(sizes).values()]
        ratio = 2 * (ranks - 1) / ranks * rows * sizes.value_bytes / _traffic.bytes_sent(sizes)
        cells = [f"{ranks:,}", f"{sizes.union:,.0f}", *cells, _traffic.choose(sizes), f"{ratio:.1f}x"]
        print(f"| {' | '.join(cells)} |")


def lines(seconds: float) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        file = Path(folder, "lines.json")
        subprocess.run([*torchrun, __file__, f"--seconds={seconds}", f"--save={file}"], check=True)
        yield from (Line(*fields) for fields in json.loads(file.read_text()))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--touched", type=float, default=0.005, help="the share of the rows, on each rank")
    parser.add_argument("--save", type=Path, help="write the times there, as JSON, and print no table")
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun")
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    ids = torch.randperm(options.rows)[: max(1, int(options.rows * options.touched) // BAG) * BAG]
    problem = ids, options.rows, options.width, options.device, max(10, round(50 * options.seconds))
    with contextlib.redirect_stdout(io.StringIO()) if dist.get_rank() else contextlib.nullcontext():
        found = [*all_reduce(*problem), *step(*problem)]
        if not options.save:
            print("", *table.HEADER, *map(table.row_of, found), sep="\n")
            projection(len(ids), options.rows, options.width)
        elif dist.get_rank() == 0:
            options.save.write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
