"""What a GPU would see of a step: its launches, its waits, and its replay as a CUDA graph."""

import contextlib
import itertools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.torch_internals import storage_of, watching_operators

# On a GPU these copy between host and device, or have sizes that depend on the data.
_WAITS = ("nonzero", "unique", "masked_select", "equal", "bincount", "coalesce", "to_sparse", "lift_fresh")


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


@contextlib.contextmanager
def _watching(on_operator, on_launch):
    """What the interpreter does with torch inside a launch is not seen."""
    from sparse_dispatch.lowering.kernels.triton import launch

    depth = []

    def run(*arguments):
        on_launch(*arguments)
        depth.append(1)
        try:
            outer(*arguments)
        finally:
            depth.pop()

    def watch(name, arguments, call):
        return call() if depth else on_operator(name, arguments, call)

    with launch.launching_with(run) as outer, watching_operators(watch):
        yield outer


@contextlib.contextmanager
def never_waiting(device):
    """Raises where the host would wait for a GPU. On the CPU, all but lone numbers stands for its memory."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    derived = {}  # lone numbers that came from the device

    def on_device(x):
        return x.dim() > 0 or storage_of(x) in derived

    def on_operator(name, arguments, call):
        operands = [x for x in _tensors(arguments) if x.layout == torch.strided]
        reads = any(map(on_device, operands))
        masks = name.startswith("index") and any(x.dtype == torch.bool for x in _tensors(arguments[0][1:2]))
        repeats = name == "repeat_interleave" and "output_size" not in arguments[1]
        if reads and (
            name in ("_local_scalar_dense", "item") or masks or repeats or any(w in name for w in _WAITS)
        ):
            raise RuntimeError(f"{name} is a synchronizing operation")
        result = call()
        if reads:
            derived.update((storage_of(x), x) for x in _tensors(result) if not x.dim())
        return result

    refusal = RuntimeError("tolist is a synchronizing operation")
    with (
        _watching(on_operator, lambda *_: None),
        mock.patch.object(torch.Tensor, "tolist", side_effect=refusal),
    ):
        yield


@contextlib.contextmanager
def launches():
    """Yields a list that afterwards holds one line for each run of launches of one kernel."""
    from sparse_dispatch.lowering.kernels.triton import launch

    names, lines = [], []

    def note(kernel, *rest):
        names.append(kernel.__name__)
        outer(kernel, *rest)

    with launch.launching_with(note) as outer:
        yield lines
    for name, run in itertools.groupby(names):
        count = len(list(run))
        lines.append(name.removesuffix("_kernel") + f"*{count}" * (count > 1))


def captured(device, function):
    """Its result, and what replays it: the same launches on the same memory, with none of the Python."""
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = function()
        return result, graph.replay
    work = []

    def on_operator(name, arguments, call):
        result = call()
        operands = {storage_of(x) for x in _tensors(arguments) if x.layout == torch.strided}

        def again():
            for old, new in zip(_tensors(result), _tensors(call()), strict=True):
                if old.layout == torch.strided and storage_of(old) not in operands:
                    old.data.copy_(new)

        work.append(again)
        return result

    def replay():
        with torch.no_grad():
            for item in work:
                item()

    with (
        mock.patch.object(streams, "is_capturing", return_value=True),
        _watching(on_operator, lambda *arguments: work.append(lambda: run(*arguments))) as run,
    ):
        result = function()
    return result, replay
