"""What the launchers need to know of CUDA streams and graphs."""

import torch


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_initialized():  # fake tensors need no device
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None
