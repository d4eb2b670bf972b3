"""Copying tensors to the device without stalling it."""

import torch
from torch import Tensor


def upload(x: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory makes the host wait until the GPU is idle. One from pinned memory is only queued."""
    return x.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)
