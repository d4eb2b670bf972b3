"""The stored number formats, and which devices can multiply in each."""

import enum
import functools
from typing import Self

import torch

from cosmos3.quant.cards import Card

FP8_MAX = 448.0
FP4_MAX = 6.0
INT8_MAX = 127.0
NVFP4_BLOCK = 16


class Format(enum.StrEnum):
    """How a linear's weight is held. Its `Linear`, which `registry` names, says all else about it."""

    bits: int
    capability: tuple[int, int] | None  # The first CUDA compute capability with a matmul instruction for it.

    DENSE = "dense", 16
    FP8 = "fp8", 8, (8, 9)
    FP8_DYNAMIC = "fp8_dynamic", 8, (8, 9)
    INT8 = "int8", 8, (8, 0)
    NVFP4 = "nvfp4", 4, (10, 0)
    NF4 = "nf4", 4
    CONVROT_INT8 = "convrot_int8", 8
    CONVROT_INT4 = "convrot_int4", 4

    def __new__(cls, name: str, bits: int = 16, capability: tuple[int, int] | None = None) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.bits, member.capability = name, bits, capability
        return member

    def label(self, native: bool) -> str:
        return f"W{self.bits}A{self.bits if native else 16}"


def runs_natively(fmt: Format, device: torch.device | Card) -> bool:
    """A CPU rounds like any format; a GPU needs the instruction."""
    if fmt.capability is None:
        return False
    if isinstance(device, Card):
        return device.capability >= fmt.capability
    if device.type != "cuda" or not torch.cuda.is_available():
        return True
    gpu = torch.cuda.get_device_properties(device)  # The query that `torch.compile` folds into a constant.
    return (gpu.major, gpu.minor) >= fmt.capability


@functools.cache
def cpu_has_fast_bfloat16() -> bool:
    """Without these instructions a bfloat16 matmul is about five times slower than a float32 one."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
