"""A copy that Inductor cannot see through, so that what reads it reads numbers of its own dtype."""

import torch

from sparse_dispatch.lowering.cost.formula import cost_of, streaming
from sparse_dispatch.lowering.primitives.library import define

rounded = define("rounded(Tensor x) -> Tensor", torch.clone, torch.empty_like)
cost_of(rounded)(streaming)
