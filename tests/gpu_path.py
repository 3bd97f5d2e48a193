"""What a GPU would see of a step: its launches, its waits, and its replay as a CUDA graph."""

import contextlib
import itertools
import re
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.torch_internals import storage_of, watching_operators

# On a GPU these copy between host and device, or have sizes that depend on the data.
_WAITS = ("nonzero", "unique", "masked_select", "equal", "bincount", "coalesce", "to_sparse", "lift_fresh")
_NO_KERNEL = re.compile(
    r".*empty.*|_?(c?row_|c?col_)?indices|_?values|_?sparse_\w+_tensor\w*|_local_scalar_dense|item"
    r"|(set|resize|detach|as_strided|(un)?squeeze|t|transpose)_"
)


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _strided(tree):
    return [x for x in _tensors(tree) if x.layout == torch.strided]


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


class _DeviceMemory:
    """On the CPU, all tensors stand for a GPU's, but for lone numbers that did not come from one."""

    def __init__(self):
        self.numbers = {}

    def is_read_by(self, arguments):
        return any(x.dim() > 0 or storage_of(x) in self.numbers for x in _strided(arguments))

    def add(self, result):
        self.numbers.update((storage_of(x), x) for x in _strided(result) if not x.dim())


def _waits(name, arguments):
    masks = name.startswith("index") and any(x.dtype == torch.bool for x in _tensors(arguments[0][1:2]))
    repeats = name == "repeat_interleave" and "output_size" not in arguments[1]
    return name in ("_local_scalar_dense", "item") or masks or repeats or any(w in name for w in _WAITS)


def _is_a_kernel(name, arguments, result):
    if _NO_KERNEL.fullmatch(name):
        return False
    writes = name.endswith("_") or "out" in arguments[1]
    results = set(map(storage_of, _strided(result)))
    is_view = results and results <= set(map(storage_of, _strided(arguments)))
    return writes or not is_view


@contextlib.contextmanager
def aten_work():
    """Yields two lists, which collect the ATen operators that would launch a kernel, and the host's reads."""
    kernels, reads, memory, tolist = [], [], _DeviceMemory(), torch.Tensor.tolist

    def on_operator(name, arguments, call):
        result = call()
        if memory.is_read_by(arguments) or memory.is_read_by(result):
            memory.add(result)
            reads.extend([name] * _waits(name, arguments))
            kernels.extend([name] * _is_a_kernel(name, arguments, result))
        return result

    def noted_tolist(x):
        reads.extend(["tolist"] * memory.is_read_by(x))
        return tolist(x)

    with _watching(on_operator, lambda *_: None), mock.patch.object(torch.Tensor, "tolist", noted_tolist):
        yield kernels, reads


@contextlib.contextmanager
def never_waiting(device):
    """Raises where the host would wait for a GPU."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    memory = _DeviceMemory()

    def on_operator(name, arguments, call):
        reads = memory.is_read_by(arguments)
        if reads and _waits(name, arguments):
            raise RuntimeError(f"{name} is a synchronizing operation")
        result = call()
        if reads:
            memory.add(result)
        return result

    refusal = RuntimeError("tolist is a synchronizing operation")
    with (
        _watching(on_operator, lambda *_: None),
        mock.patch.object(torch.Tensor, "tolist", side_effect=refusal),
    ):
        yield


@contextlib.contextmanager
def launches():
    """Yields a list that afterwards holds one line for each run of launches of one kernel.

    Those that compute are left out: on a GPU, Inductor's code launches them where this does not see it.
    """
    from sparse_dispatch.lowering.kernels.triton import launch

    names, lines = [], []

    def note(kernel, *rest):
        names.extend({kernel.__name__} - {"segment_reduce_kernel", "edge_program_kernel"})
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
        operands = set(map(storage_of, _strided(arguments)))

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
