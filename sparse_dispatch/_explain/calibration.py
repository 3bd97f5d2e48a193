"""Measures the rates of this machine, on small problems whose cost is all of one kind."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from sparse_dispatch.lowering.cost.machine import Machine, nominal
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce

SECONDS = 1.5


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _least_seconds(device: torch.device, probes: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Noise only ever adds. The probes take turns, so that a slow spell does not spoil one of them."""
    least, rounds, deadline = dict.fromkeys(probes, math.inf), 0, time.perf_counter() + SECONDS
    while (rounds := rounds + 1) <= 2 or time.perf_counter() < deadline:
        for name, probe in probes.items():
            for _ in range(2):  # the second call finds its operands in the cache
                start = now(device)
                probe()
                least[name] = min(least[name], now(device) - start)
    return least


@functools.cache
def _measure(device: torch.device, threads: int) -> Machine:
    known, random = nominal(device.type), torch.Generator().manual_seed(0)
    scale = 8 if device.type == "cuda" else 1
    side, nnz, cache = 512 * scale, scale**2 << 17, int(known.cache_bytes)

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.float32, device=device)

    def summing(count: int, table_bytes: int, width: int) -> Callable[[], Any]:
        """With no weights, the dense kernel stays out of it."""
        offsets, x = torch.arange(0, count + 1, 64, device=device), ones(table_bytes // (4 * width), width)
        entries = Entries(
            offsets, torch.randint(len(x), (count,), generator=random, device="cpu").to(device), "csr"
        )
        return lambda: segment_reduce(entries, None, x, len(offsets) - 1)

    square, source, target = ones(side, side), ones(4 * cache), ones(4 * cache)
    seconds = _least_seconds(
        device,
        {
            "product": lambda: square @ square,
            "copy": lambda: target.copy_(source),
            "near": summing(nnz, 1 << 16, 256),
            "cached": summing(nnz, cache // 2, 256),
            "far": summing(nnz, 16 * cache, 64),
            "narrow": summing(nnz, 1 << 14, 8),
            "call": summing(64, 1 << 14, 8),
            "launch": lambda: square[:8, :8] @ square[:8, :8],
        },
    )
    return Machine(
        flops=2 * side**3 / seconds["product"],
        memory_bandwidth=2 * source.nbytes / seconds["copy"],
        cache_bandwidth=nnz * 1024 / seconds["cached"],
        cache_bytes=cache,
        sparse_flops=nnz * 512 / seconds["near"],
        gather_bandwidth=nnz * 256 / seconds["far"],
        lookup=seconds["narrow"] / nnz,
        call=seconds["call"],
        launch=seconds["launch"],
    )


def measured(device: torch.device) -> Machine:
    """It takes about two seconds, once for each device and number of threads."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return _measure(device, torch.get_num_threads())
