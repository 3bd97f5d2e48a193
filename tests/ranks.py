"""Runs a test's body on several real processes, which talk over loopback.

They are forked from a server that has only imported modules: each starts in a moment, and as a new program
would. A test whose `device` is "cuda" takes NCCL instead of gloo, and a GPU for each rank.
"""

import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_PRELOADED = [
    "pytest",
    "sparse_dispatch.distributed",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
]
_DEADLINE = 600


def _backend_for(arguments):
    return "nccl" if arguments.get("device") == "cuda" else "gloo"


def _main(path, name, rank, size, folder, arguments, answer):
    loopback, backend = "lo0" if sys.platform == "darwin" else "lo", _backend_for(arguments)
    os.environ[f"{backend.upper()}_SOCKET_IFNAME"] = loopback
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Sparse (... tensor support|invariant checks)")
    try:
        body = inspect.unwrap(runpy.run_path(path)[name])
        if backend == "nccl":
            torch.cuda.set_device(rank)
        store = dist.FileStore(f"{folder}/store", size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=_DEADLINE)
        )
        torch.manual_seed(0)
        answer.send((None, body(rank, size, **arguments)))
    except BaseException:
        answer.send((traceback.format_exc(), None))
    answer.recv()  # an early exit would cut off the others' last messages


def run(body, size, *, may_die=(), **arguments):
    """What `body(rank, size, **arguments)` returns on each rank. It must be at the top of its module."""
    on_gpus = _backend_for(arguments) == "nccl"
    if on_gpus and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    context = multiprocessing.get_context(
        "spawn" if on_gpus else "forkserver"
    )  # CUDA does not survive a fork
    context.set_forkserver_preload(_PRELOADED)
    results, waiting, processes = [None] * size, {}, []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                call = (inspect.getfile(inspect.unwrap(body)), body.__name__, rank, size, folder)
                processes.append((context.Process(target=_main, args=(*call, arguments, theirs)), ours))
                processes[-1][0].start()
                theirs.close()
                waiting[ours] = rank
            deadline = time.monotonic() + _DEADLINE
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
                assert ready, f"the ranks {list(waiting.values())} hang"
                for pipe in ready:
                    rank = waiting.pop(pipe)
                    try:
                        failure, results[rank] = pipe.recv()
                    except EOFError:
                        failure = None if rank in may_die else "it died"
                    if failure:
                        pytest.fail(f"rank {rank} of {size}: {failure}", pytrace=False)
        finally:
            for process, _ in processes:
                process.kill()
                process.join()
    return results


def on_ranks(*sizes):
    """Makes a test of `body(rank, size, ...)`, for each of these numbers of ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, **arguments):
            run(body, size, **arguments)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def from_every_rank(x):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, x)
    return found


def assert_same_bits(*tensors):
    """On every rank."""
    bits = [x.detach().resolve_conj().flatten().clone().view(torch.uint8).tolist() for x in tensors]
    assert all(other == bits for other in from_every_rank(bits))


def bytes_written(function):
    """By all ranks together, as the kernel counts them, in a call after those that may write kernels."""

    def count():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    for _ in range(4):
        function()
    dist.barrier()
    before = count()
    function()
    dist.barrier()
    return sum(from_every_rank(count() - before))


counts_bytes = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's byte counts")
