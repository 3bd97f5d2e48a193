"""A digest of the package, for every cache of code generated from it."""

import functools
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
CSRC = PACKAGE / "csrc"


def digest_of(*folders: Path) -> str:
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".h", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def package_digest() -> str:
    """Covers all sources: a compiled graph cached under an older rule or pass would give wrong numbers."""
    # rglob does not follow the two symlinks of a checkout, and an editable install maps around them.
    import sparse_dispatch

    return digest_of(Path(sparse_dispatch.__file__).parent, PACKAGE / "lowering", CSRC)
