"""The stored number formats, and which devices can multiply in each."""

import enum
import functools

import torch

FP8_MAX = 448.0
FP4_MAX = 6.0
INT8_MAX = 127.0
NVFP4_BLOCK = 16


class Format(enum.StrEnum):
    DENSE = "dense"
    FP8 = "fp8"
    INT8 = "int8"
    NVFP4 = "nvfp4"

    @property
    def bits(self) -> int:
        return {Format.DENSE: 16, Format.NVFP4: 4}.get(self, 8)

    def label(self, native: bool) -> str:
        return f"W{self.bits}A{self.bits if native else 16}"


# The first CUDA compute capability with a matmul instruction for the format.
FIRST_CAPABILITY = {Format.INT8: (8, 0), Format.FP8: (8, 9), Format.NVFP4: (10, 0)}


def runs_natively(fmt: Format, device: torch.device) -> bool:
    """A CPU rounds like any format; a GPU needs the instruction."""
    if fmt is Format.DENSE:
        return False
    if device.type != "cuda" or not torch.cuda.is_available():
        return True
    gpu = torch.cuda.get_device_properties(device)  # The query that `torch.compile` folds into a constant.
    return (gpu.major, gpu.minor) >= FIRST_CAPABILITY[fmt]


@functools.cache
def cpu_has_fast_bfloat16() -> bool:
    """Without these instructions a bfloat16 matmul is about five times slower than a float32 one."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
