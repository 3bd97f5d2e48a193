"""DataLoader's default collate refuses sparse layouts, but looks a sample's type up in a table first."""

import torch

from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import COLLATE
from sparse_dispatch._patches.patching import located, patch


def install() -> None:
    patch(COLLATE, lambda: [(getattr(*located(*COLLATE.adds)), SparseTensor, lambda x, **_: torch.stack(x))])
