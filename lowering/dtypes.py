"""Which dtypes the kernels take, and what they compute in."""

import torch

HALF = (torch.float16, torch.bfloat16)
FLOATS = (torch.float64, torch.float32, *HALF)
INDICES = (torch.int32, torch.int64)


def accumulation_dtype(dtype: torch.dtype, *others: torch.dtype) -> torch.dtype:
    for other in others:
        dtype = torch.promote_types(dtype, other)
    return torch.float32 if dtype in HALF else dtype


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
