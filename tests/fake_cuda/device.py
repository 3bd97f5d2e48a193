"""Loads device.cpp, which must come before torch is imported."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path


def load():
    source, torch = Path(__file__).with_suffix(".cpp"), Path(importlib.util.find_spec("torch").origin).parent
    recipe = source.read_text(), torch, importlib.metadata.version("torch")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sparse_dispatch")
    library = folder / f"fake_cuda-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".build{os.getpid()}.so")
        compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
        libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib,--no-as-needed", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiler, source, *libraries, "-o", draft], check=True)
        draft.replace(library)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
