"""The folder in which built kernels are kept. Processes, versions and machines may share it.

A library's name is a digest of all that went into it. Its file ends with a digest of its own bytes, because
the loader crashes on one that was cut short.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from sparse_dispatch.lowering.errors import warn_once
from sparse_dispatch.lowering.sources import CSRC

MOST_LIBRARIES = 4096  # of about 20 kB each
_DAY = 24 * 60 * 60
_DIGEST_BYTES = hashlib.sha256().digest_size
_OURS = re.compile(r"\w+-[0-9a-f]{32}\.(so|build\w+)")  # the folder may hold files of others


@functools.cache
def folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = Path(os.environ.get("SPARSE_DISPATCH_CACHE_DIR") or base / "sparse_dispatch").absolute()
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path


@functools.cache
def _environment(name: str) -> str:
    sources = sorted({CSRC / "pointwise.h", *CSRC.glob(f"{name}.*")})
    for source in sources:  # which grows by what they include
        sources += sorted({CSRC / x for x in re.findall(r'#include "(.*)"', source.read_text())} - {*sources})
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return f"{digest} {torch.__version__} {platform.machine()} {platform.libc_ver()}"


def _opened(library: Path) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        contents = library.read_bytes()
        if hashlib.sha256(contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]:
            with contextlib.suppress(OSError):  # the folder may be read-only
                os.utime(library)
            return ctypes.CDLL(str(library))
    return None


def _built(library: Path, compile_to: Callable[[Path], object]) -> ctypes.CDLL:
    """The library appears whole or not at all, even if the process is killed."""
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build", dir=library.parent) as scratch:
        compile_to(draft := Path(scratch, library.name))
        contents = draft.read_bytes()
        draft.write_bytes(contents + hashlib.sha256(contents).digest())
        draft.replace(library)
    return ctypes.CDLL(str(library))


@functools.cache
def _tidy(path: Path) -> None:
    """Removes what killed builds left, and the libraries that were used longest ago."""
    with contextlib.suppress(OSError):  # another process may be at it too
        ours = [(x.stat().st_mtime, Path(x)) for x in os.scandir(path) if _OURS.fullmatch(x.name)]
        for library in [x for _, x in sorted(ours) if x.suffix == ".so"][:-MOST_LIBRARIES]:
            library.unlink(missing_ok=True)
            library.with_suffix(".lock").unlink(missing_ok=True)
        for changed, scratch in ours:
            if scratch.suffix != ".so" and changed < time.time() - _DAY:
                shutil.rmtree(scratch)


def path_of(name: str, recipe: object) -> Path:
    """`recipe` is all that the library depends on, but for the sources in csrc/."""
    key = hashlib.sha256(repr((recipe, _environment(name))).encode()).hexdigest()
    return folder() / f"{name}-{key[:32]}.so"


def load_cached(name: str, recipe: object, compile_to: Callable[[Path], object]) -> ctypes.CDLL:
    library = path_of(name, recipe)
    if found := _opened(library):
        return found
    from filelock import FileLock  # torch depends on it

    _tidy(library.parent)
    try:
        with FileLock(library.with_suffix(".lock")):
            # Another process may have built it meanwhile.
            return _opened(library) or _built(library, compile_to)
    except OSError as error:
        warn_once(
            "cache",
            f"cannot keep kernels in {library.parent} ({error.strerror or error}), so each process builds "
            "its own. Set SPARSE_DISPATCH_CACHE_DIR to a writable folder.",
        )
    with tempfile.TemporaryDirectory() as private:
        return _built(Path(private, library.name), compile_to)
