"""The line of the user's code that some work came from."""

import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.fx import Node

from sparse_dispatch.lowering.sources import LOWERING

_OURS = tuple(
    resolve(folder) + os.sep
    for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent, LOWERING)
    for resolve in (str, os.path.realpath)
)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


def _last_of_user(frames: Iterable[tuple[str, int | None]]) -> str:
    """A library that the user's code calls, such as a layer of PyG, is passed over."""
    found, is_users = "", False
    for path, line in frames:
        if path.startswith((*_OURS, "<eval_with_key", "<frozen")):
            continue
        is_library = path.startswith(_LIBRARIES)
        if is_library and is_users:
            break
        found, is_users = f"{os.path.basename(path)}:{line}", not is_library
    return found


def in_trace(stack_trace: str | None) -> str:
    return _last_of_user(
        (m[1], int(m[2])) for m in re.finditer(r'File "(.*)", line (\d+)', stack_trace or "")
    )


def of_node(node: Node) -> str:
    """A stock layer that no code of the user's calls goes by its class."""
    layers = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    kinds = [getattr(kind, "__name__", kind) for _, kind in layers.values()]
    return in_trace(node.meta.get("stack_trace")) or (kinds[-1].rpartition(".")[2] if kinds else "")


def in_stack(stack: Iterable[traceback.FrameSummary]) -> str:
    return _last_of_user((frame.filename, frame.lineno) for frame in stack)


def here() -> str:
    """Within the function that is being explained."""
    frames = []
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == f"{__package__}.tracing":
            break
        frames.append((frame.f_code.co_filename, line))
    return _last_of_user(reversed(frames))
