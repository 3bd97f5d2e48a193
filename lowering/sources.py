"""Where the sources are, and their digest, for every cache of code generated from them."""

import hashlib
from pathlib import Path

LOWERING = Path(__file__).parent
CSRC = LOWERING.parent / "csrc"


def digest_of(*folders: Path) -> str:
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
